//! Shadow memory: who last wrote and read each piece, from which races and uninitialised reads are told.
//!
//! A page has one cell for each granule, and its granule shrinks to the narrowest write that it has had. Every write
//! thus covers whole cells, and any two accesses to a cell of which one writes really overlap.

use std::sync::Mutex;

use super::{Acquaintances, COPY_ENGINE, Clock, Releases};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    #[default]
    Read,
    /// A read whose bytes are only passed on, and so may be uninitialised.
    Copy,
    /// A read by wgmma, which sees ordinary writes only through a proxy fence.
    ProxyRead,
    /// Only its bounds are checked.
    Prefetch,
    Write,
    /// The end of an asynchronous write that was checked when it began.
    Landing,
}

/// One access by one thread.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Record {
    /// The block's serial number, or 0 for no access.
    pub block: u32,
    pub time: u32,
    pub step: u32,
    pub thread: u16,
    /// The access had 2 to this power bytes.
    pub width: u8,
    /// Atomic or volatile: two such accesses never race.
    pub strong: bool,
}

impl Record {
    /// The time of a write that has begun and not landed. It is ordered before nothing.
    pub const IN_FLIGHT: u32 = u32::MAX;
    /// Marks `thread` when other lanes of its warp read too.
    pub const AND_OTHERS: u16 = 1 << 15;

    #[inline(always)]
    fn warp(&self) -> usize {
        usize::from((self.thread & !Self::AND_OTHERS) / 32).min(COPY_ENGINE)
    }
}

#[derive(Clone, Copy, Default)]
struct Cell {
    write: Record,
    /// The latest read since, and the latest before it by another warp.
    reads: [Record; 2],
}

pub enum Conflict {
    /// No kernel has written the bytes.
    Unwritten,
    Write(Record),
    UnfencedWrite(Record),
    Read(Record),
}

/// Judges whether earlier accesses are ordered before those of the running warp.
pub struct Witness<'a> {
    pub clock: &'a Clock,
    /// Records of blocks below this are stale, and those below `horizon` are ordered.
    pub oldest: u32,
    pub horizon: u32,
    pub acquaintances: &'a mut Acquaintances,
    pub releases: &'a Mutex<Releases>,
}

impl Witness<'_> {
    #[inline(always)]
    fn allows(&mut self, earlier: &Record, wrote: bool, now: &Record) -> bool {
        let plainly = if earlier.block == now.block {
            earlier.time < self.clock.seen[earlier.warp()]
                || earlier.thread == now.thread && earlier.time != Record::IN_FLIGHT
        } else {
            earlier.block < self.horizon
        };
        plainly || earlier.strong && now.strong || self.has_acquired(earlier, wrote && earlier.block != now.block)
    }

    #[cold]
    fn has_acquired(&mut self, earlier: &Record, needs_fence: bool) -> bool {
        let event = (earlier.block, earlier.warp(), earlier.time);
        self.acquaintances.orders(self.releases, self.clock, event, needs_fence && !earlier.strong)
    }
}

pub struct Page {
    /// A cell stands for 2 to this power bytes.
    granule: u32,
    cells: Box<[Cell]>,
    /// Whether the host is known to have written all of it.
    pub filled: bool,
}

impl Page {
    pub fn new(page_bits: u32, granule: u32) -> Self {
        Self { granule, cells: vec![Cell::default(); 1 << (page_bits - granule)].into(), filled: false }
    }

    #[cold]
    fn refine(&mut self, granule: u32) {
        let mut cells = Vec::with_capacity(self.cells.len() << (self.granule - granule));
        for mut cell in std::mem::take(&mut self.cells) {
            // Which of the new cells a narrow read touched is not known.
            let narrow = cell.reads.iter_mut().filter(|read| u32::from(read.width) < self.granule);
            narrow.for_each(|read| *read = Record::default());
            cells.extend(std::iter::repeat_n(cell, 1 << (self.granule - granule)));
        }
        (self.granule, self.cells) = (granule, cells.into());
    }

    #[inline(always)]
    fn cells(&mut self, offset: usize, bytes: usize) -> &mut [Cell] {
        &mut self.cells[offset >> self.granule..=(offset + bytes - 1) >> self.granule]
    }

    /// Records an aligned read. `Unwritten` is reported last, as the caller may know better.
    #[inline(always)]
    pub fn read<const BYTES: usize>(
        &mut self,
        offset: usize,
        now: Record,
        kind: Kind,
        witness: &mut Witness,
    ) -> Result<(), Conflict> {
        let (mut unwritten, excused) = (false, self.filled || kind != Kind::Read);
        for Cell { write, reads: [latest, other] } in self.cells(offset, BYTES) {
            if write.block < witness.oldest {
                unwritten = true;
            } else if !witness.allows(write, true, &now) {
                return Err(Conflict::Write(*write));
            } else if kind == Kind::ProxyRead
                && write.warp() != COPY_ENGINE
                && write.time >= witness.clock.proxied[write.warp()]
            {
                return Err(Conflict::UnfencedWrite(*write));
            }
            let mut thread = now.thread;
            if latest.block != now.block || latest.warp() != now.warp() {
                *other = *latest;
            } else if latest.time == now.time && latest.thread != thread {
                thread = latest.thread | Record::AND_OTHERS;
            }
            *latest = Record { thread, ..now };
        }
        if unwritten && !excused { Err(Conflict::Unwritten) } else { Ok(()) }
    }

    /// Records an aligned write. Unordered writes are no race if they agree on the value.
    #[inline(always)]
    pub fn write<const BYTES: usize>(
        &mut self,
        offset: usize,
        now: Record,
        kind: Kind,
        changes_value: bool,
        witness: &mut Witness,
    ) -> Result<(), Conflict> {
        if self.granule > BYTES.ilog2() {
            self.refine(BYTES.ilog2());
        }
        for cell in self.cells(offset, BYTES) {
            if kind != Kind::Landing {
                if changes_value && !witness.allows(&cell.write, true, &now) {
                    return Err(Conflict::Write(cell.write));
                }
                for read in &cell.reads {
                    if !witness.allows(read, false, &now) {
                        return Err(Conflict::Read(*read));
                    }
                }
            }
            *cell = Cell { write: now, ..Cell::default() };
        }
        Ok(())
    }
}
