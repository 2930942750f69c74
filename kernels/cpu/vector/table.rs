//! Look-ups in codebooks, whose entries are four nibbles.
//!
//! AVX-512 permutes the table. The other levels load an entry at a time, which is faster than their gathers.

use std::array::from_fn;
use std::ptr::read_volatile;

use bytemuck::must_cast as cast;

use super::{LANES, Words, isa};

/// A codebook, whose length is a power of two from 256 on.
#[repr(C, align(64))]
pub struct Table<const N: usize> {
    /// With the middle nibbles swapped, so that one shift spreads all four.
    packed: [u16; N],
    /// A nibble to a byte. In a table of 512, the upper nibbles hold the entry that is 256 further on.
    spread: [u32; N],
}

/// An index for each lane.
#[derive(Clone, Copy)]
pub struct Indices {
    /// Which byte of a word holds the low eight bits.
    pub byte: usize,
    /// The other bits, shifted down.
    pub high: Words,
}

impl<const N: usize> Table<N> {
    pub const fn new(entries: [u16; N]) -> Self {
        let (mut packed, mut spread, mut index) = ([0; N], [0; N], 0);
        while index < N {
            let entry = entries[index];
            packed[index] = entry & 0xf00f | (entry & 0x00f0) << 4 | (entry & 0x0f00) >> 4;
            let bytes = (packed[index] as u32 | (packed[index] as u32) << 12) & 0x0f0f_0f0f;
            if N == 512 && index >= 256 {
                spread[index - 256] |= bytes << 4
            } else {
                spread[index] = bytes
            }
            index += 1;
        }
        Self { packed, spread }
    }

    /// The entries of one of two `indices`, with a nibble in each byte. `words` holds the indices' low bytes. Permutes
    /// find both at once, and the compiler keeps the other for the next call.
    #[inline(always)]
    pub fn look_up(&self, words: &[[u8; 4]; LANES], indices: [Indices; 2], which: usize) -> Words {
        let ([first, second], Indices { byte, high }) = (indices, indices[which]);
        if N <= 512 && !cfg!(target_feature = "avx512bw") {
            // No address waits for a vector: the ninth bit chooses between two entries afterwards.
            let both = self.load(|lane| fetch(&words[lane][byte]).into());
            return if N == 256 { both } else { Words(both!(isa::shift_each_right: both, high << 2)) & 0x0f0f_0f0f };
        }
        let words: Words = cast(*words);
        let low = ((words >> (8 * first.byte)) & 0xff) | (((words >> (8 * second.byte)) & 0xff) << 16);
        self.look_up_half(low | (first.high << 8) | (second.high << 24), which)
    }

    #[cfg(target_feature = "avx512bw")]
    #[inline(always)]
    fn look_up_half(&self, indices: Words, half: usize) -> Words {
        let entries = (Words(isa::look_up_halves(indices.0, &self.packed)) >> (16 * half)) & 0xffff;
        (entries | (entries << 12)) & 0x0f0f_0f0f
    }

    #[cfg(not(target_feature = "avx512bw"))]
    #[inline(always)]
    fn look_up_half(&self, indices: Words, half: usize) -> Words {
        let indices: [[u16; 2]; LANES] = cast(indices);
        self.load(|lane| fetch(&indices[lane][half]).into())
    }

    #[inline(always)]
    fn load(&self, index: impl Fn(usize) -> usize) -> Words {
        let register = |first: usize| -> isa::Int {
            isa::opaque(cast::<[u32; LANES / 2], _>(from_fn(|lane| self.spread[index(first + lane) % N])))
        };
        Words([register(0), register(LANES / 2)])
    }
}

/// A load that stays one. The compiler would rather take the value out of a vector, which is slower.
#[inline(always)]
fn fetch<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid to read.
    unsafe { read_volatile(value) }
}
