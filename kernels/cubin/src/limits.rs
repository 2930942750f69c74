//! The one table of what each GPU architecture allows.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Static plus dynamic shared memory of a block, once the kernel has opted in.
    pub shared_bytes: u32,
    pub registers_per_block: u32,
}

impl Limits {
    /// Static shared memory, and dynamic without opting in.
    pub const DEFAULT_SHARED_BYTES: u32 = 48 << 10;
    pub const REGISTERS_PER_THREAD: u32 = 255;
    pub const LOCAL_BYTES_PER_THREAD: u32 = 512 << 10;
    pub const THREADS_PER_BLOCK: u32 = 1024;
    pub const BLOCK: [u32; 3] = [1024, 1024, 64];
    pub const GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];

    /// What a block takes from the register file: it is handed out eight to a thread, and four warps at a time.
    pub fn registers_taken(registers: u32, threads: u32) -> u32 {
        registers.next_multiple_of(8).saturating_mul(threads.next_multiple_of(128))
    }

    /// The limits of a card of compute capability `sm` (86 for 8.6), if it is known.
    pub fn of_card(sm: u32) -> Option<Self> {
        let (shared_kib, registers_per_block) = match sm {
            50 | 52 | 60 | 61 => (48, 65_536),
            53 | 62 => (48, 32_768),
            70 | 72 => (96, 65_536),
            75 => (64, 65_536),
            80 | 87 => (163, 65_536),
            86 | 88 | 89 | 120 | 121 => (99, 65_536),
            90 | 100 | 101 | 103 | 110 => (227, 65_536),
            _ => return None,
        };
        Some(Self { shared_bytes: shared_kib << 10, registers_per_block })
    }

    /// The limits of code compiled for `sm`: the tightest among the cards that selection may give it to. An sm_80
    /// cubin stands in on 8.6, which has less shared memory. Embedded parts (5.3, 6.2) run no variant.
    pub fn of_variant(sm: u32) -> Option<Self> {
        let own = Self::of_card(sm)?;
        let later_minors = (sm..sm / 10 * 10 + 10).filter_map(Self::of_card);
        Some(Self { shared_bytes: later_minors.map(|card| card.shared_bytes).min()?, ..own })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variant_fits_every_card_that_may_get_it() {
        let kib = |sm| Limits::of_variant(sm).map(|limits| limits.shared_bytes >> 10);
        assert_eq!([50, 70, 75, 80, 90, 120].map(kib), [48, 64, 64, 99, 227, 99].map(Some));
        assert_eq!(kib(35), None);
    }
}
