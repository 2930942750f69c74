//! A model on this machine.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use kiln_gguf::{Gguf, checkpoint};

use crate::{files, offer};

#[derive(Clone, Debug, PartialEq)]
pub struct Local {
    /// What [`Store::find`](crate::Store::find) knows it by.
    pub name: String,
    /// What to open: a GGUF, or the folder of a safetensors checkpoint.
    pub path: PathBuf,
    /// Of all its weights' files.
    pub bytes: u64,
    pub modified: SystemTime,
    /// 64 hex digits that change when the model does. For a model of Ollama's, they are those that Ollama gives.
    pub digest: String,
    pub origin: Origin,
}

/// Who put a model where it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Kiln,
    /// Another program that uses the Hugging Face cache.
    HuggingFace,
    Ollama,
    /// It is in no store.
    Path,
}

/// What a model's header says.
#[derive(Clone, Debug, PartialEq)]
pub struct Details {
    /// `gguf` or `safetensors`.
    pub format: &'static str,
    pub family: String,
    pub parameters: u64,
    /// Such as `Q4_K_M`.
    pub tensor_type: String,
}

/// The values of `general.file_type` that name a mix of types.
#[rustfmt::skip]
const MIXES: [(u32, &str); 13] = [
    (10, "Q2_K"), (11, "Q3_K_S"), (12, "Q3_K_M"), (13, "Q3_K_L"), (14, "Q4_K_S"), (15, "Q4_K_M"), (16, "Q5_K_S"),
    (17, "Q5_K_M"), (21, "Q2_K_S"), (22, "IQ3_XS"), (27, "IQ3_M"), (28, "IQ2_S"), (29, "IQ2_M"),
];

impl Local {
    /// The model at a path, named after its file or folder.
    pub fn at(path: &Path) -> Result<Self> {
        let files = Vec::from_iter(Gguf::open_without_vocabulary(path)?.parts().iter().map(|part| part.path.clone()));
        let path = std::path::absolute(path)?;
        let name = offer::Gguf::holding(&path.file_name().unwrap_or_default().to_string_lossy()).stem;
        Self::new(name, path, &files, Origin::Path)
    }

    pub(crate) fn new(name: String, path: PathBuf, weights: &[PathBuf], origin: Origin) -> Result<Self> {
        let (mut bytes, mut modified, mut identity) = (0, SystemTime::UNIX_EPOCH, String::new());
        for path in weights {
            let file = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
            (bytes, modified) = (bytes + file.len(), modified.max(file.modified()?));
            identity += &format!("{:?} {} {:?}", path.file_name(), file.len(), file.modified()?);
        }
        Ok(Self { name, path, bytes, modified, digest: files::sha256(identity.as_bytes()), origin })
    }

    /// Reads the model's header, which takes a few milliseconds.
    pub fn details(&self) -> Result<Details> {
        let gguf = Gguf::open_without_vocabulary(&self.path)?;
        let mut values = BTreeMap::new();
        for tensor in gguf.tensors() {
            *values.entry(tensor.format).or_insert(0) += tensor.shape.iter().product::<usize>() as u64;
        }
        let commonest = values.iter().max_by_key(|&(_, count)| count).map(|(format, _)| format.to_string());
        let stated = gguf.get::<u32>("general.file_type").unwrap_or_default();
        let mix = MIXES.iter().find(|mix| Some(mix.0) == stated).map(|mix| mix.1.to_owned());
        Ok(Details {
            format: if checkpoint::folder(&self.path).is_some() { "safetensors" } else { "gguf" },
            family: gguf.require::<&str>("general.architecture")?.to_owned(),
            parameters: values.values().sum(),
            tensor_type: mix.or(commonest).unwrap_or_default(),
        })
    }
}

impl Details {
    /// Such as `135M` or `8.0B`.
    pub fn parameter_size(&self) -> String {
        match self.parameters as f64 {
            count @ 1e9.. => format!("{:.1}B", count / 1e9),
            count @ 1e6.. => format!("{:.0}M", count / 1e6),
            count => format!("{:.0}K", count / 1e3),
        }
    }
}
