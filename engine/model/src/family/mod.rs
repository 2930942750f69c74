//! Model families: each reads its metadata and tensors into a [`Plan`], with the help of the [`parts`] that they share.

mod deepseek2;
mod gemma;
mod gpt_oss;
mod llama;
mod parts;
mod qwen_hybrid;
mod reader;

use std::fmt;

use anyhow::{Result, bail};
use kiln_gguf::Gguf;

use crate::Plan;
use reader::Reader;

macro_rules! families {
    ($($family:ident, $name:literal, $plan:path;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Family {
            $($family,)*
        }

        impl Family {
            pub const ALL: &[Self] = &[$(Self::$family,)*];

            /// Its `general.architecture`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$family => $name,)*
                }
            }

            fn plan(self, reader: Reader) -> Result<Plan> {
                match self {
                    $(Self::$family => $plan(reader),)*
                }
            }
        }
    };
}

families! {
    Llama, "llama", llama::plan;
    Qwen2, "qwen2", llama::plan;
    Qwen3, "qwen3", llama::plan;
    Qwen3Moe, "qwen3moe", llama::plan;
    GptOss, "gpt-oss", gpt_oss::plan;
    DeepSeek2, "deepseek2", deepseek2::plan;
    Qwen3Next, "qwen3next", qwen_hybrid::plan;
    Qwen35, "qwen35", qwen_hybrid::plan;
    Qwen35Moe, "qwen35moe", qwen_hybrid::plan;
    Gemma3, "gemma3", gemma::plan3;
    Gemma4, "gemma4", gemma::plan4;
}

impl Family {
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
        let (family, used) = (Family::of(gguf)?, Default::default());
        let reader = Reader::new(gguf, family, &used)?;
        let plan = family.plan(reader)?;
        reader.finish()?;
        Ok(plan)
    }
}
