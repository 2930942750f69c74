//! The GGUF file format: metadata, tensors, and the formats that tensors are stored in.
//!
//! Tensor data is fetched by positioned reads and never mapped, so a file that shrinks while in use gives an error
//! and not a signal, and repacked weights are not resident twice.

mod format;
mod header;
mod value;
mod writer;

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, ErrorKind};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

pub use format::{Format, codebook};
pub use value::{FromValue, Strings, Value};
pub use writer::Writer;

/// An open GGUF, whose header has been read and checked.
pub struct Gguf {
    metadata: HashMap<String, Value>,
    tensors: HashMap<String, Tensor>,
    data: Data,
}

enum Data {
    File(File),
    Memory(Vec<u8>),
}

/// Where a tensor lies in its file. All of it is known to be there, in whole blocks.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    pub format: Format,
    /// Innermost first, and padded with ones: columns, rows, then stacked matrices.
    pub shape: [usize; 4],
    offset: u64,
    /// In a selection that is not one stretch: how many rows lie together, and how far it is to the next such run.
    runs: Option<(usize, usize)>,
}

impl Tensor {
    pub fn row_bytes(&self) -> usize {
        self.format.bytes_for(self.shape[0])
    }

    pub fn bytes(&self) -> usize {
        self.format.bytes_for(self.shape.iter().product())
    }

    /// A tensor of its own, made of the rows `kept` of every `period`. This takes fused matrices apart.
    pub fn select(&self, kept: Range<usize>, period: usize) -> Self {
        let [columns, rows, stack, last] = self.shape;
        assert!(self.runs.is_none() && kept.end <= period && rows.is_multiple_of(period), "rows of {}", self.name);
        Self {
            name: format!("{}[{kept:?} of {period}]", self.name),
            shape: [columns, rows / period * kept.len(), stack, last],
            offset: self.offset + (kept.start * self.row_bytes()) as u64,
            runs: (period < rows * stack * last).then_some((kept.len(), period)),
            ..*self
        }
    }
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            // Asked before opening, which would block on a pipe.
            let about = std::fs::metadata(path)?;
            ensure!(about.is_file(), "it is not a regular file");
            let file = File::open(path)?;
            let (metadata, tensors) = header::read(BufReader::with_capacity(1 << 16, &file), about.len())?;
            Ok(Self { metadata, tensors, data: Data::File(file) })
        };
        open().with_context(|| format!("cannot load {}", path.display()))
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        let (metadata, tensors) = header::read(bytes.as_slice(), bytes.len() as u64)?;
        Ok(Self { metadata, tensors, data: Data::Memory(bytes) })
    }

    /// The value under `key`, if there is one. A value of another type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let convert = |value| T::from_value(value).with_context(|| format!("the model's {key} is not {}", T::EXPECTED));
        self.metadata.get(key).map(convert).transpose()
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| format!("the model's metadata lacks {key}"))
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    /// In no particular order.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.values()
    }

    /// Fills `bytes` with stored rows of `tensor`, from `first_row` on. Threads may call this at once.
    pub fn read_rows(&self, tensor: &Tensor, first_row: usize, mut bytes: &mut [u8]) -> Result<()> {
        let (row_bytes, mut row) = (tensor.row_bytes(), first_row);
        assert!(row * row_bytes + bytes.len() <= tensor.bytes(), "read past the end of {}", tensor.name);
        let Some((run, period)) = tensor.runs else { return self.read(tensor, row * row_bytes, bytes) };
        while !bytes.is_empty() {
            let rows = run - row % run;
            let (piece, rest) = bytes.split_at_mut(bytes.len().min(rows * row_bytes));
            self.read(tensor, (row / run * period + row % run) * row_bytes, piece)?;
            (row, bytes) = (row + rows, rest);
        }
        Ok(())
    }

    fn read(&self, tensor: &Tensor, skipped: usize, bytes: &mut [u8]) -> Result<()> {
        let start = tensor.offset + skipped as u64;
        match &self.data {
            Data::Memory(all) => bytes.copy_from_slice(&all[start as usize..][..bytes.len()]),
            Data::File(file) => match std::os::unix::fs::FileExt::read_exact_at(file, bytes, start) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    bail!("the model file was cut short while in use")
                }
                result => result.with_context(|| format!("cannot read {} from the model file", tensor.name))?,
            },
        }
        Ok(())
    }

    /// The whole of `tensor` as f32.
    pub fn decode(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        let mut bytes = vec![0; tensor.bytes()];
        self.read_rows(tensor, 0, &mut bytes)?;
        let mut values = vec![0.0; tensor.shape.iter().product()];
        tensor.format.decode(&bytes, &mut values);
        Ok(values)
    }
}
