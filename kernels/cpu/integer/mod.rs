//! Products of quantised weights and inputs rounded to 8 bits.

/// A loop of up to four rounds, written out, so that the shifts of a format's decoder become constants.
macro_rules! unrolled {
    ($round:ident < $rounds:expr => $body:block) => {
        unrolled!(0 1 2 3: $round < $rounds => $body)
    };
    ($($value:literal)*: $round:ident < $rounds:expr => $body:block) => {
        $(let $round: usize = $value; if $round < $rounds $body)*
    };
}

mod input;
mod source;
mod tile;

use std::marker::PhantomData;

use super::block::{Bytes, Quantised};
use super::vector::{Dot, Floats, LANES, TILE, Words};
use super::{Path, Product};
use source::{Packed, Panel};
use tile::tile;

/// The most inputs that share a scale. Half a large block rounds more finely than a whole one, for 1% of the speed.
const LONGEST_SPAN: usize = 128;

/// A format, a way to multiply it, and the sizes that follow from the two.
///
/// A row is cut into *spans*, whose inputs share a scale, and a span into *runs*, which are summed as integers.
trait Scheme {
    type Format: Quantised;
    type Dot: Dot;

    const BLOCK: usize = Self::Format::FORMAT.block_values();
    const BLOCK_BYTES: usize = Self::Format::FORMAT.block_bytes();
    const SPAN: usize = if Self::BLOCK > LONGEST_SPAN { LONGEST_SPAN } else { Self::BLOCK };
    /// A group of the format, or as much of one as a partial sum can hold.
    const RUN: usize = {
        let magnitude = if let Some(zero) = Self::Format::ZERO { zero } else { Self::Format::LARGEST };
        let mut run = Self::Format::GROUP;
        while Self::Dot::IN_HALVES && run / 2 * magnitude as usize * 127 > i16::MAX as usize {
            run /= 2;
        }
        assert!(run >= 8);
        run
    };
    const RUNS: usize = Self::SPAN / Self::RUN;
    /// The words of four codes, or of four inputs, in a run.
    const QUADS: usize = Self::RUN / 4;
    const SPAN_WORDS: usize = 1 + Self::RUNS * (1 + Self::QUADS);
    /// A run's share of a strip.
    const RUN_BYTES: usize = (Self::BLOCK_BYTES * LANES * Self::RUN).div_ceil(Self::BLOCK);

    const HAS_MULTIPLES: bool = Self::BLOCK > Self::Format::GROUP;
    const HAS_MINIMUMS: bool = Self::Format::ZERO.is_none();
    /// Whether codes are made signed, by taking off a zero of 128. They then need no correction.
    const SIGNED: bool = {
        assert!(Self::Format::LARGEST < 128 || matches!(Self::Format::ZERO, Some(128)));
        Self::Dot::SIGNED_CODES && Self::Format::LARGEST >= 128
    };
}

pub struct IntegerProduct<F, D>(PhantomData<fn(F, D)>);

impl<F, D> IntegerProduct<F, D> {
    pub const KERNEL: Self = Self(PhantomData);
}

impl<F: Quantised, D: Dot> Scheme for IntegerProduct<F, D> {
    type Format = F;
    type Dot = D;
}

impl<F: Quantised, D: Dot> Product for IntegerProduct<F, D> {
    fn encoded_words(&self, columns: usize) -> usize {
        input::words::<Self>(columns / Self::SPAN)
    }

    fn encode(&self, input: &[Floats], encoded: &mut [u32]) {
        input::encode::<Self>(input, encoded);
    }

    fn path(&self, inputs: usize) -> Path {
        if inputs.div_ceil(TILE) >= F::PANEL_FROM { Path::Panel } else { Path::Stream }
    }

    fn multiply(&self, strip: &[Bytes], inputs: &[u32], panel: &mut Vec<Words>, outputs: &mut [Floats]) {
        let (packed, count) = (Packed::<Self>::new(strip), outputs.len());
        let tiles = inputs.chunks(inputs.len() / count * TILE).zip(outputs.chunks_mut(TILE));
        if self.path(count) == Path::Panel {
            let mut panel = Panel::decode(&packed, tiles.len(), panel);
            for (inputs, outputs) in tiles {
                tile::<Self>(&panel, inputs, outputs);
                panel.end_pass();
            }
        } else {
            tiles.for_each(|(inputs, outputs)| tile::<Self>(&packed, inputs, outputs));
        }
    }
}
