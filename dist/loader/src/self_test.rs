//! The self-test: small seeded models, shaped after the model about to load, held against the reference.

use std::collections::BTreeSet;
use std::fmt;

use kiln_abi::{ErrorKind, Gpu, Variant};
use kiln_gguf::Format;
use kiln_model::plan::Block;
use kiln_model::seeded::Recipe;
use kiln_model::{Family, Plan, check};
use serde::{Deserialize, Serialize};

use crate::failure::Failure;

/// One seeded model. It names all that decides which kernels a model runs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Case {
    family: String,
    format: String,
    head_size: usize,
    /// Query heads for each key head.
    group: usize,
}

impl Case {
    fn new(family: Family, format: Format, head_size: usize, group: usize) -> Self {
        Self { family: family.to_string(), format: format.to_string(), head_size, group }
    }

    /// The cases for when there is no model: the most common kind of file.
    pub fn typical() -> Vec<Self> {
        [Format::Q4_K, Format::Q6_K].map(|format| Self::new(Family::Llama, format, 128, 2)).into()
    }

    /// A case for each format of a model, with its family's operations and its shape of attention.
    pub fn covering(plan: &Plan) -> Vec<Self> {
        let formats: BTreeSet<Format> = plan.tables().chain(plan.matrices()).map(|matrix| matrix.format()).collect();
        // Some files of other families have experts too.
        let has_experts = plan.blocks().any(|block| matches!(block, Block::Experts(_)));
        let families = [plan.family].into_iter().chain(has_experts.then_some(Family::Qwen3Moe));
        let heads = plan.steps.iter().filter_map(|step| match &step.block {
            Block::LatentAttention(attention) => Some((attention.latent.rows(), attention.heads)),
            Block::Attention(attention) => Some((attention.head_size, attention.heads / attention.kv_heads)),
            _ => None,
        });
        let mut cases = BTreeSet::new();
        for (family, (head_size, group)) in families.flat_map(|family| heads.clone().map(move |head| (family, head))) {
            cases.extend(formats.iter().map(|&format| Self::new(family, format, head_size, group)));
        }
        cases.into_iter().collect()
    }

    /// Runs the case in this process.
    pub fn run(&self, variant: Variant, gpu: Option<Gpu>, threads: u32) -> Result<(), Failure> {
        let case = check::Case::thorough(self.recipe());
        let model = case.recipe.generate();
        let options = kiln_abi::Options { threads, ..case.options(&model, gpu) };
        let fault = |text: String| Err(Failure::Fault(format!("the self-test ({self}) {text}")));
        match variant.open(&options).and_then(|mut session| case.run(&mut session, &options)) {
            Ok(verdict) if verdict.passed() => Ok(()),
            Ok(check::Verdict { error, tolerance }) => {
                fault(format!("gave wrong numbers, with an error of {error:.1e} where {tolerance:.0e} is allowed"))
            }
            Err(error) => match error.kind {
                ErrorKind::Invalid => Err(Failure::Unsupported(error.message)),
                ErrorKind::OutOfMemory => Err(error.into()),
                ErrorKind::Fault => fault(format!("failed: {error}")),
            },
        }
    }

    fn recipe(&self) -> Recipe {
        let recipe = Recipe::new(named(Family::ALL, &self.family), named(Format::ALL, &self.format));
        // The fewest key heads whose queries fill whole blocks, as they do in real models.
        let kv_heads = [1, 2, 4].into_iter().find(|count| (count * self.group * self.head_size).is_multiple_of(256));
        let kv_heads = kv_heads.unwrap_or(1);
        Recipe { heads: kv_heads * self.group, kv_heads, head_size: self.head_size, ..recipe }
    }
}

fn named<T: Copy + fmt::Display>(all: &[T], name: &str) -> T {
    *all.iter().find(|item| item.to_string() == name).expect("the host is this same program")
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, {}, heads of {} in groups of {}", self.family, self.format, self.head_size, self.group)
    }
}

#[cfg(test)]
mod tests {
    use kiln_gguf::Gguf;

    use super::*;

    #[test]
    fn every_format_of_a_model_is_tested_with_its_operations() {
        let recipe = Recipe { wide_format: Format::Q6_K, ..Recipe::new(Family::Qwen2, Format::Q4_K) };
        let plan = Plan::read(&Gguf::from_bytes(recipe.generate()).unwrap()).unwrap();
        let expected = [Format::Q4_K, Format::Q6_K].map(|format| Case::new(Family::Qwen2, format, 64, 2));
        assert_eq!(Case::covering(&plan), expected);
    }
}
