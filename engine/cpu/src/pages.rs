//! Large zeroed arrays, which take up memory only as they are written.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use anyhow::Result;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use kiln_abi::{Error, ErrorKind};
use memmap2::MmapMut;

pub struct Pages<T> {
    map: MmapMut,
    element: PhantomData<T>,
}

impl<T: Pod> Pages<T> {
    pub fn new(length: usize, purpose: &str) -> Result<Self> {
        let bytes = length.saturating_mul(size_of::<T>());
        let map = MmapMut::map_anon(bytes).map_err(|error| {
            Error::new(
                ErrorKind::OutOfMemory,
                format_args!("cannot allocate {} MiB for {purpose}: {error}", bytes >> 20),
            )
        })?;
        Ok(Self { map, element: PhantomData })
    }

    /// Asks for huge pages, which are faster to fill and to stream. A system that has none gives small ones.
    pub fn huge(self) -> Self {
        #[cfg(target_os = "linux")]
        self.map.advise(memmap2::Advice::HugePage).ok();
        self
    }
}

impl<T: Pod> Deref for Pages<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        cast_slice(&self.map)
    }
}

impl<T: Pod> DerefMut for Pages<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        cast_slice_mut(&mut self.map)
    }
}
