//! What an executor takes at once, and what it gives.

use std::ops::Range;

use kiln_abi::{Candidate, Output, Span};

use crate::select_top;

/// The most that a chunk may hold.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub tokens: usize,
    pub outputs: usize,
}

/// A part of a batch that is valid, not empty, and within the executor's capacity.
#[derive(Clone, Debug, Default)]
pub struct Chunk {
    pub tokens: Vec<u32>,
    pub spans: Vec<Span>,
    /// The indices of the tokens that want a row, ascending.
    pub outputs: Vec<u32>,
    /// The steps to run, where the output counts as one after the plan's last.
    pub steps: Range<usize>,
    /// Each token's residual stream, unless the steps start the model.
    pub stream: Vec<f32>,
}

impl Chunk {
    /// The sequence and the position of each token.
    pub fn places(&self) -> impl Iterator<Item = (u32, u32)> {
        self.spans.iter().flat_map(|span| (span.position..span.position + span.length).map(|at| (span.sequence, at)))
    }

    pub(crate) fn push(&mut self, token: u32, sequence: u32, position: u32, wanted: bool) {
        if self.spans.last().is_none_or(|span| span.sequence != sequence) {
            self.spans.push(Span { sequence, position, length: 0, outputs: 0 });
        }
        let span = self.spans.last_mut().expect("there is a span by now");
        span.length += 1;
        span.outputs += u32::from(wanted);
        self.outputs.extend(wanted.then_some(self.tokens.len() as u32));
        self.tokens.push(token);
    }
}

/// A batch's output so far.
#[derive(Debug, Default)]
pub struct Rows {
    top: usize,
    cap: Option<f32>,
    pub(crate) logits: Vec<f32>,
    candidates: Vec<Candidate>,
    pub(crate) stream: Vec<f32>,
}

impl Rows {
    pub(crate) fn start(&mut self, top: usize, cap: Option<f32>) {
        (self.top, self.cap) = (top, cap);
        self.logits.clear();
        self.candidates.clear();
        self.stream.clear();
    }

    /// How many candidates each row keeps, or 0 for all logits.
    pub fn top(&self) -> usize {
        self.top
    }

    /// Appends the row of one token from all its logits.
    pub fn push_logits(&mut self, logits: &[f32]) {
        if self.top == 0 {
            self.logits.extend_from_slice(logits);
        } else {
            self.push_candidates((0..).zip(logits).map(|(token, &logit)| Candidate { token, logit }));
        }
    }

    /// Appends the row of one token from candidates that include its best [`Rows::top`].
    pub fn push_candidates(&mut self, candidates: impl Iterator<Item = Candidate>) {
        self.candidates.extend(select_top(candidates, self.top));
    }

    /// Appends the residual stream of one token, after steps that do not end the model.
    pub fn push_stream(&mut self, stream: &[f32]) {
        self.stream.extend_from_slice(stream);
    }

    /// Appends another back end's rows.
    pub fn extend(&mut self, rows: Output) {
        match rows {
            Output::Logits(logits) => self.logits.extend_from_slice(logits),
            Output::Top(top) => self.candidates.extend_from_slice(top),
        }
    }

    pub(crate) fn finish(&mut self) -> Output<'_> {
        self.apply_cap();
        if self.top == 0 { Output::Logits(&self.logits) } else { Output::Top(&self.candidates) }
    }

    fn apply_cap(&mut self) {
        let Some(cap) = self.cap else { return };
        let logits = self.logits.iter_mut().chain(self.candidates.iter_mut().map(|candidate| &mut candidate.logit));
        logits.for_each(|logit| *logit = capped(*logit, cap));
    }
}

/// Leaves infinities as they are, so that a fault still shows.
pub(crate) fn capped(logit: f32, cap: f32) -> f32 {
    if logit.is_finite() { cap * (logit / cap).tanh() } else { logit }
}
