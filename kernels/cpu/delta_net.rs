//! One head of a gated delta net, a token at a time.

use bytemuck::{Pod, Zeroable, cast_slice};
use kiln_model::plan::DeltaNet;

use super::elementwise::gated;
use super::vector::{Floats, LANES};

const SIZE: usize = DeltaNet::HEAD_SIZE;
pub const STRIPS: usize = SIZE / LANES;
/// The strips of the state that are worked on together: their sums fit the registers, and they the first cache.
const BAND: usize = 4;

pub type Head = [Floats; STRIPS];

/// A convolution's weights for a vector of channels.
pub type Taps = [Floats; DeltaNet::TAPS];

/// The latest inputs of a head's channels, the oldest first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Recent([Taps; STRIPS]);

/// By band of value dimensions, then by key dimension.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct State([[[Floats; BAND]; SIZE]; STRIPS / BAND]);

impl Recent {
    /// Takes in a token's channels, and returns the SiLU of their convolution.
    pub fn convolve(&mut self, channels: &Head, taps: &[Taps]) -> Head {
        std::array::from_fn(|strip| {
            let recent = &mut self.0[strip];
            recent.copy_within(1.., 0);
            recent[DeltaNet::TAPS - 1] = channels[strip];
            let sum = recent.iter().zip(&taps[strip]).fold(Floats::zeroed(), |sum, (x, &tap)| x.mul_add(tap, sum));
            gated(sum, sum)
        })
    }
}

impl State {
    /// Keeps the share `kept`, moves what `key` recalls towards `value` by `strength`, and returns what `query` recalls.
    pub fn step(&mut self, [query, key, value]: &[Head; 3], kept: f32, strength: f32) -> Head {
        let (query, key): (&[f32], &[f32]) = (cast_slice(query), cast_slice(key));
        let (kept, strength, mut result) = (Floats::splat(kept), Floats::splat(strength), Head::zeroed());
        for ((rows, value), result) in self.0.iter_mut().zip(value.chunks(BAND)).zip(result.chunks_mut(BAND)) {
            let mut sums = [Floats::zeroed(); BAND];
            for (row, &key) in rows.iter().zip(key) {
                sums = std::array::from_fn(|i| row[i].mul_add(Floats::splat(key), sums[i]));
            }
            let change: [Floats; BAND] = std::array::from_fn(|i| (value[i] - sums[i] * kept) * strength);
            sums = Zeroable::zeroed();
            for ((row, &key), &query) in rows.iter_mut().zip(key).zip(query) {
                *row = std::array::from_fn(|i| change[i].mul_add(Floats::splat(key), row[i] * kept));
                sums = std::array::from_fn(|i| row[i].mul_add(Floats::splat(query), sums[i]));
            }
            result.copy_from_slice(&sums);
        }
        result
    }
}
