//! gemma3 and gemma4: mostly windowed attention, GELU, and a norm on each block's result.

use std::collections::HashMap;
use std::f32::consts::FRAC_1_SQRT_2;

use anyhow::{Context, Result, ensure};

use super::Reader;
use super::parts::attention::{self, Features};
use super::parts::{self, network, rope};
use super::reader::MAX_WIDTH;
use crate::plan::{
    Activation, Attention, Block, Keys, LayerInput, LayerInputs, MAX_HEAD_SIZE, Norm, Pairing, Plan, Post, Shared, Step,
};

/// The layers of gemma3's largest model, whose scale of attention no file states.
const LAYERS_OF_27B: usize = 62;

pub fn plan3(model: Reader) -> Result<Plan> {
    let (mut plan, layers) = (trunk(model)?, model.layers()?);
    for &layer in &layers {
        let mut attention = attention(layer, attention::window(layer, 6)?, Features::default())?;
        if layers.len() == LAYERS_OF_27B {
            attention.scale = (attention.heads as f32 / model.width as f32).sqrt();
        }
        plan.steps.push(step(layer, Block::Attention(attention), "post_attention_norm")?);
        plan.steps.push(step(layer, dense(layer)?, "post_ffw_norm")?);
    }
    Ok(plan)
}

pub fn plan4(model: Reader) -> Result<Plan> {
    let layers = model.layers()?;
    let mut plan = Plan { layer_inputs: layer_inputs(model, layers.len())?, ..trunk(model)? };
    let sharing = model.setting::<u32>("attention.shared_kv_layers")?.unwrap_or(0) as usize;
    // For each window, the latest step with a cache, and the shape of its keys. The last layers read those caches.
    let mut caches = HashMap::new();
    for &layer in &layers {
        let window = attention::window(layer, 6)?;
        let shared = (layer.index() + sharing >= layers.len()).then(|| caches.get(&window).copied());
        let shared = shared.map(|cache| cache.context("a layer of the model has no cache to share")).transpose()?;
        let attention = attention4(layer, window, shared.map(|(step, _)| step))?;
        let shape = (attention.kv_heads, attention.head_size);
        match shared {
            Some((_, cached)) => {
                ensure!(cached == shape, "layers of the model share a cache, but differ in their heads")
            }
            None => _ = caches.insert(window, (plan.steps.len(), shape)),
        }
        plan.steps.push(step(layer, Block::Attention(attention), "post_attention_norm")?);
        let network = if layer.has("ffn_gate_inp.weight") { mixture(layer)? } else { dense(layer)? };
        plan.steps.push(step(layer, network, "post_ffw_norm")?);
        if let Some(inputs) = &plan.layer_inputs {
            plan.steps.push(step(layer, layer_input(layer, inputs.norm.weight.len())?, "post_norm")?);
        }
        if let Some(scale) = layer.optional_values("layer_output_scale.weight", &[1])? {
            plan.steps.last_mut().and_then(|step| step.post.as_mut()).expect("every step has one").scale = scale[0];
        }
    }
    Ok(plan)
}

fn trunk(model: Reader) -> Result<Plan> {
    let logit_cap = model.setting("final_logit_softcapping")?.filter(|&cap: &f32| cap > 0.0);
    Ok(Plan { embedding_scale: (model.width as f32).sqrt(), logit_cap, ..parts::trunk(model)? })
}

fn step(layer: Reader, block: Block, post_norm: &str) -> Result<Step> {
    Ok(Step { block, post: Some(Post { norm: layer.norm(post_norm)?, scale: 1.0 }) })
}

fn attention(layer: Reader, window: Option<usize>, features: Features) -> Result<Attention> {
    let size = attention::head_size(layer)?;
    let (size, rope) = if window.is_some() {
        let size = layer.count("attention.key_length_swa", Some(size), MAX_HEAD_SIZE)?;
        (size, rope::windowed(layer, size)?)
    } else {
        (size, rope::read(layer, size, Pairing::Halves)?)
    };
    Ok(Attention { window, ..attention::read(layer, size, rope, Features { normed: true, ..features })? })
}

fn attention4(layer: Reader, window: Option<usize>, keys_of: Option<usize>) -> Result<Attention> {
    let features = Features { values_from_keys: true, keys_of, ..Features::default() };
    let mut attention = Attention { scale: 1.0, ..attention(layer, window, features)? };
    match &mut attention.keys {
        Keys::Own(own) => own.value_norm = Some(layer.norm_with(vec![1.0; attention.head_size])?),
        Keys::Of(_) => ["attn_k.", "attn_k_norm.", "attn_v."].into_iter().for_each(|name| layer.ignore(name)),
    }
    Ok(attention)
}

fn dense(layer: Reader) -> Result<Block> {
    network::dense(layer, layer.norm("ffn_norm")?, Activation::GELU)
}

/// Experts beside the dense network.
fn mixture(layer: Reader) -> Result<Block> {
    let mut experts = network::experts(layer, layer.norm("pre_ffw_norm_2")?, Activation::GELU)?;
    let router_norm = layer.norm_with(layer.values("ffn_gate_inp.scale", &[layer.width])?)?;
    experts.router.norm = scaled(router_norm, (layer.width as f32).sqrt().recip());
    experts.shared = Some(Shared {
        norm: layer.norm("ffn_norm")?,
        mlp: network::mlp(layer, "", &[], Activation::GELU)?,
        gate: None,
        post_norms: Some([layer.norm("post_ffw_norm_2")?, layer.norm("post_ffw_norm_1")?]),
    });
    Ok(Block::Experts(experts))
}

fn layer_inputs(model: Reader, layers: usize) -> Result<Option<LayerInputs>> {
    let Some(size) = model.optional_count("embedding_length_per_layer_input", MAX_WIDTH)? else { return Ok(None) };
    // The projection is divided by the root of the width before its norm, and the sum by the root of two.
    let norm = scaled(model.norm_of("per_layer_proj_norm", size)?, FRAC_1_SQRT_2);
    Ok(Some(LayerInputs {
        table: model.matrix("per_layer_token_embd", &[layers * size, model.rows_of("token_embd")?])?,
        table_scale: (size as f32).sqrt() * FRAC_1_SQRT_2,
        projection: model.matrix("per_layer_model_proj", &[model.width, layers * size])?,
        norm: Norm { epsilon: norm.epsilon * model.width as f32, ..norm },
    }))
}

fn layer_input(layer: Reader, size: usize) -> Result<Block> {
    let (gate, down) = (layer.matrix("inp_gate", &[layer.width, size])?, layer.matrix("proj", &[size, layer.width])?);
    Ok(Block::LayerInput(LayerInput { gate, down, part: layer.index() }))
}

fn scaled(norm: Norm, factor: f32) -> Norm {
    Norm { weight: norm.weight.iter().map(|weight| weight * factor).collect(), ..norm }
}

#[cfg(test)]
mod tests {
    use kiln_gguf::{Format, Gguf};

    use super::*;
    use crate::Family;
    use crate::seeded::Recipe;

    /// Google's configurations give `query_pre_attn_scalar` as 5376 / 32 for 27B, and as the head size for the rest.
    #[test]
    fn only_the_largest_gemma3_scales_attention_by_its_width() {
        let small = Recipe { width: 336, heads: 2, head_size: 8, inner: 8, ..Recipe::new(Family::Gemma3, Format::F16) };
        for (layers, scalar) in [(62, 168.0), (48, 8.0)] {
            let plan = Plan::read(&Gguf::from_bytes(Recipe { layers, ..small.clone() }.generate()).unwrap()).unwrap();
            let Block::Attention(attention) = &plan.steps[0].block else { panic!("attention comes first") };
            assert!((attention.scale.powi(-2) - scalar).abs() < 1e-3, "{layers} layers: {}", attention.scale);
        }
    }
}
