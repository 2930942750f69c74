//! Files made byte by byte, and a gauge of the memory that reading one takes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use anyhow::Result;
use kiln_gguf::Gguf;

/// A header as it is written, however wrong.
pub struct Raw(pub Vec<u8>);

impl Raw {
    pub fn new(tensors: u64, keys: u64) -> Self {
        Self(b"GGUF".into()).u32(3).u64(tensors).u64(keys)
    }

    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub fn u32(self, number: u32) -> Self {
        self.bytes(&number.to_le_bytes())
    }

    pub fn u64(self, number: u64) -> Self {
        self.bytes(&number.to_le_bytes())
    }

    pub fn text(self, text: &str) -> Self {
        self.u64(text.len() as u64).bytes(text.as_bytes())
    }

    /// Up to its first item.
    pub fn list(self, key: &str, item_code: u32, count: u64) -> Self {
        self.text(key).u32(9).u32(item_code).u64(count)
    }

    pub fn tensor(self, name: &str, shape: &[u64], code: u32, offset: u64) -> Self {
        shape.iter().copied().fold(self.text(name).u32(shape.len() as u32), Self::u64).u32(code).u64(offset)
    }

    /// With so many zeros as the tensors' data.
    pub fn file(mut self, data_bytes: usize) -> Vec<u8> {
        self.0.resize(self.0.len().next_multiple_of(32) + data_bytes, 0);
        self.0
    }
}

#[track_caller]
pub fn assert_refused(opened: Result<Gguf>, cause: &str) {
    let message = format!("{:#}", opened.err().unwrap_or_else(|| panic!("no error, where {cause:?} was expected")));
    assert!(message.contains(cause) && !message.contains('\n'), "{message:?} is not one line with {cause:?}");
}

/// Opens `bytes`, and requires that this takes memory in proportion to them.
pub fn open_frugally(bytes: Vec<u8>) -> Result<Gguf> {
    let (before, allowed) = (REQUESTED.get(), 16 * bytes.len() + (16 << 10));
    let opened = Gguf::from_bytes(bytes);
    let requested = REQUESTED.get() - before;
    assert!(requested <= allowed, "{requested} bytes were asked for, and {allowed} are allowed");
    opened
}

thread_local! {
    static REQUESTED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        REQUESTED.set(REQUESTED.get() + layout.size());
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}
