//! Places everything in one allocation. The same code runs twice: first to measure, then inside the real memory.

use crate::driver::{Address, DeviceMemory};

const ALIGNMENT: usize = 256;

pub struct Arena {
    /// Absent while measuring.
    base: Option<Address>,
    bytes: usize,
}

impl Arena {
    pub fn measuring() -> Self {
        Self { base: None, bytes: 0 }
    }

    pub fn inside(memory: &DeviceMemory) -> Self {
        Self { base: Some(memory.address()), bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn reserve(&mut self, name: &str, bytes: usize) -> Address {
        let start = self.base.unwrap_or(0) + self.bytes as Address;
        if self.base.is_some() && bytes > 0 {
            DeviceMemory::describe(start, bytes, name);
        }
        // The gap keeps a small overrun out of the next tensor, where a checker could not tell it from a fair access.
        self.bytes += bytes.next_multiple_of(ALIGNMENT) + ALIGNMENT;
        start
    }
}
