//! `cvt`: conversions between types.

use anyhow::{Result, ensure};
use bytemuck::cast;

use super::integer::field_mask;
use super::minifloat::Minifloat;
use super::rounding::{Finish, Rounding, decode_float, flush};
use super::{Action, Decoder};
use crate::run::{Context, Place, per_lane};
use crate::simd::specialise;
use crate::syntax::Type;

const HALF_MAX: f32 = half::f16::MAX.to_f32_const();

impl Decoder<'_> {
    pub(super) fn convert(&mut self) -> Result<()> {
        if self.flag("pack") {
            return self.pack();
        }
        if let Some(format) = self.take(Minifloat::parse) {
            return self.convert_minifloats(format);
        }
        let whole = self.take(|word| Rounding::parse(word.strip_suffix('i')?));
        let (finish, to, from) = (self.finish(), self.ty()?, self.ty()?);
        let plain = finish == Finish::PLAIN && whole.is_none();
        let load = move |bits| flush(from, decode_float(from, bits), finish.flushes && from == Type::F32);
        match (to, from) {
            _ if to.is_integer() && from.is_integer() && plain => self.resize(to, from),
            _ if to.is_integer() && from.is_integer() => {
                self.scalar(move |[a, ..]| to.saturate(from.integer(a)) as u64)
            }
            (Type::Signed(32), Type::F32) if whole == Some(Rounding::Zero) => self.unary(|a: f32| a as i32),
            (Type::Signed(32), Type::F32) if whole == Some(Rounding::Nearest) => {
                self.unary(|a: f32| a.round_ties_even() as i32)
            }
            _ if to.is_integer() => self.scalar(move |[a, ..]| match load(a) {
                value if value.is_nan() && (to.bits() == 64 || from == Type::F64) => u64::MAX << (to.bits() - 1),
                value => to.saturate(whole.unwrap_or(Rounding::Zero).to_integer(value) as i128) as u64,
            }),
            (Type::F32, Type::Unsigned(32)) if plain => self.unary(|a: u32| a as f32),
            (Type::F32, Type::Unsigned(..32) | Type::Signed(..=32)) if plain => {
                let extend = extender(from);
                self.unary(move |a: i32| extend(a) as f32)
            }
            _ if from.is_integer() => self.scalar(move |[a, ..]| {
                let (exact, near) = (from.integer(a), from.integer(a) as f64);
                finish.apply(to, near, (exact - near as i128) as f64)
            }),
            (Type::F32, Type::F16) if plain => self.widen_half(),
            (Type::F32, Type::BF16) if plain => self.unary(|a: u32| a << 16),
            (Type::F32, Type::F32) if plain => self.unary(|a: u32| a),
            (Type::F32, Type::F32) if whole == Some(Rounding::Nearest) && finish == Finish::PLAIN => {
                self.unary(f32::round_ties_even)
            }
            (Type::F32, Type::F32) if whole.is_none() && finish == Finish { saturates: true, ..Finish::PLAIN } => {
                self.unary(|a: f32| if a > 0.0 { a.min(1.0) } else { 0.0 })
            }
            (Type::F16 | Type::F16x2, Type::F32) if Finish { stays_finite: false, ..finish } == Finish::PLAIN => {
                let limit = if finish.stays_finite { HALF_MAX } else { f32::INFINITY };
                self.narrow_to_half(move |value| if value.abs() > limit { limit.copysign(value) } else { value })
            }
            (Type::F16, Type::F32) if finish == Finish { rounding: Rounding::Zero, ..Finish::PLAIN } => {
                self.narrow_to_half(truncated_to_half)
            }
            (Type::F16x2 | Type::BF16x2, _) => {
                self.scalar(move |[a, b, ..]| finish.apply(to, load(a), 0.0) << 16 | finish.apply(to, load(b), 0.0))
            }
            (Type::TF32, _) => {
                ensure!(self.flag("rna") && plain, "it is simulated only with .rna");
                self.unary(|a: f32| if a.is_finite() { (a.to_bits() + 0x1000) & !0x1fff } else { a.to_bits() })
            }
            _ => {
                let finish = Finish { flushes: finish.flushes && to == Type::F32, ..finish };
                self.scalar(move |[a, ..]| {
                    finish.apply(to, whole.map_or(load(a), |whole| whole.to_integer(load(a))), 0.0)
                })
            }
        }
    }

    /// Saturates two integers into the low bits, and moves what a third holds above them.
    fn pack(&mut self) -> Result<()> {
        self.required(&["sat"])?;
        let (to, from) = (self.ty()?, self.ty()?);
        self.flag("b32");
        let field = move |bits| to.saturate(from.integer(bits)) as u64 % (1 << to.bits());
        self.scalar(move |[a, b, c, _]| (c << to.bits() | field(a)) << to.bits() | field(b))
    }

    fn resize(&mut self, to: Type, from: Type) -> Result<()> {
        let (target, source) = (self.target(0)?, self.source(1)?);
        let (extend_source, extend_target) = (extender(from), extender(to));
        self.map(target, [source; 3], move |a, (), ()| extend_target(extend_source(a)));
        if to.bits() == 64 && from.bits() == 64 {
            self.copy_rows([target.high], [source.high]);
        } else {
            self.fill_high(target, if to.bits() == 64 { from } else { to });
        }
        Ok(())
    }

    /// Extends a value of at most 32 bits through a register of 64.
    pub(super) fn fill_high(&mut self, target: Place, ty: Type) {
        if target.is_wide() {
            let sign = -i32::from(ty.is_signed());
            self.map(Place::narrow(target.high), [target; 3], move |low: i32, (), ()| low >> 31 & sign);
        }
    }

    fn widen_half(&mut self) -> Result<()> {
        let (target, source) = (self.target(0)?, self.source(1)?);
        self.push(Action::Run(specialise(
            #[inline(always)]
            move |Context { registers, .. }, simd| {
                let pairs: [u64; 32] = cast(simd.widen(registers.row(source.low)));
                registers.set_row(target.low, per_lane!(lane => pairs[lane] as u32));
                Ok(())
            },
        )));
        Ok(())
    }

    /// Rounds to nearest what `prepare` makes of each source. Of two, the first becomes the upper half.
    fn narrow_to_half(&mut self, prepare: impl Fn(f32) -> f32 + Send + Sync + 'static) -> Result<()> {
        let (target, high, low) = (self.target(0)?, self.source(1)?, self.source(self.instruction.operands.len() - 1)?);
        self.push(Action::Run(specialise(
            #[inline(always)]
            move |Context { registers, .. }, simd| {
                let (high, low) = (registers.get::<f32>(high), registers.get::<f32>(low));
                let bits = |value| u64::from(prepare(value).to_bits());
                let pairs: [u64; 32] = per_lane!(lane => bits(high[lane]) << 32 | bits(low[lane]));
                registers.set_row(target.low, simd.narrow(cast(pairs)));
                Ok(())
            },
        )));
        Ok(())
    }
}

/// The nearest half that is no further from zero.
#[inline(always)]
fn truncated_to_half(value: f32) -> f32 {
    const LEAST: f32 = half::f16::MIN_POSITIVE_SUBNORMAL.to_f32_const();
    let eleven_bits = f32::from_bits(value.to_bits() & !0x1fff).clamp(-HALF_MAX, HALF_MAX);
    if value.is_finite() { (eleven_bits / LEAST).trunc() * LEAST } else { value }
}

/// Extends the low bits of a word as `ty` says.
pub(super) fn extender(ty: Type) -> impl Fn(i32) -> i32 + Copy {
    let bits = ty.bits().min(32);
    let (unused, mask) = (32 - bits, field_mask(bits, ty.is_signed()));
    move |word| word << unused >> unused & mask
}
