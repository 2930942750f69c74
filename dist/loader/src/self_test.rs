//! The self-test: small seeded models, shaped after the model about to load, held against the reference.
//!
//! A format's kernels are the same in every family, so formats and operations are tested apart, and a pass serves
//! many models.

use std::collections::BTreeSet;
use std::fmt;

use kiln_abi::{ErrorKind, Gpu, Variant};
use kiln_gguf::Format;
use kiln_model::check::{self, Verdict};
use kiln_model::plan::{Block, Experts, FeedForward};
use kiln_model::seeded::Recipe;
use kiln_model::{Family, Plan};
use serde::{Deserialize, Serialize};

use crate::failure::Failure;

/// Smaller heads run the same kernels.
const LEAST_HEAD_SIZE: usize = 32;

/// One seeded model. Families and formats go by their names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Case {
    subject: Subject,
    experts: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Subject {
    /// Every product with matrices of this format, and with up matrices of that one.
    Format { format: String, up: String },
    /// All that a family does, in F16, where quantisation noise cannot hide a mistake.
    Operations { family: String, head_size: usize },
    /// Experts that a card fetches from host memory.
    Paging,
}

impl Subject {
    fn format(format: Format, up: Format) -> Self {
        Self::Format { format: format.to_string(), up: up.to_string() }
    }

    fn operations(family: Family, head_size: usize) -> Self {
        Self::Operations { family: family.to_string(), head_size: head_size.max(LEAST_HEAD_SIZE) }
    }
}

impl Case {
    /// The cases for when there is no model: those of the most common kind of file.
    pub fn typical() -> Vec<Self> {
        let formats = [Format::Q4_K, Format::Q6_K].map(|format| Subject::format(format, format));
        let subjects = formats.into_iter().chain([Subject::operations(Family::Llama, 128)]);
        subjects.map(|subject| Self { subject, experts: false }).collect()
    }

    /// A case for each format of a model, and for each size of its heads.
    pub fn covering(plan: &Plan) -> Vec<Self> {
        let formats = plan.tables().chain(plan.matrices()).map(|matrix| matrix.format());
        let mut subjects: BTreeSet<_> = formats.map(|format| Subject::format(format, format)).collect();
        let (mut experts, mut unlike) = (false, None);
        for block in plan.blocks() {
            experts |= matches!(block, Block::Experts(_));
            match block {
                Block::Attention(block) => _ = subjects.insert(Subject::operations(plan.family, block.head_size)),
                Block::LatentAttention(block) => {
                    subjects.insert(Subject::operations(plan.family, block.latent.rows()));
                }
                Block::FeedForward(FeedForward { mlp, .. }) | Block::Experts(Experts { mlp, .. })
                    if mlp.gate.format() != mlp.up.format() =>
                {
                    // These are not fused, whichever the two formats are.
                    unlike = Some(Subject::format(mlp.gate.format(), mlp.up.format()));
                }
                _ => {}
            }
        }
        subjects
            .into_iter()
            .chain(unlike)
            .chain(experts.then_some(Subject::Paging))
            .map(|subject| Self { subject, experts })
            .collect()
    }

    /// Runs the case in this process.
    pub fn run(&self, variant: Variant, gpu: Option<Gpu>, threads: u32) -> Result<(), Failure> {
        let fault = |text: String| Err(Failure::Fault(format!("the self-test ({self}) {text}")));
        match self.verdict(variant, gpu, threads) {
            Ok(verdict) if verdict.passed() => Ok(()),
            Ok(Verdict { error, tolerance }) => {
                fault(format!("gave wrong numbers, with an error of {error:.1e} where {tolerance:.0e} is allowed"))
            }
            Err(error) => match error.kind {
                ErrorKind::Invalid => Err(Failure::Unsupported(error.message)),
                ErrorKind::OutOfMemory | ErrorKind::CannotPin => Err(error.into()),
                ErrorKind::Fault => fault(format!("failed: {error}")),
            },
        }
    }

    fn verdict(&self, variant: Variant, gpu: Option<Gpu>, threads: u32) -> kiln_abi::Result<Verdict> {
        let expert_slots = (self.subject == Subject::Paging).then_some(3);
        let case = check::Case { expert_slots, ..check::Case::thorough(self.recipe()) };
        let model = case.recipe.generate();
        let options = kiln_abi::Options { threads, ..case.options(&model, gpu) };
        case.run(&mut variant.open(&options)?, &options)
    }

    fn recipe(&self) -> Recipe {
        match &self.subject {
            Subject::Format { format, up } => {
                let family = if self.experts { Family::Qwen3Moe } else { Family::Llama };
                Recipe { up_format: named(Format::ALL, up), ..Recipe::new(family, named(Format::ALL, format)) }
            }
            Subject::Operations { family, head_size } => {
                let recipe = Recipe::new(named(Family::ALL, family), Format::F16);
                let experts = if self.experts { 4 } else { recipe.experts };
                Recipe { head_size: *head_size, width: 128, inner: 64, experts, ..recipe }
            }
            Subject::Paging => {
                Recipe { width: 64, inner: 32, experts: 7, ..Recipe::new(Family::Qwen3Moe, Format::F16) }
            }
        }
    }
}

fn named<T: Copy + fmt::Display>(all: &[T], name: &str) -> T {
    *all.iter().find(|item| item.to_string() == name).expect("the host is this same program")
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.subject {
            Subject::Format { format, up } if format == up => f.write_str(format),
            Subject::Format { format, up } => write!(f, "{format} beside {up}"),
            Subject::Operations { family, head_size } => write!(f, "{family}, heads of {head_size}"),
            Subject::Paging => f.write_str("paging"),
        }?;
        f.write_str(if self.experts { ", with experts" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use kiln_gguf::Gguf;

    use super::*;

    fn cases(recipe: Recipe) -> Vec<Case> {
        Case::covering(&Plan::read(&Gguf::from_bytes(recipe.generate()).unwrap()).unwrap())
    }

    #[test]
    fn every_format_and_operation_of_a_model_has_a_case() {
        let names = |recipe| cases(recipe).iter().map(Case::to_string).collect::<Vec<_>>().join("; ");
        let recipe = Recipe { up_format: Format::Q6_K, ..Recipe::new(Family::Qwen2, Format::Q4_K) };
        assert_eq!(names(recipe), "Q4_K; Q6_K; qwen2, heads of 64; Q4_K beside Q6_K");
        let recipe = Recipe::new(Family::GptOss, Format::F32);
        assert_eq!(names(recipe), "F32, with experts; gpt-oss, heads of 64, with experts; paging, with experts");
    }

    /// A case that a sound variant fails would leave its users with nothing.
    #[test]
    fn a_sound_variant_passes_every_case() {
        let head_sizes =
            [80, 96, 100, 128, 256].map(|head_size| Recipe { head_size, ..Recipe::new(Family::Llama, Format::Q8_0) });
        let families = Recipe::every_kind(Format::Q8_0).chain(head_sizes);
        let formats = [Family::Llama, Family::Qwen3Moe]
            .map(|family| Format::ALL.iter().map(move |&format| Recipe::new(family, format)));
        let all: BTreeSet<_> =
            families.chain(formats.into_iter().flatten()).flat_map(cases).chain(Case::typical()).collect();
        for case in all {
            assert_eq!(case.run(Variant::linked(&kiln_cpu::KILN_VARIANT), None, 1), Ok(()));
        }
    }
}
