//! Integer arithmetic.

use anyhow::{Result, bail};

use super::{Action, Decoder, with_integer};
use crate::run::{Context, Predicate, Value, has, lanes, per_lane};
use crate::simd::specialise;
use crate::syntax::Type;

impl Decoder<'_> {
    pub(super) fn integer(&mut self, name: &str, ty: Type) -> Result<()> {
        let (part, wide) = (self.choice(&["lo", "hi", "wide"]), ty.bits() == 64);
        if matches!(name, "addc" | "subc" | "madc") || self.modifiers.contains(&"cc") {
            return self.with_carry(name, part, ty);
        }
        if self.flag("sat") {
            return match name {
                "add" => self.binary(i32::saturating_add),
                "sub" => self.binary(i32::saturating_sub),
                _ => bail!("it is not simulated with .sat"),
            };
        }
        // The low bits of a sum or product do not depend on the type's sign or width.
        match (name, part) {
            ("add", None) if wide => self.add_wide(),
            ("add", None) => self.binary(u32::wrapping_add),
            ("sub", None) if wide => self.binary(u64::wrapping_sub),
            ("sub", None) => self.binary(u32::wrapping_sub),
            ("neg", None) if wide => self.unary(u64::wrapping_neg),
            ("neg", None) => self.unary(u32::wrapping_neg),
            ("mul", Some("lo")) if wide => self.binary(u64::wrapping_mul),
            ("mul", Some("lo")) => self.binary(u32::wrapping_mul),
            ("mad", Some("lo")) if wide => self.ternary(|a: u64, b, c| a.wrapping_mul(b).wrapping_add(c)),
            ("mad", Some("lo")) => self.ternary(|a: u32, b, c| a.wrapping_mul(b).wrapping_add(c)),
            ("mul" | "mad", Some("wide")) => self.multiply_wide(name == "mad", ty),
            ("mul", Some("hi")) if ty.bits() == 32 => with_integer!(ty, T in [u32, i32] => {
                self.binary(|a: T, b: T| (a.to_bits().wrapping_mul(b.to_bits()) >> 32) as u32)
            }),
            ("mul", Some("hi")) => self.scalar(move |[a, b, ..]| high_product(ty, a, b)),
            ("mad", Some("hi")) => self.scalar(move |[a, b, c, _]| high_product(ty, a, b).wrapping_add(c)),
            ("mul24" | "mad24", Some(part)) => {
                let factor = if ty.is_signed() { Type::Signed(24) } else { Type::Unsigned(24) };
                let (shift, addend) = (if part == "hi" { 16 } else { 0 }, if name == "mad24" { u64::MAX } else { 0 });
                self.scalar(move |[a, b, c, _]| {
                    (((factor.integer(a) * factor.integer(b)) >> shift) as u64).wrapping_add(c & addend)
                })
            }
            ("min" | "max", None) if self.flag("relu") => match name {
                "min" => self.binary(|a: i32, b| a.min(b).max(0)),
                _ => self.binary(|a: i32, b| a.max(b).max(0)),
            },
            ("min", None) => with_integer!(ty, T => self.binary(T::min)),
            ("max", None) => with_integer!(ty, T => self.binary(T::max)),
            ("abs", None) => self.scalar(move |[a, ..]| ty.integer(a).unsigned_abs() as u64),
            ("sad", None) => {
                self.scalar(move |[a, b, c, _]| (ty.integer(a).abs_diff(ty.integer(b)) as u64).wrapping_add(c))
            }
            // Hardware gives all ones on division by zero.
            ("div", None) => with_integer!(ty, T => self.binary(|a: T, b| if b == 0 { !0 } else { a.wrapping_div(b) })),
            ("rem", None) => with_integer!(ty, T => self.binary(|a: T, b| if b == 0 { !0 } else { a.wrapping_rem(b) })),
            _ => bail!("unknown instruction"),
        }
    }

    pub(super) fn integer_pair(&mut self, name: &str, pair: &str) -> Result<()> {
        self.needs(90)?;
        let ty = if pair == "s16x2" { Type::Signed(16) } else { Type::Unsigned(16) };
        let floor = if self.flag("relu") { 0 } else { i128::MIN };
        let function: fn(i128, i128) -> i128 = match name {
            "add" => |a, b| a + b,
            "min" => i128::min,
            _ => i128::max,
        };
        let one = move |a, b| u64::from(function(ty.integer(a), ty.integer(b)).max(floor) as u16);
        self.scalar(move |[a, b, ..]| one(a, b) | one(a >> 16, b >> 16) << 16)
    }

    /// Address arithmetic is common enough to be done without joining the rows.
    fn add_wide(&mut self) -> Result<()> {
        let (target, [a, b]) = (self.target(0)?, self.sources()?);
        self.push(Action::Run(specialise(
            #[inline(always)]
            move |Context { registers, .. }, _| {
                let (a_low, b_low) = (registers.row(a.low), registers.row(b.low));
                let (a_high, b_high) = (registers.row(a.high), registers.row(b.high));
                let low = per_lane!(lane => a_low[lane].wrapping_add(b_low[lane]));
                let carries = per_lane!(lane => u32::from(low[lane] < a_low[lane]));
                let high = per_lane!(lane => a_high[lane].wrapping_add(b_high[lane]).wrapping_add(carries[lane]));
                registers.set_row(target.low, low);
                registers.set_row(target.high, high);
                Ok(())
            },
        )));
        Ok(())
    }

    fn multiply_wide(&mut self, adds: bool, ty: Type) -> Result<()> {
        let (target, mut sources) = (self.target(0)?, self.sources()?);
        if !adds {
            sources[2] = self.constant(0);
        }
        with_integer!(ty, T in [u16, u32, i16, i32] => {
            self.map(target, sources, |a: T, b: T, c: u64| a.to_bits().wrapping_mul(b.to_bits()).wrapping_add(c));
        });
        Ok(())
    }

    /// The steps of multi-word arithmetic.
    fn with_carry(&mut self, name: &str, part: Option<&str>, ty: Type) -> Result<()> {
        let carry_in = if name.ends_with('c') { Predicate::CARRY } else { Predicate::FALSE };
        let carry_out = if self.flag("cc") { Predicate::CARRY } else { Predicate::SINK };
        let exact: fn(Type, [u64; 3], i128) -> i128 = match (name.trim_end_matches('c'), part) {
            ("add", None) => |ty, [a, b, _], carry| word(ty, a) + word(ty, b) + carry,
            ("sub", None) => |ty, [a, b, _], borrow| word(ty, a) - word(ty, b) - borrow,
            ("mad", Some("lo")) => |ty, [a, b, c], carry| word(ty, a.wrapping_mul(b)) + word(ty, c) + carry,
            ("mad", Some("hi")) => |ty, [a, b, c], carry| word(ty, high_product(ty, a, b)) + word(ty, c) + carry,
            _ => bail!("unknown instruction"),
        };
        let (target, sources) = (self.target(0)?, self.sources::<3>()?);
        self.run(move |Context { registers, .. }| {
            let (values, carries) = (sources.map(|source| registers.get::<u64>(source)), registers.test(carry_in));
            let (mut results, mut overflows) = ([0u64; 32], 0);
            for lane in lanes(registers.mask) {
                let result = exact(ty, values.map(|values| values[lane]), has(carries, lane).into());
                results[lane] = result as u64;
                overflows |= u32::from(result >> ty.bits() != 0) << lane;
            }
            registers.set(target, results);
            registers.set_predicate(carry_out, overflows);
            Ok(())
        });
        Ok(())
    }

    pub(super) fn dot_product(&mut self, name: &str) -> Result<()> {
        self.needs(61)?;
        let (a_signed, b_signed) = (self.ty()?.is_signed(), self.ty()?.is_signed());
        let (count, skipped) = match name {
            "dp4a" => (4, 0),
            _ => (2, if self.required(&["lo", "hi"])? == "hi" { 16 } else { 0 }),
        };
        let a_bits = 32 / count;
        let (a_mask, b_mask) = (field_mask(a_bits, a_signed), field_mask(8, b_signed));
        let product = move |a: i32, b: i32, index: u32| {
            let a = (a << (32 - a_bits * (index + 1)) >> (32 - a_bits)) & a_mask;
            a * ((b << (24 - skipped - 8 * index) >> 24) & b_mask)
        };
        match count {
            4 => self.ternary(move |a, b, c: i32| {
                c.wrapping_add(product(a, b, 0) + product(a, b, 1) + product(a, b, 2) + product(a, b, 3))
            }),
            _ => self.ternary(move |a, b, c: i32| c.wrapping_add(product(a, b, 0) + product(a, b, 1))),
        }
    }

    /// Arithmetic on two or four packed fields, without selectors.
    pub(super) fn video(&mut self, name: &str) -> Result<()> {
        let (operation, count) = name.split_at(name.len() - 1);
        let bits = 32 / count.parse::<u32>()?;
        let mut field = || self.ty().map(|ty| if ty.is_signed() { Type::Signed(bits) } else { Type::Unsigned(bits) });
        let result_type = if operation == "vset" { Type::Unsigned(bits) } else { field()? };
        let (a_type, b_type, saturates, sums) = (field()?, field()?, self.flag("sat"), self.flag("add"));
        let function: fn(i128, i128) -> i128 = match (operation, self.choice(&["eq", "ne", "lt", "le", "gt", "ge"])) {
            ("vadd", None) => |a, b| a + b,
            ("vsub", None) => |a, b| a - b,
            ("vavrg", None) => |a, b| (a + b + i128::from(a + b >= 0)) >> 1,
            ("vabsdiff", None) => |a, b| (a - b).abs(),
            ("vmin", None) => i128::min,
            ("vmax", None) => i128::max,
            ("vset", Some("eq")) => |a, b| (a == b).into(),
            ("vset", Some("ne")) => |a, b| (a != b).into(),
            ("vset", Some("lt")) => |a, b| (a < b).into(),
            ("vset", Some("le")) => |a, b| (a <= b).into(),
            ("vset", Some("gt")) => |a, b| (a > b).into(),
            ("vset", Some("ge")) => |a, b| (a >= b).into(),
            _ => bail!("unknown instruction"),
        };
        self.scalar(move |[a, b, c, _]| {
            (0..32).step_by(bits as usize).fold(if sums { c } else { 0 }, |all, shift| {
                let exact = function(a_type.integer(a >> shift), b_type.integer(b >> shift));
                let field = if saturates { result_type.saturate(exact) } else { exact } as u64;
                if sums { all.wrapping_add(field) } else { all | (field % (1 << bits)) << shift }
            })
        })
    }
}

/// What to keep of a sign-extended field.
pub(super) fn field_mask(bits: u32, signed: bool) -> i32 {
    if signed { -1 } else { (u32::MAX >> (32 - bits)) as i32 }
}

fn word(ty: Type, bits: u64) -> i128 {
    Type::Unsigned(ty.bits()).integer(bits)
}

fn high_product(ty: Type, a: u64, b: u64) -> u64 {
    (ty.integer(a).wrapping_mul(ty.integer(b)) >> ty.bits()) as u64
}
