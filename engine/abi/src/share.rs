//! A part of a model on one device: which steps it holds, what memory that takes, and how some of them are run.
//!
//! Steps are those of the model's plan, and the output counts as one more, after the last. Step 0 includes the
//! embedding.

use std::ops::Range;

use crate::{Backend, Batch, Output, Result};

/// A back end that can run some of its steps, so that a model can span devices.
pub trait Stage: Backend {
    /// Feeds a batch through `steps`, all of which it must hold.
    ///
    /// `stream` has the residual stream of each token. It is read unless the steps start the model, and written unless
    /// they end it. Only steps that end it give rows. The caller answers for where sequences go on from, and keeps a
    /// batch within a chunk if steps that share a cache run in different calls.
    fn run(&mut self, batch: &Batch, steps: Range<usize>, stream: &mut [f32]) -> Result<Output<'_>>;
}

/// What a back end holds of a model. The default is all of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Share<'a> {
    /// For each step. Those past its end are [`Hold::Whole`].
    pub holds: &'a [Hold],
    /// How many of a paged step's experts the card has room for.
    pub expert_slots: u32,
    /// The most tokens that a GPU takes through its steps at once; 0 leaves that to it.
    pub chunk_tokens: u32,
}

/// How a back end holds a step. On the CPU, all but the first are alike.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Absent,
    Whole,
    /// Its routed experts lie in pinned host memory, and the card keeps those that are in demand.
    Paged,
    /// The matrices of its network are brought from the file each time that it runs.
    Streamed,
}

/// The bytes that a share takes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub weights: u64,
    /// Keys, values and recurrent states, of all sequences.
    pub caches: u64,
    pub scratch: u64,
    /// Of host memory. The others are on the device.
    pub pinned: u64,
}

impl Share<'_> {
    pub fn hold(&self, step: usize) -> Hold {
        self.holds.get(step).copied().unwrap_or(Hold::Whole)
    }

    pub fn has(&self, step: usize) -> bool {
        self.hold(step) != Hold::Absent
    }
}

impl Footprint {
    pub fn on_device(&self) -> u64 {
        self.weights + self.caches + self.scratch
    }
}
