//! The CPU's vector kernels. They know nothing of threads or models, and each is written once, over [`vector`].
//!
//! A matrix is held in *strips* of [`LANES`] rows, laid out so that a vector holds one row in each lane. A product then
//! broadcasts its inputs, and needs no sums across lanes.

pub mod attention;
mod block;
pub mod delta_net;
pub mod elementwise;
mod float;
mod formats;
mod integer;
#[cfg(test)]
mod tests;
mod vector;

use kiln_gguf::Format;

pub use block::Bytes;
use vector::Dot;
pub use vector::{Floats, LANES, Words};

/// Multiplies the strips of one weight format by inputs.
pub trait Product: Sync {
    /// Lays out up to [`LANES`] rows of the file as a strip, which is as long as one row.
    fn interleave(&self, rows: &[u8], strip: &mut [Bytes]);

    /// The words that an input of `columns` values takes once encoded.
    fn encoded_words(&self, columns: usize) -> usize;

    /// Puts one input in the form that `multiply` reads.
    fn encode(&self, input: &[Floats], encoded: &mut [u32]);

    /// Whether so many inputs take the path on which a strip is first decoded into a panel.
    fn uses_panel(&self, inputs: usize) -> bool;

    /// Sets each of `outputs` to the strip times the next of the encoded `inputs`. `panel` is scratch space.
    fn multiply(&self, strip: &[Bytes], inputs: &[u32], panel: &mut Vec<Words>, outputs: &mut [Floats]);
}

/// The instructions with which quantised weights are multiplied: the one choice that is made at run time.
#[derive(Clone, Copy)]
pub struct Dots {
    pub name: &'static str,
    is_available: fn() -> bool,
    product: fn(Format) -> &'static dyn Product,
}

impl Dots {
    /// Those that this level holds, the fastest last.
    pub const ALL: &[Self] = &[
        Self::of::<vector::Pairwise>(),
        #[cfg(any(target_feature = "avx2", target_arch = "aarch64"))]
        Self::of::<vector::fused::Fused>(),
    ];

    const fn of<D: Dot>() -> Self {
        Self { name: D::NAME, is_available: D::is_available, product: formats::product::<D> }
    }

    pub fn is_available(self) -> bool {
        (self.is_available)()
    }

    pub fn product(self, format: Format) -> &'static dyn Product {
        assert!(self.is_available());
        (self.product)(format)
    }
}
