//! A plan executed in plain f32, one token at a time. This is what every back end is held against.

mod attention;
mod delta_net;
mod math;
mod network;

use std::collections::HashMap;

use anyhow::Result;
use kiln_abi::{KernelUse, Options};
use kiln_gguf::Gguf;

use crate::plan::{Block, Matrix, Post};
use crate::{Capacity, Chunk, Executor, Plan, Rows};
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

impl Executor for Reference {
    fn load(gguf: Gguf, plan: Plan, options: &Options) -> Result<Self> {
        let decode = |matrix: &Matrix| Ok((matrix.tensor.name.clone(), gguf.decode(&matrix.tensor)?));
        let weights = Weights(plan.tables().chain(plan.matrices()).map(decode).collect::<Result<_>>()?);
        let memories = vec![vec![Memory::default(); plan.steps.len()]; options.sequences as usize];
        Ok(Self { plan, weights, memories })
    }

    fn capacity(&self) -> Capacity {
        Capacity { tokens: 1, outputs: 1 }
    }

    fn run(&mut self, chunk: &Chunk, rows: &mut Rows) -> Result<()> {
        let Self { plan, weights, memories } = self;
        let (span, token) = (chunk.spans[0], chunk.tokens[0] as usize);
        let (memories, position) = (&mut memories[span.sequence as usize], span.position as usize);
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
                Block::Experts(block) => weights.mix(block, &stream),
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
        if span.outputs > 0 {
            rows.push_logits(&weights.apply(&plan.output, &normalize(&plan.output_norm, &stream)));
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
