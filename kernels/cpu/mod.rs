//! The CPU's vector kernels. They know nothing of threads or models, and each is written once, over [`vector`].
//!
//! A matrix is held in *strips* of [`LANES`] rows, laid out so that a vector holds one row in each lane. A product then
//! broadcasts its inputs, and needs no sums across lanes.

pub mod attention;
mod block;
pub mod delta_net;
pub mod elementwise;
mod fixed;
mod float;
mod formats;
mod integer;
#[cfg(test)]
mod tests;
mod vector;

use kiln_gguf::Format;

pub use block::Bytes;
use vector::Instructions;
pub use vector::{Floats, LANES, Words, prefetch_next};

/// Multiplies the strips of one weight format by inputs.
pub trait Product: Sync {
    /// The words that an input of `columns` values takes once encoded.
    fn encoded_words(&self, columns: usize) -> usize;

    /// Puts one input, with zeros after its end, in the form that `multiply` reads.
    fn encode(&self, input: &[Floats], encoded: &mut [u32]);

    /// How `multiply` takes so many inputs.
    fn path(&self, inputs: usize) -> Path;

    /// Sets each of `outputs` to the strip times the next of the encoded `inputs`. `panel` is scratch space.
    fn multiply(&self, strip: &[Bytes], inputs: &[u32], panel: &mut Vec<Words>, outputs: &mut [Floats]);
}

/// The inner loops of a [`Product`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Path {
    /// In `f32`.
    Float,
    /// In bytes, which are decoded as they stream from memory.
    Stream,
    /// In bytes, which are first decoded into a panel.
    Panel,
    /// In 16-bit fixed point.
    Fixed,
}

/// All that is particular to one weight format.
#[derive(Clone, Copy)]
pub struct Kernels {
    /// Lays out up to [`LANES`] rows of the file as a strip, which is as long as one row.
    pub interleave: fn(rows: &[u8], strip: &mut [Bytes]),
    usual: &'static dyn Product,
    /// A product that is faster from so many inputs on.
    fixed: Option<(usize, &'static dyn Product)>,
}

impl Kernels {
    /// The fastest for so many inputs.
    pub fn product(self, inputs: usize) -> &'static dyn Product {
        match self.fixed {
            Some((least, fixed)) if inputs >= least => fixed,
            _ => self.usual,
        }
    }
}

/// The instructions with which integers are multiplied: the one choice that is made at run time.
#[derive(Clone, Copy)]
pub struct Dots {
    pub name: &'static str,
    is_available: fn() -> bool,
    kernels: fn(Format) -> Kernels,
}

impl Dots {
    /// Those that this level holds, the fastest last.
    pub const ALL: &[Self] = &[
        Self::of::<vector::Plain>(),
        #[cfg(any(target_feature = "avx2", target_arch = "aarch64"))]
        Self::of::<vector::fused::Fused>(),
    ];

    const fn of<I: Instructions>() -> Self {
        Self { name: I::NAME, is_available: I::is_available, kernels: formats::kernels::<I> }
    }

    pub fn is_available(self) -> bool {
        (self.is_available)()
    }

    pub fn kernels(self, format: Format) -> Kernels {
        assert!(self.is_available());
        (self.kernels)(format)
    }

    /// The paths that products of `format` can take, whether or not this CPU has the instructions.
    pub fn paths(self, format: Format) -> Vec<Path> {
        let Kernels { usual, fixed, .. } = (self.kernels)(format);
        let mut paths = vec![usual.path(1), usual.path(usize::MAX)];
        paths.dedup();
        paths.extend(fixed.map(|_| Path::Fixed));
        paths
    }
}
