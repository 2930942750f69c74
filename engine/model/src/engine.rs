//! What every back end would otherwise repeat: opening the model, checking a batch, and cutting it into chunks.

use anyhow::{Result, ensure};
use kiln_abi::guest::Open;
use kiln_abi::{Backend, Batch, Candidate, KernelUse, MAX_TOP, Options, Output, Source, Span};
use kiln_gguf::Gguf;

use crate::{Plan, Progress, select_top};

const MAX_CONTEXT: u32 = 1 << 24;
const MAX_SEQUENCES: u32 = 1024;

/// A back end. Its errors count as the user's unless they hold a [`kiln_abi::Error`] of another kind.
pub trait Executor: Sized {
    fn load(gguf: Gguf, plan: Plan, options: &Options) -> Result<Self>;

    fn capacity(&self) -> Capacity;

    /// Runs a chunk, and appends its rows.
    fn run(&mut self, chunk: &Chunk, rows: &mut Rows) -> Result<()>;

    fn kernels(&self) -> Vec<KernelUse>;
}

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
}

impl Chunk {
    /// The sequence and the position of each token.
    pub fn places(&self) -> impl Iterator<Item = (u32, u32)> {
        self.spans.iter().flat_map(|span| (span.position..span.position + span.length).map(|at| (span.sequence, at)))
    }

    fn push(&mut self, token: u32, sequence: u32, position: u32, wanted: bool) {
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
}

impl Rows {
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

    fn apply_cap(&mut self) {
        let Some(cap) = self.cap else { return };
        let logits = self.logits.iter_mut().chain(self.candidates.iter_mut().map(|candidate| &mut candidate.logit));
        logits.for_each(|logit| *logit = capped(*logit, cap));
    }
}

pub(crate) fn open(model: Source) -> Result<Gguf> {
    match model {
        Source::File(path) => Gguf::open_without_vocabulary(path),
        Source::Memory(bytes) => Gguf::from_bytes(bytes.to_vec()),
    }
}

/// Leaves infinities as they are, so that a fault still shows.
pub(crate) fn capped(logit: f32, cap: f32) -> f32 {
    if logit.is_finite() { cap * (logit / cap).tanh() } else { logit }
}

/// An [`Executor`] as a [`Backend`], ready for [`kiln_abi::export!`].
pub struct Engine<E> {
    executor: E,
    vocabulary: usize,
    context: u32,
    progress: Vec<Progress>,
    rows: Rows,
}

impl<E: Executor> Open for Engine<E> {
    fn open(options: &Options) -> kiln_abi::Result<Self> {
        Ok(Self::load(options)?)
    }
}

impl<E: Executor> Backend for Engine<E> {
    fn forward(&mut self, batch: &Batch) -> kiln_abi::Result<Output<'_>> {
        self.validate(batch)?;
        self.run(batch)?;
        Ok(if batch.top == 0 { Output::Logits(&self.rows.logits) } else { Output::Top(&self.rows.candidates) })
    }

    fn kernels(&self) -> Vec<KernelUse> {
        self.executor.kernels()
    }
}

impl<E: Executor> Engine<E> {
    fn load(options: &Options) -> Result<Self> {
        let Options { context, sequences, .. } = *options;
        ensure!((1..=MAX_CONTEXT).contains(&context), "a context holds 1 to {MAX_CONTEXT} tokens, not {context}");
        ensure!(
            (1..=MAX_SEQUENCES).contains(&sequences),
            "there may be 1 to {MAX_SEQUENCES} sequences, not {sequences}"
        );
        let gguf = open(options.model)?;
        let plan = Plan::read(&gguf)?;
        let (vocabulary, progress) = (plan.vocabulary, vec![Progress::new(plan.rewind()); sequences as usize]);
        let rows = Rows { cap: plan.logit_cap, ..Rows::default() };
        let executor = E::load(gguf, plan, options)?;
        Ok(Self { executor, vocabulary, context, progress, rows })
    }

    fn validate(&self, batch: &Batch) -> Result<()> {
        let Self { vocabulary, context, .. } = *self;
        ensure!(batch.top <= MAX_TOP, "{} candidates were asked for, and the limit is {MAX_TOP}", batch.top);
        let spanned: usize = batch.spans.iter().map(|span| span.length as usize).sum();
        ensure!(spanned == batch.tokens.len(), "the spans cover {spanned} of {} tokens", batch.tokens.len());
        for &token in batch.tokens {
            ensure!((token as usize) < vocabulary, "token {token} is outside the vocabulary of {vocabulary}");
        }
        let mut seen = vec![false; self.progress.len()];
        for &Span { sequence, position, length, outputs } in batch.spans {
            let slot = sequence as usize;
            ensure!(slot < seen.len(), "sequence {sequence} was asked for, and there are {}", seen.len());
            ensure!(!std::mem::replace(&mut seen[slot], true), "sequence {sequence} is in the batch twice");
            let (progress, end) = (self.progress[slot], u64::from(position) + u64::from(length));
            let held = progress.length();
            ensure!(position <= held, "sequence {sequence} holds {held} tokens, and cannot go on from {position}");
            ensure!(
                progress.resume_at(position) == position,
                "this model cannot go back from {held} tokens to {position}; sequence {sequence} must start again at 0"
            );
            ensure!(end <= context.into(), "{end} tokens do not fit the context of {context}");
            ensure!(outputs <= length, "a span of {length} tokens cannot give {outputs} rows");
        }
        Ok(())
    }

    fn run(&mut self, batch: &Batch) -> Result<()> {
        self.rows.top = self.vocabulary.min(batch.top as usize);
        self.rows.logits.clear();
        self.rows.candidates.clear();
        let capacity = self.executor.capacity();
        let mut chunk = Chunk::default();
        let mut tokens = batch.tokens.iter();
        for span in batch.spans {
            for (offset, &token) in (0..span.length).zip(&mut tokens) {
                let wanted = offset >= span.length - span.outputs;
                if chunk.tokens.len() == capacity.tokens || (wanted && chunk.outputs.len() == capacity.outputs) {
                    self.executor.run(&std::mem::take(&mut chunk), &mut self.rows)?;
                }
                chunk.push(token, span.sequence, span.position + offset, wanted);
            }
        }
        if !chunk.tokens.is_empty() {
            self.executor.run(&chunk, &mut self.rows)?;
        }
        for span in batch.spans {
            self.progress[span.sequence as usize].advance(span);
        }
        self.rows.apply_cap();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kiln_gguf::Format;

    use super::*;
    use crate::Family;
    use crate::plan::WINDOW_REWIND;
    use crate::reference::Reference;
    use crate::seeded::Recipe;

    /// Feeds spans, each a position and a length, and returns the last one's last row.
    fn last_row(family: Family, spans: &[(u32, u32)]) -> kiln_abi::Result<Vec<f32>> {
        let recipe =
            Recipe { width: 8, inner: 8, heads: 1, kv_heads: 1, head_size: 8, ..Recipe::new(family, Format::F32) };
        let model = recipe.generate();
        let options = Options { model: Source::Memory(&model), context: 1000, sequences: 1, threads: 1, gpu: None };
        let mut engine = Engine::<Reference>::open(&options)?;
        for &(position, length) in spans {
            let tokens: Vec<_> = (position..position + length).map(|at| at % 300).collect();
            engine.forward(&Batch {
                tokens: &tokens,
                spans: &[Span { sequence: 0, position, length, outputs: 1 }],
                top: 0,
            })?;
        }
        Ok(engine.rows.logits)
    }

    #[test]
    fn a_recurrent_model_goes_on_or_starts_again() {
        let whole = last_row(Family::Qwen35, &[(0, 9)]).unwrap();
        assert_eq!(last_row(Family::Qwen35, &[(0, 12), (0, 4), (4, 5)]).unwrap(), whole);
        let error = last_row(Family::Qwen35, &[(0, 9), (8, 1)]).unwrap_err();
        assert!(error.to_string().contains("cannot go back from 9 tokens to 8"), "{error}");
    }

    #[test]
    fn a_window_limits_the_way_back_from_the_furthest_position() {
        let (far, whole) = (20 + WINDOW_REWIND, last_row(Family::Gemma3, &[(0, 21)]).unwrap());
        assert_eq!(last_row(Family::Gemma3, &[(0, far), (20, 1)]).unwrap(), whole);
        assert!(last_row(Family::Gemma3, &[(0, far), (20, 1), (19, 1)]).is_err());
        assert!(last_row(Family::Gemma3, &[(0, far), (0, 21), (19, 1)]).is_ok());
        assert!(last_row(Family::Llama, &[(0, far), (1, 1)]).is_ok());
    }
}
