//! Feed-forward networks, and mixtures of them.

use anyhow::{Result, ensure};

use super::{Reader, unfuse};
use crate::plan::{Activation, Block, Experts, FeedForward, MAX_EXPERTS, Mlp, Norm, Router, Scoring, Shared};

/// A mixture if the model has experts, and else one network.
pub fn read(layer: Reader, norm: Norm) -> Result<Block> {
    Ok(match layer.optional_count("expert_count", MAX_EXPERTS)? {
        Some(_) => Block::Experts(experts(layer, norm, Activation::SILU)?),
        None => dense(layer, norm, Activation::SILU)?,
    })
}

pub fn dense(layer: Reader, norm: Norm, activation: Activation) -> Result<Block> {
    Ok(Block::FeedForward(FeedForward { norm, mlp: mlp(layer, "", &[], activation)? }))
}

/// With a softmax router, and a shared expert if the file has one.
pub fn experts(layer: Reader, norm: Norm, activation: Activation) -> Result<Experts> {
    let count = layer.count("expert_count", None, MAX_EXPERTS)?;
    let scale = layer.setting("expert_weights_scale")?.filter(|&scale: &f32| scale != 0.0);
    let own_scales = layer.optional_values("ffn_down_exps.scale", &[count])?;
    let scales = own_scales.or(scale.map(|_| vec![1.0; count]));
    let router = Router {
        norm: norm.clone(),
        scores: layer.affine("ffn_gate_inp", &[layer.width, count])?,
        used: layer.count("expert_used_count", None, count)?,
        scoring: Scoring::Softmax,
        scales: scales.map(|scales| scales.iter().map(|own| own * scale.unwrap_or(1.0)).collect()),
    };
    let shared = layer.has("ffn_down_shexp.weight").then(|| shared(layer, norm.clone(), activation)).transpose()?;
    Ok(Experts { norm, router, mlp: mlp(layer, "_exps", &[count], activation)?, shared })
}

fn shared(layer: Reader, norm: Norm, activation: Activation) -> Result<Shared> {
    let gate = layer.has("ffn_gate_inp_shexp.weight").then(|| layer.matrix("ffn_gate_inp_shexp", &[layer.width, 1]));
    Ok(Shared { norm, mlp: mlp(layer, "_shexp", &[], activation)?, gate: gate.transpose()?, post_norms: None })
}

/// Only experts may have biases.
pub fn mlp(layer: Reader, suffix: &str, stack: &[usize], activation: Activation) -> Result<Mlp> {
    let name = |part: &str| format!("ffn_{part}{suffix}");
    let read = if stack.is_empty() { Reader::matrix } else { Reader::affine };
    let matrix = |part, columns, rows| read(layer, &name(part), &[&[columns, rows], stack].concat());
    let [gate, up] = if layer.has(&format!("{}.weight", name("gate_up"))) {
        let both = layer.rows_of(&name("gate_up"))?;
        ensure!(both.is_multiple_of(2), "the model's {} has the odd height {both}", name("gate_up"));
        unfuse(&matrix("gate_up", layer.width, both)?, [both / 2; 2])
    } else {
        let inner = layer.rows_of(&name("gate"))?;
        [matrix("gate", layer.width, inner)?, matrix("up", layer.width, inner)?]
    };
    Ok(Mlp { down: matrix("down", gate.rows(), layer.width)?, gate, up, activation })
}
