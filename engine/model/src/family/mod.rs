//! Model families: each reads its metadata and tensors into a [`Plan`].

mod reader;
mod rope;
mod transformer;

use std::fmt;

use anyhow::{Result, bail};
use kiln_gguf::Gguf;

use crate::Plan;
use reader::Reader;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    Llama,
    Qwen2,
    Qwen3,
    Qwen3Moe,
}

impl Family {
    pub const ALL: &[Self] = &[Self::Llama, Self::Qwen2, Self::Qwen3, Self::Qwen3Moe];

    /// Its `general.architecture`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
            Self::Qwen3Moe => "qwen3moe",
        }
    }

    fn of(gguf: &Gguf) -> Result<Self> {
        let name: &str = gguf.require("general.architecture")?;
        let Some(&family) = Self::ALL.iter().find(|family| family.name() == name) else {
            let known: Vec<_> = Self::ALL.iter().map(|family| family.name()).collect();
            bail!("the model family {name:.80?} is not supported; Kiln runs {}", known.join(", "));
        };
        Ok(family)
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Plan {
    /// Reads and checks everything but the matrices' data. A tensor that the plan would ignore is an error, since
    /// the model's answers would be wrong without it.
    pub fn read(gguf: &Gguf) -> Result<Self> {
        if let Some(parts @ 2..) = gguf.get::<u32>("split.count")? {
            bail!("the model is split into {parts} files; join them with `llama-gguf-split --merge`");
        }
        let mut reader = Reader::new(gguf, Family::of(gguf)?);
        let plan = transformer::plan(&mut reader)?;
        reader.finish()?;
        Ok(plan)
    }
}
