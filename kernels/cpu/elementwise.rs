//! The arithmetic between products.

use bytemuck::Zeroable;
use kiln_model::plan::Activation;

use super::vector::{Floats, LANES};

pub fn sum_of_squares(values: &[f32]) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let vectors = vectors.iter().map(|&lanes| bytemuck::must_cast::<_, Floats>(lanes));
    let squares = vectors.fold(Floats::zeroed(), |sum, vector| vector.mul_add(vector, sum));
    rest.iter().fold(squares.sum(), |sum, value| sum + value * value)
}

/// Scales `values` to a root mean square of one, and then by `weights`.
pub fn normalize(values: &mut [f32], weights: &[f32], epsilon: f32) {
    let scale = (sum_of_squares(values) / values.len() as f32 + epsilon).sqrt().recip();
    values.iter_mut().zip(weights).for_each(|(value, weight)| *value *= scale * weight);
}

/// `value * sigmoid(gate)`.
#[inline(always)]
pub fn gated(value: Floats, gate: Floats) -> Floats {
    value / (Floats::splat(1.0) + (Floats::zeroed() - gate).exp())
}

/// Turns each of `gates` into [`Activation::apply`] of it and the next of `ups`.
pub fn activate(activation: Activation, gates: &mut [Floats], ups: &[Floats]) {
    let Activation { slope, cubic, limit, offset } = activation;
    let [slope, cubic, least, limit, offset] = [slope, cubic, -limit, limit, offset].map(Floats::splat);
    for (result, &up) in gates.iter_mut().zip(ups) {
        let (gate, up) = (result.min(limit), up.max(least).min(limit));
        *result = gated(gate * (up + offset), gate * (gate * gate).mul_add(cubic, slope));
    }
}

pub fn add_scaled(sums: &mut [Floats], scale: f32, values: impl Iterator<Item = Floats>) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum = value.mul_add(Floats::splat(scale), *sum));
}
