//! Folds a model's RoPE settings (base, Llama 3 factors, linear and YaRN scaling) into a frequency for each pair.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};

use super::Reader;
use crate::plan::{Pairing, Rope};

pub fn read(reader: Reader, head_size: usize, pairing: Pairing) -> Result<Rope> {
    let (rotated, base) = size_and_base(reader, head_size, "")?;
    let divisors = reader.model().optional_values("rope_freqs.weight", &[rotated / 2])?;
    let divisors = divisors.unwrap_or(vec![1.0; rotated / 2]);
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
        let plain = plain_frequency(base, rotated, pair) / f64::from(divisor);
        (plain * (1.0 - share + share / factor)) as f32
    };
    let frequencies: Vec<_> = divisors.into_iter().enumerate().map(frequency).collect();
    ensure!(frequencies.iter().all(|frequency| frequency.is_finite()), "the model's RoPE settings are not usable");
    Ok(Rope { frequencies, magnitude: magnitude as f32, pairing })
}

/// For Gemma's windowed layers, which have settings of their own and are never scaled.
pub fn windowed(reader: Reader, head_size: usize) -> Result<Rope> {
    let (rotated, base) = size_and_base(reader, head_size, "_swa")?;
    let frequencies = (0..rotated / 2).map(|pair| plain_frequency(base, rotated, pair) as f32).collect();
    Ok(Rope { frequencies, magnitude: 1.0, pairing: Pairing::Halves })
}

/// How many values of a head are rotated, and the base of their frequencies.
fn size_and_base(reader: Reader, head_size: usize, suffix: &str) -> Result<(usize, f64)> {
    let rotated = reader.count(&format!("rope.dimension_count{suffix}"), Some(head_size), head_size)?;
    ensure!(rotated % 2 == 0, "the model rotates {rotated} values of a head, which are not whole pairs");
    let base = reader.setting(&format!("rope.freq_base{suffix}"))?.unwrap_or(10_000f32);
    ensure!(base >= 1.0, "the model's RoPE base is {base}, not 1 or more");
    Ok((rotated, base.into()))
}

fn plain_frequency(base: f64, rotated: usize, pair: usize) -> f64 {
    base.powf(-2.0 * pair as f64 / rotated as f64)
}
