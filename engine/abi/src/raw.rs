//! The C layout of everything that crosses the boundary.

use std::ffi::{OsStr, c_void};
use std::path::Path;

use crate::{Candidate, Footprint, Fork, Hold, Span};

/// What the library's one symbol, `kiln_variant`, holds. The version comes first in every release.
///
/// A function with an `error` returns 0, or an [`ErrorKind`](crate::ErrorKind) after passing its message there.
#[repr(C)]
pub struct Table {
    pub abi_version: u32,
    pub footprint: unsafe extern "C" fn(&Options, &mut Footprint, error: Sink) -> u32,
    pub open: unsafe extern "C" fn(&Options, session: &mut *mut c_void, error: Sink) -> u32,
    /// Without a leg, through the whole model.
    pub forward: unsafe extern "C" fn(session: *mut c_void, &Batch, Option<&Leg>, &mut Output, error: Sink) -> u32,
    pub fork: unsafe extern "C" fn(session: *mut c_void, Fork, error: Sink) -> u32,
    /// Passes the sink a line for each kernel: its module, name and launches, with spaces between.
    pub kernels: unsafe extern "C" fn(session: *mut c_void, lines: Sink),
    pub close: unsafe extern "C" fn(session: *mut c_void),
}

/// An empty path stands for none.
#[repr(C)]
pub struct Options {
    pub model_path: Slice<u8>,
    pub model_bytes: Slice<u8>,
    pub driver_path: Slice<u8>,
    pub ordinal: u32,
    pub context: u32,
    pub sequences: u32,
    pub threads: u32,
    pub holds: Slice<Hold>,
    pub expert_slots: u32,
    pub chunk_tokens: u32,
}

#[repr(C)]
pub struct Batch {
    pub tokens: Slice<u32>,
    pub spans: Slice<Span>,
    pub top: u32,
}

/// The other arguments of [`Stage::run`](crate::Stage::run).
#[repr(C)]
pub struct Leg {
    pub first_step: usize,
    pub end_step: usize,
    pub stream: *mut f32,
    pub floats: usize,
}

/// Points into the session, until its next call.
#[repr(C)]
pub struct Output {
    pub logits: Slice<f32>,
    pub top: Slice<Candidate>,
}

/// Carries text to the host, so that neither side frees the other's memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Sink {
    target: *mut c_void,
    write: unsafe extern "C" fn(target: *mut c_void, text: Slice<u8>),
}

impl Sink {
    pub fn appending_to(target: &mut String) -> Self {
        unsafe extern "C" fn append(target: *mut c_void, text: Slice<u8>) {
            // SAFETY: `target` is the string below, and `Sink::write` passes a live `str`.
            unsafe { (*target.cast::<String>()).push_str(&String::from_utf8_lossy(text.get())) }
        }
        Self { target: (target as *mut String).cast(), write: append }
    }

    /// # Safety
    /// The string that the sink was made for must still be alive.
    pub unsafe fn write(self, text: &str) {
        unsafe { (self.write)(self.target, text.as_bytes().into()) }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Slice<T> {
    start: *const T,
    length: usize,
}

impl<T> From<&[T]> for Slice<T> {
    fn from(slice: &[T]) -> Self {
        Self { start: slice.as_ptr(), length: slice.len() }
    }
}

impl<T> Default for Slice<T> {
    fn default() -> Self {
        <&[T]>::default().into()
    }
}

impl<T> Slice<T> {
    /// # Safety
    /// The slice that this was made from must outlive `'a`.
    pub unsafe fn get<'a>(self) -> &'a [T] {
        unsafe { std::slice::from_raw_parts(self.start, self.length) }
    }
}

impl From<&Path> for Slice<u8> {
    fn from(path: &Path) -> Self {
        path.as_os_str().as_encoded_bytes().into()
    }
}

impl Slice<u8> {
    /// # Safety
    /// This must be empty or made from a path that outlives `'a`.
    pub unsafe fn path<'a>(self) -> Option<&'a Path> {
        (self.length > 0).then(|| Path::new(unsafe { OsStr::from_encoded_bytes_unchecked(self.get()) }))
    }
}
