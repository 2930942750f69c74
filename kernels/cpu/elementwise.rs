//! The arithmetic between products.

use bytemuck::Zeroable;

use super::vector::{Floats, LANES};

/// Scales `values` to a root mean square of one, and then by `weights`.
pub fn normalize(values: &mut [f32], weights: &[f32], epsilon: f32) {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let vectors = vectors.iter().map(|&lanes| bytemuck::must_cast::<_, Floats>(lanes));
    let squares = vectors.fold(Floats::zeroed(), |sum, vector| vector.mul_add(vector, sum));
    let squares = rest.iter().fold(squares.sum(), |sum, value| sum + value * value);
    let scale = (squares / values.len() as f32 + epsilon).sqrt().recip();
    values.iter_mut().zip(weights).for_each(|(value, weight)| *value *= scale * weight);
}

/// Turns each of `gates` into `silu(gate) * up`.
pub fn gate(gates: &mut [Floats], ups: &[Floats]) {
    for (gate, &up) in gates.iter_mut().zip(ups) {
        *gate = *gate * up / (Floats::splat(1.0) + (Floats::zeroed() - *gate).exp());
    }
}

pub fn add_scaled(sums: &mut [Floats], scale: f32, values: impl Iterator<Item = Floats>) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum = value.mul_add(Floats::splat(scale), *sum));
}
