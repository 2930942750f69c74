//! Comparisons and selections.

use anyhow::{Result, bail};

use super::rounding::{decode_float, encode_float, flush};
use super::{Action, Decoder, with_integer};
use crate::run::{Context, Place, Predicate, Value, has, mask_of, per_lane};
use crate::simd::specialise;
use crate::syntax::Type;

/// The tests that every comparison comes down to, with its operands swapped or its result negated.
#[derive(Clone, Copy)]
enum Test {
    Equal,
    Less,
    LessOrEqual,
    LessOrGreater,
    Ordered,
}

#[derive(Clone, Copy)]
struct Comparison {
    test: Test,
    swapped: bool,
    negated: bool,
}

impl Comparison {
    fn parse(word: &str, integers: bool) -> Option<Self> {
        let (test, swapped, negated) = match (word, integers) {
            ("eq", _) => (Test::Equal, false, false),
            ("ne", true) | ("neu", _) => (Test::Equal, false, true),
            ("lt" | "lo", _) => (Test::Less, false, false),
            ("gt" | "hi", _) => (Test::Less, true, false),
            ("ge" | "hs", true) | ("geu", _) => (Test::Less, false, true),
            ("le" | "ls", true) | ("leu", _) => (Test::Less, true, true),
            ("le", _) => (Test::LessOrEqual, false, false),
            ("ge", _) => (Test::LessOrEqual, true, false),
            ("gtu", _) => (Test::LessOrEqual, false, true),
            ("ltu", _) => (Test::LessOrEqual, true, true),
            ("ne", _) => (Test::LessOrGreater, false, false),
            ("equ", _) => (Test::LessOrGreater, false, true),
            ("num", _) => (Test::Ordered, false, false),
            ("nan", _) => (Test::Ordered, false, true),
            _ => return None,
        };
        Some(Self { test, swapped, negated })
    }
}

impl Test {
    #[inline(always)]
    fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Self::Equal => a == b,
            Self::Less => a < b,
            Self::LessOrEqual => a <= b,
            Self::LessOrGreater => a.partial_cmp(&b).is_some_and(|order| order.is_ne()),
            Self::Ordered => a.partial_cmp(&b).is_some(),
        }
    }
}

impl Decoder<'_> {
    pub(super) fn compare(&mut self, name: &str) -> Result<()> {
        let result_type = if name == "set" { Some(self.ty()?) } else { None };
        let ty = self.ty()?;
        let Some(comparison) = self.take(|word| Comparison::parse(word, ty.is_integer())) else {
            bail!("no comparison")
        };
        let (combination, flushes, mut sources) =
            (self.choice(&["and", "or", "xor"]), self.flag("ftz"), self.sources()?);
        if comparison.swapped {
            sources.reverse();
        }
        let pairs = matches!(ty, Type::F16x2 | Type::BF16x2);
        if result_type.is_none() && combination.is_none() && self.items(0)?.len() == 1 {
            return self.test(self.predicate_target(0)?, sources, comparison, (ty, 0, flushes));
        }

        // The second result is that of the upper halves, or else the opposite of the first.
        let [first, second] = Predicate::SCRATCH;
        self.test(first, sources, comparison, (ty, 0, flushes))?;
        let opposite = Comparison { negated: comparison.negated == pairs, ..comparison };
        self.test(second, sources, opposite, (ty, if pairs { 16 } else { 0 }, flushes))?;
        let other = if combination.is_some() { self.predicate(3)? } else { Predicate::TRUE };
        let combine: fn(u32, u32) -> u32 = match combination {
            Some("or") => |a, b| a | b,
            Some("xor") => |a, b| a ^ b,
            _ => |a, b| a & b,
        };
        let results = move |context: &Context| {
            [first, second].map(|result| combine(context.registers.test(result), context.registers.test(other)))
        };
        let Some(result_type) = result_type else {
            let targets = [self.predicate_target(0)?, self.predicate_target(1)?];
            self.run(move |context| {
                let truths = results(context);
                (0..2).for_each(|index| context.registers.set_predicate(targets[index], truths[index]));
                Ok(())
            });
            return Ok(());
        };
        let truth = if result_type.is_integer() { u32::MAX } else { encode_float(result_type, 1.0) as u32 };
        let (truths, target) = (if pairs { [truth & 0xffff, truth << 16] } else { [truth, 0] }, self.target(0)?);
        self.run(move |context| {
            let masks = results(context);
            let part = |index: usize, lane| if has(masks[index], lane) { truths[index] } else { 0 };
            context.registers.set_row(target.low, per_lane!(lane => part(0, lane) | part(1, lane)));
            Ok(())
        });
        Ok(())
    }

    /// Compares the values of type `ty` that lie `shift` bits up.
    fn test(
        &mut self,
        target: Predicate,
        sources: [Place; 2],
        Comparison { test, negated, .. }: Comparison,
        (ty, shift, flushes): (Type, u32, bool),
    ) -> Result<()> {
        let flip = u32::from(negated).wrapping_neg();
        match (ty, test) {
            (Type::F32, _) if !flushes => self.set_predicate(target, sources, flip, move |a: f32, b| test.holds(a, b)),
            (_, Test::Equal) if ty.is_integer() => {
                let unsigned = Type::Unsigned(ty.bits());
                with_integer!(unsigned, T in [u16, u32, u64] => {
                    self.set_predicate(target, sources, flip, |a: T, b| a == b);
                });
            }
            (_, Test::Less) if ty.is_integer() => {
                with_integer!(ty, T => self.set_predicate(target, sources, flip, |a: T, b| a < b));
            }
            _ => self.run(move |Context { registers, .. }| {
                let [a, b] = sources.map(|source| {
                    registers.get::<u64>(source).map(|bits| flush(ty, decode_float(ty, bits >> shift), flushes))
                });
                registers.set_predicate(target, mask_of(per_lane!(lane => test.holds(a[lane], b[lane]))) ^ flip);
                Ok(())
            }),
        }
        Ok(())
    }

    pub(super) fn set_predicate<T: Value>(
        &mut self,
        target: Predicate,
        [a, b]: [Place; 2],
        flip: u32,
        holds: impl Fn(T, T) -> bool + Send + Sync + 'static,
    ) {
        self.push(Action::Run(specialise(
            #[inline(always)]
            move |Context { registers, .. }, _| {
                let (a, b) = (registers.get(a), registers.get(b));
                registers.set_predicate(target, mask_of(per_lane!(lane => holds(a[lane], b[lane]))) ^ flip);
                Ok(())
            },
        )));
    }

    pub(super) fn select(&mut self, name: &str) -> Result<()> {
        let ty = self.ty()?;
        if name == "slct" {
            let (by, flushes) = (self.ty()?, self.flag("ftz"));
            return self.scalar(move |[a, b, c, _]| {
                let chooser =
                    if by.is_integer() { by.integer(c) as f64 } else { flush(by, decode_float(by, c), flushes) };
                if chooser >= 0.0 { a } else { b }
            });
        }
        let (target, [a, b], chooser) = (self.target(0)?, self.sources()?, self.predicate(3)?);
        let words = [(target.low, a.low, b.low), (target.high, a.high, b.high)];
        for &(target, a, b) in &words[..ty.bits().div_ceil(32) as usize] {
            self.push(Action::Run(specialise(
                #[inline(always)]
                move |Context { registers, .. }, _| {
                    let (a, b, chooser) = (registers.row(a), registers.row(b), registers.test(chooser));
                    let taken = per_lane!(lane => u32::from(has(chooser, lane)).wrapping_neg());
                    registers.set_row(target, per_lane!(lane => a[lane] & taken[lane] | b[lane] & !taken[lane]));
                    Ok(())
                },
            )));
        }
        Ok(())
    }
}
