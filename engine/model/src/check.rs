//! Holds a back end against the reference on a seeded model. The smoke suite and the self-test are lists of these.

use fastrand::Rng;
use kiln_abi::{Backend, Batch, Candidate, Fork, Gpu, Hold, Options, Output, Result, Share, Source, Span};
use kiln_gguf::Format;

use crate::chunk::capped;
use crate::reference::Reference;
use crate::seeded::Recipe;
use crate::{Load, Plan, engine, select_top};

/// Limits on a row's error: Σ(logit − reference)² / Σreference².
pub const HALF_TOLERANCE: f64 = 2e-5;
pub const INT8_TOLERANCE: f64 = 1e-2;

/// The margin between router scores that rounding will not cross, in roots of the tolerance.
const CLEAR_CHOICE: f32 = 2.5;

/// A model, and the batches to feed it.
#[derive(Clone, Debug)]
pub struct Case {
    pub recipe: Recipe,
    /// For each batch, how many tokens it adds to each of the first sequences.
    pub batches: Vec<Vec<u32>>,
    /// How many of each span's last tokens are compared.
    pub outputs: u32,
    /// How many candidates the last batch is repeated for, which must be the best of its logits.
    pub top: u32,
    /// The room for each sequence, if more than it needs.
    pub context: Option<u32>,
    /// If routed experts are to be paged, how many of each layer's a card has room for.
    pub expert_slots: Option<u32>,
    /// How many sequences there is room for at least. A GPU gives that many rows of logits in one pass.
    pub sequences: usize,
}

/// How a back end fared.
#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    /// The worst row's; infinite where a logit is not finite or the candidates are wrong.
    pub error: f64,
    pub tolerance: f64,
}

impl Verdict {
    pub fn passed(self) -> bool {
        self.error <= self.tolerance
    }
}

impl Case {
    /// A short prompt, and two steps of decoding.
    pub fn new(recipe: Recipe) -> Self {
        Self::feeding(recipe, &[11, 1, 1])
    }

    /// One sequence, in batches of these lengths.
    pub fn feeding(recipe: Recipe, lengths: &[u32]) -> Self {
        Self {
            recipe,
            batches: lengths.iter().map(|&length| vec![length]).collect(),
            outputs: 20,
            top: 5,
            context: None,
            expert_slots: None,
            sequences: 1,
        }
    }

    /// Lengths that reach every kernel for a format: each size of GPU matmul, and decoding. The long batch has two
    /// sequences, since of a lone one only the compared tokens would go through the last network.
    pub fn thorough(recipe: Recipe) -> Self {
        Self { batches: vec![vec![65, 2], vec![3], vec![1]], ..Self::new(recipe) }
    }

    /// Options for the model that [`Recipe::generate`] gave.
    pub fn options<'a>(&self, model: &'a [u8], gpu: Option<Gpu<'a>>) -> Options<'a> {
        let sequences = self.batches.iter().map(Vec::len).fold(self.sequences, usize::max);
        let needed = (0..sequences).map(|sequence| self.position(self.batches.len(), sequence)).max();
        let context = self.context.or(needed).unwrap_or(0);
        let paged = |expert_slots| Share { holds: &[Hold::Paged; 16], expert_slots, chunk_tokens: 0 };
        let share = self.expert_slots.map_or_else(Share::default, paged);
        Options { model: Source::Memory(model), context, sequences: sequences as u32, threads: 0, gpu, share }
    }

    /// Runs the case on a back end that was opened with `options`, and on the reference.
    pub fn run(&self, backend: &mut impl Backend, options: &Options) -> Result<Verdict> {
        let gguf = engine::open(options.model)?;
        let (plan, tolerance) = (Plan::read(&gguf)?, self.tolerance(options.gpu.is_some()));
        let (rewind, cap) = (plan.rewind(), plan.logit_cap);
        let (mut reference, mut rng) = (Reference::load(gguf, plan, options)?, Rng::with_seed(self.recipe.seed));

        let (mut fed, mut found, mut worst) = (Vec::new(), Vec::new(), 0f64);
        for spans in (0..self.batches.len()).map(|step| self.spans(step)) {
            let (tokens, mut expected) = self.rehearse(&spans, &mut reference, &mut rng, tolerance);
            expected.iter_mut().for_each(|logit| *logit = cap.map_or(*logit, |cap| capped(*logit, cap)));
            found = logits(backend, &Batch { tokens: &tokens, spans: &spans, top: 0 })?;
            let errors = self.rows(&found).zip(self.rows(&expected)).map(|(found, expected)| error(found, expected));
            worst = if found.len() == expected.len() { errors.fold(worst, f64::max) } else { f64::INFINITY };
            fed.push((tokens, spans));
        }

        // The last batch again, which a model that cannot go back that far must reach from the start.
        let mut batches = fed.iter().map(|(tokens, spans)| Batch { tokens, spans, top: self.top });
        let last = batches.next_back().expect("a case has batches");
        if last.spans.iter().any(|span| span.length > rewind) {
            batches.try_for_each(|batch| backend.forward(&batch).map(drop))?;
        }
        // If that leaves a sequence idle, the first one's part is played by a fork of it.
        let mut spans = last.spans.to_vec();
        if spans.len() < options.sequences as usize {
            spans[0].sequence = options.sequences - 1;
            backend.fork(Fork { from: 0, to: spans[0].sequence, length: spans[0].position })?;
        }
        let last = Batch { spans: &spans, ..last };
        Ok(Verdict { error: if self.top_agrees(backend, &last, &found)? { worst } else { f64::INFINITY }, tolerance })
    }

    /// Random tokens for a batch, and the reference's rows for them.
    ///
    /// Rounding could flip a close choice of experts, which would spoil that row and later ones. So only tokens with
    /// clear choices are drawn, and no row has to be forgiven.
    fn rehearse(
        &self,
        spans: &[Span],
        reference: &mut Reference,
        rng: &mut Rng,
        tolerance: f64,
    ) -> (Vec<u32>, Vec<f32>) {
        let (margin, mut tokens, mut rows) = (CLEAR_CHOICE * tolerance.sqrt() as f32, Vec::new(), Vec::new());
        for &Span { sequence, position, length, outputs } in spans {
            for offset in 0..length {
                let draw = || rng.u32(..self.recipe.vocabulary as u32);
                let (token, stream) = reference.feed_clear_token((sequence, position + offset), margin, draw);
                tokens.push(token);
                if offset >= length - outputs {
                    rows.extend(reference.logits(&stream));
                }
            }
        }
        (tokens, rows)
    }

    /// How many tokens a sequence has before batch `step`.
    fn position(&self, step: usize, sequence: usize) -> u32 {
        self.batches[..step].iter().filter_map(|lengths| lengths.get(sequence)).sum()
    }

    fn spans(&self, step: usize) -> Vec<Span> {
        let span = |(sequence, &length): (usize, &u32)| Span {
            sequence: sequence as u32,
            position: self.position(step, sequence),
            length,
            outputs: self.outputs.min(length),
        };
        self.batches[step].iter().enumerate().map(span).collect()
    }

    fn rows<'a>(&self, logits: &'a [f32]) -> impl Iterator<Item = &'a [f32]> {
        logits.chunks(self.recipe.vocabulary)
    }

    /// Back ends are deterministic, so the same batch again must give exactly the best of the same logits.
    fn top_agrees(&self, backend: &mut impl Backend, batch: &Batch, logits: &[f32]) -> Result<bool> {
        let Output::Top(found) = backend.forward(batch)? else { return Ok(false) };
        let best = |row: &[f32]| {
            select_top((0..).zip(row).map(|(token, &logit)| Candidate { token, logit }), self.top as usize)
        };
        Ok(self.rows(logits).flat_map(best).eq(found.iter().copied()))
    }

    /// GPUs multiply in f16. CPUs round the activations of quantised matrices to 8 bits.
    fn tolerance(&self, on_gpu: bool) -> f64 {
        let formats = [self.recipe.format, self.recipe.wide_format, self.recipe.up_format];
        if on_gpu || formats.map(Format::block_values) == [1; 3] { HALF_TOLERANCE } else { INT8_TOLERANCE }
    }
}

fn logits(backend: &mut impl Backend, batch: &Batch) -> Result<Vec<f32>> {
    Ok(match backend.forward(batch)? {
        Output::Logits(logits) => logits.to_vec(),
        Output::Top(_) => Vec::new(),
    })
}

pub(crate) fn error(found: &[f32], expected: &[f32]) -> f64 {
    let wrong: f64 = found.iter().zip(expected).map(|(&a, &b)| f64::from(a - b).powi(2)).sum();
    let error = wrong / expected.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>();
    if error.is_nan() { f64::INFINITY } else { error }
}
