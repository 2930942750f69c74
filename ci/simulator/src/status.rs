//! The driver's error codes, and the full story behind the latest of each.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::Mutex;

use kiln_ptx::{Fault, FaultKind};

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Error(pub u32);

macro_rules! errors {
    ($($code:literal $name:ident $text:literal,)*) => {
        #[allow(dead_code)]
        impl Error {
            $(pub const $name: Self = Self($code);)*
        }

        const ERRORS: &[(u32, &str, &str)] = &[
            (0, "CUDA_SUCCESS\0", "no error\0"),
            $(($code, concat!("CUDA_ERROR_", stringify!($name), "\0"), concat!($text, "\0")),)*
        ];
    };
}

errors! {
    1 INVALID_VALUE "invalid argument",
    2 OUT_OF_MEMORY "out of memory",
    3 NOT_INITIALIZED "initialization error",
    34 STUB_LIBRARY "CUDA driver is a stub library",
    36 CALL_REQUIRES_NEWER_DRIVER "the call needs a newer driver",
    46 DEVICE_UNAVAILABLE "the device is busy or unavailable",
    100 NO_DEVICE "no CUDA-capable device is detected",
    101 INVALID_DEVICE "invalid device ordinal",
    200 INVALID_IMAGE "device kernel image is invalid",
    201 INVALID_CONTEXT "invalid device context",
    209 NO_BINARY_FOR_GPU "no kernel image is available for execution on the device",
    218 INVALID_PTX "the PTX is invalid",
    222 UNSUPPORTED_PTX_VERSION "the PTX was made by a newer toolkit",
    400 INVALID_HANDLE "invalid resource handle",
    401 ILLEGAL_STATE "the operation is not allowed in this state",
    500 NOT_FOUND "named symbol not found",
    600 NOT_READY "device not ready",
    700 ILLEGAL_ADDRESS "an illegal memory access was encountered",
    702 LAUNCH_TIMEOUT "the launch timed out and was terminated",
    715 ILLEGAL_INSTRUCTION "an illegal instruction was encountered",
    716 MISALIGNED_ADDRESS "misaligned address",
    719 LAUNCH_FAILED "unspecified launch failure",
    720 COOPERATIVE_LAUNCH_TOO_LARGE "too many blocks in cooperative launch",
    801 NOT_SUPPORTED "operation not supported",
    802 SYSTEM_NOT_READY "system not yet initialized",
    803 SYSTEM_DRIVER_MISMATCH "system has unsupported display driver / cuda driver combination",
    804 COMPAT_NOT_SUPPORTED_ON_DEVICE "forward compatibility was attempted on non supported HW",
    900 STREAM_CAPTURE_UNSUPPORTED "operation not permitted when stream is capturing",
    999 UNKNOWN "unknown error",
}

/// Callers may keep these strings for ever.
static STORIES: Mutex<BTreeMap<Error, &'static CStr>> = Mutex::new(BTreeMap::new());

impl Error {
    /// Says why, on stderr now and as this code's description from now on.
    pub fn because(self, story: impl std::fmt::Display) -> Self {
        let story = format!("{story:#}");
        eprintln!("simulated GPU: {story}");
        STORIES.lock().unwrap().insert(self, Box::leak(CString::new(story).unwrap_or_default().into()));
        self
    }

    /// The name and the description.
    pub fn texts(self) -> Option<[&'static CStr; 2]> {
        let (_, name, text) = ERRORS.iter().find(|(code, ..)| *code == self.0)?;
        let [name, text] = [name, text].map(|text| CStr::from_bytes_with_nul(text.as_bytes()).unwrap_or_default());
        Some([name, STORIES.lock().unwrap().get(&self).copied().unwrap_or(text)])
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        let error = match fault.kind {
            FaultKind::OutOfBounds => Self::ILLEGAL_ADDRESS,
            FaultKind::Misaligned => Self::MISALIGNED_ADDRESS,
            FaultKind::Uninitialised | FaultKind::Race | FaultKind::Trap => Self::LAUNCH_FAILED,
            FaultKind::Deadlock => Self::LAUNCH_TIMEOUT,
            FaultKind::IllegalInstruction => Self::ILLEGAL_INSTRUCTION,
            FaultKind::OverLimit => Self::INVALID_VALUE,
        };
        error.because(fault)
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::INVALID_VALUE.because(error)
    }
}
