//! Fetches a family's settings and tensors by name, checking each shape.

use std::cell::RefCell;
use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use kiln_gguf::{FromValue, Gguf, Tensor};

use super::Family;
use crate::plan::{Matrix, Norm};

const MAX_LAYERS: usize = 1024;
pub const MAX_WIDTH: usize = 1 << 16;
/// Four times the largest vocabulary, and few enough for a GPU's grid.
const MAX_ROWS: usize = 1 << 20;

/// Reads the model as a whole, or one of its layers.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    gguf: &'a Gguf,
    pub family: Family,
    pub width: usize,
    /// A layer's tensors have its prefix, and a setting may be a list with an entry for it.
    layer: Option<usize>,
    used: &'a RefCell<HashSet<String>>,
}

impl<'a> Reader<'a> {
    pub fn new(gguf: &'a Gguf, family: Family, used: &'a RefCell<HashSet<String>>) -> Result<Self> {
        let reader = Self { gguf, family, width: 0, layer: None, used };
        Ok(Self { width: reader.count("embedding_length", None, MAX_WIDTH)?, ..reader })
    }

    /// A reader for each layer, but for those at the end that only guess further tokens.
    pub fn layers(self) -> Result<Vec<Self>> {
        let all = self.count("block_count", None, MAX_LAYERS)?;
        let guessing = self.setting::<u32>("nextn_predict_layers")?.unwrap_or(0) as usize;
        ensure!(guessing < all, "all the model's layers are for guessing further tokens");
        let mut layers: Vec<_> = (0..all).map(|layer| Self { layer: Some(layer), ..self }).collect();
        layers.drain(all - guessing..).for_each(|layer| layer.ignore(""));
        Ok(layers)
    }

    pub fn model(self) -> Self {
        Self { layer: None, ..self }
    }

    pub fn index(self) -> usize {
        self.layer.expect("only layers are asked")
    }

    /// A setting under the family's own prefix.
    pub fn setting<T: FromValue<'a>>(self, key: &str) -> Result<Option<T>> {
        self.gguf.get(&format!("{}.{key}", self.family))
    }

    pub fn required<T: FromValue<'a>>(self, key: &str) -> Result<T> {
        self.gguf.require(&format!("{}.{key}", self.family))
    }

    /// This layer's entry, if the setting is a list.
    pub fn listed(self, key: &str) -> Result<Option<i64>> {
        let (Some(layer), Ok(Some(list))) = (self.layer, self.setting::<&[i64]>(key)) else { return Ok(None) };
        let missing = || format!("the model's {}.{key} has no entry for layer {layer}", self.family);
        list.get(layer).copied().with_context(missing).map(Some)
    }

    /// A setting that counts something, from 1 to `limit`.
    pub fn count(self, key: &str, default: Option<usize>, limit: usize) -> Result<usize> {
        let count = match (self.listed(key)?, default) {
            (Some(count), _) => count,
            (None, Some(default)) => self.setting::<u32>(key)?.map_or(default as i64, i64::from),
            (None, None) => self.required::<u32>(key)?.into(),
        };
        ensure!((1..=limit as i64).contains(&count), "the model's {}.{key} is {count}, not 1 to {limit}", self.family);
        Ok(count as usize)
    }

    /// As [`Reader::count`], where 0 and no setting both mean none.
    pub fn optional_count(self, key: &str, limit: usize) -> Result<Option<usize>> {
        (self.setting::<u32>(key)?.unwrap_or(0) > 0).then(|| self.count(key, None, limit)).transpose()
    }

    fn full(self, name: &str) -> String {
        self.layer.map_or(name.into(), |layer| format!("blk.{layer}.{name}"))
    }

    pub fn has(self, name: &str) -> bool {
        self.gguf.tensor(&self.full(name)).is_some()
    }

    /// The rows of a matrix whose size no setting gives.
    pub fn rows_of(self, name: &str) -> Result<usize> {
        let rows = self.find(&format!("{name}.weight"))?.shape[1];
        ensure!(rows <= MAX_ROWS, "the tensor {name}.weight has {rows} rows, and the limit is {MAX_ROWS}");
        Ok(rows)
    }

    fn find(self, name: &str) -> Result<&'a Tensor> {
        let name = self.full(name);
        self.gguf.tensor(&name).with_context(|| format!("the model lacks the tensor {name}"))
    }

    fn tensor(self, name: &str, shape: &[usize]) -> Result<&'a Tensor> {
        let tensor = self.find(name)?;
        let rank = tensor.shape.iter().rposition(|&extent| extent > 1).map_or(0, |last| last + 1).max(shape.len());
        let (name, found) = (&tensor.name, &tensor.shape[..rank]);
        ensure!(found == shape, "the tensor {name} has the shape {found:?}, and the model's settings need {shape:?}");
        self.used.borrow_mut().insert(name.clone());
        Ok(tensor)
    }

    pub fn values(self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.gguf.decode(self.tensor(name, shape)?)
    }

    pub fn optional_values(self, name: &str, shape: &[usize]) -> Result<Option<Vec<f32>>> {
        self.has(name).then(|| self.values(name, shape)).transpose()
    }

    /// A norm of the residual stream.
    pub fn norm(self, name: &str) -> Result<Norm> {
        self.norm_of(name, self.width)
    }

    pub fn norm_of(self, name: &str, length: usize) -> Result<Norm> {
        self.norm_with(self.values(&format!("{name}.weight"), &[length])?)
    }

    pub fn norm_with(self, weight: Vec<f32>) -> Result<Norm> {
        let epsilon = self.required("attention.layer_norm_rms_epsilon")?;
        ensure!(epsilon >= 0.0, "the model's norm epsilon is negative");
        Ok(Norm { weight, epsilon })
    }

    /// `shape` is columns, rows and perhaps a stack.
    pub fn matrix(self, name: &str, shape: &[usize]) -> Result<Matrix> {
        Ok(Matrix { tensor: self.tensor(&format!("{name}.weight"), shape)?.clone(), bias: None })
    }

    /// A matrix, with its bias if the file has one.
    pub fn affine(self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let matrix = self.matrix(name, shape)?;
        Ok(Matrix { bias: self.optional_values(&format!("{name}.bias"), &shape[1..])?, ..matrix })
    }

    /// Lets the file hold tensors whose names start like this, and which text does not need.
    pub fn ignore(self, start: &str) {
        let start = self.full(start);
        let names = self.gguf.tensors().map(|tensor| &tensor.name);
        self.used.borrow_mut().extend(names.filter(|name| name.starts_with(&start)).cloned());
    }

    pub fn finish(self) -> Result<()> {
        let used = self.used.borrow();
        match self.gguf.tensors().map(|tensor| &tensor.name).filter(|&name| !used.contains(name)).min() {
            Some(name) => bail!("the model has the tensor {name:.80?}, which Kiln's {} does not use", self.family),
            None => Ok(()),
        }
    }
}
