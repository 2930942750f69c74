//! What several families read alike.

pub mod attention;
pub mod network;
pub mod rope;

use anyhow::Result;

use super::Reader;
use crate::plan::{Block, Matrix, Plan, Step};

/// A plan with the usual embedding and output, around two blocks for each layer.
pub fn stack(model: Reader, blocks: impl Fn(Reader) -> Result<[Block; 2]>) -> Result<Plan> {
    let mut plan = trunk(model)?;
    for layer in model.layers()? {
        plan.steps.extend(blocks(layer)?.map(|block| Step { block, post: None }));
    }
    Ok(plan)
}

/// A plan with no steps yet.
pub fn trunk(model: Reader) -> Result<Plan> {
    let (width, vocabulary) = (model.width, model.rows_of("token_embd")?);
    let output = if model.has("output.weight") { "output" } else { "token_embd" };
    Ok(Plan {
        family: model.family,
        width,
        vocabulary,
        trained_context: model.count("context_length", None, u32::MAX as usize)? as u32,
        embedding: model.matrix("token_embd", &[width, vocabulary])?,
        embedding_scale: 1.0,
        layer_inputs: None,
        steps: Vec::new(),
        output_norm: model.norm("output_norm")?,
        output: model.matrix(output, &[width, vocabulary])?,
        logit_cap: None,
    })
}

/// Takes apart a matrix whose rows go to its parts in turn, `lengths` at a time.
pub fn unfuse<const N: usize>(fused: &Matrix, lengths: [usize; N]) -> [Matrix; N] {
    let (period, mut end) = (lengths.iter().sum(), 0);
    lengths.map(|length| {
        let kept = end..end + length;
        end = kept.end;
        let select = |bias: &Vec<f32>| bias.chunks(period).flat_map(|run| &run[kept.clone()]).copied().collect();
        Matrix { bias: fused.bias.as_ref().map(select), tensor: fused.tensor.select(kept, period) }
    })
}
