//! What can go wrong in a launch.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    OutOfBounds,
    Misaligned,
    Uninitialised,
    Race,
    Deadlock,
    Trap,
    /// An instruction used against its rules.
    IllegalInstruction,
    /// A launch that the architecture or the kernel does not allow.
    OverLimit,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Fault {}

/// The result of one instruction. The fault is boxed so that success fits a register.
pub(crate) type Outcome<T = ()> = Result<T, Box<Fault>>;
