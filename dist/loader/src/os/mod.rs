//! All that the loader knows about the operating system. Each form has the same functions, which `linux` explains.

#[cfg(windows)]
pub mod launcher;
#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod pipe;
#[cfg(windows)]
mod windows;

use std::time::Duration;

#[cfg(unix)]
pub use linux::*;
#[cfg(windows)]
pub use windows::*;

/// How much work a process has done so far.
#[derive(Clone, Copy, Default)]
pub struct Effort {
    pub cpu: Duration,
    pub bytes_read: u64,
}
