//! `cvt` to and from pairs of 8-bit floats.

use anyhow::{Result, ensure};

use super::Decoder;
use super::rounding::{decode_float, encode_float};
use crate::syntax::Type;

const NAN: u64 = 0x7f;
const SIGN: u64 = 0x80;

#[derive(Clone, Copy)]
pub struct Minifloat {
    mantissa_bits: i32,
    bias: i32,
    /// The bits of the largest finite number.
    largest: u64,
    has_infinity: bool,
}

impl Minifloat {
    pub fn parse(name: &str) -> Option<Self> {
        match name {
            "e4m3x2" => Some(Self { mantissa_bits: 3, bias: 7, largest: 0x7e, has_infinity: false }),
            "e5m2x2" => Some(Self { mantissa_bits: 2, bias: 15, largest: 0x7b, has_infinity: true }),
            _ => None,
        }
    }

    /// The distance between numbers whose exponent field is this.
    fn spacing(self, exponent: i32) -> f64 {
        2f64.powi(exponent - self.bias - self.mantissa_bits)
    }

    /// The number in the low byte.
    fn decode(self, bits: u64) -> f64 {
        let magnitude = match bits % SIGN {
            code if code == self.largest + 1 && self.has_infinity => f64::INFINITY,
            code if code > self.largest => f64::NAN,
            code => {
                let exponent = (code as i32 >> self.mantissa_bits).max(1);
                f64::from(code as i32 - ((exponent - 1) << self.mantissa_bits)) * self.spacing(exponent)
            }
        };
        if bits & SIGN == 0 { magnitude } else { -magnitude }
    }

    /// The nearest finite number, or NaN.
    fn encode(self, value: f64) -> u64 {
        if value.is_nan() {
            return NAN;
        }
        let magnitude = value.abs().min(self.decode(self.largest));
        let exponent = (magnitude.log2().floor() + f64::from(self.bias)).max(1.0) as i32;
        let steps = (magnitude / self.spacing(exponent)).round_ties_even() as i32;
        (((exponent - 1) << self.mantissa_bits) + steps) as u64 | if value.is_sign_negative() { SIGN } else { 0 }
    }
}

impl Decoder<'_> {
    /// Of two sources, the first becomes the upper byte.
    pub(super) fn convert_minifloats(&mut self, format: Minifloat) -> Result<()> {
        self.required(&["rn"])?;
        let (narrows, other) = (self.flag("satfinite"), self.ty()?);
        ensure!(other == Type::F16x2 || other == Type::F32 && narrows, "it is not simulated for this type");
        let encode = move |bits| format.encode(decode_float(other, bits));
        let decode = move |bits| encode_float(other, format.decode(bits));
        match other {
            Type::F32 => self.scalar(move |[a, b, ..]| encode(a) << 8 | encode(b)),
            _ if narrows => self.scalar(move |[a, ..]| encode(a >> 16) << 8 | encode(a)),
            _ => self.scalar(move |[a, ..]| decode(a >> 8) << 16 | decode(a)),
        }
    }
}
