//! Errors that say whose fault they are, since that decides whether another variant is worth trying.

use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The model or the request is bad, and would be on any variant.
    Invalid = 1,
    /// The model or its context is too large for this device. The variant is sound.
    OutOfMemory = 2,
    /// The library, the driver or the device failed. The process must not use the device again.
    Fault = 3,
    /// The system will not pin as much host memory as the share needs.
    CannotPin = 4,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Keeps the kind of an [`Error`] inside; anything else is [`ErrorKind::Invalid`].
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let kind = error.downcast_ref::<Self>().map_or(ErrorKind::Invalid, |inner| inner.kind);
        Self::new(kind, format_args!("{error:#}"))
    }
}
