//! Products in `f32` arithmetic: of F32, F16 and BF16 weights, and of the attention cache.

use std::marker::PhantomData;

use bytemuck::{Zeroable, cast_slice};
use kiln_gguf::Format;

use super::block::{Bytes, fill_lane};
use super::fixed::{Columns, PIECE};
use super::vector::{CACHE_LINE, Element, Floats, LANES, TILE, Words, read_ahead};
use super::{Path, Product};

/// Adds to each of `sums` the strip `columns` times the next input. The inputs start `stride` values apart.
pub fn accumulate<E: Element>(columns: &[[E; LANES]], inputs: &[f32], stride: usize, sums: &mut [Floats]) {
    for (index, sums) in sums.chunks_mut(TILE).enumerate() {
        let tile = match sums.len() {
            1 => tile::<E, 1>,
            2 => tile::<E, 2>,
            3 => tile::<E, 3>,
            4 => tile::<E, 4>,
            5 => tile::<E, 5>,
            _ => tile::<E, TILE>,
        };
        tile(columns, &inputs[index * TILE * stride..], stride, sums);
    }
}

fn tile<E: Element, const N: usize>(columns: &[[E; LANES]], inputs: &[f32], stride: usize, totals: &mut [Floats]) {
    let inputs: [&[f32]; N] = std::array::from_fn(|index| &inputs[index * stride..][..columns.len()]);
    let mut sums: [Floats; N] = std::array::from_fn(|index| totals[index]);
    for at in 0..columns.len() {
        read_ahead(columns[at].as_ptr().cast(), size_of::<[E; LANES]>());
        let column = E::widen(&columns[at]);
        for index in 0..N {
            sums[index] = column.mul_add(Floats::splat(inputs[index][at]), sums[index]);
        }
    }
    totals.copy_from_slice(&sums);
}

pub struct FloatProduct<E>(PhantomData<E>);

impl<E> FloatProduct<E> {
    pub const KERNEL: Self = Self(PhantomData);
}

/// Lays out up to [`LANES`] rows of the file as a strip, which is as long as one row.
pub fn interleave<E: Element>(rows: &[u8], strip: &mut [Bytes]) {
    // A part at a time, so that what is being filled stays in the first-level cache.
    const PART: usize = 256;
    let fill_lane = if size_of::<E>() == 2 { fill_lane::<2> } else { fill_lane::<4> };
    let row_bytes = strip.len();
    for (index, part) in strip.chunks_mut(PART).enumerate() {
        for (lane, row) in rows.chunks(row_bytes).enumerate() {
            fill_lane(&row[index * PART..], lane, part);
        }
    }
}

impl<E: Element> Columns for FloatProduct<E> {
    const FORMAT: Format = E::FORMAT;
    const FIXED_FROM: usize = 24;

    #[inline(always)]
    fn piece(strip: &[Bytes], index: usize, columns: &mut [Floats; PIECE]) {
        let stored: &[[E; LANES]] = &cast_slice(strip)[index * PIECE..];
        columns.iter_mut().zip(stored).for_each(|(column, stored)| *column = E::widen(stored));
        columns[stored.len().min(PIECE)..].fill(Floats::zeroed());
    }
}

impl<E: Element> Product for FloatProduct<E> {
    /// With a cache line of padding, lest the inputs of a tile compete for one set of the cache.
    fn encoded_words(&self, columns: usize) -> usize {
        columns.next_multiple_of(LANES) + CACHE_LINE / 4
    }

    fn encode(&self, input: &[Floats], encoded: &mut [u32]) {
        encoded[..input.len() * LANES].copy_from_slice(cast_slice(input));
    }

    fn path(&self, _: usize) -> Path {
        Path::Float
    }

    fn multiply(&self, strip: &[Bytes], inputs: &[u32], _: &mut Vec<Words>, outputs: &mut [Floats]) {
        let columns = cast_slice(strip);
        outputs.fill(Floats::zeroed());
        accumulate::<E>(columns, cast_slice(inputs), self.encoded_words(columns.len()), outputs);
    }
}
