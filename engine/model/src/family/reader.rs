//! Fetches a family's settings and tensors by name, checking each shape.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use kiln_gguf::{FromValue, Gguf, Tensor};

use super::Family;
use crate::plan::{Matrix, Norm};

pub struct Reader<'a> {
    gguf: &'a Gguf,
    pub family: Family,
    used: HashSet<&'a str>,
}

impl<'a> Reader<'a> {
    pub fn new(gguf: &'a Gguf, family: Family) -> Self {
        Self { gguf, family, used: HashSet::new() }
    }

    /// A setting under the family's own prefix.
    pub fn setting<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.gguf.get(&format!("{}.{key}", self.family))
    }

    pub fn required<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.gguf.require(&format!("{}.{key}", self.family))
    }

    /// A setting that counts something, from 1 to `limit`.
    pub fn count(&self, key: &str, default: Option<usize>, limit: usize) -> Result<usize> {
        let count = match default {
            Some(default) => self.setting::<u32>(key)?.map_or(default, |count| count as usize),
            None => self.required::<u32>(key)? as usize,
        };
        ensure!((1..=limit).contains(&count), "the model's {}.{key} is {count}, not 1 to {limit}", self.family);
        Ok(count)
    }

    pub fn has(&self, name: &str) -> bool {
        self.gguf.tensor(name).is_some()
    }

    /// The rows of a matrix whose size no setting gives.
    pub fn rows_of(&self, name: &str) -> Result<usize> {
        Ok(self.find(&format!("{name}.weight"))?.shape[1])
    }

    fn find(&self, name: &str) -> Result<&'a Tensor> {
        self.gguf.tensor(name).with_context(|| format!("the model lacks the tensor {name}"))
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<&'a Tensor> {
        let tensor = self.find(name)?;
        let rank = tensor.shape.iter().rposition(|&extent| extent > 1).map_or(0, |last| last + 1).max(shape.len());
        let found = &tensor.shape[..rank];
        ensure!(found == shape, "the tensor {name} has the shape {found:?}, and the model's settings need {shape:?}");
        self.used.insert(&tensor.name);
        Ok(tensor)
    }

    pub fn vector(&mut self, name: &str, length: usize) -> Result<Vec<f32>> {
        self.gguf.decode(self.tensor(name, &[length])?)
    }

    pub fn optional_vector(&mut self, name: &str, length: usize) -> Result<Option<Vec<f32>>> {
        self.has(name).then(|| self.vector(name, length)).transpose()
    }

    pub fn norm(&mut self, name: &str, length: usize) -> Result<Norm> {
        let epsilon = self.required("attention.layer_norm_rms_epsilon")?;
        ensure!(epsilon >= 0.0, "the model's norm epsilon is negative");
        Ok(Norm { weight: self.vector(&format!("{name}.weight"), length)?, epsilon })
    }

    /// `shape` is columns, rows and perhaps a stack.
    pub fn matrix(&mut self, name: &str, shape: &[usize]) -> Result<Matrix> {
        Ok(Matrix { tensor: self.tensor(&format!("{name}.weight"), shape)?.clone(), bias: None })
    }

    /// A matrix, with its bias if the file has one.
    pub fn affine(&mut self, name: &str, columns: usize, rows: usize) -> Result<Matrix> {
        let matrix = self.matrix(name, &[columns, rows])?;
        Ok(Matrix { bias: self.optional_vector(&format!("{name}.bias"), rows)?, ..matrix })
    }

    pub fn finish(self) -> Result<()> {
        let unused = self.gguf.tensors().map(|tensor| tensor.name.as_str()).filter(|name| !self.used.contains(name));
        match unused.min() {
            Some(name) => bail!("the model has the tensor {name:.80?}, which Kiln's {} does not use", self.family),
            None => Ok(()),
        }
    }
}
