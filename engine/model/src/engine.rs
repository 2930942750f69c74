//! What every back end would otherwise repeat: opening the model, checking a batch, and cutting it into chunks.

use std::ops::Range;

use anyhow::{Result, ensure};
use kiln_abi::guest::Open;
use kiln_abi::{Backend, Batch, Footprint, Fork, KernelUse, MAX_TOP, Options, Output, Source, Span, Stage};
use kiln_gguf::Gguf;

use crate::{Capacity, Chunk, Plan, Progress, Rows};

const MAX_CONTEXT: u32 = 1 << 24;
const MAX_SEQUENCES: u32 = 1024;

/// A back end. Its errors count as the user's unless they hold a [`kiln_abi::Error`] of another kind.
pub trait Executor {
    fn capacity(&self) -> Capacity;

    /// Runs a chunk, and appends its rows, or its residual stream if its steps do not end the model.
    fn run(&mut self, chunk: &Chunk, rows: &mut Rows) -> Result<()>;

    /// Copies what the steps that it holds keep of a sequence, to another that exists.
    fn fork(&mut self, fork: Fork) -> Result<()>;

    fn kernels(&self) -> Vec<KernelUse>;
}

/// A back end that holds a share of a model itself.
pub trait Load: Executor + Sized {
    /// What `load` would allocate.
    fn footprint(plan: &Plan, options: &Options) -> Result<Footprint>;

    fn load(gguf: Gguf, plan: Plan, options: &Options) -> Result<Self>;
}

pub(crate) fn open(model: Source) -> Result<Gguf> {
    match model {
        Source::File(path) => Gguf::open_without_vocabulary(path),
        Source::Memory(bytes) => Gguf::from_bytes(bytes.to_vec()),
    }
}

fn read(options: &Options) -> Result<(Gguf, Plan)> {
    let Options { context, sequences, share, .. } = *options;
    ensure!((1..=MAX_CONTEXT).contains(&context), "a context holds 1 to {MAX_CONTEXT} tokens, not {context}");
    ensure!((1..=MAX_SEQUENCES).contains(&sequences), "there may be 1 to {MAX_SEQUENCES} sequences, not {sequences}");
    let gguf = open(options.model)?;
    let plan = Plan::read(&gguf)?;
    for (index, step) in plan.held(share) {
        let owner = step.block.cache_owner().unwrap_or(index);
        ensure!(share.has(owner), "step {index} cannot be held without step {owner}, whose cache it reads");
    }
    Ok((gguf, plan))
}

/// An [`Executor`] as a [`Backend`], ready for [`kiln_abi::export!`].
pub struct Engine<E> {
    executor: E,
    outline: Outline,
    /// For each step.
    held: Vec<bool>,
    context: u32,
    progress: Vec<Progress>,
    rows: Rows,
}

/// All that an engine knows of its model.
#[derive(Clone, Copy, Debug)]
pub struct Outline {
    pub width: usize,
    pub vocabulary: usize,
    /// With the output.
    pub steps: usize,
    pub rewind: u32,
    pub logit_cap: Option<f32>,
}

impl<E: Load> Open for Engine<E> {
    fn footprint(options: &Options) -> kiln_abi::Result<Footprint> {
        Ok(E::footprint(&read(options)?.1, options)?)
    }

    fn open(options: &Options) -> kiln_abi::Result<Self> {
        let (gguf, plan) = read(options)?;
        let outline = plan.outline();
        Ok(Self::new(E::load(gguf, plan, options)?, outline, options))
    }
}

impl<E: Executor> Backend for Engine<E> {
    fn forward(&mut self, batch: &Batch) -> kiln_abi::Result<Output<'_>> {
        let steps = 0..self.outline.steps;
        self.validate(batch, &steps)?;
        self.validate_positions(batch)?;
        self.feed(batch, steps, &[])?;
        batch.spans.iter().for_each(|span| self.progress[span.sequence as usize].advance(span));
        Ok(self.rows.finish())
    }

    fn fork(&mut self, fork: Fork) -> kiln_abi::Result<()> {
        let ([from, to], count) = ([fork.from, fork.to].map(|sequence| sequence as usize), self.progress.len());
        if from == to || from.max(to) >= count {
            return Err(anyhow::anyhow!("sequence {from} cannot be forked to {to}, of {count}").into());
        }
        self.progress[to] = self.progress[from].up_to(fork.length);
        Ok(self.executor.fork(fork)?)
    }

    fn kernels(&self) -> Vec<KernelUse> {
        self.executor.kernels()
    }
}

impl<E: Executor> Stage for Engine<E> {
    fn run(&mut self, batch: &Batch, steps: Range<usize>, stream: &mut [f32]) -> kiln_abi::Result<Output<'_>> {
        self.validate(batch, &steps)?;
        self.validate_stream(batch, stream)?;
        self.feed(batch, steps.clone(), if steps.start == 0 { &[] } else { stream })?;
        if steps.end < self.outline.steps {
            stream.copy_from_slice(&self.rows.stream);
        }
        Ok(self.rows.finish())
    }
}

impl<E: Executor> Engine<E> {
    pub fn new(executor: E, outline: Outline, options: &Options) -> Self {
        let held = (0..outline.steps).map(|step| options.share.has(step)).collect();
        let progress = vec![Progress::new(outline.rewind); options.sequences as usize];
        Self { executor, outline, held, context: options.context, progress, rows: Rows::default() }
    }

    fn validate(&self, batch: &Batch, steps: &Range<usize>) -> Result<()> {
        let (vocabulary, context) = (self.outline.vocabulary, self.context);
        let held = self.held.get(steps.clone()).is_some_and(|held| !held.is_empty() && !held.contains(&false));
        ensure!(held, "steps {steps:?} were asked for, and are not all here");
        ensure!(batch.top <= MAX_TOP, "{} candidates were asked for, and the limit is {MAX_TOP}", batch.top);
        let spanned: usize = batch.spans.iter().map(|span| span.length as usize).sum();
        ensure!(spanned == batch.tokens.len(), "the spans cover {spanned} of {} tokens", batch.tokens.len());
        for &token in batch.tokens {
            ensure!((token as usize) < vocabulary, "token {token} is outside the vocabulary of {vocabulary}");
        }
        let mut seen = vec![false; self.progress.len()];
        for &Span { sequence, position, length, outputs } in batch.spans {
            let (slot, end) = (sequence as usize, u64::from(position) + u64::from(length));
            ensure!(slot < seen.len(), "sequence {sequence} was asked for, and there are {}", seen.len());
            ensure!(!std::mem::replace(&mut seen[slot], true), "sequence {sequence} is in the batch twice");
            ensure!(end <= context.into(), "{end} tokens do not fit the context of {context}");
            ensure!(outputs <= length, "a span of {length} tokens cannot give {outputs} rows");
        }
        Ok(())
    }

    fn validate_positions(&self, batch: &Batch) -> Result<()> {
        for &Span { sequence, position, .. } in batch.spans {
            let progress = self.progress[sequence as usize];
            let held = progress.length();
            ensure!(position <= held, "sequence {sequence} holds {held} tokens, and cannot go on from {position}");
            ensure!(
                progress.resume_at(position) == position,
                "this model cannot go back from {held} tokens to {position}; sequence {sequence} must start again at 0"
            );
        }
        Ok(())
    }

    fn validate_stream(&self, batch: &Batch, stream: &[f32]) -> Result<()> {
        let (floats, needed) = (stream.len(), batch.tokens.len() * self.outline.width);
        ensure!(floats == needed, "the stream has {floats} values, and the batch needs {needed}");
        Ok(())
    }

    fn feed(&mut self, batch: &Batch, steps: Range<usize>, stream: &[f32]) -> Result<()> {
        let Outline { width, vocabulary, logit_cap, .. } = self.outline;
        self.rows.start(vocabulary.min(batch.top as usize), logit_cap);
        let (capacity, predicts) = (self.executor.capacity(), steps.end == self.outline.steps);
        let empty = || Chunk { steps: steps.clone(), ..Chunk::default() };
        let (mut chunk, mut tokens, mut stream) = (empty(), batch.tokens.iter(), stream.chunks(width));
        for span in batch.spans {
            for (offset, &token) in (0..span.length).zip(&mut tokens) {
                let wanted = predicts && offset >= span.length - span.outputs;
                if chunk.tokens.len() == capacity.tokens || (wanted && chunk.outputs.len() == capacity.outputs) {
                    self.executor.run(&std::mem::replace(&mut chunk, empty()), &mut self.rows)?;
                }
                chunk.push(token, span.sequence, span.position + offset, wanted);
                chunk.stream.extend_from_slice(stream.next().unwrap_or_default());
            }
        }
        if chunk.tokens.is_empty() { Ok(()) } else { self.executor.run(&chunk, &mut self.rows) }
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
        let options = Options {
            model: Source::Memory(&model),
            context: 1000,
            sequences: 1,
            threads: 1,
            gpu: None,
            share: Default::default(),
        };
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
