//! A plan executed in plain f32, one token at a time. This is what every back end is held against.

use std::collections::HashMap;

use anyhow::Result;
use kiln_abi::{Candidate, KernelUse, Options};
use kiln_gguf::Gguf;

use crate::plan::{Attention, Experts, Matrix, Mlp, Norm, Rope, Step};
use crate::{Capacity, Chunk, Executor, Plan, Rows, select_top};

pub struct Reference {
    plan: Plan,
    weights: Weights,
    /// By sequence, then by step.
    caches: Vec<Vec<Cache>>,
}

/// Every matrix decoded, by its name.
struct Weights(HashMap<String, Vec<f32>>);

/// The keys and the values of each position.
type Cache = Vec<(Vec<f32>, Vec<f32>)>;

impl Executor for Reference {
    fn load(gguf: Gguf, plan: Plan, options: &Options) -> Result<Self> {
        let decoded = plan.matrices().map(|matrix| Ok((matrix.tensor.name.clone(), gguf.decode(&matrix.tensor)?)));
        let weights = Weights(decoded.collect::<Result<_>>()?);
        let caches = vec![vec![Cache::new(); plan.steps.len()]; options.sequences as usize];
        Ok(Self { plan, weights, caches })
    }

    fn capacity(&self) -> Capacity {
        Capacity { tokens: 1, outputs: 1 }
    }

    fn run(&mut self, chunk: &Chunk, rows: &mut Rows) -> Result<()> {
        let Self { plan, weights, caches } = self;
        let span = chunk.spans[0];
        let mut residual = weights.row(&plan.embedding, chunk.tokens[0] as usize).to_vec();
        for (step, cache) in plan.steps.iter().zip(&mut caches[span.sequence as usize]) {
            cache.truncate(span.position as usize);
            let change = match step {
                Step::Attention(step) => weights.attend(step, &normalize(&step.norm, &residual), cache),
                Step::FeedForward(step) => weights.mlp(&step.mlp, 0, &normalize(&step.norm, &residual)),
                Step::Experts(step) => weights.mix(step, &normalize(&step.norm, &residual)),
            };
            add_scaled(&mut residual, 1.0, &change);
        }
        if span.outputs > 0 {
            rows.push_logits(&weights.apply(&plan.output, 0, &normalize(&plan.output_norm, &residual)));
        }
        Ok(())
    }

    fn kernels(&self) -> Vec<KernelUse> {
        Vec::new()
    }
}

impl Weights {
    fn row(&self, matrix: &Matrix, row: usize) -> &[f32] {
        &self.0[&matrix.tensor.name][row * matrix.columns()..][..matrix.columns()]
    }

    /// Multiplies by matrix `index` of the stack.
    fn apply(&self, matrix: &Matrix, index: usize, input: &[f32]) -> Vec<f32> {
        let rows = self.0[&matrix.tensor.name].chunks(matrix.columns()).skip(index * matrix.rows());
        let mut output: Vec<_> = rows.take(matrix.rows()).map(|row| dot(row, input)).collect();
        add_scaled(&mut output, 1.0, matrix.bias.as_deref().unwrap_or_default());
        output
    }

    fn attend(&self, step: &Attention, input: &[f32], cache: &mut Cache) -> Vec<f32> {
        let (size, position) = (step.head_size, cache.len());
        let rotated_heads = |matrix, norm: &Option<Norm>| -> Vec<f32> {
            let normed = |head: &[f32]| norm.as_ref().map_or(head.to_vec(), |norm| normalize(norm, head));
            let heads = self.apply(matrix, 0, input);
            heads.chunks(size).flat_map(|head| rotate(&step.rope, position, normed(head))).collect()
        };
        cache.push((rotated_heads(&step.key, &step.key_norm), self.apply(&step.value, 0, input)));

        let queries = rotated_heads(&step.query, &step.query_norm);
        let mut mixed = vec![0.0; queries.len()];
        for (head, (query, mixed)) in queries.chunks(size).zip(mixed.chunks_mut(size)).enumerate() {
            let start = head / (step.heads / step.kv_heads) * size;
            let scores = cache.iter().map(|(keys, _)| dot(query, &keys[start..][..size]) / (size as f32).sqrt());
            for (share, (_, values)) in softmax(scores.collect()).into_iter().zip(cache.iter()) {
                add_scaled(mixed, share, &values[start..][..size]);
            }
        }
        self.apply(&step.output, 0, &mixed)
    }

    fn mlp(&self, mlp: &Mlp, index: usize, input: &[f32]) -> Vec<f32> {
        let pairs = self.apply(&mlp.gate, index, input).into_iter().zip(self.apply(&mlp.up, index, input));
        let inner: Vec<_> = pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
        self.apply(&mlp.down, index, &inner)
    }

    fn mix(&self, step: &Experts, input: &[f32]) -> Vec<f32> {
        let scores = (0..).zip(self.apply(&step.router, 0, input)).map(|(token, logit)| Candidate { token, logit });
        let chosen = select_top(scores, step.used);
        let mut output = vec![0.0; input.len()];
        for (expert, share) in chosen.iter().zip(softmax(chosen.iter().map(|expert| expert.logit).collect())) {
            add_scaled(&mut output, share, &self.mlp(&step.mlp, expert.token as usize, input));
        }
        output
    }
}

/// Sums in 16 lanes, which the compiler can vectorise: the self-test waits for this.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let lanes = a.iter().zip(b).fold([0.0; 16], |sums, (a, b)| std::array::from_fn(|i| sums[i] + a[i] * b[i]));
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

fn add_scaled(sum: &mut [f32], scale: f32, values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += scale * value);
}

fn normalize(norm: &Norm, values: &[f32]) -> Vec<f32> {
    let scale = (dot(values, values) / values.len() as f32 + norm.epsilon).sqrt().recip();
    values.iter().zip(&norm.weight).map(|(value, weight)| value * scale * weight).collect()
}

fn rotate(rope: &Rope, position: usize, mut head: Vec<f32>) -> Vec<f32> {
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        let (i, j) = rope.pair(pair);
        let (x, y) = (head[i] * rope.magnitude, head[j] * rope.magnitude);
        (head[i], head[j]) = (x * cos - y * sin, x * sin + y * cos);
    }
    head
}

fn softmax(scores: Vec<f32>) -> Vec<f32> {
    let highest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let powers: Vec<_> = scores.iter().map(|score| (score - highest).exp()).collect();
    let total: f32 = powers.iter().sum();
    powers.iter().map(|power| power / total).collect()
}
