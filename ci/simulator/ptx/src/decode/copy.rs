//! Asynchronous copies from global memory: to shared memory with `cp.async` and its bulk form, and to the caches.

use anyhow::{Result, bail, ensure};

use super::Decoder;
use super::operands::Address;
use crate::fault::Outcome;
use crate::memory::{Addresses, InFlight, Kind, Request, Route};
use crate::run::{ALL_LANES, Context, Lanes, Place, Predicate, lanes, mask_of, per_lane};

impl Decoder<'_> {
    pub(super) fn copy(&mut self) -> Result<()> {
        self.needs(80)?;
        self.required(&["async"])?;
        self.cache_hints();
        match self.choice(&["commit_group", "wait_group", "wait_all", "bulk"]) {
            Some("bulk") => return self.bulk_copy(),
            Some("commit_group") => self.run(|Context { warp, registers, .. }| {
                warp.copies.commit(registers.mask);
                Ok(())
            }),
            Some(wait) => {
                let newest = if wait == "wait_all" { None } else { Some(self.literal(0)? as u32) };
                self.run(move |context| {
                    let due = context.warp.copies.take(context.registers.mask, newest);
                    due.iter().try_for_each(|copy| context.finish(copy, Kind::Landing, None))
                });
            }
            None => {
                let (target, source) = self.copy_addresses()?;
                match self.literal(2)? {
                    4 => self.small_copy::<4>(target, source)?,
                    8 => self.small_copy::<8>(target, source)?,
                    16 => self.small_copy::<16>(target, source)?,
                    _ => bail!("it copies 4, 8 or 16 bytes"),
                }
            }
        }
        Ok(())
    }

    fn copy_addresses(&mut self) -> Result<(Address, Address)> {
        ensure!(
            self.route() == Route::Shared && self.route() == Route::Global,
            "it is simulated from global to shared"
        );
        Ok((self.address(0, Route::Shared)?, self.address(1, Route::Global)?))
    }

    fn small_copy<const BYTES: usize>(&mut self, target: Address, source: Address) -> Result<()> {
        // A fourth operand, unless it is a cache policy, says how much to read. The rest becomes zeros.
        let limited = self.instruction.operands.len() > 3 + usize::from(self.instruction.opcode.contains("cache_hint"));
        let (size, ignored) = match self.predicate(3) {
            Ok(ignored) if limited && self.literal(3).is_err() => (self.constant(BYTES as u64), ignored),
            _ if limited => (self.source(3)?, Predicate::FALSE),
            _ => (self.constant(BYTES as u64), Predicate::FALSE),
        };
        self.run(move |context| {
            let Context { registers, .. } = context;
            let (targets, sources, mask) = (target.get(registers), source.get(registers), registers.mask);
            let (sizes, reading) = (registers.row(size.low), mask & !registers.test(ignored));
            let whole = reading & mask_of(per_lane!(lane => sizes[lane] == BYTES as u32));
            let mut staged = [[0; BYTES]; 32];
            context.access(Request::new(Route::Global, Kind::Copy, whole), &sources, &mut staged)?;
            if reading != whole {
                context.read_parts(reading & !whole, &sources, &sizes, &mut staged)?;
            }
            let copy = context.begin_copy(mask, &targets, None, &mut staged)?;
            context.warp.copies.begin(copy);
            Ok(())
        });
        Ok(())
    }

    pub(super) fn prefetch(&mut self) -> Result<()> {
        let one_byte = self.constant(1);
        self.prefetch_span(one_byte)
    }

    /// Hardware ignores a stray prefetch, and many kernels count on that. So it is a fault only where the host has
    /// described its tensors, and thereby asked for exact bounds.
    fn prefetch_span(&mut self, size: Place) -> Result<()> {
        if self.route() != Route::Global {
            return self.hint("prefetch");
        }
        let source = self.address(0, Route::Global)?;
        self.modifiers.clear();
        self.run(move |context| {
            let Context { registers, grid, .. } = &*context;
            let (sources, sizes) = (source.get(registers), registers.row(size.low));
            let request = Request::new(Route::Global, Kind::Prefetch, registers.mask);
            let mut checked = lanes(request.mask).filter(|&lane| grid.memory.has_tensors() && sizes[lane] > 0);
            checked.try_for_each(|lane| context.check_span(&request, lane, sources[lane], sizes[lane].into()))
        });
        Ok(())
    }

    fn bulk_copy(&mut self) -> Result<()> {
        self.needs(90)?;
        if self.flag("prefetch") {
            let size = self.source(1)?;
            return self.prefetch_span(size);
        }
        self.required(&["mbarrier::complete_tx::bytes"])?;
        let ((target, source), size, barrier) =
            (self.copy_addresses()?, self.source(2)?, self.address(3, Route::Shared)?);
        self.run(move |context| {
            let [targets, sources, barriers] = [target, source, barrier].map(|address| address.get(&context.registers));
            let sizes = context.registers.row(size.low);
            for lane in lanes(context.registers.mask) {
                let copies = context.copy_span(lane, targets[lane], sources[lane], sizes[lane].into())?;
                // A copy lands after what led to it, such as the load of its address.
                context.warp.synchronise();
                let (clock, barrier) = (context.warp.clock.clone(), context.mbarrier(barriers[lane])?);
                barrier.gathering.join(&clock);
                barrier.copies.extend(copies);
            }
            Ok(())
        });
        Ok(())
    }
}

impl Context<'_> {
    /// Reads the first `sizes` bytes in each lane.
    fn read_parts<const BYTES: usize>(
        &mut self,
        mask: u32,
        sources: &Addresses,
        sizes: &Lanes,
        staged: &mut [[u8; BYTES]; 32],
    ) -> Outcome {
        let most = lanes(mask).map(|lane| sizes[lane] as usize).max().unwrap_or(0);
        if most > BYTES {
            return Err(self.misuse(format!("cp.async is asked for {most} of its {BYTES} bytes")));
        }
        for index in 0..most {
            let (mask, mut bytes) = (mask & mask_of(per_lane!(lane => index < sizes[lane] as usize)), [[0]; 32]);
            let addresses = per_lane!(lane => sources[lane].wrapping_add(index as u64));
            self.access(Request::new(Route::Global, Kind::Copy, mask), &addresses, &mut bytes)?;
            staged.iter_mut().zip(bytes).for_each(|(staged, [byte])| staged[index] |= byte);
        }
        Ok(())
    }

    fn begin_copy<const BYTES: usize>(
        &mut self,
        mask: u32,
        targets: &Addresses,
        agent: Option<(u16, u32)>,
        staged: &mut [[u8; BYTES]; 32],
    ) -> Outcome<InFlight> {
        self.access(
            Request { asynchronous: true, agent, ..Request::new(Route::Shared, Kind::Write, mask) },
            targets,
            staged,
        )?;
        Ok(InFlight { addresses: per_lane!(lane => targets[lane] as u32), mask, bytes: BYTES, step: self.step })
    }

    /// Begins one thread's bulk copy, as 32 pieces of 16 bytes at a time.
    fn copy_span(&mut self, lane: usize, target: u64, source: u64, bytes: u64) -> Outcome<Vec<InFlight>> {
        if !bytes.is_multiple_of(16) {
            return Err(self.misuse(format!("a bulk copy of {bytes} bytes, which is no multiple of 16")));
        }
        let agent = Some((self.warp.first_thread() + lane as u16, self.warp.clock.seen[self.warp.index]));
        let reading = Request { agent, ..Request::new(Route::Global, Kind::Copy, 0) };
        self.check_span(&reading, lane, source, bytes)?;
        self.check_span(&Request::new(Route::Shared, Kind::Write, 0), lane, target, bytes)?;
        let pieces = (0..bytes).step_by(16 * 32).map(|done| {
            let (mask, mut staged) = (ALL_LANES >> 32u64.saturating_sub((bytes - done) / 16), [[0; 16]; 32]);
            let spread = |start: u64| per_lane!(lane => start + done + 16 * lane as u64);
            self.access(Request { mask, ..reading }, &spread(source), &mut staged)?;
            self.begin_copy(mask, &spread(target), agent, &mut staged)
        });
        pieces.collect()
    }
}
