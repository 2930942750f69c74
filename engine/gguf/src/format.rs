//! The formats that tensors are stored in, each with a plain decoder that defines its meaning.

use std::fmt;

use anyhow::{Result, bail};
use half::{bf16, f16};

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
    F16 = 1, 1 in 2, |block, _| half_at(block, 0);
    BF16 = 30, 1 in 2, |block, _| bf16::from_le_bytes(*block).to_f32();
    Q8_0 = 8, 32 in 34, q8_0;
    Q4_0 = 2, 32 in 18, q4_0;
    Q5_0 = 6, 32 in 22, q5_0;
    Q4_K = 12, 256 in 144, q4_k;
    Q5_K = 13, 256 in 176, q5_k;
    Q6_K = 14, 256 in 210, q6_k;
    IQ3_S = 21, 256 in 110, iq3_s;
    IQ4_XS = 23, 256 in 136, iq4_xs;
}

/// Formats that GGUF defines and Kiln does not run, so that a refusal can name them.
#[rustfmt::skip]
const OTHERS: &[(u32, &str)] = &[
    (3, "Q4_1"), (7, "Q5_1"), (10, "Q2_K"), (11, "Q3_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"),
    (19, "IQ1_S"), (20, "IQ4_NL"), (22, "IQ2_S"), (29, "IQ1_M"), (34, "TQ1_0"), (35, "TQ2_0"), (39, "MXFP4"),
];

/// The 16 values that a 4-bit IQ code stands for.
pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// IQ3_S's codebook: each entry is four magnitudes, a byte each, lowest first.
pub static IQ3_S_GRID: [u32; 512] = codebook(include_bytes!("../../../kernels/codebooks/iq3_s.inc"));

/// Reads the `0x` numbers of a list that CUDA includes too.
const fn codebook<const N: usize>(text: &[u8]) -> [u32; N] {
    let (mut entries, mut count, mut rest) = ([0; N], 0, text);
    while let [_, after @ ..] = rest {
        if let [b'0', b'x', digits @ ..] = rest
            && let Ok(digits) = str::from_utf8(digits.split_at(8).0)
            && let Ok(entry) = u32::from_str_radix(digits, 16)
        {
            entries[count] = entry;
            count += 1;
        }
        rest = after;
    }
    assert!(count == N);
    entries
}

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

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32_const()
}

/// Field `i` of `BITS`-bit fields that are packed in runs of `RUN` bytes: first the lowest field of each byte of a
/// run, then the next lowest, and so on.
fn field<const BITS: usize, const RUN: usize>(bytes: &[u8], i: usize) -> u8 {
    let per_byte = 8 / BITS;
    bytes[i / (RUN * per_byte) * RUN + i % RUN] >> (i / RUN % per_byte * BITS) & ((1 << BITS) - 1)
}

/// The 6-bit scale and minimum of one of the eight groups of a Q4_K or Q5_K block, from the 12 bytes that pack them.
pub fn k_scale_and_min(packed: &[u8], group: usize) -> (u8, u8) {
    if group < 4 {
        (packed[group] & 63, packed[group + 4] & 63)
    } else {
        (packed[group + 4] & 15 | packed[group - 4] >> 6 << 4, packed[group + 4] >> 4 | packed[group] >> 6 << 4)
    }
}

fn q8_0(block: &[u8; 34], i: usize) -> f32 {
    half_at(block, 0) * f32::from(block[2 + i] as i8)
}

fn q4_0(block: &[u8; 18], i: usize) -> f32 {
    half_at(block, 0) * (f32::from(field::<4, 16>(&block[2..], i)) - 8.0)
}

fn q5_0(block: &[u8; 22], i: usize) -> f32 {
    let code = field::<4, 16>(&block[6..], i) | field::<1, 1>(&block[2..], i) << 4;
    half_at(block, 0) * (f32::from(code) - 16.0)
}

fn k_value(block: &[u8], i: usize, code: u8) -> f32 {
    let (scale, min) = k_scale_and_min(&block[4..16], i / 32);
    half_at(block, 0) * f32::from(scale) * f32::from(code) - half_at(block, 2) * f32::from(min)
}

fn q4_k(block: &[u8; 144], i: usize) -> f32 {
    k_value(block, i, field::<4, 32>(&block[16..], i))
}

fn q5_k(block: &[u8; 176], i: usize) -> f32 {
    k_value(block, i, field::<4, 32>(&block[48..], i) | field::<1, 32>(&block[16..], i) << 4)
}

fn q6_k(block: &[u8; 210], i: usize) -> f32 {
    let code = field::<4, 64>(block, i) | field::<2, 32>(&block[128..], i) << 4;
    half_at(block, 208) * f32::from(block[192 + i / 16] as i8) * (f32::from(code) - 32.0)
}

fn iq3_s(block: &[u8; 110], i: usize) -> f32 {
    let entry = usize::from(block[2 + i / 4]) | usize::from(field::<1, 1>(&block[66..], i / 4)) << 8;
    let sign = 1.0 - 2.0 * f32::from(field::<1, 1>(&block[74..], i));
    let scale = 1 + 2 * field::<4, 1>(&block[106..], i / 32);
    half_at(block, 0) * f32::from(scale) * f32::from(IQ3_S_GRID[entry].to_le_bytes()[i % 4]) * sign
}

fn iq4_xs(block: &[u8; 136], i: usize) -> f32 {
    let scale = field::<4, 1>(&block[4..], i / 32) | field::<2, 1>(&block[2..], i / 32) << 4;
    half_at(block, 0) * (f32::from(scale) - 32.0) * f32::from(IQ4_VALUES[usize::from(field::<4, 16>(&block[8..], i))])
}
