//! A plan as it lies on the card: matrices in tiles (see `kernels/cuda/weights/tile.cuh`), vectors and caches.

use anyhow::{Result, bail};
use kiln_abi::Options;
use kiln_gguf::Format;
use kiln_model::Plan;
use kiln_model::plan::{self, Matrix, Pairing};

use crate::arena::Arena;
use crate::driver::Address;
use crate::kernels::Kernels;
use crate::upload::{Job, Rows};

pub const TILE_ROWS: usize = 16;
pub const TILE_COLUMNS: usize = 256;
const PAGE_POSITIONS: usize = 16;
/// Attention reads this many pages at a time.
const PAGES_PER_STAGE: usize = 4;

pub struct Model {
    pub vocabulary: usize,
    pub embedding: Weights,
    pub steps: Vec<Step>,
    pub output_norm: Norm,
    pub output: Weights,
}

pub enum Step {
    Attention(Attention),
    Mlp(Mlp),
}

pub struct Attention {
    pub norm: Norm,
    /// Queries, keys and values.
    pub inputs: Weights,
    pub output: Weights,
    pub cache: Address,
    pub pages: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// The head size of the kernels that serve it.
    pub padded_size: usize,
    pub query_norm: Norm,
    pub key_norm: Norm,
    pub frequencies: Address,
    pub rotated_pairs: usize,
    pub pair_gap: usize,
    pub magnitude: f32,
}

/// A feed-forward network, or a mixture of them.
pub struct Mlp {
    pub norm: Norm,
    pub router: Option<Router>,
    /// Gate and up: in the same tiles if they have one format, and else one after the other.
    pub inputs: Weights,
    pub down: Weights,
}

pub struct Router {
    pub weights: Weights,
    pub experts: usize,
    pub used: usize,
}

impl Mlp {
    /// How many networks each token goes through.
    pub fn used(&self) -> usize {
        self.router.as_ref().map_or(1, |router| router.used)
    }
}

/// How a gate and its up value combine.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Activation([f32; 4]);

impl Activation {
    pub const SILU: Self = Self([1.0, 0.0, f32::INFINITY, 0.0]);
}

/// As the kernels take it. The default is no norm.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Norm {
    weight: Address,
    inverse_width: f32,
    epsilon: f32,
}

/// Matrices that share an input, and whose outputs follow each other, each padded to whole tiles.
#[derive(Clone)]
pub struct Weights {
    pub segments: Vec<Segment>,
    pub columns: usize,
    /// Whether each tile has eight rows of a gate above the same eight of its up matrix.
    pub gated: bool,
    /// More than 1 in a stack that has a matrix for each attention head, each with its own input and output.
    pub heads: usize,
}

/// Rows of one format, which one launch serves.
#[derive(Clone)]
pub struct Segment {
    /// As it lies on the card, where all floats are F16.
    pub format: Format,
    pub tiles: Address,
    pub bias: Address,
    /// Of each matrix in a stack.
    pub row_tiles: usize,
    pub first_row: usize,
}

impl Weights {
    pub fn rows(&self) -> usize {
        self.segments.iter().map(|segment| segment.row_tiles * TILE_ROWS).sum()
    }

    pub fn column_tiles(&self) -> usize {
        self.columns.div_ceil(TILE_COLUMNS)
    }

    /// The length of a row of its input.
    pub fn stride(&self) -> usize {
        self.column_tiles() * TILE_COLUMNS
    }
}

impl Model {
    /// Reserves room for the model, and returns the jobs that will fill it.
    pub fn place(plan: &Plan, options: &Options, kernels: &Kernels, arena: &mut Arena) -> Result<(Self, Vec<Job>)> {
        if !kiln_model::Family::ALL[..4].contains(&plan.family) {
            bail!("CUDA variants cannot run the family {} yet", plan.family);
        }
        let mut placer = Placer { options, kernels, arena, jobs: Vec::new() };
        let embedding = placer.weights(&[&plan.embedding])?;
        let model = Self {
            vocabulary: plan.vocabulary,
            steps: plan.steps.iter().map(|step| placer.step(step)).collect::<Result<_>>()?,
            output_norm: placer.norm(&plan.output_norm),
            output: if plan.is_tied() { embedding.clone() } else { placer.weights(&[&plan.output])? },
            embedding,
        };
        Ok((model, placer.jobs))
    }

    /// Each matrix, whether its input is floats, and how many rows of input one token has for it.
    pub fn products(&self) -> impl Iterator<Item = (&Weights, bool, usize)> {
        let attention = self.attentions().flat_map(|step| [(&step.inputs, true, 1), (&step.output, false, 1)]);
        let mlps = self.mlps().flat_map(|mlp| [(&mlp.inputs, true, 1), (&mlp.down, false, mlp.used())]);
        attention.chain(mlps).chain([(&self.output, true, 1)])
    }

    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.steps.iter().filter_map(|step| if let Step::Attention(step) = step { Some(step) } else { None })
    }

    pub fn mlps(&self) -> impl Iterator<Item = &Mlp> {
        self.steps.iter().filter_map(|step| if let Step::Mlp(step) = step { Some(step) } else { None })
    }
}

struct Placer<'a> {
    options: &'a Options<'a>,
    kernels: &'a Kernels,
    arena: &'a mut Arena,
    jobs: Vec<Job>,
}

impl Placer<'_> {
    fn step(&mut self, step: &plan::Step) -> Result<Step> {
        Ok(match &step.block {
            plan::Block::Attention(step) => Step::Attention(self.attention(step)?),
            plan::Block::FeedForward(step) => Step::Mlp(self.mlp(&step.norm, None, &step.mlp)?),
            plan::Block::Experts(step) => {
                let weights = self.weights(&[&step.router.scores])?;
                let router = Router { weights, experts: step.router.scores.rows(), used: step.router.used };
                Step::Mlp(self.mlp(&step.norm, Some(router), &step.mlp)?)
            }
            _ => bail!("CUDA variants cannot run this model yet"),
        })
    }

    fn attention(&mut self, step: &plan::Attention) -> Result<Attention> {
        let plan::Attention { heads, kv_heads, head_size, ref rope, .. } = *step;
        let own = step.own_keys().expect("the families that run have their own");
        let padded_size = head_size.next_power_of_two().max(64);
        let pages = (self.options.context as usize).div_ceil(PAGE_POSITIONS).next_multiple_of(PAGES_PER_STAGE);
        let page_bytes = 2 * PAGE_POSITIONS * padded_size * size_of::<u16>();
        let mut head_norm = |norm: &Option<plan::Norm>| norm.as_ref().map(|norm| self.norm(norm)).unwrap_or_default();
        Ok(Attention {
            query_norm: head_norm(&step.query_norm),
            key_norm: head_norm(&own.key_norm),
            norm: self.norm(&step.norm),
            inputs: self.weights(&[&step.query, &own.key, &own.value])?,
            output: self.weights(&[&step.output])?,
            cache: self.arena.reserve("cache", self.options.sequences as usize * kv_heads * pages * page_bytes),
            frequencies: self.vector("frequencies", rope.frequencies.clone()),
            rotated_pairs: rope.frequencies.len(),
            pair_gap: if rope.pairing == Pairing::Adjacent { 1 } else { rope.frequencies.len() },
            magnitude: rope.magnitude,
            pages,
            heads,
            kv_heads,
            head_size,
            padded_size,
        })
    }

    fn mlp(&mut self, norm: &plan::Norm, router: Option<Router>, mlp: &plan::Mlp) -> Result<Mlp> {
        let inputs = if mlp.gate.format() == mlp.up.format() {
            let segments = vec![self.segment(&[&mlp.gate], Some(&mlp.up), 0)?];
            Weights { segments, columns: mlp.gate.columns(), gated: true, heads: 1 }
        } else {
            self.weights(&[&mlp.gate, &mlp.up])?
        };
        Ok(Mlp { norm: self.norm(norm), router, inputs, down: self.weights(&[&mlp.down])? })
    }

    fn weights(&mut self, matrices: &[&Matrix]) -> Result<Weights> {
        let mut weights = Weights { segments: Vec::new(), columns: matrices[0].columns(), gated: false, heads: 1 };
        for run in matrices.chunk_by(|a, b| a.format() == b.format()) {
            weights.segments.push(self.segment(run, None, weights.rows())?);
        }
        Ok(weights)
    }

    /// `matrices` one after another; or one of them, with `lower` in the lower half of each tile.
    fn segment(&mut self, matrices: &[&Matrix], lower: Option<&Matrix>, first_row: usize) -> Result<Segment> {
        let first = matrices[0];
        let rows_per_tile = if lower.is_some() { TILE_ROWS / 2 } else { TILE_ROWS };
        let row_tiles: usize = matrices.iter().map(|matrix| matrix.rows().div_ceil(rows_per_tile)).sum();
        let tile_bytes = self.kernels.get(&format!("pack_{}", first.format()))?.shape.rows as usize;
        let band_bytes = first.columns().div_ceil(TILE_COLUMNS) * tile_bytes;
        let tiles = self.arena.reserve(&first.tensor.name, first.stack() * row_tiles * band_bytes);

        let mut to = tiles;
        for (index, matrix) in (0..first.stack()).flat_map(|index| matrices.iter().map(move |matrix| (index, matrix))) {
            let tensors = [Some(*matrix), lower].into_iter().flatten().map(|matrix| matrix.tensor.clone()).collect();
            let rows = index * matrix.rows()..(index + 1) * matrix.rows();
            self.jobs.push(Job::Rows(Rows { tensors, rows, to, band_bytes }));
            to += (matrix.rows().div_ceil(rows_per_tile) * band_bytes) as Address;
        }

        let mut bias = 0;
        if matrices.iter().any(|matrix| matrix.bias.is_some()) {
            let of = |matrix: &&Matrix| padded(matrix.bias.clone().unwrap_or(vec![0.0; matrix.rows()]), TILE_ROWS);
            bias = self.vector("bias", matrices.iter().flat_map(of).collect());
        }
        let format = if first.format().block_values() == 1 { Format::F16 } else { first.format() };
        Ok(Segment { format, tiles, bias, row_tiles, first_row })
    }

    fn norm(&mut self, norm: &plan::Norm) -> Norm {
        let weight = self.vector("norm", padded(norm.weight.clone(), TILE_COLUMNS));
        Norm { weight, inverse_width: 1.0 / norm.weight.len() as f32, epsilon: norm.epsilon }
    }

    fn vector(&mut self, name: &str, values: Vec<f32>) -> Address {
        let to = self.arena.reserve(name, size_of_val(values.as_slice()));
        self.jobs.push(Job::Vector { values, to });
        to
    }
}

fn padded(mut values: Vec<f32>, multiple: usize) -> Vec<f32> {
    values.resize(values.len().next_multiple_of(multiple), 0.0);
    values
}
