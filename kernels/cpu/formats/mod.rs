//! The quantised formats. A new one is a decoder in one of these modules and a line in [`kernels`].

mod codebook;
mod k;
mod small;
mod uneven;

use half::{bf16, f16};
use kiln_gguf::Format;

use super::block::{self, Block, Quantised};
use super::fixed::{Columns, FixedProduct};
use super::float::{self, FloatProduct};
use super::integer::IntegerProduct;
use super::vector::{Element, Instructions, Words};
use super::{Kernels, Product};

/// The kernels for matrices of `format`.
pub fn kernels<I: Instructions>(format: Format) -> Kernels {
    match format {
        Format::F32 => float::<f32, I>(),
        Format::F16 => float::<f16, I>(),
        Format::BF16 => float::<bf16, I>(),
        Format::Q8_0 => large::<small::Q8_0, I>(),
        Format::Q4_0 => small::<small::Q4_0, I>(),
        Format::Q4_1 => small::<small::Q4_1, I>(),
        Format::Q5_0 => small::<small::Q5_0, I>(),
        Format::Q5_1 => small::<small::Q5_1, I>(),
        Format::Q2_K => small::<k::Q2K, I>(),
        Format::Q3_K => small::<k::Q3K, I>(),
        Format::Q4_K => small::<k::Q4K, I>(),
        Format::Q5_K => small::<k::Q5K, I>(),
        Format::Q6_K => small::<k::Q6K, I>(),
        Format::IQ1_S => small::<codebook::Iq1S, I>(),
        Format::IQ1_M => small::<codebook::Iq1M, I>(),
        Format::IQ2_XXS => small::<codebook::Iq2Xxs, I>(),
        Format::IQ2_XS => small::<codebook::Iq2Xs, I>(),
        Format::IQ2_S => small::<codebook::Iq2S, I>(),
        Format::IQ3_XXS => small::<codebook::Iq3Xxs, I>(),
        Format::IQ3_S => small::<codebook::Iq3S, I>(),
        Format::IQ4_NL => large::<uneven::Iq4Nl, I>(),
        Format::IQ4_XS => large::<uneven::Iq4Xs, I>(),
        Format::MXFP4 => small::<uneven::Mxfp4, I>(),
    }
}

fn float<E: Element, I: Instructions>() -> Kernels {
    // F32 weights are never rounded.
    let fixed =
        if const { I::HALVES_BEAT_FLOATS && size_of::<E>() == 2 } { fixed::<FloatProduct<E>, I>() } else { None };
    Kernels { interleave: float::interleave::<E>, usual: &FloatProduct::<E>::KERNEL, fixed }
}

/// For codes of up to seven bits.
fn small<F: Quantised, I: Instructions>() -> Kernels {
    Kernels { interleave: block::interleave::<F>, usual: &IntegerProduct::<F, I::Small>::KERNEL, fixed: None }
}

/// For codes of eight bits.
fn large<F: Quantised, I: Instructions>() -> Kernels {
    let fixed = if I::HALVES_BEAT_BYTES { fixed::<F, I>() } else { None };
    Kernels { interleave: block::interleave::<F>, usual: &IntegerProduct::<F, I>::KERNEL, fixed }
}

fn fixed<C: Columns, I: Instructions>() -> Option<(usize, &'static dyn Product)> {
    Some((C::FIXED_FROM, &FixedProduct::<C, I>::KERNEL))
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
