//! The ways in which a worker fails a request. The kind decides who pays: the user, the variant or the card.

use std::fmt;
use std::time::Duration;

use kiln_abi::ErrorKind;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Failure {
    /// The model or the request is at fault, and no other variant would do better.
    Invalid(String),
    /// There is too little memory. Nothing is broken.
    OutOfMemory(String),
    /// Likewise, for what a card's worker keeps in host memory.
    OutOfHostMemory(String),
    /// This kind of device has no kernels for the model.
    Unsupported(String),
    /// The driver's library is absent, or is not a driver.
    NoDriver(String),
    /// The driver refused a call of the loader's own with this `CUresult`.
    Driver { call: String, code: u32 },
    /// The card no longer shows up under its UUID.
    Vanished,
    /// The variant's library is not the one that was shipped, or does not load.
    Library(String),
    /// The variant reported an error, or failed the self-test.
    Fault(String),
    /// The variant gave logits that no token can be chosen from.
    NotANumber,
    /// The worker ended, with this status.
    Died(String),
    /// The worker gave no answer in this time.
    Hung(Duration),
    /// The host stopped waiting, since it no longer wants the answer.
    Interrupted,
    /// One of the others, in the worker of the device with this index.
    Of(usize, Box<Failure>),
}

impl Failure {
    /// Lays it at a device, unless that has been done or no device is at fault.
    pub fn of(self, device: usize) -> Self {
        if matches!(self, Self::Invalid(_) | Self::Of(..)) { self } else { Self::Of(device, self.into()) }
    }

    /// The device at fault and how it failed, or else the failure as it is.
    pub fn blame(self) -> Result<(usize, Self), Self> {
        if let Self::Of(device, failure) = self { Ok((device, *failure)) } else { Err(self) }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Invalid(text)
            | Self::OutOfMemory(text)
            | Self::OutOfHostMemory(text)
            | Self::Unsupported(text)
            | Self::NoDriver(text)
            | Self::Library(text)
            | Self::Fault(text) => f.write_str(text),
            Self::Driver { call, code } => write!(f, "{call} failed with error {code}{}", meaning(*code)),
            Self::Vanished => f.write_str("the driver no longer lists it"),
            Self::NotANumber => f.write_str("its logits are NaN or infinite"),
            Self::Died(status) => write!(f, "its worker crashed or was killed ({status})"),
            Self::Hung(waited) => write!(f, "it hung, with no answer in {} s", waited.as_secs_f32()),
            Self::Interrupted => f.write_str("interrupted"),
            Self::Of(_, failure) => failure.fmt(f),
        }
    }
}

impl std::error::Error for Failure {}

impl From<kiln_abi::Error> for Failure {
    fn from(error: kiln_abi::Error) -> Self {
        match error.kind {
            ErrorKind::Invalid => Self::Invalid(error.message),
            ErrorKind::OutOfMemory => Self::OutOfMemory(error.message),
            ErrorKind::CannotPin => Self::OutOfHostMemory(error.message),
            ErrorKind::Fault => Self::Fault(error.message),
        }
    }
}

fn meaning(code: u32) -> &'static str {
    match code {
        2 => " (out of memory)",
        3 => " (the driver could not initialise)",
        34 => " (this is a stub library, not the driver)",
        46 => " (the card is busy or unavailable)",
        100 => " (no device is visible)",
        802 => " (the system is not ready)",
        803 => " (the library and the kernel module differ)",
        804 => " (forward compatibility does not cover this card)",
        999 => " (unknown error)",
        _ => "",
    }
}
