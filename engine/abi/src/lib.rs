//! The boundary between a variant's library and the program that loads it.
//!
//! Both sides speak [`Backend`]. A library turns its own into C with [`export!`], and [`Variant`] turns that back
//! into one. This crate knows no model and no device.

mod error;
pub mod guest;
mod host;
mod raw;
mod share;

use std::path::Path;

pub use error::{Error, ErrorKind, Result};
pub use host::{Session, Variant};
pub use share::{Footprint, Hold, Share, Stage};

/// Changes whenever a type that crosses the boundary does.
pub const ABI_VERSION: u32 = 2;

/// The most candidates that [`Batch::top`] may ask for.
pub const MAX_TOP: u32 = 256;

/// A loaded model, with the caches of its sequences.
pub trait Backend {
    /// Feeds a batch of any size, and returns one row for each token that asked for one, in order.
    fn forward(&mut self, batch: &Batch) -> Result<Output<'_>>;

    /// Gives one sequence the past of another.
    fn fork(&mut self, fork: Fork) -> Result<()>;

    /// Every kernel of the variant, and how often this session has launched it.
    fn kernels(&self) -> Vec<KernelUse>;
}

impl<B: Backend + ?Sized> Backend for Box<B> {
    fn forward(&mut self, batch: &Batch) -> Result<Output<'_>> {
        (**self).forward(batch)
    }

    fn fork(&mut self, fork: Fork) -> Result<()> {
        (**self).fork(fork)
    }

    fn kernels(&self) -> Vec<KernelUse> {
        (**self).kernels()
    }
}

/// What to load, and where.
#[derive(Clone, Copy, Debug)]
pub struct Options<'a> {
    pub model: Source<'a>,
    /// The positions that each sequence can hold.
    pub context: u32,
    pub sequences: u32,
    /// CPU threads; 0 means the physical cores that the process may use.
    pub threads: u32,
    /// Required by CUDA variants, ignored by CPU ones.
    pub gpu: Option<Gpu<'a>>,
    pub share: Share<'a>,
}

/// Where a GGUF model comes from.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    File(&'a Path),
    Memory(&'a [u8]),
}

/// A card, by the driver library that serves it and its ordinal there.
#[derive(Clone, Copy, Debug)]
pub struct Gpu<'a> {
    pub driver: &'a Path,
    pub ordinal: u32,
}

/// Tokens for one or more sequences.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// The tokens of all spans, one span after another.
    pub tokens: &'a [u32],
    /// At most one for each sequence.
    pub spans: &'a [Span],
    /// How many of the best candidates to return for each row, up to [`MAX_TOP`]; 0 returns all logits.
    pub top: u32,
}

/// Consecutive tokens of one sequence.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub sequence: u32,
    /// Where the first token goes. The sequence keeps what lies before, and forgets the rest. A model with windows
    /// can go back only a little, and one with a recurrent state not at all, but any can start again at 0.
    pub position: u32,
    pub length: u32,
    /// How many tokens, counted from the span's end, want a row of output.
    pub outputs: u32,
}

/// Sequence `to` forgets what it holds, and can then go on from wherever `from` could, up to position `length`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fork {
    pub from: u32,
    pub to: u32,
    pub length: u32,
}

/// The rows that a batch asked for, end to end.
#[derive(Clone, Copy, Debug)]
pub enum Output<'a> {
    /// A row is as long as the vocabulary.
    Logits(&'a [f32]),
    /// A row has [`Batch::top`] entries (or the vocabulary's, if fewer), ordered by [`Candidate::rank`].
    Top(&'a [Candidate]),
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub token: u32,
    pub logit: f32,
}

impl Candidate {
    /// Best first, and the lower token among equals. NaN leads, so that a fault cannot hide below the top.
    pub fn rank(&self, other: &Self) -> std::cmp::Ordering {
        let by_logit = other.logit.partial_cmp(&self.logit);
        by_logit.unwrap_or_else(|| other.logit.is_nan().cmp(&self.logit.is_nan())).then(self.token.cmp(&other.token))
    }
}

/// A GPU kernel, or one side of a run-time branch on the CPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelUse {
    pub module: String,
    pub name: String,
    pub launches: u64,
}
