//! The formats' tables, read at compile time from the lists in `kernels/codebooks`, which CUDA includes too.

macro_rules! list {
    ($name:literal) => {
        List(include_bytes!(concat!("../../../../kernels/codebooks/", $name, ".inc")))
    };
}

pub static IQ1: Codebook<4096> = list!("iq1").codebook();
pub static IQ2_XXS: Codebook<512> = list!("iq2_xxs").codebook();
pub static IQ2_XS: Codebook<1024> = list!("iq2_xs").codebook();
pub static IQ2_S: Codebook<2048> = list!("iq2_s").codebook();
pub static IQ3_XXS: Codebook<256> = list!("iq3_xxs").codebook();
pub static IQ3_S: Codebook<512> = list!("iq3_s").codebook();

/// The value of each 4-bit code.
pub const IQ4: [i8; 16] = list!("iq4").bytes();
/// The value of each 4-bit code, doubled.
pub const MXFP4: [i8; 16] = list!("mxfp4").bytes();

/// Entries of four or eight values, one after another.
pub struct Codebook<const QUADS: usize> {
    pub levels: [i8; 8],
    /// Four values each, as nibbles that pick a level, the lowest first.
    pub quads: [u16; QUADS],
}

impl<const QUADS: usize> Codebook<QUADS> {
    pub(super) fn value(&self, i: usize) -> f32 {
        self.levels[usize::from(self.quads[i / 4] >> (i % 4 * 4) & 7)].into()
    }
}

/// What is left of a list of numbers in C's syntax.
struct List(&'static [u8]);

impl List {
    /// Takes the text before the next of `ends`.
    const fn until(&mut self, ends: [u8; 2]) -> &'static [u8] {
        let mut length = 0;
        while self.0[length] != ends[0] && self.0[length] != ends[1] {
            length += 1;
        }
        let text = self.0.split_at(length).0;
        self.0 = self.0.split_at(length + 1).1.trim_ascii_start();
        text
    }

    const fn number(&mut self) -> i32 {
        while let [b'/', ..] = self.0 {
            self.until([b'\n'; 2]);
        }
        let (digits, radix) = match self.until(*b",\n").trim_ascii() {
            [b'0', b'x', digits @ ..] => (digits, 16),
            digits => (digits, 10),
        };
        let Ok(digits) = str::from_utf8(digits) else { panic!("a codebook is not text") };
        let Ok(number) = i32::from_str_radix(digits, radix) else { panic!("a codebook holds more than numbers") };
        number
    }

    const fn bytes<const N: usize>(&mut self) -> [i8; N] {
        let (mut bytes, mut index) = ([0; N], 0);
        while index < N {
            bytes[index] = self.number() as i8;
            index += 1;
        }
        bytes
    }

    const fn codebook<const QUADS: usize>(mut self) -> Codebook<QUADS> {
        let (levels, mut quads, mut index) = (self.bytes(), [0; QUADS], 0);
        while index < QUADS {
            quads[index] = self.number() as u16;
            index += 1;
        }
        assert!(self.0.is_empty());
        Codebook { levels, quads }
    }
}
