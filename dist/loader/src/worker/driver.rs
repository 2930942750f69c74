//! The few driver calls that discovery needs.
//!
//! Results stay plain integers, since a driver may be newer than any list of its codes, and each symbol is looked
//! up when it is needed, since a driver may be older than any list of its functions.

use std::ffi::{CStr, OsStr, c_int, c_uint, c_void};
use std::path::PathBuf;

use libloading::{Library, Symbol};

use crate::failure::Failure;
use crate::os;
use crate::protocol::{self, Card, Room};
use crate::select::Version;

const MULTIPROCESSORS: c_int = 16;
const INTEGRATED: c_int = 18;
const COMPUTE_MAJOR: c_int = 75;
const COMPUTE_MINOR: c_int = 76;
const NO_DEVICE: u32 = 100;

/// The most that a context takes of a card, and what it adds to that for each SM, mostly for the threads' stacks.
const CONTEXT_BYTES: u64 = 160 << 20;
const CONTEXT_BYTES_PER_SM: u64 = 3 << 20;

/// Calls a driver function with arguments of the types given, which must be those that `cuda.h` declares.
macro_rules! call {
    ($driver:expr, $name:literal($($argument:expr => $type:ty),*)) => {
        $driver.symbol::<unsafe extern "C" fn($($type),*) -> u32>($name).and_then(|function| {
            // SAFETY: the signature is the function's own, and each pointer is to a live local.
            match unsafe { function($($argument),*) } {
                0 => Ok(()),
                code => Err(Failure::Driver { call: $name.into(), code }),
            }
        })
    };
}

pub struct Driver {
    library: Library,
    /// The file that was loaded, with links resolved.
    pub file: PathBuf,
}

impl Driver {
    pub fn load(name: &OsStr) -> Result<Self, Failure> {
        // SAFETY: loading runs the library's initialisers, which is why this happens in a worker.
        let library = unsafe { Library::new(name) }.map_err(no_driver)?;
        let mut driver = Self { library, file: name.into() };
        let address = *driver.symbol::<*const c_void>("cuInit")?;
        driver.file = os::library_of(address).and_then(|file| dunce::canonicalize(file).ok()).unwrap_or(driver.file);
        Ok(driver)
    }

    pub fn summary(&self) -> protocol::Driver {
        let mut version: c_uint = 0;
        let known = call!(self, "cuDriverGetVersion"(&mut version => *mut c_uint)).is_ok();
        let cuda = known.then_some(Version(version / 1000, version % 1000 / 10));
        protocol::Driver { file: self.file.clone().into(), cuda }
    }

    /// Starts the driver, and counts the visible cards. There is at least one.
    pub fn start(&self) -> Result<u32, Failure> {
        call!(self, "cuInit"(0 => c_uint))?;
        let mut count: c_uint = 0;
        call!(self, "cuDeviceGetCount"(&mut count => *mut c_uint))?;
        if count == 0 { Err(Failure::Driver { call: "cuDeviceGetCount".into(), code: NO_DEVICE }) } else { Ok(count) }
    }

    pub fn describe(&self, ordinal: u32) -> Result<Card, Failure> {
        let device = self.device(ordinal)?;
        let (mut name, mut memory) = ([0u8; 256], 0);
        call!(self, "cuDeviceGetName"(name.as_mut_ptr() => *mut u8, 255 => c_int, device => c_int))?;
        let compute = Version(self.attribute(device, COMPUTE_MAJOR)?, self.attribute(device, COMPUTE_MINOR)?);
        call!(self, "cuDeviceTotalMem_v2"(&mut memory => *mut u64, device => c_int))?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        // A driver without UUIDs is too old for any variant, which is the reason to give.
        Ok(Card { name, uuid: self.uuid(ordinal).unwrap_or_default(), compute, memory })
    }

    /// Finds a card, looking first where it was last seen, and returns its ordinal. Its primary context stays alive
    /// from here on, so that the self-test and the model do not each pay for starting it.
    pub fn attach(&self, uuid: &str, last_seen: u32) -> Result<u32, Failure> {
        let mut ordinals = [last_seen].into_iter().chain(0..self.start()?);
        let ordinal = ordinals.find(|&at| self.uuid(at).is_ok_and(|other| other == uuid)).ok_or(Failure::Vanished)?;
        let (device, mut context) = (self.device(ordinal)?, std::ptr::null_mut());
        call!(self, "cuDevicePrimaryCtxRetain"(&mut context => *mut *mut c_void, device => c_int))?;
        call!(self, "cuCtxSetCurrent"(context => *mut c_void))?;
        Ok(ordinal)
    }

    /// Of the card that is attached.
    pub fn room(&self, ordinal: u32) -> Result<Room, Failure> {
        let (device, mut free, mut total) = (self.device(ordinal)?, 0, 0);
        call!(self, "cuMemGetInfo_v2"(&mut free => *mut u64, &mut total => *mut u64))?;
        // The driver does not say how much of what is in use is this process's.
        let context = CONTEXT_BYTES + CONTEXT_BYTES_PER_SM * u64::from(self.attribute(device, MULTIPROCESSORS)?);
        let taken = context.min(total.saturating_sub(free));
        Ok(Room { free, taken, is_host_memory: self.attribute(device, INTEGRATED)? != 0 })
    }

    fn attribute(&self, device: c_int, attribute: c_int) -> Result<u32, Failure> {
        let mut value = 0;
        call!(self, "cuDeviceGetAttribute"(&mut value => *mut c_uint, attribute => c_int, device => c_int))
            .map(|()| value)
    }

    fn device(&self, ordinal: u32) -> Result<c_int, Failure> {
        let mut device = 0;
        call!(self, "cuDeviceGet"(&mut device => *mut c_int, ordinal => c_uint)).map(|()| device)
    }

    /// The UUID as `nvidia-smi` writes it. Only the second form of the call tells MIG instances apart.
    fn uuid(&self, ordinal: u32) -> Result<String, Failure> {
        let (device, mut bytes) = (self.device(ordinal)?, [0u8; 16]);
        call!(self, "cuDeviceGetUuid_v2"(&mut bytes => *mut [u8; 16], device => c_int))
            .or_else(|_| call!(self, "cuDeviceGetUuid"(&mut bytes => *mut [u8; 16], device => c_int)))?;
        let hex = format!("{:032x}", u128::from_be_bytes(bytes));
        Ok(["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
    }

    fn symbol<T>(&self, name: &str) -> Result<Symbol<'_, T>, Failure> {
        // SAFETY: callers name the symbol's real type.
        unsafe { self.library.get(name) }.map_err(no_driver)
    }
}

fn no_driver(error: libloading::Error) -> Failure {
    let error = anyhow::Error::new(error);
    Failure::NoDriver(error.root_cause().to_string())
}
