//! Where a sequence can go on from, in a model that does not keep all its past.

use kiln_abi::Span;

/// How far one sequence has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    rewind: u32,
    length: u32,
    /// Since it last started at 0.
    furthest: u32,
}

impl Progress {
    /// `rewind` is the model's [`Plan::rewind`](crate::Plan::rewind).
    pub fn new(rewind: u32) -> Self {
        Self { rewind, length: 0, furthest: 0 }
    }

    pub fn length(self) -> u32 {
        self.length
    }

    /// Where to go on from, so as to keep the first `wanted` tokens: there if that is possible, and else at 0.
    pub fn resume_at(self, wanted: u32) -> u32 {
        if wanted <= self.length && self.furthest - wanted <= self.rewind { wanted } else { 0 }
    }

    /// That of a [fork](kiln_abi::Fork) of this length.
    pub fn up_to(self, length: u32) -> Self {
        Self { length: self.length.min(length), ..self }
    }

    pub fn advance(&mut self, span: &Span) {
        self.length = span.position + span.length;
        self.furthest = if span.position == 0 { self.length } else { self.furthest.max(self.length) };
    }
}
