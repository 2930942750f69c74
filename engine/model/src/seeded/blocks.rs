//! Random weights in any format: random codes, under scales that give the spread that is asked for.

use fastrand::Rng;
use half::{bf16, f16};
use kiln_gguf::Format;

/// Uniform, with a standard deviation of 1.
pub fn noise(rng: &mut Rng) -> f32 {
    (rng.f32() - 0.5) * 12f32.sqrt()
}

/// `count` weights as stored, centred on zero and with about this standard deviation.
pub fn weights(rng: &mut Rng, format: Format, count: usize, spread: f32) -> Vec<u8> {
    let mut bytes = vec![0; format.bytes_for(count)];
    bytes.chunks_mut(format.block_bytes()).for_each(|block| fill(rng, format, spread, block));
    bytes
}

/// How a block keeps its scale.
enum Scale {
    /// An f16 at this offset.
    Half(usize),
    /// The same, and then an f16 for the minimums, whose ratio to it centres the values.
    WithMinimum(usize, f32),
    /// An f16 in the top nibbles of the last four 16-bit words.
    Nibbles,
    /// A power of two in the first byte.
    Exponent,
}

fn fill(rng: &mut Rng, format: Format, spread: f32, block: &mut [u8]) {
    let value = spread * noise(rng);
    // With the spread of random codes under a scale of 1.
    let (kept, unit_spread) = match format {
        Format::F32 => return block.copy_from_slice(&value.to_le_bytes()),
        Format::F16 => return block.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        Format::BF16 => return block.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
        Format::Q8_0 => (Scale::Half(0), 74.0),
        Format::Q4_0 => (Scale::Half(0), 4.6),
        Format::Q4_1 => (Scale::WithMinimum(0, -7.5), 4.6),
        Format::Q5_0 => (Scale::Half(0), 9.2),
        Format::Q5_1 => (Scale::WithMinimum(0, -15.5), 9.2),
        Format::Q2_K => (Scale::WithMinimum(80, 1.5), 10.0),
        Format::Q3_K => (Scale::Half(108), 44.0),
        Format::Q4_K => (Scale::WithMinimum(0, 7.5), 180.0),
        Format::Q5_K => (Scale::WithMinimum(0, 15.5), 360.0),
        Format::Q6_K => (Scale::Half(208), 1370.0),
        Format::IQ1_S => (Scale::Half(0), 7.1),
        Format::IQ1_M => (Scale::Nibbles, 7.1),
        Format::IQ2_XXS | Format::IQ2_XS | Format::IQ2_S => (Scale::Half(0), 55.0),
        Format::IQ3_XXS | Format::IQ3_S => (Scale::Half(0), 140.0),
        Format::IQ4_NL => (Scale::Half(0), 67.0),
        Format::IQ4_XS => (Scale::Half(0), 1250.0),
        Format::MXFP4 => (Scale::Exponent, 5.9),
    };
    rng.fill(block);
    let scale = spread / unit_spread * (1.0 + 0.2 * noise(rng));
    let mut set_half = |at: usize, value| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
    match kept {
        Scale::Half(at) => set_half(at, scale.copysign(value)),
        Scale::WithMinimum(at, ratio) => {
            set_half(at, scale);
            set_half(at + 2, scale * ratio);
        }
        Scale::Nibbles => {
            let bits = f16::from_f32(scale.copysign(value)).to_bits();
            for (word, byte) in block.iter_mut().skip(49).step_by(2).enumerate() {
                *byte = *byte & 15 | ((bits >> (4 * word)) as u8) << 4;
            }
        }
        // A few blocks are tiny, as those of zeros are in real files.
        Scale::Exponent if rng.u8(..16) == 0 => block[0] = rng.u8(..110),
        Scale::Exponent => block[0] = (128.0 + scale.log2() + rng.f32()) as u8,
    }
    match format {
        // No quantiser writes -128, and vector kernels may rely on that.
        Format::Q8_0 => block[2..].iter_mut().filter(|code| **code == 0x80).for_each(|code| *code = 0),
        // Each group's minimum shares its top bits with its scale, which centres the values.
        Format::Q2_K => block[..16].iter_mut().for_each(|both| *both = *both & 0x1f | *both << 4 & 0xe0),
        Format::Q4_K | Format::Q5_K => (0..4).for_each(|i| block[8 + i] = block[4 + i] & 0xf0 | block[8 + i] & 0x0f),
        _ => {}
    }
}

#[test]
fn weights_of_every_format_have_the_spread_that_was_asked_for() {
    for &format in Format::ALL {
        let mut values = vec![0.0; 1 << 15];
        format.decode(&weights(&mut Rng::with_seed(1), format, values.len(), 0.05), &mut values);
        let spread = (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt();
        assert!((0.04..0.065).contains(&spread), "{format}: {spread}");
    }
}
