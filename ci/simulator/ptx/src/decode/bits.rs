//! Logic, shifts and bit fields.

use anyhow::{Result, bail};

use super::{Decoder, with_integer};
use crate::run::{Context, Place, Predicate};
use crate::syntax::Type;

impl Decoder<'_> {
    pub(super) fn logic(&mut self, name: &str) -> Result<()> {
        match (name, self.ty()?) {
            ("and", Type::Predicate) => self.predicate_logic(|a, b| a & b),
            ("or", Type::Predicate) => self.predicate_logic(|a, b| a | b),
            ("xor", Type::Predicate) => self.predicate_logic(|a, b| a ^ b),
            ("not", Type::Predicate) => self.predicate_logic(|a, _| !a),
            ("and", ty) => self.by_word(ty, |a, b, _| a & b),
            ("or", ty) => self.by_word(ty, |a, b, _| a | b),
            ("xor", ty) => self.by_word(ty, |a, b, _| a ^ b),
            ("not", ty) => self.by_word(ty, |a, _, _| !a),
            ("cnot", ty) => self.scalar(move |[a, ..]| (ty.integer(a) == 0).into()),
            (_, ty) => {
                let table = self.literal(4)?;
                let rows: [u32; 8] = std::array::from_fn(|row| (table as u32 >> row & 1).wrapping_neg());
                let pick = |by: u32, zero: u32, one: u32| zero & !by | one & by;
                self.by_word(ty, move |a, b, c| {
                    let quarter = |row: usize| pick(c, rows[row], rows[row + 1]);
                    pick(a, pick(b, quarter(0), quarter(2)), pick(b, quarter(4), quarter(6)))
                })
            }
        }
    }

    fn by_word(
        &mut self,
        ty: Type,
        function: impl Fn(u32, u32, u32) -> u32 + Copy + Send + Sync + 'static,
    ) -> Result<()> {
        let (target, sources) = (self.target(0)?, self.sources()?);
        self.map(target, sources, function);
        if ty.bits() == 64 {
            self.map(Place::narrow(target.high), sources.map(|source| Place::narrow(source.high)), function);
        }
        Ok(())
    }

    pub(super) fn predicate_logic(&mut self, function: impl Fn(u32, u32) -> u32 + Send + Sync + 'static) -> Result<()> {
        let (target, a) = (self.predicate_target(0)?, self.predicate(1)?);
        let b = if self.instruction.operands.len() > 2 { self.predicate(2)? } else { Predicate::FALSE };
        self.run(move |Context { registers, .. }| {
            registers.set_predicate(target, function(registers.test(a), registers.test(b)));
            Ok(())
        });
        Ok(())
    }

    pub(super) fn shift(&mut self, name: &str) -> Result<()> {
        let ty = self.ty()?;
        match name {
            "shl" if ty.bits() == 64 => self.binary(u64::unbounded_shl),
            "shl" => self.binary(u32::unbounded_shl),
            "shr" => with_integer!(ty, T => self.binary(T::unbounded_shr)),
            _ => {
                let (left, wraps) = (self.required(&["l", "r"])? == "l", self.required(&["wrap", "clamp"])? == "wrap");
                self.ternary(move |low: u32, high: u32, count: u32| {
                    let count = if wraps { count % 32 } else { count.min(32) };
                    let right = if left { 32 - count } else { count };
                    low.unbounded_shr(right) | high.unbounded_shl(32 - right)
                })
            }
        }
    }

    pub(super) fn bit_field(&mut self, name: &str) -> Result<()> {
        let ty = self.ty()?;
        let bits = ty.bits();
        let own = move |value: u64| Type::Unsigned(bits).integer(value) as u64;
        match name {
            "prmt" => self.permute(),
            "popc" => self.scalar(move |[a, ..]| own(a).count_ones().into()),
            "clz" => self.scalar(move |[a, ..]| (own(a).leading_zeros() + bits - 64).into()),
            "brev" => self.scalar(move |[a, ..]| a.reverse_bits() >> (64 - bits)),
            "fns" => self.scalar(|[mask, base, offset, _]| {
                let (base, offset) = (base as u32 % 32, offset as i32);
                let mut set = (0..32u32).filter(|bit| mask >> bit & 1 == 1);
                let found = match offset {
                    0 => set.find(|&bit| bit == base),
                    1.. => set.filter(|&bit| bit >= base).nth(offset as usize - 1),
                    _ => set.rev().filter(|&bit| bit <= base).nth(!offset as usize),
                };
                found.unwrap_or(u32::MAX).into()
            }),
            "bfind" => {
                let as_shift = self.flag("shiftamt");
                self.scalar(move |[a, ..]| {
                    let position = ty.integer(a).max(!ty.integer(a)).checked_ilog2();
                    position.map_or(u32::MAX, |position| if as_shift { bits - 1 - position } else { position }).into()
                })
            }
            "bfe" => with_integer!(ty, T in [u32, u64, i32, i64] => self.ternary(|a: T, start: u32, length: u32| {
                let (start, length) = (start % 256, length % 256);
                let unused = T::BITS - length.min(T::BITS);
                if length == 0 { 0 } else { a.unbounded_shr(start).unbounded_shl(unused).unbounded_shr(unused) }
            })),
            "bfi" => self.scalar(|[field, into, start, length]| {
                let (start, length) = (start as u32 % 256, length as u32 % 256);
                let mask = ones(length).unbounded_shl(start);
                into & !mask | field.unbounded_shl(start) & mask
            }),
            _ => {
                let wraps = self.required(&["wrap", "clamp"])? == "wrap";
                let limit = move |count: u64| if wraps { count as u32 % 32 } else { (count as u32).min(32) };
                match name {
                    "bmsk" => self.scalar(move |[start, length, ..]| ones(limit(length)) << limit(start)),
                    _ => self.scalar(move |[a, length, ..]| match limit(length) {
                        0 => 0,
                        length if ty.is_signed() => Type::Signed(length).integer(a) as u64,
                        length => a & ones(length),
                    }),
                }
            }
        }
    }

    fn permute(&mut self) -> Result<()> {
        // Each mode is four fixed selectors, of which the last operand picks one.
        let selectors: [u32; 4] = match self.choice(&["f4e", "b4e", "rc8", "ecl", "ecr", "rc16"]) {
            None => return self.ternary(permute),
            Some("f4e") => [0x3210, 0x4321, 0x5432, 0x6543],
            Some("b4e") => [0x5670, 0x6701, 0x7012, 0x0123],
            Some("rc8") => [0x0000, 0x1111, 0x2222, 0x3333],
            Some("ecl") => [0x3210, 0x3211, 0x3222, 0x3333],
            Some("ecr") => [0x0000, 0x1110, 0x2210, 0x3210],
            Some("rc16") => [0x1010, 0x3232, 0x1010, 0x3232],
            Some(other) => bail!("unknown mode {other}"),
        };
        self.scalar(move |[a, b, c, _]| permute(a as u32, b as u32, selectors[c as usize % 4]).into())
    }
}

fn ones(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

#[inline(always)]
fn permute(a: u32, b: u32, selectors: u32) -> u32 {
    let byte = |position: u32| {
        let selector = selectors >> (4 * position);
        let top = (if selector & 4 == 0 { a } else { b }) << (24 - 8 * (selector & 3));
        let top = if selector & 8 == 0 { top } else { (top as i32 >> 31) as u32 };
        top >> 24 << (8 * position)
    };
    byte(0) | byte(1) | byte(2) | byte(3)
}
