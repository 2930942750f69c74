//! The ways to multiply small integers and sum the products in each lane.

use bytemuck::must_cast as cast;

use super::{Floats, Words, isa};

/// The instructions that a CPU multiplies with. As a [`Dot`], they take codes of all eight bits.
pub trait Instructions: Dot + HalfDot {
    const NAME: &str;
    /// Whether their [`HalfDot`] is faster than arithmetic in `f32`.
    const HALVES_BEAT_FLOATS: bool = false;
    /// Whether it is faster than their [`Dot`].
    const HALVES_BEAT_BYTES: bool = false;
    /// For codes of up to seven bits.
    type Small: Dot;

    fn is_available() -> bool;
}

/// Sums the products of four bytes of codes and four of inputs, which are signed and never -128.
///
/// `step` builds a run's *partial* sum, and `add_run` adds that, times the run's multiple, to the span's sum. The
/// provided methods are for partial sums of 32 bits, and keep the span's sum as `f32`.
pub trait Dot: 'static {
    /// Whether a partial sum is two of 16 bits, for the first and the last two bytes. They wrap, so only the last must fit.
    const IN_HALVES: bool = false;
    /// Whether `step` takes codes as signed, which matters for those above 127.
    const SIGNED_CODES: bool = false;

    fn step(partial: Words, codes: Words, inputs: Words) -> Words;

    /// What `add_run` takes. The unit is applied either here or in `total`.
    #[inline(always)]
    fn factor(multiples: Words, unit: Floats) -> Words {
        cast(multiples.to_floats() * unit)
    }

    #[inline(always)]
    fn add_run(sum: Words, partial: Words, factor: Words) -> Words {
        cast(partial.to_floats().mul_add(cast(factor), cast(sum)))
    }

    #[inline(always)]
    fn total(sum: Words, _unit: Floats) -> Floats {
        cast(sum)
    }
}

/// Sums the products of four signed halves of weights and four of inputs, in 32 bits that wrap.
pub trait HalfDot: 'static {
    /// The greatest magnitude of an operand.
    const LARGEST: i16;
    /// How many vectors of sums the registers hold.
    const TILE: usize;

    /// Adds the products, and perhaps an *excess*: what it would add for zero weights, plus what for zero inputs.
    fn step(sum: Words, weights: [Words; 2], inputs: [Words; 2]) -> Words;

    /// What `step` adds for these inputs and zero weights.
    #[inline(always)]
    fn excess(_inputs: [i16; 4]) -> i32 {
        0
    }
}

/// What every CPU of the level has.
pub struct Plain;

impl Instructions for Plain {
    const NAME: &str = "plain";
    const HALVES_BEAT_BYTES: bool = cfg!(target_arch = "x86_64");
    type Small = Pairwise;

    fn is_available() -> bool {
        true
    }
}

impl Dot for Plain {
    const SIGNED_CODES: bool = true;

    #[inline(always)]
    fn step(partial: Words, codes: Words, inputs: Words) -> Words {
        Words(both!(isa::signed_dot: partial, codes, inputs)).opaque()
    }
}

/// Winograd's identity, (w + y)(v + x) = wx + vy + (wv + xy), trades half of the multiplications for additions, which
/// more of a core's units can do.
impl HalfDot for Plain {
    const LARGEST: i16 = i16::MAX / 2;
    const TILE: usize = 4;

    #[inline(always)]
    fn step(sum: Words, [w, v]: [Words; 2], [x, y]: [Words; 2]) -> Words {
        let (first, second) = (Words(both!(isa::add_halves: w, y)), Words(both!(isa::add_halves: v, x)));
        (sum + Words(both!(isa::half_products: first, second))).opaque()
    }

    #[inline(always)]
    fn excess(inputs: [i16; 4]) -> i32 {
        let [a, b, c, d] = inputs.map(i32::from);
        a * c + b * d
    }
}

/// Sums in 16 bits, which take half the instructions of [`Plain`]. The span's sum is an integer.
pub struct Pairwise;

impl Dot for Pairwise {
    const IN_HALVES: bool = true;

    #[inline(always)]
    fn step(partial: Words, codes: Words, inputs: Words) -> Words {
        let products = Words(both!(isa::byte_products: codes, inputs));
        Words(both!(isa::add_halves: partial, products)).opaque()
    }

    #[inline(always)]
    fn factor(multiples: Words, _: Floats) -> Words {
        (multiples & 0xffff) | (multiples << 16)
    }

    #[inline(always)]
    fn add_run(sum: Words, partial: Words, factor: Words) -> Words {
        sum + Words(both!(isa::half_products: partial, factor))
    }

    #[inline(always)]
    fn total(sum: Words, unit: Floats) -> Floats {
        sum.to_floats() * unit
    }
}
