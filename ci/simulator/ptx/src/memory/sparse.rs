//! Zeroed pages of the host, which cost nothing until they are touched.

use std::io::{Error, Result};
use std::ptr::null_mut;

pub use system::{clear, map, unmap};

fn check(succeeded: bool) -> Result<()> {
    if succeeded { Ok(()) } else { Err(Error::last_os_error()) }
}

#[cfg(unix)]
mod system {
    use super::*;

    pub fn map(bytes: usize) -> Result<*mut u8> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping disturbs nothing.
        let start = unsafe { libc::mmap(null_mut(), bytes, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
        check(start != libc::MAP_FAILED).map(|()| start.cast())
    }

    /// Makes whole pages of a mapping as they were when it was new.
    pub unsafe fn clear(start: *mut u8, bytes: usize) -> Result<()> {
        check(unsafe { libc::madvise(start.cast(), bytes, libc::MADV_DONTNEED) } == 0)
    }

    pub unsafe fn unmap(start: *mut u8, bytes: usize) {
        unsafe { libc::munmap(start.cast(), bytes) };
    }
}

#[cfg(windows)]
mod system {
    use windows_sys::Win32::System::Memory::*;

    use super::*;

    pub fn map(bytes: usize) -> Result<*mut u8> {
        // SAFETY: a new mapping disturbs nothing.
        let start = unsafe { VirtualAlloc(null_mut(), bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE) };
        check(!start.is_null()).map(|()| start.cast())
    }

    pub unsafe fn clear(start: *mut u8, bytes: usize) -> Result<()> {
        check(unsafe { VirtualFree(start.cast(), bytes, MEM_DECOMMIT) } != 0)?;
        check(!unsafe { VirtualAlloc(start.cast(), bytes, MEM_COMMIT, PAGE_READWRITE) }.is_null())
    }

    pub unsafe fn unmap(start: *mut u8, _bytes: usize) {
        unsafe { VirtualFree(start.cast(), 0, MEM_RELEASE) };
    }
}
