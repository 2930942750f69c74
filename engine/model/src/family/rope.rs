//! Folds a model's RoPE settings (base, Llama 3 factors, linear and YaRN scaling) into a frequency for each pair.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};

use super::Reader;
use crate::plan::{Pairing, Rope};

pub fn read(reader: &mut Reader, head_size: usize, pairing: Pairing) -> Result<Rope> {
    let rotated = reader.count("rope.dimension_count", Some(head_size), head_size)?;
    ensure!(rotated % 2 == 0, "the model rotates {rotated} values of a head, which are not whole pairs");
    let base = f64::from(reader.setting("rope.freq_base")?.unwrap_or(10_000f32));
    let divisors = reader.optional_vector("rope_freqs.weight", rotated / 2)?.unwrap_or(vec![1.0; rotated / 2]);
    let factor = reader.setting::<f32>("rope.scaling.factor")?.or(reader.setting("rope.scale_linear")?);
    let factor = f64::from(factor.filter(|&factor| factor != 0.0).unwrap_or(1.0));
    let mut magnitude = f64::from(reader.setting("rope.scaling.attn_factor")?.unwrap_or(1f32));

    // Pairs up to the first index keep their frequency, those from the second are slowed by `factor`, and those
    // between are blended.
    let (kept, slowed) = match reader.setting("rope.scaling.type")?.unwrap_or("linear") {
        "none" => (rotated as f64, rotated as f64),
        "linear" => (-2.0, -1.0),
        "yarn" => {
            let original = reader.setting::<u32>("rope.scaling.original_context_length")?;
            let original = f64::from(original.unwrap_or(reader.required("context_length")?));
            let pair_that_turns = |times: f64| rotated as f64 * (original / (times * TAU)).ln() / (2.0 * base.ln());
            magnitude *= 1.0 + 0.1 * factor.max(1.0).ln();
            (pair_that_turns(32.0).floor().max(0.0), pair_that_turns(1.0).ceil().min(rotated as f64 - 1.0))
        }
        other => bail!("the RoPE scaling {other:.80?} is not supported"),
    };
    let frequency = |(pair, divisor): (usize, f32)| {
        let share = ((pair as f64 - kept) / (slowed - kept).max(1e-3)).clamp(0.0, 1.0);
        let plain = base.powf(-2.0 * pair as f64 / rotated as f64) / f64::from(divisor);
        (plain * (1.0 - share + share / factor)) as f32
    };
    let frequencies: Vec<_> = divisors.into_iter().enumerate().map(frequency).collect();
    ensure!(frequencies.iter().all(|frequency| frequency.is_finite()), "the model's RoPE settings are not usable");
    Ok(Rope { frequencies, magnitude: magnitude as f32, pairing })
}
