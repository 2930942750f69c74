//! Execution: a launch hands blocks to the host's threads, a block takes turns among its warps, and a warp among its
//! diverged lanes.

mod barrier;
mod block;
mod grid;
mod launch;
mod registers;
mod warp;

pub use barrier::{Arrival, Mbarrier};
pub use block::Block;
pub use grid::Grid;
pub use launch::{Gpu, Hardware, Launch};
pub(crate) use registers::per_lane;
pub use registers::{ALL_LANES, Lanes, Place, Predicate, Registers, Row, Slot, Value, has, lanes, mask_of};
pub use warp::Warp;

use crate::fault::{Fault, FaultKind};

/// All that an instruction can reach.
pub struct Context<'a> {
    pub registers: Registers,
    /// The index of the running step.
    pub step: u32,
    pub warp: &'a mut Warp,
    pub block: &'a mut Block,
    pub grid: &'a Grid<'a>,
}

impl Context<'_> {
    #[cold]
    pub fn fault(&self, kind: FaultKind, lane: usize, what: impl std::fmt::Display) -> Box<Fault> {
        let culprit = self.grid.name_thread(self.block.serial, self.warp.first_thread() + lane as u16, self.step);
        Box::new(Fault { kind, message: format!("{what}, {culprit}") })
    }

    /// A fault of the leading lane for breaking an instruction's rules.
    #[cold]
    pub fn misuse(&self, what: impl std::fmt::Display) -> Box<Fault> {
        self.fault(FaultKind::IllegalInstruction, self.registers.leader(), what)
    }
}

/// The coordinates of the `index`th point of a box, x first.
fn coordinates(index: u64, extent: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = extent.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

fn volume(extent: [u32; 3]) -> u64 {
    extent.into_iter().map(u64::from).fold(1, u64::saturating_mul)
}
