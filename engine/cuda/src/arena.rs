//! Places everything in a few allocations. The same code runs twice: first to measure, then inside the real memory.

use kiln_abi::{Error, ErrorKind, Result};

use crate::driver::{Address, DeviceMemory, PinnedPages, Stream};

const ALIGNMENT: usize = 256;

/// The default only measures.
#[derive(Clone, Copy)]
pub struct Arena {
    base: Address,
    /// Whether a simulated driver is told of each tensor.
    describes: bool,
    pub bytes: usize,
    /// Those of them that remember tokens.
    pub cache_bytes: usize,
}

/// Where the matrices go that do not stay on the card.
#[derive(Default)]
pub struct Overflow {
    /// In host memory, for paged experts.
    pub pinned: Arena,
    /// On the card, for streamed networks: one is filled while the other is in use.
    berths: [Address; 2],
    pub berth_bytes: usize,
}

/// The allocations behind the arenas.
pub struct Memory {
    card: DeviceMemory,
    berths: Option<DeviceMemory>,
    berth_bytes: usize,
    pinned: Option<PinnedPages>,
}

impl Default for Arena {
    /// Address 0 stands for none, so not even a measured tensor has it.
    fn default() -> Self {
        Self::at(ALIGNMENT as Address)
    }
}

impl Arena {
    fn at(base: Address) -> Self {
        Self { base, describes: false, bytes: 0, cache_bytes: 0 }
    }

    pub fn reserve(&mut self, name: &str, bytes: usize) -> Address {
        let start = self.base + self.bytes as Address;
        if self.describes && bytes > 0 {
            DeviceMemory::describe(start, bytes, name);
        }
        // The gap keeps a small overrun out of the next tensor, where a checker could not tell it from a fair access.
        self.bytes += bytes.next_multiple_of(ALIGNMENT) + ALIGNMENT;
        start
    }

    pub fn reserve_cache(&mut self, name: &str, bytes: usize) -> Address {
        self.cache_bytes += bytes;
        self.reserve(name, bytes)
    }
}

impl Overflow {
    /// The berth that the last call did not give, empty.
    pub fn next_berth(&mut self) -> Arena {
        self.berths.reverse();
        Arena::at(self.berths[0])
    }
}

impl Memory {
    /// As large as what was measured.
    pub fn new(arena: &Arena, &Overflow { pinned, berth_bytes, .. }: &Overflow, stream: &Stream) -> Result<Self> {
        let card = DeviceMemory::new(arena.bytes)?;
        let berths = (berth_bytes > 0).then(|| DeviceMemory::new(2 * berth_bytes)).transpose()?;
        stream.zero(card.address(), arena.bytes)?;
        stream.synchronize()?;
        let refused = |error| format!("cannot pin {} MiB of host memory: {error}", pinned.bytes.div_ceil(1 << 20));
        let pinned = (pinned.bytes > 0).then(|| PinnedPages::new(pinned.bytes)).transpose();
        let pinned = pinned.map_err(|error| Error::new(ErrorKind::CannotPin, refused(error)))?;
        Ok(Self { card, berths, berth_bytes, pinned })
    }

    pub fn arenas(&self) -> (Arena, Overflow) {
        let first = self.berths.as_ref().map_or(0, DeviceMemory::address);
        let overflow = Overflow {
            pinned: Arena::at(self.pinned.as_ref().map_or(0, |pinned| pinned.address)),
            berths: [first, first + self.berth_bytes as Address],
            berth_bytes: 0,
        };
        (Arena { describes: true, ..Arena::at(self.card.address()) }, overflow)
    }
}
