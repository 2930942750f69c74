//! The decoders, bit for bit. `ci/oracle/decoders.py` gets the same digests from llama.cpp and the gguf package.

use kiln_gguf::Format;

/// Enough to reach every entry of every codebook.
const VALUES: usize = 1 << 18;

fn scrambled(index: u64) -> u8 {
    let mixed = index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 56) as u8
}

/// Tells any two values apart, but for the two zeros and the many NaNs.
fn digest(values: &[f32]) -> u64 {
    let bits = values.iter().map(|value| if value.is_nan() { 1 } else { (value + 0.0).to_bits().into() });
    bits.zip((1..).step_by(2)).fold(0, |sum, (bits, weight): (u64, u64)| sum.wrapping_add(bits * weight))
}

#[test]
fn every_format_decodes_as_it_does_elsewhere() {
    let line = |&format: &Format| {
        let stored: Vec<_> = (0..).map(scrambled).take(format.bytes_for(VALUES)).collect();
        let mut values = vec![0.0; VALUES];
        format.decode(&stored, &mut values);
        format!("{format} {:016x}", digest(&values))
    };
    assert_eq!(Vec::from_iter(Format::ALL.iter().map(line)), Vec::from_iter(include_str!("digests.txt").lines()));
}
