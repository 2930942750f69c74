//! The types that a launch file's arguments can have.

use anyhow::{Result, bail};
use half::f16;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Element {
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    F32,
}

/// An element's value, held exactly.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a number")]
pub enum Number {
    Signed(i64),
    Unsigned(u64),
    Float(f64),
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 => 8,
        }
    }

    pub fn decode(self, bytes: &[u8]) -> Number {
        let bits = bytes.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte));
        let unused = 64 - 8 * self.bytes();
        match self {
            Self::F16 => Number::Float(f16::from_bits(bits as u16).into()),
            Self::F32 => Number::Float(f32::from_bits(bits as u32).into()),
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => Number::Unsigned(bits),
            _ => Number::Signed((bits << unused) as i64 >> unused),
        }
    }

    pub fn encode(self, number: Number) -> Result<Vec<u8>> {
        Ok(match (self, number.whole()) {
            (Self::F16, _) => f16::from_f64(number.real()).to_le_bytes().into(),
            (Self::F32, _) => (number.real() as f32).to_le_bytes().into(),
            (_, Some(whole)) if self.decode(&whole.to_le_bytes()[..self.bytes()]).whole() == Some(whole) => {
                whole.to_le_bytes()[..self.bytes()].into()
            }
            _ => bail!("{number} does not fit its type"),
        })
    }

    /// Integers of the whole range, or floats between -1 and 1.
    pub fn random(self, count: usize, seed: u64) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(seed);
        let floats = std::iter::repeat_with(|| 2.0 * random.f32() - 1.0).take(count);
        match self {
            Self::F16 => floats.flat_map(|float| f16::from_f32(float).to_le_bytes()).collect(),
            Self::F32 => floats.flat_map(f32::to_le_bytes).collect(),
            _ => {
                let mut bytes = vec![0; count * self.bytes()];
                random.fill(&mut bytes);
                bytes
            }
        }
    }
}

impl Number {
    fn whole(self) -> Option<i128> {
        match self {
            Self::Signed(whole) => Some(whole.into()),
            Self::Unsigned(whole) => Some(whole.into()),
            Self::Float(_) => None,
        }
    }

    pub fn real(self) -> f64 {
        match self {
            Self::Signed(whole) => whole as f64,
            Self::Unsigned(whole) => whole as f64,
            Self::Float(real) => real,
        }
    }

    /// A NaN or an infinity is near nothing but its like.
    pub fn is_within(self, margin: f64, other: Self) -> bool {
        match (self.whole().zip(other.whole()), self.real(), other.real()) {
            (Some((a, b)), ..) => a.abs_diff(b) as f64 <= margin,
            (None, a, b) => a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= margin,
        }
    }
}

impl std::fmt::Display for Number {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.whole() {
            Some(whole) => whole.fmt(formatter),
            None => write!(formatter, "{:?}", self.real() as f32),
        }
    }
}
