//! One block: its warps take turns, and meet at its barriers.

use super::barrier::Barrier;
use super::{Arrival, Context, Grid, Mbarrier, Registers, Row, Warp, coordinates, volume};
use crate::fault::{Fault, FaultKind, Outcome};
use crate::memory::{Acquaintances, Clock, Shared};

/// A block that has looped through this many steps is taken to be in an endless loop.
const MOST_STEPS: u64 = 1 << 30;
/// How many turns each warp gets before the block may make way for another.
const ROUNDS: usize = 64;

/// What a block's warps have in common.
pub struct Block {
    /// Counts blocks across launches, from 1.
    pub serial: u32,
    pub coordinates: [u32; 3],
    pub shared: Shared,
    barriers: [Barrier; 16],
    /// The barriers that warps have reached since they were last looked at, as a mask.
    reached: u32,
    pub mbarriers: Vec<Mbarrier>,
    /// How many batches of bulk copies have landed.
    pub landings: u32,
    pub acquaintances: Acquaintances,
    /// What the warps that have exited knew.
    departed: Clock,
    pub steps_looped: u64,
    /// Whether it has done anything but spin.
    pub progressed: bool,
}

impl Context<'_> {
    pub fn arrive(&mut self, number: u32, arrival: Arrival, waits: bool) -> Outcome {
        if number >= 16 || arrival.expected.is_some_and(|threads| threads == 0 || threads % 32 != 0) {
            return Err(self.misuse("a barrier needs a number below 16 and a count of whole warps"));
        }
        if self.block.barriers[number as usize].arrive(self.warp, arrival).is_err() {
            return Err(self.misuse(format!("warps disagree on how many threads barrier {number} is for")));
        }
        // A warp that only arrives pauses too, so that the barrier is looked at before it comes round again.
        self.warp.barrier = Some((if waits { number as usize } else { PAUSED }, self.step));
        self.block.reached |= 1 << number;
        Ok(())
    }
}

const PAUSED: usize = usize::MAX;

/// A block with its warps and their registers. It is used again for block after block of one launch.
pub struct Resident {
    block: Block,
    warps: Vec<Warp>,
    rows: Vec<Row>,
    predicates: Vec<u32>,
}

pub enum Status {
    Finished,
    Unfinished { progressed: bool },
}

impl Resident {
    pub fn new(grid: &Grid) -> Self {
        let (launch, kernel) = (grid.launch, grid.launch.kernel);
        let warps = volume(launch.block).div_ceil(32) as usize;
        Self {
            block: Block {
                serial: 0,
                coordinates: [0; 3],
                shared: Shared::new(&kernel.shared, launch.shared_bytes.into()),
                barriers: Default::default(),
                reached: 0,
                mbarriers: Vec::new(),
                landings: 0,
                acquaintances: Acquaintances::default(),
                departed: Clock::default(),
                steps_looped: 0,
                progressed: false,
            },
            warps: (0..warps).map(|index| Warp::new(index, launch.block, kernel.local_bytes)).collect(),
            rows: vec![Row::default(); warps * kernel.program.rows],
            predicates: vec![0; warps * kernel.program.predicates],
        }
    }

    pub fn start(&mut self, grid: &Grid, index: u64) {
        let block = &mut self.block;
        block.serial = grid.first_serial + index as u32;
        block.coordinates = coordinates(index, grid.launch.grid);
        block.barriers.iter_mut().filter(|barrier| barrier.is_in_use()).for_each(|used| *used = Barrier::default());
        block.mbarriers.clear();
        block.acquaintances.clear();
        (block.landings, block.steps_looped, block.departed) = (0, 0, Clock::default());
        self.warps.iter_mut().for_each(|warp| warp.start(grid.horizon));
    }

    pub fn run(&mut self, grid: &Grid) -> Outcome<Status> {
        self.block.progressed = false;
        for _ in 0..ROUNDS {
            let mut any_ran = false;
            for index in 0..self.warps.len() {
                if self.warps[index].can_run() {
                    self.take_turn(grid, index)?;
                    any_ran = true;
                }
            }
            if self.warps.iter().all(|warp| warp.live == 0) {
                return Ok(Status::Finished);
            }
            if !any_ran {
                return Err(self.deadlock(grid, "deadlock: no thread can pass its barrier"));
            }
            if self.block.steps_looped > MOST_STEPS {
                return Err(self.deadlock(grid, format!("deadlock: still looping after {MOST_STEPS} instructions")));
            }
        }
        Ok(Status::Unfinished { progressed: self.block.progressed })
    }

    fn take_turn(&mut self, grid: &Grid, index: usize) -> Outcome {
        let program = &grid.launch.kernel.program;
        let rows = &mut self.rows[index * program.rows..][..program.rows];
        let predicates = &mut self.predicates[index * program.predicates..][..program.predicates];
        // SAFETY: the slices have the program's sizes, and the context ends within this function.
        let registers = unsafe { Registers::new(rows, &program.constants, predicates) };
        let mut context = Context { registers, step: 0, warp: &mut self.warps[index], block: &mut self.block, grid };
        context.take_turn()?;
        if context.warp.live == 0 {
            if context.warp.products.iter().any(|group| !group.is_empty()) {
                return Err(context.misuse("a warp exits without waiting for its wgmma"));
            }
            context.warp.synchronise();
            context.block.departed.join(&context.warp.clock);
            context.block.reached = u16::MAX.into();
        }
        context.warp.barrier.take_if(|(number, _)| *number == PAUSED);

        let live_warps = self.warps.iter().filter(|warp| warp.live != 0).count() as u32;
        for number in super::lanes(std::mem::take(&mut self.block.reached)) {
            let barrier = &mut self.block.barriers[number];
            if barrier.is_in_use() {
                let waiting = self.warps.iter_mut().filter(|warp| warp.barrier.is_some_and(|(at, _)| at == number));
                barrier.release(live_warps, &self.block.departed, waiting);
            }
        }
        Ok(())
    }

    /// Names one waiting thread for each step at which some wait.
    pub fn deadlock(&self, grid: &Grid, what: impl Into<String>) -> Box<Fault> {
        let (mut message, mut named) = (what.into(), Vec::new());
        for warp in &self.warps {
            if let Some((lane, step)) = warp.whereabouts().filter(|(_, step)| !named.contains(step)) {
                message += if named.is_empty() { ", " } else { "; and " };
                message += &grid.name_thread(self.block.serial, warp.first_thread() + lane as u16, step);
                named.push(step);
            }
        }
        Box::new(Fault { kind: FaultKind::Deadlock, message })
    }
}
