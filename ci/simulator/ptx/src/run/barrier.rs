//! The two kinds of barrier within a block: the sixteen numbered ones, and mbarriers in shared memory.

use super::Warp;
use crate::memory::{Clock, InFlight};

/// One warp's arrival at a numbered barrier.
pub struct Arrival {
    /// How many threads the barrier is for, if not the whole block.
    pub expected: Option<u32>,
    /// How many lanes vote for and against.
    pub votes: (u32, u32),
}

#[derive(Default)]
pub struct Barrier {
    expected: Option<u32>,
    warps: u32,
    votes: (u32, u32),
    clock: Clock,
}

impl Barrier {
    /// Fails if the warps disagree on the barrier's size.
    pub fn arrive(&mut self, warp: &Warp, arrival: Arrival) -> Result<(), ()> {
        if self.warps > 0 && self.expected != arrival.expected {
            return Err(());
        }
        self.expected = arrival.expected;
        self.warps += 1;
        self.votes = (self.votes.0 + arrival.votes.0, self.votes.1 + arrival.votes.1);
        self.clock.join(&warp.clock);
        Ok(())
    }

    /// Lets the waiting warps go if all have come. Warps that have exited are not waited for.
    pub fn release<'a>(&mut self, live_warps: u32, departed: &Clock, waiting: impl Iterator<Item = &'a mut Warp>) {
        if self.warps == self.expected.map_or(live_warps, |threads| threads / 32) {
            if self.expected.is_none() {
                self.clock.join(departed);
            }
            for warp in waiting {
                (warp.barrier, warp.votes) = (None, self.votes);
                warp.clock.join(&self.clock);
            }
            *self = Self::default();
        }
    }

    pub fn is_in_use(&self) -> bool {
        self.warps > 0
    }
}

#[derive(Default)]
pub struct Mbarrier {
    pub address: u32,
    pub phase: u32,
    pub expected: u32,
    /// The arrivals and bytes that the current phase still needs.
    pub arrivals: u32,
    pub bytes: i64,
    /// Copies that land when a thread waits for them, and no sooner.
    pub copies: Vec<InFlight>,
    /// What the current phase's arrivals knew, and what those of finished phases did.
    pub gathering: Clock,
    pub released: Clock,
}

impl Mbarrier {
    pub fn advance_if_complete(&mut self) {
        if self.arrivals == 0 && self.bytes == 0 && self.copies.is_empty() {
            self.phase += 1;
            self.arrivals = self.expected;
            self.released.join(&self.gathering);
        }
    }
}
