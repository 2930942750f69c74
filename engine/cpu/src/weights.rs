//! The model's matrices, read from the file straight into strips.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use kiln_gguf::Gguf;
use kiln_model::plan::Matrix;

use crate::Threads;
use crate::kernels::{Bytes, Dots, LANES};
use crate::pages::Pages;

/// The rows that one read fetches: few enough to stay in the cache until they are interleaved.
const ROWS_A_READ: usize = 2 * LANES;

pub struct Weights {
    pub dots: Dots,
    strips: Pages<Bytes>,
    /// Where each matrix's strips are, by its name.
    places: HashMap<String, Range<usize>>,
}

/// A matrix with its strips.
#[derive(Clone, Copy)]
pub struct Loaded<'a> {
    pub matrix: &'a Matrix,
    strips: &'a [Bytes],
}

/// The strips of each matrix in a stack. The last is filled up with rows of zeros.
pub fn strip_count(matrix: &Matrix) -> usize {
    matrix.rows().div_ceil(LANES)
}

impl Weights {
    /// The tables are not among `held`, since each token reads its one row from the file.
    pub fn load<'a>(
        gguf: &Gguf,
        held: impl Iterator<Item = &'a Matrix>,
        dots: Dots,
        threads: &mut Threads,
    ) -> Result<Self> {
        let length = |matrix: &Matrix| strip_count(matrix) * matrix.tensor.row_bytes();
        let (mut places, mut total) = (HashMap::new(), 0);
        let mut matrices = Vec::new();
        for matrix in held {
            places.entry(matrix.tensor.name.clone()).or_insert_with(|| {
                let start = total;
                total += matrix.stack() * length(matrix);
                matrices.push(matrix);
                start..total
            });
        }

        let mut strips = Pages::new(total, "the model's weights")?.huge();
        let mut rest = &mut strips[..];
        let stacked = matrices.into_iter().flat_map(|matrix| (0..matrix.stack()).map(move |index| (matrix, index)));
        let reads = stacked.flat_map(|(matrix, index)| {
            let strips = rest.split_off_mut(..length(matrix)).expect("there is room for every matrix");
            let pieces = strips.chunks_mut(ROWS_A_READ / LANES * matrix.tensor.row_bytes());
            (0..).step_by(ROWS_A_READ).zip(pieces).map(move |(row, piece)| (matrix, index, row, piece))
        });
        threads.try_for_each(reads, |&mut (matrix, index, row, ref mut strips), scratch| {
            let row_bytes = matrix.tensor.row_bytes();
            scratch.bytes.resize(ROWS_A_READ.min(matrix.rows() - row) * row_bytes, 0);
            gguf.read_rows(&matrix.tensor, index * matrix.rows() + row, &mut scratch.bytes)?;
            for (rows, strip) in scratch.bytes.chunks(LANES * row_bytes).zip(strips.chunks_mut(row_bytes)) {
                (dots.kernels(matrix.format()).interleave)(rows, strip);
            }
            Ok(())
        })?;
        Ok(Self { dots, strips, places })
    }

    pub fn get<'a>(&'a self, matrix: &'a Matrix) -> Loaded<'a> {
        let strips = &self.strips[self.places[&matrix.tensor.name].clone()];
        Loaded { matrix, strips }
    }
}

impl Loaded<'_> {
    /// Strip `strip` of matrix `index` of the stack.
    pub fn strip(&self, index: usize, strip: usize) -> &[Bytes] {
        let length = self.matrix.tensor.row_bytes();
        &self.strips[(index * strip_count(self.matrix) + strip) * length..][..length]
    }
}
