//! The formats that tensors are stored in, each with a plain decoder that defines its meaning.

pub mod codebook;
mod decode;

use std::fmt;

use anyhow::{Result, bail};
use half::bf16;

macro_rules! formats {
    ($($name:ident = $code:literal, $values:literal in $bytes:literal, $decode:expr;)*) => {
        #[allow(non_camel_case_types, reason = "these are GGUF's own names")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Format {
            $($name = $code,)*
        }

        impl Format {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            pub const fn block_values(self) -> usize {
                match self { $(Self::$name => $values,)* }
            }

            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$name => $bytes,)* }
            }

            /// Decodes whole blocks.
            pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
                assert_eq!(bytes.len(), self.bytes_for(values.len()));
                match self { $(Self::$name => decode_blocks::<$bytes, $values>(bytes, values, $decode),)* }
            }
        }
    };
}

// Name = GGUF's code, values in the bytes of a block, and the function that gives value `i` of a block.
formats! {
    F32 = 0, 1 in 4, |block, _| f32::from_le_bytes(*block);
    F16 = 1, 1 in 2, |block, _| decode::half_at(block, 0);
    BF16 = 30, 1 in 2, |block, _| bf16::from_le_bytes(*block).to_f32();
    Q8_0 = 8, 32 in 34, decode::q8_0;
    Q4_0 = 2, 32 in 18, decode::q4_0;
    Q4_1 = 3, 32 in 20, decode::q4_1;
    Q5_0 = 6, 32 in 22, decode::q5_0;
    Q5_1 = 7, 32 in 24, decode::q5_1;
    Q2_K = 10, 256 in 84, decode::q2_k;
    Q3_K = 11, 256 in 110, decode::q3_k;
    Q4_K = 12, 256 in 144, decode::q4_k;
    Q5_K = 13, 256 in 176, decode::q5_k;
    Q6_K = 14, 256 in 210, decode::q6_k;
    IQ1_S = 19, 256 in 50, decode::iq1_s;
    IQ1_M = 29, 256 in 56, decode::iq1_m;
    IQ2_XXS = 16, 256 in 66, decode::iq2_xxs;
    IQ2_XS = 17, 256 in 74, decode::iq2_xs;
    IQ2_S = 22, 256 in 82, decode::iq2_s;
    IQ3_XXS = 18, 256 in 98, decode::iq3_xxs;
    IQ3_S = 21, 256 in 110, decode::iq3_s;
    IQ4_NL = 20, 32 in 18, decode::iq4_nl;
    IQ4_XS = 23, 256 in 136, decode::iq4_xs;
    MXFP4 = 39, 32 in 17, decode::mxfp4;
}

/// Formats that GGUF defines and Kiln does not run, so that a refusal can name them.
#[rustfmt::skip]
const OTHERS: &[(u32, &str)] = &[
    (9, "Q8_1"), (15, "Q8_K"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"), (34, "TQ1_0"),
    (35, "TQ2_0"), (40, "NVFP4"), (41, "Q1_0"),
];

impl Format {
    pub fn code(self) -> u32 {
        self as u32
    }

    pub fn from_code(code: u32) -> Result<Self> {
        if let Some(&format) = Self::ALL.iter().find(|format| format.code() == code) {
            return Ok(format);
        }
        let name = OTHERS.iter().find(|other| other.0 == code).map_or(format!("number {code}"), |other| other.1.into());
        let known: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
        bail!("the tensor type {name} is not supported; Kiln runs {}", known.join(", "))
    }

    /// The stored size of `values` values, which are whole blocks.
    pub const fn bytes_for(self, values: usize) -> usize {
        values / self.block_values() * self.block_bytes()
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

fn decode_blocks<const BYTES: usize, const VALUES: usize>(
    bytes: &[u8],
    values: &mut [f32],
    value: impl Fn(&[u8; BYTES], usize) -> f32,
) {
    for (block, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut::<VALUES>().0) {
        *values = std::array::from_fn(|i| value(block, i));
    }
}
