//! Products in 16-bit fixed point, for many inputs, of weights that are too wide for the fastest products of bytes.
//!
//! Each span of a row, and of an input, is scaled to the same Euclidean length and rounded. By the Cauchy-Schwarz
//! inequality, no sum of products then overflows. The rounding is about as fine as that of an f16.

use std::array::from_fn;
use std::marker::PhantomData;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut, must_cast as cast};
use kiln_gguf::Format;

use super::block::Bytes;
use super::elementwise::sum_of_squares;
use super::vector::{CACHE_LINE, Floats, HalfDot, LANES, Words, prefetch, prefetch_all};
use super::{Path, Product};

const SPAN: usize = 256;

/// Columns are taken so many at a time, and the last are filled up with zeros.
pub const PIECE: usize = 32;

/// An encoded span starts with its scale, and what takes off its excess.
const HEAD: usize = 2;

/// Adding this to a small number leaves the nearest integer in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// A format whose strips can be read as columns of `f32`.
pub trait Columns: 'static {
    const FORMAT: Format;
    /// From how many inputs on it pays to round the columns.
    const FIXED_FROM: usize;

    /// The columns from `PIECE * index` on.
    fn piece(strip: &[Bytes], index: usize, columns: &mut [Floats; PIECE]);
}

pub struct FixedProduct<C, D>(PhantomData<fn(C, D)>);

impl<C: Columns, D: HalfDot> FixedProduct<C, D> {
    pub const KERNEL: Self = Self(PhantomData);

    /// The scale of a span with this sum of squares. It leaves room for each value to be rounded away from zero.
    #[inline(always)]
    fn scale(squares: f32) -> f32 {
        // Squares that underflow must not make it too small.
        (squares + 1e-34).sqrt() / (f32::from(D::LARGEST) - 16.0)
    }

    /// Rounds a span's columns, and packs them in pairs. Returns the scales, and what takes off the excess.
    #[inline(never)]
    fn round(columns: &[Floats], panel: &mut [[Words; 2]]) -> (Floats, Words) {
        let quads = columns.as_chunks::<4>().0;
        let square = |sums: [Floats; 4], quad: &[Floats; 4]| from_fn(|at| quad[at].mul_add(quad[at], sums[at]));
        let [a, b, c, d] = quads.iter().fold(Zeroable::zeroed(), square);
        let scales: Floats = cast((a + b + c + d).lanes().map(Self::scale));
        let (factors, mut excess) = (Floats::splat(1.0) / scales, Words::zeroed());
        for (quad, packed) in quads.iter().zip(panel) {
            let rounded = |at: usize| cast::<_, Words>(quad[at].mul_add(factors, Floats::splat(ROUNDER)));
            *packed = from_fn(|pair| (rounded(2 * pair) & 0xffff) | (rounded(2 * pair + 1) << 16));
            excess = D::step(excess, *packed, Zeroable::zeroed());
        }
        (scales, Words::zeroed() - excess)
    }

    /// Adds to `outputs` a span of weights times that of up to `N` inputs. If they are fewer, the last is repeated.
    #[inline(never)]
    fn tile<const N: usize>(span: &Rounded, inputs: &[u32], stride: usize, outputs: &mut [Floats]) {
        let length = HEAD + 2 * span.quads.len();
        let inputs: [&[u32]; N] = from_fn(|index| &inputs[index.min(outputs.len() - 1) * stride..][..length]);
        let mut sums: [Words; N] = from_fn(|index| Words::splat(inputs[index][1]) + span.start);
        let pieces = span.quads.as_chunks::<{ PIECE / 4 }>().0;
        let halves: [&[[[u32; 2]; PIECE / 4]]; N] = from_fn(|at| &cast_slice(&inputs[at][HEAD..])[..pieces.len()]);
        for (piece, weights) in pieces.iter().enumerate() {
            for halves in halves {
                prefetch(halves[piece].as_ptr().cast::<u32>().wrapping_add(N * stride + HEAD).cast());
            }
            for (quad, &weights) in weights.iter().enumerate() {
                for (sum, halves) in sums.iter_mut().zip(halves) {
                    let [first, second] = halves[piece][quad];
                    *sum = D::step(*sum, weights, [Words::splat(first), Words::splat(second)]);
                }
            }
        }
        let products: [Floats; N] = from_fn(|index| sums[index].to_floats() * span.scales);
        for ((output, product), input) in outputs.iter_mut().zip(products).zip(inputs) {
            *output = product.mul_add(cast(Words::splat(input[0])), *output);
        }
    }
}

/// One span of each row of a strip.
struct Rounded<'a> {
    quads: &'a [[Words; 2]],
    scales: Floats,
    start: Words,
}

impl<C: Columns, D: HalfDot> Product for FixedProduct<C, D> {
    fn encoded_words(&self, columns: usize) -> usize {
        columns.next_multiple_of(PIECE) / 2 + HEAD * columns.div_ceil(SPAN)
    }

    fn encode(&self, input: &[Floats], encoded: &mut [u32]) {
        for (values, span) in cast_slice(input).chunks(SPAN).zip(encoded.chunks_mut(HEAD + SPAN / 2)) {
            let scale = Self::scale(sum_of_squares(values));
            let (factor, halves): (f32, &mut [i16]) = (scale.recip(), cast_slice_mut(&mut span[HEAD..]));
            halves.iter_mut().zip(values).for_each(|(half, value)| *half = (value * factor + ROUNDER).to_bits() as i16);
            halves[values.len()..].fill(0);
            let excess: i32 = halves.as_chunks().0.iter().map(|&quad| D::excess(quad)).sum();
            [span[0], span[1]] = [scale.to_bits(), -excess as u32];
        }
    }

    fn path(&self, _: usize) -> Path {
        Path::Fixed
    }

    fn multiply(&self, strip: &[Bytes], inputs: &[u32], room: &mut Vec<Words>, outputs: &mut [Floats]) {
        room.resize(room.len().max(SPAN + SPAN / 2), Words::zeroed());
        let (columns, panel) = room[..SPAN + SPAN / 2].split_at_mut(SPAN);
        let (columns, panel): (&mut [Floats], _) = (cast_slice_mut(columns), panel.as_chunks_mut().0);
        let (stride, width) =
            (inputs.len() / outputs.len(), strip.len() / C::FORMAT.block_bytes() * C::FORMAT.block_values());
        // Each tile fetches its share of the next span's weights.
        let span_bytes = C::FORMAT.bytes_for(SPAN) * LANES;
        let share = span_bytes.div_ceil(outputs.len().div_ceil(D::TILE)).next_multiple_of(CACHE_LINE);
        outputs.fill(Floats::zeroed());
        for (index, first) in (0..width).step_by(SPAN).enumerate() {
            let columns = &mut columns[..SPAN.min(width - first).next_multiple_of(PIECE)];
            for (piece, columns) in (first / PIECE..).zip(columns.as_chunks_mut().0) {
                C::piece(strip, piece, columns);
            }
            let (scales, start) = Self::round(columns, panel);
            let span = Rounded { quads: &panel[..columns.len() / 4], scales, start };
            let next = strip.as_ptr().cast::<u8>().wrapping_add((index + 1) * span_bytes);
            for (tile, outputs) in outputs.chunks_mut(D::TILE).enumerate() {
                prefetch_all(next.wrapping_add(tile * share), share);
                let inputs = &inputs[tile * D::TILE * stride + index * (HEAD + SPAN / 2)..];
                match outputs.len() {
                    1 | 2 => Self::tile::<2>(&span, inputs, stride, outputs),
                    3 | 4 => Self::tile::<4>(&span, inputs, stride, outputs),
                    _ => Self::tile::<6>(&span, inputs, stride, outputs),
                }
            }
        }
    }
}
