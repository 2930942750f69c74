//! The quantised formats. A new one is a decoder in one of these modules and a line in [`product`].

mod codebook;
mod k;
mod small;
mod uneven;

use half::{bf16, f16};
use kiln_gguf::Format;

use super::Product;
use super::block::Block;
use super::float::FloatProduct;
use super::integer::IntegerProduct;
use super::vector::{Dot, Words};

/// The kernel for matrices of `format`.
pub fn product<D: Dot>(format: Format) -> &'static dyn Product {
    match format {
        Format::F32 => &FloatProduct::<f32>::KERNEL,
        Format::F16 => &FloatProduct::<f16>::KERNEL,
        Format::BF16 => &FloatProduct::<bf16>::KERNEL,
        Format::Q8_0 => &IntegerProduct::<small::Q8_0, D>::KERNEL,
        Format::Q4_0 => &IntegerProduct::<small::Q4_0, D>::KERNEL,
        Format::Q4_1 => &IntegerProduct::<small::Q4_1, D>::KERNEL,
        Format::Q5_0 => &IntegerProduct::<small::Q5_0, D>::KERNEL,
        Format::Q5_1 => &IntegerProduct::<small::Q5_1, D>::KERNEL,
        Format::Q2_K => &IntegerProduct::<k::Q2K, D>::KERNEL,
        Format::Q3_K => &IntegerProduct::<k::Q3K, D>::KERNEL,
        Format::Q4_K => &IntegerProduct::<k::Q4K, D>::KERNEL,
        Format::Q5_K => &IntegerProduct::<k::Q5K, D>::KERNEL,
        Format::Q6_K => &IntegerProduct::<k::Q6K, D>::KERNEL,
        Format::IQ1_S => &IntegerProduct::<codebook::Iq1S, D>::KERNEL,
        Format::IQ1_M => &IntegerProduct::<codebook::Iq1M, D>::KERNEL,
        Format::IQ2_XXS => &IntegerProduct::<codebook::Iq2Xxs, D>::KERNEL,
        Format::IQ2_XS => &IntegerProduct::<codebook::Iq2Xs, D>::KERNEL,
        Format::IQ2_S => &IntegerProduct::<codebook::Iq2S, D>::KERNEL,
        Format::IQ3_XXS => &IntegerProduct::<codebook::Iq3Xxs, D>::KERNEL,
        Format::IQ3_S => &IntegerProduct::<codebook::Iq3S, D>::KERNEL,
        Format::IQ4_NL => &IntegerProduct::<uneven::Iq4Nl, D>::KERNEL,
        Format::IQ4_XS => &IntegerProduct::<uneven::Iq4Xs, D>::KERNEL,
        Format::MXFP4 => &IntegerProduct::<uneven::Mxfp4, D>::KERNEL,
    }
}

/// The eight codes from `at` on, given a way to get four.
#[inline(always)]
fn eight(at: usize, four: impl Fn(usize) -> Words) -> [Words; 2] {
    [four(at), four(at + 4)]
}

/// Four of the nibbles at `offset`, which lie in runs of `run` bytes: all the low nibbles of a run, then the high.
#[inline(always)]
fn nibbles(block: Block, offset: usize, run: usize, at: usize) -> Words {
    block.fields(offset + at / (2 * run) * run + at % run, 4, at / run % 2, 0)
}
