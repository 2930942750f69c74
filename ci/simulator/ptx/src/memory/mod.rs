//! The state spaces, and the checks on every access to them.
//!
//! Global addresses are generic as they stand. So are local and parameter addresses, which lie in windows below
//! 4 GiB. A shared address is a small offset, which `cvta` moves to a window of its own.

mod access;
mod flight;
mod global;
mod order;
mod shadow;
mod shared;
mod sparse;

pub use access::{Addresses, Request, Route};
pub use flight::{Groups, InFlight};
pub use global::Memory;
pub use order::{Acquaintances, COPY_ENGINE, Clock, Releases};
pub use shadow::Kind;
pub use shared::{Shared, SharedLayout};

pub const LOCAL_WINDOW: u64 = 0x4100_0000;
pub const PARAMETER_WINDOW: u64 = 0x4200_0000;
pub const SHARED_WINDOW: u64 = 0x1000_0000_0000;
pub const WINDOW_BYTES: u64 = 1 << 24;

/// A named range of addresses. An access must lie within one.
#[derive(Clone)]
pub struct Array {
    pub name: String,
    pub start: u64,
    pub end: u64,
}

impl Array {
    #[inline(always)]
    fn holds(&self, address: u64, bytes: u64) -> bool {
        address >= self.start && address.saturating_add(bytes) <= self.end
    }
}

/// Says where an address is, by the nearest of `arrays`.
fn whereabouts<'a>(address: u64, arrays: impl Iterator<Item = &'a Array>) -> String {
    let distance =
        |array: &&Array| array.start.saturating_sub(address).max(address.saturating_sub(array.end.saturating_sub(1)));
    match arrays.min_by_key(distance).filter(|array| distance(array) < 1 << 36) {
        Some(Array { name, start, end }) => {
            format!(
                "{address:#x} (offset {} of `{name}`, which has {} bytes)",
                address.wrapping_sub(*start) as i64,
                end - start
            )
        }
        None => format!("{address:#x}"),
    }
}
