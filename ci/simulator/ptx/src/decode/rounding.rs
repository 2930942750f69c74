//! Floats of every format as doubles, and the modifiers that say how a result becomes a float again.

use half::{bf16, f16};

use super::Decoder;
use crate::syntax::Type;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn parse(word: &str) -> Option<Self> {
        match word {
            "rn" => Some(Self::Nearest),
            "rz" => Some(Self::Zero),
            "rm" => Some(Self::Down),
            "rp" => Some(Self::Up),
            _ => None,
        }
    }

    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

/// The float in the low bits. Of a pair, that is the lower one.
pub fn decode_float(ty: Type, bits: u64) -> f64 {
    match ty {
        Type::F16 | Type::F16x2 => f16::from_bits(bits as u16).to_f64(),
        Type::BF16 | Type::BF16x2 => bf16::from_bits(bits as u16).to_f64(),
        Type::F64 => f64::from_bits(bits),
        _ => f32::from_bits(bits as u32).into(),
    }
}

/// The nearest float. A NaN is the GPU's own: positive, with every bit set.
pub fn encode_float(ty: Type, value: f64) -> u64 {
    match ty {
        Type::F64 => value.to_bits(),
        _ if value.is_nan() => {
            if ty.is_half() {
                0x7fff
            } else {
                0x7fff_ffff
            }
        }
        Type::F16 | Type::F16x2 => f16::from_f32(round_to_odd(value)).to_bits().into(),
        Type::BF16 | Type::BF16x2 => bf16::from_f32(round_to_odd(value)).to_bits().into(),
        _ => (value as f32).to_bits().into(),
    }
}

/// Narrows so that rounding once more gives what one rounding would.
fn round_to_odd(value: f64) -> f32 {
    let near = value as f32;
    let inwards = near.to_bits() - u32::from(f64::from(near).abs() > value.abs());
    f32::from_bits(inwards | u32::from(f64::from(near) != value))
}

/// Makes a subnormal number zero, if `flushes`.
pub fn flush(ty: Type, value: f64, flushes: bool) -> f64 {
    let least = match ty {
        Type::F16 | Type::F16x2 => f16::MIN_POSITIVE.to_f64(),
        Type::F64 => f64::MIN_POSITIVE,
        _ => f32::MIN_POSITIVE.into(),
    };
    if flushes && value.abs() < least { 0f64.copysign(value) } else { value }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Finish {
    pub rounding: Rounding,
    pub flushes: bool,
    /// To the range from 0 to 1.
    pub saturates: bool,
    pub rectifies: bool,
    pub stays_finite: bool,
}

impl Decoder<'_> {
    pub(super) fn finish(&mut self) -> Finish {
        Finish {
            rounding: self.take(Rounding::parse).unwrap_or(Rounding::Nearest),
            flushes: self.flag("ftz"),
            saturates: self.flag("sat"),
            rectifies: self.flag("relu"),
            stays_finite: self.flag("satfinite"),
        }
    }
}

impl Finish {
    pub const PLAIN: Self =
        Self { rounding: Rounding::Nearest, flushes: false, saturates: false, rectifies: false, stays_finite: false };

    /// The bits of a result that is exactly `value` plus a `residue` too small for a double to hold.
    pub fn apply(self, ty: Type, mut value: f64, mut residue: f64) -> u64 {
        if self.saturates && !(value > 0.0 && value <= 1.0) || self.rectifies && value <= 0.0 {
            (value, residue) = (if value > 1.0 { 1.0 } else { 0.0 }, 0.0);
        }
        if ty != Type::F64 && residue.abs() > 0.0 && value.to_bits().is_multiple_of(2) {
            value = if residue > 0.0 { value.next_up() } else { value.next_down() };
        }
        let mut bits = encode_float(ty, value);
        let near = decode_float(ty, bits);
        let shortfall = if ty == Type::F64 { residue } else { value - near };
        let outwards = (shortfall > 0.0) == near.is_sign_positive();
        let moves = match self.rounding {
            Rounding::Nearest => false,
            Rounding::Zero => shortfall.abs() > 0.0 && !outwards,
            Rounding::Down => shortfall < 0.0,
            Rounding::Up => shortfall > 0.0,
        };
        if moves {
            bits = if outwards { bits + 1 } else { bits - 1 };
        }
        match decode_float(ty, bits) {
            result if self.stays_finite && result.is_infinite() => bits - 1,
            result if self.flushes => encode_float(ty, flush(ty, result, true)),
            _ => bits,
        }
    }
}
