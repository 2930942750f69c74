//! Random weights in each format.

use half::{bf16, f16};
use kiln_gguf::Format;

use super::Model;

impl Model<'_> {
    /// Random codes under a scale that gives about this spread.
    pub fn block(&mut self, format: Format, spread: f32, block: &mut [u8]) {
        let value = spread * self.noise();
        // Where the f16 scale lies, and the spread of random codes under a scale of 1.
        let (scale_at, unit_spread) = match format {
            Format::F32 => return block.copy_from_slice(&value.to_le_bytes()),
            Format::F16 => return block.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            Format::BF16 => return block.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            Format::Q8_0 => (0, 74.0),
            Format::Q4_0 => (0, 4.6),
            Format::Q5_0 => (0, 9.2),
            Format::Q4_K => (0, 180.0),
            Format::Q5_K => (0, 360.0),
            Format::Q6_K => (208, 1370.0),
            Format::IQ3_S => (0, 140.0),
            Format::IQ4_XS => (0, 1250.0),
        };
        self.rng.fill(block);
        let scale = spread / unit_spread * (1.0 + 0.2 * self.noise());
        let mut set_half = |at: usize, value| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
        if let Format::Q4_K | Format::Q5_K = format {
            set_half(0, scale);
            set_half(2, scale * if format == Format::Q4_K { 7.5 } else { 15.5 });
            // Each group's minimum shares its top bits with its scale, which centres the values.
            for i in 0..4 {
                block[8 + i] = block[4 + i] & 0xf0 | block[8 + i] & 0x0f;
            }
        } else {
            set_half(scale_at, scale.copysign(value));
        }
        if format == Format::Q8_0 {
            // No quantiser writes -128, and vector kernels may rely on that.
            block[2..].iter_mut().filter(|code| **code == 0x80).for_each(|code| *code = 0);
        }
    }
}
