//! PTX's fundamental types.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Predicate,
    /// Unsigned or untyped, of so many bits.
    Unsigned(u32),
    Signed(u32),
    F16,
    F16x2,
    BF16,
    BF16x2,
    TF32,
    F32,
    F64,
}

impl Type {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Predicate,
            "b8" | "u8" => Self::Unsigned(8),
            "b16" | "u16" => Self::Unsigned(16),
            "b32" | "u32" => Self::Unsigned(32),
            "b64" | "u64" => Self::Unsigned(64),
            "s8" => Self::Signed(8),
            "s16" => Self::Signed(16),
            "s32" => Self::Signed(32),
            "s64" => Self::Signed(64),
            "f16" => Self::F16,
            "f16x2" => Self::F16x2,
            "bf16" => Self::BF16,
            "bf16x2" => Self::BF16x2,
            "tf32" => Self::TF32,
            "f32" => Self::F32,
            "f64" => Self::F64,
            _ => return None,
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Predicate => 1,
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::F16 | Self::BF16 => 16,
            Self::F16x2 | Self::BF16x2 | Self::TF32 | Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    pub fn bytes(self) -> usize {
        self.bits() as usize / 8
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Unsigned(_) | Self::Signed(_))
    }

    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::F16x2) || self.is_bfloat()
    }

    pub fn is_bfloat(self) -> bool {
        matches!(self, Self::BF16 | Self::BF16x2)
    }

    /// The number that the low bits of `bits` stand for in this integer type.
    pub fn integer(self, bits: u64) -> i128 {
        let unused = 64 - self.bits();
        if self.is_signed() { ((bits << unused) as i64 >> unused).into() } else { (bits << unused >> unused).into() }
    }

    /// The nearest number that this integer type can hold.
    pub fn saturate(self, value: i128) -> i128 {
        let limit = 1 << (self.bits() - u32::from(self.is_signed()));
        value.clamp(if self.is_signed() { -limit } else { 0 }, limit - 1)
    }
}
