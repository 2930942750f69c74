//! The little that the loader knows of a model file, which it reads before any worker starts.

use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kiln_gguf::Gguf;
use kiln_model::Plan;

use crate::os;
use crate::self_test::Case;

pub struct Model {
    pub path: PathBuf,
    pub vocabulary: usize,
    pub trained_context: usize,
    /// The bytes of the matrices that a device must hold.
    pub weight_bytes: u64,
    pub rewind: u32,
    pub cases: Vec<Case>,
    stamp: Option<[u64; 4]>,
}

impl Model {
    pub fn read(path: &Path) -> Result<Self> {
        let stamp = stamp(path);
        let plan = Plan::read(&Gguf::open(path)?).with_context(|| format!("cannot load {}", path.display()))?;
        Ok(Self {
            path: path::absolute(path)?,
            vocabulary: plan.vocabulary,
            trained_context: plan.trained_context as usize,
            weight_bytes: plan.matrices().map(|matrix| matrix.tensor.bytes() as u64).sum(),
            rewind: plan.rewind(),
            cases: Case::covering(&plan),
            stamp,
        })
    }

    /// A worker reads the file by itself, and must not get other weights than those of the answer so far.
    pub fn ensure_unchanged(&self) -> Result<()> {
        let path = self.path.display();
        ensure!(stamp(&self.path) == self.stamp, "the model file {path} was cut, replaced or removed while in use");
        Ok(())
    }
}

fn stamp(path: &Path) -> Option<[u64; 4]> {
    fs::metadata(path).ok().map(|file| os::stamp(&file))
}
