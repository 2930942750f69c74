//! Barriers in shared memory, which count arrivals and copied bytes.

use anyhow::Result;

use super::Decoder;
use crate::fault::{FaultKind, Outcome};
use crate::memory::{COPY_ENGINE, Kind, Request, Route};
use crate::run::{Context, Mbarrier, Place, lanes};

/// What one thread does to the barrier at an address, given an operand; and its result.
type Act = fn(&mut Context, u64, u32) -> Outcome<u32>;

impl Decoder<'_> {
    pub(super) fn mbarrier(&mut self) -> Result<()> {
        self.needs(80)?;
        self.ordering();
        self.route();
        self.required(&["b64"])?;
        let name = self.required(&["init", "inval", "arrive", "arrive_drop", "try_wait", "test_wait", "expect_tx"])?;
        let act: Act = match name {
            "init" => |context, address, count| context.initialise_mbarrier(address, count),
            "inval" => |context, address, _| {
                context.mbarrier(address)?;
                context.block.mbarriers.retain(|barrier| u64::from(barrier.address) != address);
                Ok(0)
            },
            "expect_tx" => |context, address, bytes| context.arrive_at(address, 0, bytes),
            "arrive" if self.flag("expect_tx") => |context, address, bytes| context.arrive_at(address, 1, bytes),
            "arrive" => |context, address, count| context.arrive_at(address, count, 0),
            "arrive_drop" => |context, address, count| {
                let barrier = context.mbarrier(address)?;
                barrier.expected = barrier.expected.saturating_sub(count);
                context.arrive_at(address, count, 0)
            },
            // The state that an arrival returns is the phase, so it serves as a parity too.
            _ => |context, address, phase| context.has_passed(address, phase).map(u32::from),
        };
        self.flag("parity");
        let (waits, first) =
            (name.ends_with("wait"), usize::from(name.ends_with("wait") || name.starts_with("arrive")));
        let state = if first == 1 && !waits { self.target(0)? } else { Place::SINK };
        let passed = if waits { Some(self.predicate_target(0)?) } else { None };
        let address = self.address(first, Route::Shared)?;
        let operand =
            if self.instruction.operands.len() > first + 1 { self.source(first + 1)? } else { self.constant(1) };
        self.run(move |context| {
            let (addresses, operands) = (address.get(&context.registers), context.registers.row(operand.low));
            let (mut results, mut last) = ([0u64; 32], None);
            for lane in lanes(context.registers.mask) {
                let question = (addresses[lane], operands[lane]);
                results[lane] = match last {
                    Some((asked, answer)) if waits && asked == question => answer,
                    _ => act(context, addresses[lane], operands[lane])?.into(),
                };
                last = Some((question, results[lane]));
            }
            match passed {
                Some(passed) => {
                    context.registers.set_predicate(passed, crate::run::mask_of(results.map(|bit| bit != 0)))
                }
                None => context.registers.set(state, results),
            }
            Ok(())
        });
        Ok(())
    }
}

impl Context<'_> {
    pub(super) fn mbarrier(&mut self, address: u64) -> Outcome<&mut Mbarrier> {
        match self.block.mbarriers.iter().position(|barrier| u64::from(barrier.address) == address) {
            Some(index) => Ok(&mut self.block.mbarriers[index]),
            None => {
                let what = format!("uninitialised mbarrier at shared address {address:#x}");
                Err(self.fault(FaultKind::Uninitialised, self.registers.leader(), what))
            }
        }
    }

    /// The barrier, which this warp must know to be initialised.
    fn use_mbarrier(&mut self, address: u64) -> Outcome<&mut Mbarrier> {
        let request = Request::new(Route::Shared, Kind::Copy, 1 << self.registers.leader());
        self.access(request, &[address; 32], &mut [[0; 8]; 32])?;
        self.mbarrier(address)
    }

    fn initialise_mbarrier(&mut self, address: u64, count: u32) -> Outcome<u32> {
        if !(1..1 << 20).contains(&count) {
            return Err(self.misuse(format!("an mbarrier for {count} arrivals")));
        }
        let request = Request::new(Route::Shared, Kind::Write, 1 << self.registers.leader());
        self.access(request, &[address; 32], &mut [[0xff; 8]; 32])?;
        let address = address as u32;
        self.block.mbarriers.retain(|barrier| barrier.address != address);
        self.block.mbarriers.push(Mbarrier { address, expected: count, arrivals: count, ..Mbarrier::default() });
        Ok(0)
    }

    fn arrive_at(&mut self, address: u64, count: u32, bytes: u32) -> Outcome<u32> {
        // A phase that waits only for its copies could have ended by now.
        if self.use_mbarrier(address)?.arrivals == 0 {
            self.land_copies(address)?;
        }
        self.warp.synchronise();
        self.block.progressed = true;
        let clock = self.warp.clock.clone();
        let barrier = self.mbarrier(address)?;
        let Some(arrivals) = barrier.arrivals.checked_sub(count) else {
            return Err(self.misuse("an mbarrier gets more arrivals than its phase expects"));
        };
        let phase = barrier.phase;
        (barrier.arrivals, barrier.bytes) = (arrivals, barrier.bytes + i64::from(bytes));
        barrier.gathering.join(&clock);
        barrier.advance_if_complete();
        Ok(phase)
    }

    fn has_passed(&mut self, address: u64, phase: u32) -> Outcome<bool> {
        let barrier = self.use_mbarrier(address)?;
        if barrier.phase % 2 == phase % 2 && barrier.arrivals == 0 {
            self.land_copies(address)?;
        }
        let barrier = self.mbarrier(address)?;
        let released = (barrier.phase % 2 != phase % 2).then(|| barrier.released.clone());
        match &released {
            Some(released) => self.warp.clock.join(released),
            None => self.warp.polled = true,
        }
        Ok(released.is_some())
    }

    fn land_copies(&mut self, address: u64) -> Outcome {
        let (copies, time) = (std::mem::take(&mut self.mbarrier(address)?.copies), self.block.landings);
        if copies.is_empty() {
            return Ok(());
        }
        let mut bytes = 0;
        for copy in &copies {
            self.finish(copy, Kind::Landing, Some((32 * COPY_ENGINE as u16, time)))?;
            bytes += i64::from(copy.mask.count_ones()) * copy.bytes as i64;
        }
        self.block.landings += 1;
        self.block.progressed = true;
        let barrier = self.mbarrier(address)?;
        barrier.bytes -= bytes;
        barrier.gathering.seen[COPY_ENGINE] = time + 1;
        barrier.advance_if_complete();
        Ok(())
    }
}
