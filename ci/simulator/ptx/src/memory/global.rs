//! Global memory. Allocations are sparse: bytes and their shadow cost nothing until they are touched.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, RwLock};

use anyhow::{Context, Result};

use super::shadow::Page;
use super::{Array, sparse, whereabouts};

const FIRST_ADDRESS: u64 = 0x2000_0000_0000;
/// Allocations lie this far apart, so that a stray 32-bit index reaches no other.
const SPACING: u64 = 1 << 34;
pub const PAGE_BITS: u32 = 12;
const CHUNK_PAGES: usize = 256;
/// An allocation up to this size is shadowed word by word from the start, not only from its first narrow write.
const SMALL: u64 = 64 << 10;

#[derive(Default)]
pub struct Memory {
    allocations: BTreeMap<u64, Arc<Allocation>>,
    /// What kernels may touch, by address: each allocation or, once it has any, its described tensors.
    regions: Vec<Region>,
    spacings_used: u64,
}

pub(super) struct Region {
    pub array: Array,
    pub allocation: Arc<Allocation>,
    described: bool,
}

type Chunk = Box<[OnceLock<Mutex<Page>>]>;

pub(super) struct Allocation {
    pub array: Array,
    pub host: *mut u8,
    /// Whether `host` is this allocation's own mapping.
    owned: bool,
    chunks: Box<[OnceLock<Chunk>]>,
    /// The ends of the disjoint ranges that the host has written, by their starts.
    filled: RwLock<BTreeMap<u64, u64>>,
}

// SAFETY: kernels touch the bytes only under their page's lock, and the host only through `&mut Memory`.
unsafe impl Send for Allocation {}
unsafe impl Sync for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: `allocate` mapped this range, and nothing refers to it any more.
            unsafe { sparse::unmap(self.host, self.bytes().max(1) as usize) };
        }
    }
}

impl Allocation {
    fn bytes(&self) -> u64 {
        self.array.end - self.array.start
    }

    #[inline]
    pub fn page(&self, number: u64) -> MutexGuard<'_, Page> {
        let chunk = self.chunks[number as usize / CHUNK_PAGES].get_or_init(|| {
            let pages = (self.bytes() >> PAGE_BITS) as usize + 2;
            (0..pages.min(CHUNK_PAGES)).map(|_| OnceLock::new()).collect()
        });
        let new = || Page::new(PAGE_BITS, if self.bytes() <= SMALL { 2 } else { PAGE_BITS }).into();
        chunk[number as usize % CHUNK_PAGES].get_or_init(new).lock().unwrap()
    }

    /// Whether the host has written all of these bytes.
    pub fn is_filled(&self, offset: u64, bytes: u64) -> bool {
        self.filled.read().unwrap().range(..=offset).next_back().is_some_and(|(_, &end)| offset + bytes <= end)
    }

    /// The same for its part of the page at an address.
    pub fn has_filled_page(&self, address: u64) -> bool {
        let (start, end) = (address.max(self.array.start), (address + (1 << PAGE_BITS)).min(self.array.end));
        self.is_filled(start - self.array.start, end - start)
    }

    fn mark_filled(&self, mut start: u64, mut end: u64) {
        let mut filled = self.filled.write().unwrap();
        while let Some((&other_start, &other_end)) = filled.range(..=end).next_back().filter(|(_, end)| **end >= start)
        {
            filled.remove(&other_start);
            (start, end) = (start.min(other_start), end.max(other_end));
        }
        filled.insert(start, end);
    }
}

impl Memory {
    /// Allocates uninitialised bytes.
    pub fn allocate(&mut self, bytes: u64, name: &str) -> Result<u64> {
        let host = sparse::map(bytes.max(1) as usize).with_context(|| format!("cannot map {bytes} bytes"))?;
        // The first hole from where the last allocation went, so that a freed address stays invalid for long.
        let span = bytes.next_multiple_of(SPACING) + SPACING;
        let start = loop {
            let start = FIRST_ADDRESS + self.spacings_used * SPACING % FIRST_ADDRESS;
            self.spacings_used += span / SPACING;
            if self.allocations.range(..start + span).next_back().is_none_or(|(_, other)| other.array.end < start) {
                break start;
            }
        };
        self.insert(Array { name: name.to_owned(), start, end: start + bytes }, host, true);
        Ok(start)
    }

    /// Lets kernels reach the host's memory at its own address, until that address is freed.
    ///
    /// # Safety
    /// The bytes must stay valid until then.
    pub unsafe fn map_host(&mut self, host: *mut u8, bytes: u64) {
        let array = Array { name: "mapped host memory".to_owned(), start: host as u64, end: host as u64 + bytes };
        self.insert(array, host, false).mark_filled(0, bytes);
    }

    fn insert(&mut self, array: Array, host: *mut u8, owned: bool) -> Arc<Allocation> {
        let chunks = (0..((array.end - array.start) >> PAGE_BITS) as usize / CHUNK_PAGES + 2).map(|_| OnceLock::new());
        let allocation =
            Allocation { array: array.clone(), host, owned, chunks: chunks.collect(), filled: RwLock::default() };
        let allocation = Arc::new(allocation);
        self.allocations.insert(array.start, allocation.clone());
        self.add_region(Region { array, allocation: allocation.clone(), described: false });
        allocation
    }

    fn add_region(&mut self, region: Region) {
        let index = self.regions.partition_point(|other| other.array.start < region.array.start);
        self.regions.insert(index, region);
    }

    pub fn free(&mut self, address: u64) -> Result<()> {
        self.allocations.remove(&address).with_context(|| format!("{address:#x} is not an allocation"))?;
        self.regions.retain(|region| region.allocation.array.start != address);
        Ok(())
    }

    /// How many bytes are allocated on the device.
    pub fn used(&self) -> u64 {
        self.allocations.values().filter(|allocation| allocation.owned).map(|allocation| allocation.bytes()).sum()
    }

    /// Names a tensor inside an allocation, in place of any that it overlaps. Kernels may then touch only its tensors.
    pub fn describe(&mut self, start: u64, bytes: u64, name: &str) -> Result<()> {
        let (allocation, end) = (self.locate(start, bytes)?.0.clone(), start + bytes);
        if bytes > 0 {
            self.regions.retain(|Region { array, allocation: owner, described }| {
                !Arc::ptr_eq(owner, &allocation) || *described && (array.end <= start || end <= array.start)
            });
            self.add_region(Region { array: Array { name: name.to_owned(), start, end }, allocation, described: true });
        }
        Ok(())
    }

    /// Whether any tensor has been described.
    pub(crate) fn has_tensors(&self) -> bool {
        self.regions.iter().any(|region| region.described)
    }

    pub(super) fn region(&self, address: u64, bytes: u64) -> Option<&Region> {
        let before = &self.regions[..self.regions.partition_point(|region| region.array.start <= address)];
        before.last().filter(|region| region.array.holds(address, bytes))
    }

    pub(super) fn whereabouts(&self, address: u64) -> String {
        whereabouts(address, self.regions.iter().map(|region| &region.array))
    }

    /// The allocation that a copy touches, and the offset in it.
    fn locate(&self, address: u64, bytes: u64) -> Result<(&Arc<Allocation>, u64)> {
        let before = self.allocations.range(..=address).next_back();
        let (start, allocation) = before
            .filter(|(_, allocation)| allocation.array.holds(address, bytes))
            .with_context(|| format!("out-of-bounds copy of {bytes} bytes at {}", self.whereabouts(address)))?;
        Ok((allocation, address - start))
    }

    /// Whether the range lies in one allocation, or in one piece of mapped host memory.
    pub fn contains(&self, address: u64, bytes: u64) -> bool {
        self.locate(address, bytes).is_ok()
    }

    pub fn read(&self, address: u64, bytes: u64) -> Result<&[u8]> {
        let (allocation, offset) = self.locate(address, bytes)?;
        // SAFETY: the range is within the allocation, and no launch runs while `self` is lent out.
        Ok(unsafe { std::slice::from_raw_parts(allocation.host.add(offset as usize), bytes as usize) })
    }

    fn overwrite(&mut self, address: u64, bytes: u64) -> Result<&mut [u8]> {
        let (allocation, offset) = self.locate(address, bytes)?;
        allocation.mark_filled(offset, offset + bytes);
        // SAFETY: as in `read`.
        Ok(unsafe { std::slice::from_raw_parts_mut(allocation.host.add(offset as usize), bytes as usize) })
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.overwrite(address, bytes.len() as u64)?.copy_from_slice(bytes);
        Ok(())
    }

    pub fn fill(&mut self, address: u64, value: u8, bytes: u64) -> Result<()> {
        /// A multiple of any host's page size.
        #[derive(Clone, Copy)]
        #[repr(align(65536))]
        struct Pages(#[allow(dead_code)] [u8; 65536]);

        let is_sparse = value == 0 && self.locate(address, bytes)?.0.owned;
        let target = self.overwrite(address, bytes)?;
        if !is_sparse {
            target.fill(value);
            return Ok(());
        }
        // SAFETY: any bytes are valid `Pages`, and these are whole pages of a sparse mapping.
        let (head, pages, tail) = unsafe { target.align_to_mut::<Pages>() };
        if !pages.is_empty() {
            unsafe { sparse::clear(pages.as_mut_ptr().cast(), size_of_val(pages)) }.context("cannot clear memory")?;
        }
        head.fill(0);
        tail.fill(0);
        Ok(())
    }
}
