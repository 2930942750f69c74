//! Matrices and vectors on the card.

use std::ops::Range;

use anyhow::Result;
use kiln_gguf::{Format, Tensor};
use kiln_model::plan::{self, MAX_HEAD_SIZE, Matrix};

use super::Placer;
use crate::driver::Address;
use crate::upload::{Destination, Job, Rows};

pub const TILE_ROWS: usize = 16;
pub const TILE_COLUMNS: usize = 256;

/// As the kernels take it. The default is no norm.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Norm {
    weight: Address,
    inverse_width: f32,
    epsilon: f32,
}

/// Matrices that share an input, and whose outputs follow each other, each padded to whole tiles.
#[derive(Clone)]
pub struct Weights {
    pub segments: Vec<Segment>,
    /// The first row of each matrix.
    pub starts: Vec<usize>,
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
    /// Of those tiles.
    pub bytes: usize,
    pub first_row: usize,
}

/// A matrix that stays in its file, and room for the rows of one chunk's tokens.
pub struct Table {
    pub tensor: Tensor,
    /// As the file has them.
    pub staged: Address,
    pub rows: Weights,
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

/// Rows of a matrix, or of each in a stack, and the rows of tiles that they get. What they leave is zero.
pub(super) struct Band<'a> {
    /// One matrix, or a gate and the up matrix that shares its tiles.
    matrices: Vec<&'a Matrix>,
    rows: Range<usize>,
    row_tiles: usize,
}

impl<'a> From<&'a Matrix> for Band<'a> {
    fn from(matrix: &'a Matrix) -> Self {
        Self { matrices: vec![matrix], rows: 0..matrix.rows(), row_tiles: matrix.rows().div_ceil(TILE_ROWS) }
    }
}

impl<'a> Band<'a> {
    /// Padded, so that its output is a whole row of input for the next matrix.
    pub fn feeding(matrix: &'a Matrix, rows: Range<usize>) -> Self {
        Self { matrices: vec![matrix], row_tiles: rows.len().next_multiple_of(TILE_COLUMNS) / TILE_ROWS, rows }
    }

    pub fn gated(gate: &'a Matrix, up: &'a Matrix) -> Self {
        Self { matrices: vec![gate, up], rows: 0..gate.rows(), row_tiles: gate.rows().div_ceil(TILE_ROWS / 2) }
    }

    fn format(&self) -> Format {
        let format = self.matrices[0].format();
        if format.block_values() == 1 { Format::F16 } else { format }
    }

    /// Its rows in matrix `index` of the stack, counted through the whole tensor.
    fn rows_in(&self, index: usize) -> Range<usize> {
        let skipped = index * self.matrices[0].rows();
        skipped + self.rows.start..skipped + self.rows.end
    }

    /// For each row of its tiles.
    fn bias(&self, index: usize) -> impl Iterator<Item = f32> {
        let (rows, run) = (self.rows_in(index), TILE_ROWS / self.matrices.len());
        (0..self.row_tiles * TILE_ROWS).map(move |at| {
            let (matrix, row) = (self.matrices[at % TILE_ROWS / run], at / TILE_ROWS * run + at % run);
            matrix.bias.as_ref().and_then(|bias| bias[rows.clone()].get(row).copied()).unwrap_or(0.0)
        })
    }
}

impl Placer<'_> {
    pub(super) fn weights<'m>(&mut self, bands: impl IntoIterator<Item = impl Into<Band<'m>>>) -> Result<Weights> {
        let bands: Vec<Band> = bands.into_iter().map(Into::into).collect();
        let starts = bands.iter().scan(0, |row, band| Some(std::mem::replace(row, *row + band.row_tiles * TILE_ROWS)));
        let mut weights = Weights {
            segments: Vec::new(),
            starts: starts.collect(),
            columns: bands[0].matrices[0].columns(),
            gated: bands[0].matrices.len() == 2,
            heads: 1,
        };
        for run in bands.chunk_by(|a, b| a.format() == b.format()) {
            weights.segments.push(self.segment(run, weights.rows())?);
        }
        Ok(weights)
    }

    fn segment(&mut self, bands: &[Band], first_row: usize) -> Result<Segment> {
        let (first, format) = (bands[0].matrices[0], bands[0].format());
        let row_tiles: usize = bands.iter().map(|band| band.row_tiles).sum();
        let band_bytes = self.band_bytes(first)?;
        let tiles = self.arena.reserve(&first.tensor.name, first.stack() * row_tiles * band_bytes);

        let in_order = || (0..first.stack()).flat_map(|index| bands.iter().map(move |band| (index, band)));
        let mut to = tiles;
        for (index, band) in in_order() {
            let tensors = band.matrices.iter().map(|matrix| matrix.tensor.clone()).collect();
            self.jobs.push(Job::Rows(Rows {
                tensors,
                rows: band.rows_in(index),
                to,
                band_bytes,
                memory: Destination::Zeroed,
            }));
            to += (band.row_tiles * band_bytes) as Address;
        }

        let mut bias = 0;
        if bands.iter().flat_map(|band| &band.matrices).any(|matrix| matrix.bias.is_some()) {
            bias = self.vector("bias", in_order().flat_map(|(index, band)| band.bias(index)).collect());
        }
        Ok(Segment { format, tiles, bias, row_tiles, bytes: row_tiles * band_bytes, first_row })
    }

    pub(super) fn table(&mut self, matrix: &Matrix) -> Result<Table> {
        let (tensor, row_tiles) = (matrix.tensor.clone(), self.chunk_tokens.div_ceil(TILE_ROWS));
        let (format, bytes) = (Band::from(matrix).format(), row_tiles * self.band_bytes(matrix)?);
        let tiles = self.arena.reserve(&tensor.name, bytes);
        let segments = vec![Segment { format, tiles, bias: 0, row_tiles, bytes, first_row: 0 }];
        let rows = Weights { segments, starts: vec![0], columns: matrix.columns(), gated: false, heads: 1 };
        Ok(Table { staged: self.arena.reserve("staged", self.chunk_tokens * tensor.row_bytes()), tensor, rows })
    }

    /// The bytes of a row of tiles.
    fn band_bytes(&self, matrix: &Matrix) -> Result<usize> {
        let tile_bytes = self.kernels.constant(&format!("tile_bytes_{}", Band::from(matrix).format()))?;
        Ok(matrix.columns().div_ceil(TILE_COLUMNS) * tile_bytes)
    }

    pub(super) fn norm(&mut self, norm: &plan::Norm) -> Norm {
        if let Some((_, placed)) = self.norms.iter().find(|(known, _)| known == norm) {
            return *placed;
        }
        // Kernels read as far as the padding of a row, or of a head.
        let weight = self.vector("norm", padded(norm.weight.clone(), TILE_COLUMNS.max(MAX_HEAD_SIZE)));
        let placed = Norm { weight, inverse_width: 1.0 / norm.weight.len() as f32, epsilon: norm.epsilon };
        self.norms.push((norm.clone(), placed));
        placed
    }

    pub(super) fn optional_norm(&mut self, norm: Option<&plan::Norm>) -> Norm {
        norm.map(|norm| self.norm(norm)).unwrap_or_default()
    }

    /// A norm that changes nothing, for floats that go into a matrix as they are.
    pub(super) fn identity(&mut self, width: usize) -> Norm {
        Norm { inverse_width: 0.0, ..self.norm(&plan::Norm { weight: vec![1.0; width], epsilon: 1.0 }) }
    }

    pub(super) fn vector(&mut self, name: &str, values: Vec<f32>) -> Address {
        let to = self.arena.reserve(name, size_of_val(values.as_slice()));
        self.jobs.push(Job::Vector { values, to });
        to
    }

    pub(super) fn optional_vector(&mut self, name: &str, values: Option<&Vec<f32>>) -> Address {
        values.map_or(0, |values| self.vector(name, values.clone()))
    }
}

pub(super) fn padded(mut values: Vec<f32>, multiple: usize) -> Vec<f32> {
    values.resize(values.len().next_multiple_of(multiple), 0.0);
    values
}
