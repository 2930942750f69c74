//! The two forms in which a tile reads quantised weights: as they are stored, or decoded beforehand.

use std::marker::PhantomData;

use bytemuck::{Zeroable, must_cast as cast};

use super::Sizes;
use crate::kernels::block::{Block, Bytes, Quantised};
use crate::kernels::vector::{CACHE_LINE, Floats, Words, prefetch, read_ahead};

/// Where a product gets its weights.
pub trait Source: Copy {
    fn group(self, block: usize, group: usize) -> impl Group;
}

/// One group of weights of each row of a strip.
pub trait Group {
    /// The eight codes from `4 * quad` on.
    fn codes(&self, quad: usize) -> [Words; 2];
    fn scale(&self) -> Floats;
    fn minimum(&self) -> Floats;
}

/// A strip, decoded as it is read.
pub struct Packed<'a, F> {
    strip: &'a [Bytes],
    format: PhantomData<F>,
}

impl<'a, F> Packed<'a, F> {
    pub fn new(strip: &'a [Bytes]) -> Self {
        Self { strip, format: PhantomData }
    }
}

impl<F: Quantised> Source for &Packed<'_, F> {
    #[inline(always)]
    fn group(self, block: usize, group: usize) -> impl Group {
        let block = &self.strip[block * F::BLOCK_BYTES..][..F::BLOCK_BYTES];
        read_ahead(block.as_ptr().cast::<u8>().wrapping_add(group * F::GROUP_BYTES), F::GROUP_BYTES);
        PackedGroup { block: Block(block), index: group, format: self.format }
    }
}

struct PackedGroup<'a, F> {
    block: Block<'a>,
    index: usize,
    format: PhantomData<F>,
}

impl<F: Quantised> Group for PackedGroup<'_, F> {
    #[inline(always)]
    fn codes(&self, quad: usize) -> [Words; 2] {
        F::codes(self.block, self.index * F::GROUP + 4 * quad)
    }

    #[inline(always)]
    fn scale(&self) -> Floats {
        F::scale(self.block, self.index)
    }

    #[inline(always)]
    fn minimum(&self) -> Floats {
        F::minimum(self.block, self.index)
    }
}

/// A strip that has been decoded. Each pass over it fetches a part of the next strip from memory.
pub struct Panel<'a, F> {
    vectors: &'a [Words],
    ahead: *const u8,
    /// The bytes from one prefetch to the next.
    pace: usize,
    format: PhantomData<F>,
}

impl<'a, F: Quantised> Panel<'a, F> {
    /// Decodes a strip into `room`, for so many passes.
    #[inline(never)]
    pub fn decode(packed: &Packed<F>, passes: usize, room: &'a mut Vec<Words>) -> Self {
        let length = packed.strip.len() / F::BLOCK_BYTES * F::GROUPS * F::PANEL_VECTORS;
        room.resize(room.len().max(length), Words::zeroed());
        let vectors = &mut room[..length];
        for (block, vectors) in vectors.chunks_exact_mut(F::GROUPS * F::PANEL_VECTORS).enumerate() {
            for (index, decoded) in vectors.chunks_exact_mut(F::PANEL_VECTORS).enumerate() {
                let group = packed.group(block, index);
                decoded[0] = cast(group.scale());
                unrolled!(pair < F::QUADS / 2 => {
                    [decoded[1 + 2 * pair], decoded[2 + 2 * pair]] = group.codes(2 * pair);
                });
                if F::ZERO.is_none() {
                    decoded[1 + F::QUADS] = cast(group.minimum());
                }
            }
        }
        let pace = F::GROUP_BYTES.div_ceil(F::FETCHES * passes).min(CACHE_LINE);
        Self { vectors, ahead: packed.strip.as_ptr_range().end.cast(), pace, format: PhantomData }
    }

    pub fn end_pass(&mut self) {
        self.ahead = self.ahead.wrapping_add(self.vectors.len() / F::PANEL_VECTORS * F::FETCHES * self.pace);
    }
}

impl<F: Quantised> Source for &Panel<'_, F> {
    #[inline(always)]
    fn group(self, block: usize, group: usize) -> impl Group {
        let index = block * F::GROUPS + group;
        for part in 0..F::FETCHES {
            prefetch(self.ahead.wrapping_add((index * F::FETCHES + part) * self.pace));
        }
        &self.vectors[index * F::PANEL_VECTORS..][..F::PANEL_VECTORS]
    }
}

/// A group in a panel: its scale, its codes and any minimum.
impl Group for &[Words] {
    #[inline(always)]
    fn codes(&self, quad: usize) -> [Words; 2] {
        [self[1 + quad], self[2 + quad]]
    }

    #[inline(always)]
    fn scale(&self) -> Floats {
        cast(self[0])
    }

    #[inline(always)]
    fn minimum(&self) -> Floats {
        cast(self[self.len() - 1])
    }
}
