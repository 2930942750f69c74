//! Floating-point arithmetic. Common forms are vectorised, and the rest go through doubles a lane at a time.
//!
//! Approximate instructions give the rounded true value, which is within their documented error.

use anyhow::{Result, bail};

use super::rounding::{Finish, Rounding, decode_float, flush};
use super::{Action, Decoder};
use crate::run::Context;
use crate::simd::specialise;
use crate::syntax::Type;

/// A result, and what it lacks of the exact one.
type Exact = fn([f64; 3]) -> (f64, f64);

impl Decoder<'_> {
    pub(super) fn float(&mut self, name: &str, ty: Type) -> Result<()> {
        if ty.is_half() {
            self.needs(if ty.is_bfloat() { 80 } else { 53 })?;
        }
        self.choice(&["approx", "full"]);
        let (finish, keeps_nan) = (self.finish(), self.flag("NaN"));
        let sign = if ty.is_half() { 0x8000_8000u32 } else { 0x8000_0000 };
        let plain = finish == Finish::PLAIN;
        match (name, ty) {
            ("testp", _) => self.classify(ty),
            ("neg", _) if plain && ty != Type::F64 => self.unary(move |a: u32| a ^ sign),
            ("abs", _) if plain && ty != Type::F64 => self.unary(move |a: u32| a & !sign),
            ("add", Type::F32) if plain => self.binary(|a: f32, b: f32| a + b),
            ("sub", Type::F32) if plain => self.binary(|a: f32, b: f32| a - b),
            ("mul", Type::F32) if plain => self.binary(|a: f32, b: f32| a * b),
            ("fma" | "mad", Type::F32) if plain => self.ternary(f32::mul_add),
            ("div", Type::F32) if plain => self.binary(|a: f32, b: f32| a / b),
            ("rcp", Type::F32) if plain => self.unary(f32::recip),
            ("sqrt", Type::F32) if plain => self.unary(f32::sqrt),
            ("rsqrt", Type::F32) if plain => self.unary(|a: f32| f64::from(a).sqrt().recip() as f32),
            ("sin", Type::F32) if plain => self.unary(f32::sin),
            ("cos", Type::F32) if plain => self.unary(f32::cos),
            ("min" | "max", Type::F32) if plain && !keeps_nan && self.instruction.operands.len() == 3 => {
                // The larger of two is the smaller of their negatives, negated. Of two zeros, the negative is smaller.
                let flip = if name == "max" { sign } else { 0 };
                self.binary(move |a: u32, b: u32| {
                    let (x, y) = (f32::from_bits(a ^ flip), f32::from_bits(b ^ flip));
                    if x == y {
                        (x.to_bits() | y.to_bits()) ^ flip
                    } else if x < y || y.is_nan() {
                        a
                    } else {
                        b
                    }
                })
            }
            ("ex2", Type::F32) => {
                let least = if finish.flushes { f32::MIN_POSITIVE } else { 0.0 };
                self.unary(move |a: f32| if exp2(a) < least { 0.0 } else { exp2(a) })
            }
            ("add", Type::F16 | Type::F16x2) if plain => self.halves(|a, b, _| a + b),
            ("sub", Type::F16 | Type::F16x2) if plain => self.halves(|a, b, _| a - b),
            ("mul", Type::F16 | Type::F16x2) if plain => self.halves(|a, b, _| a * b),
            ("fma", Type::F16 | Type::F16x2) if plain => self.halves(fuse_for_half),
            _ => self.through_doubles(name, ty, finish, keeps_nan),
        }
    }

    fn halves(&mut self, function: impl Fn(f32, f32, f32) -> f32 + Send + Sync + 'static) -> Result<()> {
        let (target, [a, b, c]) = (self.target(0)?, self.sources()?);
        self.push(Action::Run(specialise(
            #[inline(always)]
            move |Context { registers, .. }, simd| {
                let (a, b) = (simd.widen(registers.row(a.low)), simd.widen(registers.row(b.low)));
                let mut results = simd.widen(registers.row(c.low));
                for index in 0..64 {
                    results[index] = function(a[index], b[index], results[index]);
                }
                registers.set_row(target.low, simd.narrow(results));
                Ok(())
            },
        )));
        Ok(())
    }

    fn through_doubles(&mut self, name: &str, ty: Type, finish: Finish, keeps_nan: bool) -> Result<()> {
        let three = self.instruction.operands.len() == 4;
        let exact: Exact = match name {
            "add" => |[a, b, _]| sum(a, b),
            "sub" => |[a, b, _]| sum(a, -b),
            "mul" => |[a, b, _]| (a * b, a.mul_add(b, -(a * b))),
            "fma" | "mad" => |[a, b, c]| {
                let (result, (rough, error)) = (a.mul_add(b, c), sum(a * b, c));
                (result, rough - result + error + a.mul_add(b, -(a * b)))
            },
            "div" => |[a, b, _]| quotient(a, b),
            "rcp" => |[a, ..]| quotient(1.0, a),
            "sqrt" => |[a, ..]| (a.sqrt(), a.sqrt().mul_add(-a.sqrt(), a)),
            "rsqrt" => |[a, ..]| (a.sqrt().recip(), 0.0),
            "ex2" => |[a, ..]| (a.exp2(), 0.0),
            "lg2" => |[a, ..]| (a.log2(), 0.0),
            "sin" => |[a, ..]| (a.sin(), 0.0),
            "cos" => |[a, ..]| (a.cos(), 0.0),
            "tanh" => |[a, ..]| (a.tanh(), 0.0),
            "neg" => |[a, ..]| (-a, 0.0),
            "abs" => |[a, ..]| (a.abs(), 0.0),
            "copysign" => |[a, b, _]| (b.copysign(a), 0.0),
            "min" if three => |[a, b, c]| (least(least(a, b), c), 0.0),
            "max" if three => |[a, b, c]| (-least(least(-a, -b), -c), 0.0),
            "min" => |[a, b, _]| (least(a, b), 0.0),
            "max" => |[a, b, _]| (-least(-a, -b), 0.0),
            _ => bail!("unknown instruction"),
        };
        // Rounding down, terms that cancel give a negative zero: the negative of what their negatives give.
        let cancels_down = finish.rounding == Rounding::Down && matches!(name, "add" | "sub" | "fma" | "mad");
        let (count, is_sum) = (self.instruction.operands.len() - 1, matches!(name, "add" | "sub"));
        let one = move |bits: [u64; 3]| {
            let values @ [a, b, c] = bits.map(|bits| flush(ty, decode_float(ty, bits), finish.flushes));
            let (value, residue) = match exact(values) {
                _ if keeps_nan && values[..count].iter().any(|value| value.is_nan()) => (f64::NAN, 0.0),
                (0.0, 0.0) if cancels_down => (-exact([-a, if is_sum { -b } else { b }, -c]).0, 0.0),
                result => result,
            };
            finish.apply(ty, value, residue)
        };
        match ty {
            Type::F16x2 | Type::BF16x2 => {
                self.scalar(move |[a, b, c, _]| one([a, b, c]) | one([a >> 16, b >> 16, c >> 16]) << 16)
            }
            _ => self.scalar(move |[a, b, c, _]| one([a, b, c])),
        }
    }

    fn classify(&mut self, ty: Type) -> Result<()> {
        let class = self.required(&["finite", "infinite", "number", "notanumber", "normal", "subnormal"])?;
        let holds: fn(f64, bool) -> bool = match class {
            "finite" => |value, _| value.is_finite(),
            "infinite" => |value, _| value.is_infinite(),
            "number" => |value, _| !value.is_nan(),
            "notanumber" => |value, _| value.is_nan(),
            "normal" => |value, subnormal| value.is_finite() && !subnormal,
            _ => |_, subnormal| subnormal,
        };
        let (target, sources) = (self.predicate_target(0)?, self.sources()?);
        self.set_predicate(target, sources, 0, move |bits: u64, _| {
            let value = decode_float(ty, bits);
            holds(value, value != 0.0 && flush(ty, value, true) == 0.0)
        });
        Ok(())
    }
}

/// Knuth's exact sum.
fn sum(a: f64, b: f64) -> (f64, f64) {
    let rough = a + b;
    let b_part = rough - a;
    (rough, (a - (rough - b_part)) + (b - b_part))
}

fn quotient(a: f64, b: f64) -> (f64, f64) {
    (a / b, (a / b).mul_add(-b, a) / b)
}

fn least(a: f64, b: f64) -> f64 {
    if a == b { f64::from_bits(a.to_bits() | b.to_bits()) } else { a.min(b) }
}

/// `a * b + c` of three halves. It is rounded twice on its way to a half, so a rare result is one place off.
#[inline(always)]
fn fuse_for_half(a: f32, b: f32, c: f32) -> f32 {
    a * b + c
}

/// Within two units in the last place, like the instruction, and free of branches and calls so that it vectorises.
#[inline(always)]
fn exp2(power: f32) -> f32 {
    const SHIFTER: f32 = 12_582_912.0; // Adding this leaves a whole number in the low bits.
    let power = power.clamp(-160.0, 160.0);
    let shifted = power + SHIFTER;
    let (whole, x) = (
        shifted.to_bits().wrapping_sub(SHIFTER.to_bits()) as i32,
        (power - (shifted - SHIFTER)) * std::f32::consts::LN_2,
    );
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * x + 1.0 / factorial;
    }
    let scale = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
    series * scale(whole >> 1) * scale(whole.wrapping_sub(whole >> 1))
}
