//! A plan executed in plain f32, one token at a time. This is what every back end is held against.

mod attention;
mod delta_net;
mod math;
mod network;

use std::collections::HashMap;

use anyhow::{Result, ensure};
use kiln_abi::{Footprint, Fork, KernelUse, Options};
use kiln_gguf::Gguf;

use crate::plan::{Block, Matrix, Post};
use crate::{Capacity, Chunk, Executor, Load, Plan, Rows};
use math::{add_scaled, dot, normalize, scaled};

pub struct Reference {
    plan: Plan,
    weights: Weights,
    /// By sequence, then by step.
    memories: Vec<Vec<Memory>>,
}

/// Every matrix decoded, by its name.
struct Weights(HashMap<String, Vec<f32>>);

/// What a step keeps of a sequence.
#[derive(Clone, Default)]
struct Memory {
    /// Of each position. A delta net keeps its channels as keys.
    keys: Vec<Vec<f32>>,
    values: Vec<Vec<f32>>,
    state: Vec<f32>,
}

impl Load for Reference {
    /// It has no bound on its caches, which grow as they are used.
    fn footprint(plan: &Plan, _: &Options) -> Result<Footprint> {
        let values: usize = plan.tables().chain(plan.matrices()).map(|matrix| matrix.weights()).sum();
        Ok(Footprint { weights: (values * size_of::<f32>()) as u64, ..Footprint::default() })
    }

    fn load(gguf: Gguf, plan: Plan, options: &Options) -> Result<Self> {
        let decode = |matrix: &Matrix| Ok((matrix.tensor.name.clone(), gguf.decode(&matrix.tensor)?));
        let weights = Weights(plan.tables().chain(plan.matrices()).map(decode).collect::<Result<_>>()?);
        let memories = vec![vec![Memory::default(); plan.steps.len()]; options.sequences as usize];
        Ok(Self { plan, weights, memories })
    }
}

impl Executor for Reference {
    fn capacity(&self) -> Capacity {
        Capacity { tokens: 1, outputs: 1 }
    }

    fn run(&mut self, chunk: &Chunk, rows: &mut Rows) -> Result<()> {
        ensure!(chunk.steps == (0..self.plan.steps.len() + 1), "the reference runs only whole models");
        let span = chunk.spans[0];
        let (stream, _) = self.feed(span.sequence, span.position, chunk.tokens[0]);
        if span.outputs > 0 {
            rows.push_logits(&self.logits(&stream));
        }
        Ok(())
    }

    fn fork(&mut self, Fork { from, to, .. }: Fork) -> Result<()> {
        self.memories[to as usize] = self.memories[from as usize].clone();
        Ok(())
    }

    fn kernels(&self) -> Vec<KernelUse> {
        Vec::new()
    }
}

impl Reference {
    /// Feeds a token from `draw` for which no choice of experts is closer than `margin`, and returns it with its final
    /// residual stream. Each token that is turned down lowers the margin a little, so that one is found.
    pub(crate) fn feed_clear_token(
        &mut self,
        (sequence, position): (u32, u32),
        mut margin: f32,
        mut draw: impl FnMut() -> u32,
    ) -> (u32, Vec<f32>) {
        let states: Vec<_> = self.memories[sequence as usize].iter().map(|memory| memory.state.clone()).collect();
        loop {
            let token = draw();
            let (stream, closest) = self.feed(sequence, position, token);
            if closest >= margin || margin < f32::EPSILON {
                return (token, stream);
            }
            margin *= 0.95;
            self.memories[sequence as usize]
                .iter_mut()
                .zip(&states)
                .for_each(|(memory, state)| memory.state.clone_from(state));
        }
    }

    /// Before any cap.
    pub(crate) fn logits(&self, stream: &[f32]) -> Vec<f32> {
        self.weights.apply(&self.plan.output, &normalize(&self.plan.output_norm, stream))
    }

    /// The token's final residual stream, and the margin of its closest choice of experts.
    fn feed(&mut self, sequence: u32, position: u32, token: u32) -> (Vec<f32>, f32) {
        let Self { plan, weights, memories } = self;
        let (memories, token, position) = (&mut memories[sequence as usize], token as usize, position as usize);
        let mut margin = f32::INFINITY;
        let mut stream = scaled(plan.embedding_scale, weights.row(&plan.embedding, token));
        let layer_inputs = plan.layer_inputs.as_ref().map(|inputs| weights.layer_inputs(inputs, token, &stream));
        for (index, step) in plan.steps.iter().enumerate() {
            let memory = &mut memories[index];
            memory.keys.truncate(position);
            memory.values.truncate(position);
            let result = match &step.block {
                Block::Attention(block) => weights.attend(block, &stream, position, &mut memories[..=index]),
                Block::LatentAttention(block) => weights.attend_latently(block, &stream, memory),
                Block::DeltaNet(block) => weights.recur(block, &stream, memory),
                Block::FeedForward(block) => weights.mlp(&block.mlp, 0, &normalize(&block.norm, &stream)),
                Block::Experts(block) => weights.mix(block, &stream, &mut margin),
                Block::LayerInput(block) => weights.layer_input(block, &stream, layer_inputs.as_deref().unwrap_or(&[])),
            };
            match &step.post {
                None => add_scaled(&mut stream, 1.0, &result),
                Some(Post { norm, scale }) => {
                    add_scaled(&mut stream, 1.0, &normalize(norm, &result));
                    stream = scaled(*scale, &stream);
                }
            }
        }
        (stream, margin)
    }
}

impl Weights {
    fn row(&self, matrix: &Matrix, row: usize) -> &[f32] {
        &self.0[&matrix.tensor.name][row * matrix.columns()..][..matrix.columns()]
    }

    fn apply(&self, matrix: &Matrix, input: &[f32]) -> Vec<f32> {
        self.apply_one_of(matrix, 0, input)
    }

    fn apply_one_of(&self, stack: &Matrix, index: usize, input: &[f32]) -> Vec<f32> {
        let first = index * stack.rows();
        let rows = self.0[&stack.tensor.name].chunks(stack.columns()).skip(first);
        let mut output: Vec<_> = rows.take(stack.rows()).map(|row| dot(row, input)).collect();
        add_scaled(&mut output, 1.0, stack.bias.as_ref().map_or(&[], |bias| &bias[first..]));
        output
    }
}
