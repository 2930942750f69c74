//! The two forms in which a tile reads quantised weights: as they are stored, or decoded beforehand.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Zeroable, must_cast as cast};

use super::Scheme;
use crate::kernels::block::{Block, Bytes, Quantised};
use crate::kernels::vector::{CACHE_LINE, Dot, Floats, Words, prefetch_all, read_ahead};

/// Where a product gets its weights.
pub trait Source: Copy {
    fn span_count(self) -> usize;
    fn spans(self, range: Range<usize>) -> impl Iterator<Item = impl Span>;
}

/// One span of weights of each row of a strip.
pub trait Span {
    fn unit(&self) -> Floats;
    /// The run's multiple, as [`Dot::factor`] gives it.
    fn factor(&self, run: usize) -> Words;
    fn minimum(&self, run: usize) -> Floats;
    /// The run's eight codes from `4 * quad` on.
    fn codes(&self, run: usize, quad: usize) -> [Words; 2];
}

/// A strip, decoded as it is read.
pub struct Packed<'a, S> {
    strip: &'a [Bytes],
    scheme: PhantomData<S>,
}

impl<'a, S> Packed<'a, S> {
    pub fn new(strip: &'a [Bytes]) -> Self {
        Self { strip, scheme: PhantomData }
    }
}

impl<S: Scheme> Source for &Packed<'_, S> {
    #[inline(always)]
    fn span_count(self) -> usize {
        self.strip.len() / S::BLOCK_BYTES * (S::BLOCK / S::SPAN)
    }

    #[inline(always)]
    fn spans(self, range: Range<usize>) -> impl Iterator<Item = impl Span> {
        range.map(
            #[inline(always)]
            |index| {
                let spans = S::BLOCK / S::SPAN;
                let block = Block(&self.strip[index / spans * S::BLOCK_BYTES..][..S::BLOCK_BYTES]);
                PackedSpan {
                    block,
                    unit: S::Format::unit(block),
                    first_run: index % spans * S::RUNS,
                    scheme: self.scheme,
                }
            },
        )
    }
}

struct PackedSpan<'a, S> {
    block: Block<'a>,
    unit: Floats,
    first_run: usize,
    scheme: PhantomData<S>,
}

impl<S: Scheme> PackedSpan<'_, S> {
    #[inline(always)]
    fn group(&self, run: usize) -> usize {
        (self.first_run + run) / (S::Format::GROUP / S::RUN)
    }
}

impl<S: Scheme> Span for PackedSpan<'_, S> {
    #[inline(always)]
    fn unit(&self) -> Floats {
        self.unit
    }

    #[inline(always)]
    fn factor(&self, run: usize) -> Words {
        S::Dot::factor(S::Format::multiple(self.block, self.group(run)), self.unit)
    }

    #[inline(always)]
    fn minimum(&self, run: usize) -> Floats {
        S::Format::minimum(self.block, self.group(run))
    }

    #[inline(always)]
    fn codes(&self, run: usize, quad: usize) -> [Words; 2] {
        let run = self.first_run + run;
        if quad == 0 {
            read_ahead(self.block.0.as_ptr().cast::<u8>().wrapping_add(run * S::RUN_BYTES), S::RUN_BYTES);
        }
        let [first, second] = S::Format::codes(self.block, run * S::RUN + 4 * quad);
        let signs = Words::splat(if S::SIGNED { 0x8080_8080 } else { 0 });
        [first ^ signs, second ^ signs]
    }
}

/// A strip that has been decoded. Each pass over it fetches a part of the next strip from memory.
pub struct Panel<'a, S> {
    vectors: &'a [Words],
    ahead: *const u8,
    /// How far `ahead` moves with each run.
    pace: usize,
    scheme: PhantomData<S>,
}

impl<'a, S: Scheme> Panel<'a, S> {
    /// Decodes a strip into `room`, for so many passes.
    #[inline(never)]
    pub fn decode(packed: &Packed<S>, passes: usize, room: &'a mut Vec<Words>) -> Self {
        let spans = packed.span_count();
        let length = spans * PanelSpan::<S>::LENGTH;
        room.resize(room.len().max(length), Words::zeroed());
        let vectors = &mut room[..length];
        for (vectors, span) in vectors.chunks_exact_mut(PanelSpan::<S>::LENGTH).zip(packed.spans(0..spans)) {
            vectors[0] = cast(span.unit());
            for run in 0..S::RUNS {
                let vectors = &mut vectors[1 + run * PanelSpan::<S>::RUN..][..PanelSpan::<S>::RUN];
                unrolled!(pair < S::QUADS / 2 => {
                    [vectors[2 * pair], vectors[2 * pair + 1]] = span.codes(run, 2 * pair);
                });
                if S::HAS_MULTIPLES {
                    vectors[S::QUADS] = span.factor(run);
                }
                if S::HAS_MINIMUMS {
                    vectors[PanelSpan::<S>::RUN - 1] = cast(span.minimum(run));
                }
            }
        }
        let pace = S::RUN_BYTES.div_ceil(passes).min(PanelSpan::<S>::FETCHED);
        Self { vectors, ahead: packed.strip.as_ptr_range().end.cast(), pace, scheme: PhantomData }
    }

    pub fn end_pass(&mut self) {
        self.ahead = self.ahead.wrapping_add(self.span_count() * S::RUNS * self.pace);
    }
}

impl<S: Scheme> Source for &Panel<'_, S> {
    #[inline(always)]
    fn span_count(self) -> usize {
        self.vectors.len() / PanelSpan::<S>::LENGTH
    }

    #[inline(always)]
    fn spans(self, range: Range<usize>) -> impl Iterator<Item = impl Span> {
        let Panel { vectors, mut ahead, pace, scheme } = *self;
        vectors[range.start * PanelSpan::<S>::LENGTH..range.end * PanelSpan::<S>::LENGTH]
            .chunks_exact(PanelSpan::<S>::LENGTH)
            .map(move |vectors| {
                let span = PanelSpan { vectors, ahead, pace, scheme };
                ahead = ahead.wrapping_add(S::RUNS * pace);
                span
            })
    }
}

struct PanelSpan<'a, S> {
    /// The unit, and then for each run its codes, any factor and any minimum.
    vectors: &'a [Words],
    ahead: *const u8,
    pace: usize,
    scheme: PhantomData<S>,
}

impl<S: Scheme> PanelSpan<'_, S> {
    const RUN: usize = S::QUADS + S::HAS_MULTIPLES as usize + S::HAS_MINIMUMS as usize;
    const LENGTH: usize = 1 + S::RUNS * Self::RUN;
    /// The bytes that each run prefetches, so that four passes fetch a strip.
    const FETCHED: usize = S::RUN_BYTES.div_ceil(4).next_multiple_of(CACHE_LINE);

    #[inline(always)]
    fn vector(&self, run: usize, index: usize) -> Words {
        self.vectors[1 + run * Self::RUN + index]
    }
}

impl<S: Scheme> Span for PanelSpan<'_, S> {
    #[inline(always)]
    fn unit(&self) -> Floats {
        cast(self.vectors[0])
    }

    #[inline(always)]
    fn factor(&self, run: usize) -> Words {
        if S::HAS_MULTIPLES { self.vector(run, S::QUADS) } else { S::Dot::factor(Words::splat(1), self.unit()) }
    }

    #[inline(always)]
    fn minimum(&self, run: usize) -> Floats {
        cast(self.vector(run, Self::RUN - 1))
    }

    #[inline(always)]
    fn codes(&self, run: usize, quad: usize) -> [Words; 2] {
        if quad == 0 {
            prefetch_all(self.ahead.wrapping_add(run * self.pace), Self::FETCHED);
        }
        [self.vector(run, quad), self.vector(run, quad + 1)]
    }
}
