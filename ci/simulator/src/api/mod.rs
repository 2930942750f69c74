//! The exported functions, with the names and signatures of `cuda.h`. Their pointers must be as that header says.

/// Exports functions that return a `CUresult`. One that the played driver lacks refuses to run.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $ty:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::redundant_closure_call)]
        unsafe extern "C" fn $name($($argument: $ty),*) -> u32 {
            let name = stringify!($name);
            let result = crate::driver::require(kiln_machines::first_version(name), name);
            result.and_then(|()| unsafe { $body }).map_or_else(|error| error.0, |()| 0)
        }
    )*};
}

mod device;
mod launch;
mod memory;
mod stream;

use crate::status::{Error, Result};

/// Where a caller wants a result.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T> Out<T> {
    fn set(self, value: T) -> Result {
        // SAFETY: an `Out` comes only from a caller, who promises null or room for a `T`.
        std::ptr::NonNull::new(self.0).map(|place| unsafe { place.write_unaligned(value) }).ok_or(Error::INVALID_VALUE)
    }
}
