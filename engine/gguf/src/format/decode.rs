//! What each format means: value `i` of a block, in plain arithmetic. Back ends are held against these.

use half::f16;

use super::codebook::{IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, IQ4, MXFP4};

pub fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32_const()
}

/// `width` bits, from bit `first` of little-endian bytes.
fn bits(bytes: &[u8], first: usize, width: usize) -> usize {
    let covering = &bytes[first / 8..(first + width).div_ceil(8)];
    covering.iter().rfold(0, |word, &byte| word << 8 | usize::from(byte)) >> (first % 8) & ((1 << width) - 1)
}

/// Field `i` of `BITS`-bit fields that are packed in runs of `RUN` bytes: first the lowest field of each byte of a
/// run, then the next lowest, and so on.
fn field<const BITS: usize, const RUN: usize>(bytes: &[u8], i: usize) -> u8 {
    let per_byte = 8 / BITS;
    bytes[i / (RUN * per_byte) * RUN + i % RUN] >> (i / RUN % per_byte * BITS) & ((1 << BITS) - 1)
}

/// The 6-bit scale and minimum of one of the eight groups of a Q4_K or Q5_K block, from the 12 bytes that pack them.
fn k_scale_and_min(packed: &[u8], group: usize) -> (u8, u8) {
    if group < 4 {
        (packed[group] & 63, packed[group + 4] & 63)
    } else {
        (packed[group + 4] & 15 | packed[group - 4] >> 6 << 4, packed[group + 4] >> 4 | packed[group] >> 6 << 4)
    }
}

pub fn q8_0(block: &[u8; 34], i: usize) -> f32 {
    half_at(block, 0) * f32::from(block[2 + i] as i8)
}

pub fn q4_0(block: &[u8; 18], i: usize) -> f32 {
    half_at(block, 0) * (f32::from(field::<4, 16>(&block[2..], i)) - 8.0)
}

pub fn q4_1(block: &[u8; 20], i: usize) -> f32 {
    half_at(block, 0) * f32::from(field::<4, 16>(&block[4..], i)) + half_at(block, 2)
}

pub fn q5_0(block: &[u8; 22], i: usize) -> f32 {
    let code = field::<4, 16>(&block[6..], i) | field::<1, 1>(&block[2..], i) << 4;
    half_at(block, 0) * (f32::from(code) - 16.0)
}

pub fn q5_1(block: &[u8; 24], i: usize) -> f32 {
    let code = field::<4, 16>(&block[8..], i) | field::<1, 1>(&block[4..], i) << 4;
    half_at(block, 0) * f32::from(code) + half_at(block, 2)
}

pub fn q2_k(block: &[u8; 84], i: usize) -> f32 {
    let (scale, min) = (f32::from(block[i / 16] & 15), f32::from(block[i / 16] >> 4));
    half_at(block, 80) * scale * f32::from(field::<2, 32>(&block[16..], i)) - half_at(block, 82) * min
}

pub fn q3_k(block: &[u8; 110], i: usize) -> f32 {
    let code = field::<2, 32>(&block[32..], i) | field::<1, 32>(block, i) << 2;
    let scale = field::<4, 8>(&block[96..], i / 16) | field::<2, 4>(&block[104..], i / 16) << 4;
    half_at(block, 108) * (f32::from(scale) - 32.0) * (f32::from(code) - 4.0)
}

fn k_value(block: &[u8], i: usize, code: u8) -> f32 {
    let (scale, min) = k_scale_and_min(&block[4..16], i / 32);
    half_at(block, 0) * f32::from(scale) * f32::from(code) - half_at(block, 2) * f32::from(min)
}

pub fn q4_k(block: &[u8; 144], i: usize) -> f32 {
    k_value(block, i, field::<4, 32>(&block[16..], i))
}

pub fn q5_k(block: &[u8; 176], i: usize) -> f32 {
    k_value(block, i, field::<4, 32>(&block[48..], i) | field::<1, 32>(&block[16..], i) << 4)
}

pub fn q6_k(block: &[u8; 210], i: usize) -> f32 {
    let code = field::<4, 64>(block, i) | field::<2, 32>(&block[128..], i) << 4;
    half_at(block, 208) * f32::from(block[192 + i / 16] as i8) * (f32::from(code) - 32.0)
}

/// The scale that an IQ format's small number stands for.
fn odd(number: usize) -> f32 {
    (2 * number + 1) as f32
}

fn sign(negative: usize) -> f32 {
    1.0 - 2.0 * negative as f32
}

/// The sign of value `i % 8`, where seven bits give the first seven and the count of negative values is even.
fn even_sign(seven: usize, i: usize) -> f32 {
    sign(if i % 8 < 7 { seven >> (i % 8) } else { seven.count_ones() as usize } & 1)
}

pub fn iq1_s(block: &[u8; 50], i: usize) -> f32 {
    let group = &block[34 + i / 32 * 2..];
    let entry = usize::from(block[2 + i / 8]) | bits(group, i / 8 % 4 * 3, 3) << 8;
    half_at(block, 0) * odd(bits(group, 12, 3)) * (IQ1.value(8 * entry + i % 8) + sign(bits(group, 15, 1)) / 8.0)
}

pub fn iq1_m(block: &[u8; 56], i: usize) -> f32 {
    // The block's f16 is spread over the top nibbles of its last four 16-bit words.
    let unit = f16::from_bits((0..4).map(|word| u16::from(block[49 + 2 * word] >> 4) << (4 * word)).sum());
    let scale = odd(bits(&block[48 + i / 64 * 2..], i / 16 % 4 * 3, 3));
    let high = bits(&block[32..], i / 8 * 4, 4);
    let entry = usize::from(block[i / 8]) | (high & 7) << 8;
    unit.to_f32_const() * scale * (IQ1.value(8 * entry + i % 8) + sign(high >> 3) / 8.0)
}

/// The signed scale of value `i`, from the word that IQ2_XXS and IQ3_XXS have for each 32.
fn xxs_scale(word: &[u8], i: usize) -> f32 {
    odd(bits(word, 28, 4)) * even_sign(bits(word, i / 8 % 4 * 7, 7), i)
}

pub fn iq2_xxs(block: &[u8; 66], i: usize) -> f32 {
    let (entries, word) = block[2 + i / 32 * 8..].split_at(4);
    half_at(block, 0) / 8.0 * xxs_scale(word, i) * IQ2_XXS.value(8 * usize::from(entries[i / 8 % 4]) + i % 8)
}

pub fn iq2_xs(block: &[u8; 74], i: usize) -> f32 {
    let word = &block[2 + i / 8 * 2..];
    let scale = odd(bits(&block[66..], i / 16 * 4, 4)) * even_sign(bits(word, 9, 7), i);
    half_at(block, 0) / 8.0 * scale * IQ2_XS.value(8 * bits(word, 0, 9) + i % 8)
}

pub fn iq2_s(block: &[u8; 82], i: usize) -> f32 {
    let entry = usize::from(block[2 + i / 8]) | bits(&block[66..], i / 8 * 2, 2) << 8;
    let scale = odd(bits(&block[74..], i / 16 * 4, 4)) * sign(bits(&block[34..], i, 1));
    half_at(block, 0) / 8.0 * scale * IQ2_S.value(8 * entry + i % 8)
}

pub fn iq3_xxs(block: &[u8; 98], i: usize) -> f32 {
    let scale = xxs_scale(&block[66 + i / 32 * 4..], i);
    half_at(block, 0) / 4.0 * scale * IQ3_XXS.value(4 * usize::from(block[2 + i / 4]) + i % 4)
}

pub fn iq3_s(block: &[u8; 110], i: usize) -> f32 {
    let entry = usize::from(block[2 + i / 4]) | bits(&block[66..], i / 4, 1) << 8;
    let scale = odd(bits(&block[106..], i / 32 * 4, 4)) * sign(bits(&block[74..], i, 1));
    half_at(block, 0) * scale * IQ3_S.value(4 * entry + i % 4)
}

/// What nibble `i` picks from `values`.
fn picked(values: &[i8; 16], nibbles: &[u8], i: usize) -> f32 {
    values[usize::from(field::<4, 16>(nibbles, i))].into()
}

pub fn iq4_nl(block: &[u8; 18], i: usize) -> f32 {
    half_at(block, 0) * picked(&IQ4, &block[2..], i)
}

pub fn iq4_xs(block: &[u8; 136], i: usize) -> f32 {
    let scale = field::<4, 1>(&block[4..], i / 32) | field::<2, 1>(&block[2..], i / 32) << 4;
    half_at(block, 0) * (f32::from(scale) - 32.0) * picked(&IQ4, &block[8..], i)
}

pub fn mxfp4(block: &[u8; 17], i: usize) -> f32 {
    // 2^(exponent - 128), which is subnormal for the two least.
    let scale = f64::from_bits((u64::from(block[0]) + 1023 - 128) << 52) as f32;
    scale * picked(&MXFP4, &block[1..], i)
}
