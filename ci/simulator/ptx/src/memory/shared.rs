//! A block's shared memory.

use super::Array;
use super::shadow::Page;

/// Hardware keeps the first kibibyte for itself too.
const FIRST_ADDRESS: u64 = 1024;
/// Unowned bytes after each array, where an overrun is noticed.
const GAP: u64 = 128;
pub const PAGE_BITS: u32 = 9;

/// Where a kernel's static shared arrays lie.
#[derive(Default)]
pub struct SharedLayout {
    arrays: Vec<Array>,
    /// As the compiler would pack them.
    pub static_bytes: u64,
}

impl SharedLayout {
    pub fn place(&mut self, name: &str, bytes: u64, align: u64) -> u64 {
        let start = self.end().next_multiple_of(align.max(GAP));
        self.arrays.push(Array { name: name.to_owned(), start, end: start + bytes });
        self.static_bytes = self.static_bytes.next_multiple_of(align) + bytes;
        start
    }

    fn end(&self) -> u64 {
        self.arrays.last().map_or(FIRST_ADDRESS, |array| array.end + GAP)
    }

    pub fn dynamic_start(&self) -> u64 {
        self.end().next_multiple_of(1024)
    }
}

pub struct Shared {
    pub(super) arrays: Vec<Array>,
    pub(super) bytes: Vec<u8>,
    pub(super) pages: Vec<Page>,
}

impl Shared {
    pub fn new(layout: &SharedLayout, dynamic_bytes: u64) -> Self {
        let (start, mut arrays) = (layout.dynamic_start(), layout.arrays.clone());
        let end = start + dynamic_bytes;
        if dynamic_bytes > 0 {
            arrays.push(Array { name: "dynamic shared memory".to_owned(), start, end });
        }
        let pages = (0..=end >> PAGE_BITS).map(|_| Page::new(PAGE_BITS, PAGE_BITS)).collect();
        Self { arrays, bytes: vec![0xff; end as usize], pages }
    }
}
