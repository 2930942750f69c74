//! The x86-64 level of this machine, from CPUID and the register state that the OS has enabled.

/// What the loader knows of the processor.
#[derive(Clone, Debug)]
pub struct Processor {
    pub name: String,
    /// The x86-64 level, from 1 to 4. Other architectures have the one level.
    pub level: u32,
}

#[cfg(not(target_arch = "x86_64"))]
pub fn detect() -> Processor {
    Processor { name: std::env::consts::ARCH.into(), level: 1 }
}

#[cfg(target_arch = "x86_64")]
pub use x86::detect;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__cpuid, _xgetbv, CpuidResult};

    use super::Processor;

    const EXTENDED: u32 = 0x8000_0000;
    const OSXSAVE: u32 = 27;

    /// ECX of leaf 1, EBX of leaf 7, ECX of extended leaf 1, and XCR0.
    type Features = [u32; 4];

    /// The bits that levels 2, 3 and 4 each add, in the order of [`Features`].
    const LEVELS: [[&[u32]; 4]; 3] = [
        // SSE3, SSSE3, CMPXCHG16B, SSE4.1, SSE4.2, POPCNT; LAHF
        [&[0, 9, 13, 19, 20, 23], &[], &[0], &[]],
        // FMA, MOVBE, XSAVE, OSXSAVE, AVX, F16C; BMI1, AVX2, BMI2; LZCNT; XMM and YMM state
        [&[12, 22, 26, OSXSAVE, 28, 29], &[3, 5, 8], &[5], &[1, 2]],
        // AVX-512 F, DQ, CD, BW, VL; mask and ZMM state
        [&[], &[16, 17, 28, 30, 31], &[], &[5, 6, 7]],
    ];

    pub fn detect() -> Processor {
        let basic = leaf(1).ecx;
        // SAFETY: OSXSAVE says that the instruction exists and is enabled.
        let state = if basic >> OSXSAVE & 1 == 1 { (unsafe { _xgetbv(0) }) as u32 } else { 0 };
        let brand = [2, 3, 4].map(|part| leaf(EXTENDED + part)).map(|part| [part.eax, part.ebx, part.ecx, part.edx]);
        let name = String::from_utf8_lossy(bytemuck::bytes_of(&brand)).trim_matches(['\0', ' ']).to_owned();
        Processor { name, level: level([basic, leaf(7).ebx, leaf(EXTENDED + 1).ecx, state]) }
    }

    /// A leaf past the last one would answer with another leaf's bits, so it reads as zeros here.
    fn leaf(number: u32) -> CpuidResult {
        let exists = number <= __cpuid(number & EXTENDED).eax;
        if exists { __cpuid(number) } else { CpuidResult { eax: 0, ebx: 0, ecx: 0, edx: 0 } }
    }

    fn level(features: Features) -> u32 {
        let has = |(bits, word): (&&[u32], u32)| bits.iter().all(|bit| word >> bit & 1 == 1);
        1 + LEVELS.iter().take_while(|needs| needs.iter().zip(features).all(has)).count() as u32
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        /// Recorded on an AMD EPYC of family 26 under KVM.
        const EPYC: Features = [0xfffa_3203, 0xf1bf_07ab, 0x0040_03f3, 0xe7];

        #[test]
        fn recorded_avx512_machine_is_level_4() {
            assert_eq!(level(EPYC), 4);
        }

        #[test]
        fn registers_that_the_os_does_not_save_are_not_used() {
            let [basic, structured, extended, _] = EPYC;
            assert_eq!(level([basic, structured, extended, 0b111]), 3);
            assert_eq!(level([basic, structured, extended, 0b11]), 2);
        }

        #[test]
        fn one_masked_feature_costs_its_level_and_all_above() {
            let without = |word: usize, bit: u32| {
                let mut features = EPYC;
                features[word] &= !(1 << bit);
                level(features)
            };
            assert_eq!(without(1, 30), 3, "AVX-512 BW");
            assert_eq!(without(0, 12), 2, "FMA");
            assert_eq!(without(2, 5), 2, "LZCNT");
            assert_eq!(without(0, 23), 1, "POPCNT");
        }

        #[test]
        fn agrees_with_the_standard_library() {
            let level = detect().level;
            assert_eq!(level >= 3, is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"));
            assert_eq!(level == 4, is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl"));
        }
    }
}
