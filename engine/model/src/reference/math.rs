//! Operations on vectors.

use crate::plan::Norm;

/// Sums in 16 lanes, which the compiler can vectorise: the self-test waits for this.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let lanes = a.iter().zip(b).fold([0.0; 16], |sums, (a, b)| std::array::from_fn(|i| sums[i] + a[i] * b[i]));
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

pub fn scaled(scale: f32, values: &[f32]) -> Vec<f32> {
    values.iter().map(|value| scale * value).collect()
}

pub fn add_scaled(sum: &mut [f32], scale: f32, values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += scale * value);
}

/// Each stretch as long as the norm by itself: the whole, or each head.
pub fn normalize(norm: &Norm, values: &[f32]) -> Vec<f32> {
    let mut normed = values.to_vec();
    for part in normed.chunks_mut(norm.weight.len()) {
        let scale = (dot(part, part) / part.len() as f32 + norm.epsilon).sqrt().recip();
        part.iter_mut().zip(&norm.weight).for_each(|(value, weight)| *value *= scale * weight);
    }
    normed
}

pub fn softmax(scores: &[f32]) -> Vec<f32> {
    let highest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let powers: Vec<_> = scores.iter().map(|score| (score - highest).exp()).collect();
    scaled(powers.iter().sum::<f32>().recip(), &powers)
}
