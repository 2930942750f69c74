//! What a target's files are built with, run under, and held against.

pub mod emulator;
pub mod imports;
mod rust_std;
mod toolchain;

pub use toolchain::Toolchain;
