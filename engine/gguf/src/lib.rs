//! The GGUF file format: metadata, tensors, and the formats that tensors are stored in. A safetensors
//! [`checkpoint`] opens as a GGUF too.
//!
//! Tensor data is fetched by positioned reads and never mapped, so a file that shrinks while in use gives an error
//! and not a signal, and repacked weights are not resident twice.

pub mod checkpoint;
mod format;
mod header;
mod parts;
mod value;
mod writer;

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};

pub use format::{Format, codebook};
use header::{Header, Vocabulary};
pub use parts::Part;
pub use value::{FromValue, Strings, Value};
pub use writer::Writer;

/// An open GGUF, whose header has been read and checked.
pub struct Gguf {
    header: Header,
    parts: Vec<Part>,
    /// Holds the tensors that are in no file.
    memory: Vec<u8>,
}

/// Where a tensor lies in its file. All of it is known to be there, in whole blocks.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub name: String,
    pub format: Format,
    /// Innermost first, and padded with ones: columns, rows, then stacked matrices.
    pub shape: [usize; 4],
    part: Option<usize>,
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
    /// If the model is split, `path` is any of its parts. For a checkpoint it may also be the folder.
    pub fn open(path: &Path) -> Result<Self> {
        let opened = match checkpoint::folder(path) {
            Some(folder) => checkpoint::open(folder, path).and_then(|model| checkpoint::add_tokenizer(folder, model)),
            None => parts::open(path, Vocabulary::Keep),
        };
        opened.with_context(|| cannot_load(path))
    }

    /// Skips the tokenizer's lists, or all of a checkpoint's tokenizer, which is several times faster.
    pub fn open_without_vocabulary(path: &Path) -> Result<Self> {
        let opened = match checkpoint::folder(path) {
            Some(folder) => checkpoint::open(folder, path),
            None => parts::open(path, Vocabulary::Skip),
        };
        opened.with_context(|| cannot_load(path))
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        let header = Header::read(bytes.as_slice(), bytes.len() as u64, Vocabulary::Keep)?;
        Ok(Self { header, parts: Vec::new(), memory: bytes })
    }

    /// The files that hold its tensors.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// The value under `key`, if there is one. A value of another type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        self.header.get(key)
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.header.require(key)
    }

    /// In no particular order.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.header.metadata.iter().map(|(key, value)| (key.as_str(), value))
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.header.tensors.get(name)
    }

    /// In no particular order.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.header.tensors.values()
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
        let Some(part) = tensor.part else {
            bytes.copy_from_slice(&self.memory[start as usize..][..bytes.len()]);
            return Ok(());
        };
        self.parts[part].read(start, bytes).with_context(|| format!("cannot read {}", tensor.name))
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

fn cannot_load(path: &Path) -> String {
    format!("cannot load {}", path.display())
}
