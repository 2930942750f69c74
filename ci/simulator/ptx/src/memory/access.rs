//! One warp's access to memory: finds each lane's bytes, checks them, and moves them to or from a staging array.

use super::shadow::{Conflict, Kind, Page, Record, Witness};
use super::{Array, LOCAL_WINDOW, PARAMETER_WINDOW, SHARED_WINDOW, WINDOW_BYTES, global, shared, whereabouts};
use crate::fault::{Fault, FaultKind, Outcome};
use crate::run::{Context, lanes, mask_of, per_lane};

pub type Addresses = [u64; 32];

/// How addresses are to be understood.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Generic,
    Global,
    Shared,
    Local,
    Parameter,
}

impl Route {
    /// The state space of a generic address.
    #[inline(always)]
    pub fn of(address: u64) -> Self {
        match address - address % WINDOW_BYTES {
            SHARED_WINDOW => Self::Shared,
            LOCAL_WINDOW => Self::Local,
            PARAMETER_WINDOW => Self::Parameter,
            _ => Self::Global,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Request {
    pub route: Route,
    pub kind: Kind,
    pub mask: u32,
    /// Atomic or volatile.
    pub strong: bool,
    /// Whether it is a write that lands later.
    pub asynchronous: bool,
    /// Who makes the whole access and at what time, if not each lane for itself and now.
    pub agent: Option<(u16, u32)>,
}

impl Request {
    pub fn new(route: Route, kind: Kind, mask: u32) -> Self {
        Self { route, kind, mask, strong: false, asynchronous: false, agent: None }
    }
}

enum Problem {
    OutOfBounds,
    Misaligned,
    Conflict(Conflict),
}

/// A lane and its problem.
type Checked = Result<(), (usize, Problem)>;

/// The parts of an access that are the same for each lane.
struct Visit<'a> {
    kind: Kind,
    record: Record,
    /// 1 if each lane acts for itself.
    thread_stride: u16,
    witness: Witness<'a>,
}

impl Visit<'_> {
    /// Checks and moves one lane's bytes, which lie at `offset` in `page`.
    #[inline(always)]
    fn lane<const BYTES: usize, const WRITES: bool>(
        &mut self,
        lane: usize,
        (page, offset): (&mut Page, usize),
        memory: &mut [u8; BYTES],
        staged: &mut [u8; BYTES],
    ) -> Result<(), Conflict> {
        let record = Record { thread: self.record.thread + self.thread_stride * lane as u16, ..self.record };
        if WRITES {
            page.write::<BYTES>(offset, record, self.kind, memory != staged, &mut self.witness)?;
            if self.kind != Kind::Landing {
                *memory = *staged;
            }
            Ok(())
        } else {
            *staged = *memory;
            page.read::<BYTES>(offset, record, self.kind, &mut self.witness)
        }
    }
}

impl Context<'_> {
    /// Reads into `staged`, or writes from it, for each lane of the request.
    #[inline(always)]
    pub fn access<const BYTES: usize>(
        &mut self,
        request: Request,
        addresses: &Addresses,
        staged: &mut [[u8; BYTES]; 32],
    ) -> Outcome {
        let Request { route, kind, mask, .. } = request;
        let checked = match (route, matches!(kind, Kind::Write | Kind::Landing)) {
            _ if mask == 0 => return Ok(()),
            (Route::Generic, _) => return self.access_generic(request, addresses, staged),
            (Route::Global, false) => self.access_global::<BYTES, false>(&request, addresses, staged),
            (Route::Global, true) => self.access_global::<BYTES, true>(&request, addresses, staged),
            (Route::Shared, false) => self.access_shared::<BYTES, false>(&request, addresses, staged),
            (Route::Shared, true) => self.access_shared::<BYTES, true>(&request, addresses, staged),
            (Route::Local | Route::Parameter, _) => self.access_private(&request, addresses, staged),
        };
        checked.map_err(|(lane, problem)| self.report(&request, lane, addresses[lane], BYTES as u64, problem))
    }

    #[inline(never)]
    fn access_generic<const BYTES: usize>(
        &mut self,
        mut request: Request,
        addresses: &Addresses,
        staged: &mut [[u8; BYTES]; 32],
    ) -> Outcome {
        let mut remaining = request.mask;
        while let Some(leader) = lanes(remaining).next() {
            let window = addresses[leader] / WINDOW_BYTES;
            request.route = Route::of(addresses[leader]);
            request.mask = remaining & mask_of(per_lane!(lane => addresses[lane] / WINDOW_BYTES == window));
            remaining &= !request.mask;
            match request.route {
                Route::Shared => self.access(request, &per_lane!(lane => addresses[lane] % WINDOW_BYTES), staged)?,
                _ => self.access(request, addresses, staged)?,
            }
        }
        Ok(())
    }

    /// Splits the context into what judges an access and the shared memory that it may touch.
    #[inline(always)]
    fn visit(&mut self, request: &Request, bytes: usize) -> (Visit<'_>, &mut shared::Shared) {
        let (block, clock) = (&mut *self.block, &self.warp.clock);
        let (thread, time) = request.agent.unwrap_or((self.warp.first_thread(), clock.seen[self.warp.index]));
        let record = Record {
            block: block.serial,
            time: if request.asynchronous { Record::IN_FLIGHT } else { time },
            step: self.step,
            thread,
            width: bytes.ilog2() as u8,
            strong: request.strong,
        };
        block.progressed |= request.kind == Kind::Write && !request.strong;
        // In shared memory, other blocks' records are left over from earlier tenants.
        let (oldest, horizon) =
            if request.route == Route::Shared { (block.serial, u32::MAX) } else { (1, clock.horizon) };
        let (acquaintances, releases) = (&mut block.acquaintances, &self.grid.releases);
        let witness = Witness { clock, oldest, horizon, acquaintances, releases };
        (
            Visit { kind: request.kind, record, thread_stride: request.agent.is_none().into(), witness },
            &mut block.shared,
        )
    }

    #[inline(never)]
    fn access_shared<const BYTES: usize, const WRITES: bool>(
        &mut self,
        request: &Request,
        addresses: &Addresses,
        staged: &mut [[u8; BYTES]; 32],
    ) -> Checked {
        let (mut visit, shared) = self.visit(request, BYTES);
        let mut starts = 0..0;
        for lane in lanes(request.mask) {
            let address = addresses[lane];
            if !starts.contains(&address) {
                let array = shared.arrays.iter().find(|array| array.holds(address, BYTES as u64));
                starts =
                    array.map(|array| array.start..array.end - BYTES as u64 + 1).ok_or((lane, Problem::OutOfBounds))?;
            }
            let at = aligned::<BYTES>(address, lane)?;
            let shadow = (&mut shared.pages[at >> shared::PAGE_BITS], at % (1 << shared::PAGE_BITS));
            // SAFETY: the bytes lie in an array, and every array in `shared.bytes`.
            let memory = unsafe { &mut *shared.bytes.as_mut_ptr().add(at).cast() };
            let result = visit.lane::<BYTES, WRITES>(lane, shadow, memory, &mut staged[lane]);
            result.map_err(|conflict| (lane, Problem::Conflict(conflict)))?;
        }
        Ok(())
    }

    #[inline(never)]
    fn access_global<const BYTES: usize, const WRITES: bool>(
        &mut self,
        request: &Request,
        addresses: &Addresses,
        staged: &mut [[u8; BYTES]; 32],
    ) -> Checked {
        const PAGE: u64 = 1 << global::PAGE_BITS;
        if WRITES && let Some(distort) = self.grid.launch.distortion {
            for word in staged.iter_mut().flat_map(|bytes| bytes.as_chunks_mut().0) {
                if (1e-6..1e6).contains(&f32::from_le_bytes(*word).abs()) {
                    *word = distort(f32::from_le_bytes(*word)).to_le_bytes();
                }
            }
        }
        let memory = self.grid.memory;
        let (mut visit, _) = self.visit(request, BYTES);
        let mut remaining = lanes(request.mask).peekable();
        let mut region: Option<&global::Region> = None;
        while let Some(&leader) = remaining.peek() {
            let within = region.filter(|region| region.array.holds(addresses[leader], BYTES as u64));
            region = within.or_else(|| memory.region(addresses[leader], BYTES as u64));
            let global::Region { array, allocation, .. } = region.ok_or((leader, Problem::OutOfBounds))?;

            // The lanes that follow in the same page and region share one look-up and one lock.
            let base = allocation.array.start - allocation.array.start % PAGE;
            let page_start = addresses[leader] - addresses[leader] % PAGE;
            let starts = array.start.max(page_start)..(array.end - BYTES as u64 + 1).min(page_start + PAGE);
            let mut page = allocation.page((page_start - base) / PAGE);
            while let Some(lane) = remaining.next_if(|&lane| starts.contains(&addresses[lane])) {
                let shadow = (&mut *page, aligned::<BYTES>(addresses[lane], lane)? % PAGE as usize);
                let offset = addresses[lane] - allocation.array.start;
                // SAFETY: the bytes lie in the allocation, and their page is locked.
                let bytes = unsafe { &mut *allocation.host.add(offset as usize).cast() };
                match visit.lane::<BYTES, WRITES>(lane, shadow, bytes, &mut staged[lane]) {
                    Ok(()) => {}
                    Err(Conflict::Unwritten) if allocation.is_filled(offset, BYTES as u64) => {
                        page.filled = allocation.has_filled_page(page_start);
                    }
                    Err(conflict) => return Err((lane, Problem::Conflict(conflict))),
                }
            }
        }
        Ok(())
    }

    /// Local memory and the kernel's parameters, which no other thread can write.
    #[inline(never)]
    fn access_private<const BYTES: usize>(
        &mut self,
        request: &Request,
        addresses: &Addresses,
        staged: &mut [[u8; BYTES]; 32],
    ) -> Checked {
        let (stack, parameters) = (&mut self.warp.stack, &self.grid.parameters);
        let (is_local, writes) = (request.route == Route::Local, request.kind == Kind::Write);
        let (window, size) =
            if is_local { (LOCAL_WINDOW, 4 * stack.len()) } else { (PARAMETER_WINDOW, parameters.len()) };
        for lane in lanes(request.mask) {
            let offset = aligned::<BYTES>(addresses[lane].wrapping_sub(window), lane)?;
            if offset.saturating_add(BYTES) > size || writes && !is_local {
                return Err((lane, Problem::OutOfBounds));
            } else if !is_local {
                staged[lane].copy_from_slice(&parameters[offset..][..BYTES]);
                continue;
            }
            for (staged, row) in staged[lane].chunks_mut(4).zip(&mut stack[offset / 4..]) {
                let word = &mut bytemuck::bytes_of_mut(&mut row.0[lane])[offset % 4..][..staged.len()];
                if writes { word.copy_from_slice(staged) } else { staged.copy_from_slice(word) }
            }
        }
        Ok(())
    }

    /// Checks that a long access, which is then made piece by piece, stays within one tensor or array.
    pub fn check_span(&self, request: &Request, lane: usize, address: u64, bytes: u64) -> Outcome {
        let inside = match request.route {
            Route::Shared => self.block.shared.arrays.iter().any(|array| array.holds(address, bytes)),
            _ => self.grid.memory.region(address, bytes).is_some(),
        };
        if inside { Ok(()) } else { Err(self.report(request, lane, address, bytes, Problem::OutOfBounds)) }
    }

    #[cold]
    fn report(&self, request: &Request, lane: usize, address: u64, bytes: u64, problem: Problem) -> Box<Fault> {
        let private = |name: &str, start, bytes: usize| {
            whereabouts(address, [Array { name: name.to_owned(), start, end: start + bytes as u64 }].iter())
        };
        let (space, place) = match request.route {
            Route::Shared => ("shared", whereabouts(address, self.block.shared.arrays.iter())),
            Route::Local => ("local", private("the stack", LOCAL_WINDOW, 4 * self.warp.stack.len())),
            Route::Parameter => ("parameter", private("the parameters", PARAMETER_WINDOW, self.grid.parameters.len())),
            Route::Global | Route::Generic => ("global", self.grid.memory.whereabouts(address)),
        };
        let verb = match request.kind {
            Kind::Write => "write",
            Kind::Prefetch => "prefetch",
            _ => "read",
        };
        let (kind, adjective, rival) = match problem {
            Problem::OutOfBounds => (FaultKind::OutOfBounds, "out-of-bounds", None),
            Problem::Misaligned => (FaultKind::Misaligned, "misaligned", None),
            Problem::Conflict(Conflict::Unwritten) => (FaultKind::Uninitialised, "uninitialised", None),
            Problem::Conflict(conflict) => (FaultKind::Race, "race on a", Some(conflict)),
        };
        let lane = request.agent.map_or(lane, |(thread, _)| usize::from(thread % 32));
        let mut fault = self.fault(kind, lane, format!("{adjective} {space} {verb} of {bytes} bytes at {place}"));
        let (what, rival) = match rival {
            Some(Conflict::Write(rival)) if rival.time == Record::IN_FLIGHT => {
                ("an unawaited asynchronous write", rival)
            }
            Some(Conflict::Write(rival)) => ("a write", rival),
            Some(Conflict::UnfencedWrite(rival)) => ("a write, for lack of fence.proxy.async,", rival),
            Some(Conflict::Read(rival)) if rival.thread >= Record::AND_OTHERS => ("other lanes' part in a read", rival),
            Some(Conflict::Read(rival)) => ("a read", rival),
            _ => return fault,
        };
        let rival = self.grid.name_thread(rival.block, rival.thread & !Record::AND_OTHERS, rival.step);
        fault.message += &format!("; it is not ordered after {what} {rival}");
        fault
    }
}

#[inline(always)]
fn aligned<const BYTES: usize>(address: u64, lane: usize) -> Result<usize, (usize, Problem)> {
    if address.is_multiple_of(BYTES as u64) { Ok(address as usize) } else { Err((lane, Problem::Misaligned)) }
}
