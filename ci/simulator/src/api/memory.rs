//! Allocations and copies.

use std::ffi::{CStr, c_char};

use super::Out;
use crate::card::{Handle, HostPage, Pinned};
use crate::driver::current;
use crate::status::{Error, Result};
use crate::work::Work;

/// Does work on the default stream, and waits for it.
fn at_once(work: Work) -> Result {
    let mut card = current()?;
    card.submit(0, work)?;
    card.finish(0)
}

export! {
    fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) {
        let card = current()?;
        free.set(card.free_bytes()).and(total.set(card.total_bytes()))
    }

    fn cuMemAlloc_v2(address: Out<u64>, bytes: u64) {
        let mut card = current()?;
        match bytes {
            0 => Err(Error::INVALID_VALUE.because("an allocation of no bytes")),
            _ if bytes > card.free_bytes() => Err(Error::OUT_OF_MEMORY),
            _ if card.profile.allocatable_bytes.is_some_and(|most| card.gpu.memory.used() + bytes > most) => Err(Error::OUT_OF_MEMORY),
            _ => match card.gpu.memory.allocate(bytes, "an allocation") {
                Ok(start) => address.set(start),
                Err(why) => Err(Error::OUT_OF_MEMORY.because(why)),
            },
        }
    }

    fn cuMemFree_v2(address: u64) {
        let mut card = current()?;
        card.finish_all()?;
        Ok(card.gpu.memory.free(address)?)
    }

    fn cuMemHostAlloc(address: Out<u64>, bytes: u64, _flags: u32) {
        let (mut card, mut pages) = (current()?, Pinned::new());
        pages.try_reserve_exact(bytes as usize / size_of::<HostPage>() + 1).map_err(|_| Error::OUT_OF_MEMORY)?;
        let host = pages.as_mut_ptr();
        card.gpu.memory.map_host(host.cast(), bytes);
        card.pinned.insert(host as u64, pages);
        address.set(host as u64)
    }

    fn cuMemFreeHost(address: u64) {
        let mut card = current()?;
        card.finish_all()?;
        let _pages = card.pinned.remove(&address).ok_or(Error::INVALID_VALUE)?;
        Ok(card.gpu.memory.free(address)?)
    }

    fn cuMemHostRegister_v2(host: u64, bytes: u64, _flags: u32) {
        let mut card = current()?;
        if card.profile.pinnable_bytes.is_some_and(|most| bytes > most) {
            return Err(Error::OUT_OF_MEMORY);
        }
        card.gpu.memory.map_host(host as _, bytes);
        Ok(())
    }

    fn cuMemHostUnregister(host: u64) {
        let mut card = current()?;
        card.finish_all()?;
        Ok(card.gpu.memory.free(host)?)
    }

    fn cuMemHostGetDevicePointer_v2(address: Out<u64>, host: u64, _flags: u32) {
        if current()?.gpu.memory.contains(host, 1) { address.set(host) } else { Err(Error::INVALID_VALUE) }
    }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, bytes: u64, stream: Handle) {
        current()?.submit(stream, Work::Upload { to, from, bytes })
    }

    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, bytes: u64, stream: Handle) {
        current()?.submit(stream, Work::Download { to, from, bytes })
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: u64, stream: Handle) {
        current()?.submit(stream, Work::Copy { to, from, bytes })
    }

    fn cuMemsetD8Async(to: u64, value: u8, bytes: u64, stream: Handle) {
        current()?.submit(stream, Work::Fill { to, value, bytes })
    }

    fn cuMemcpyHtoD_v2(to: u64, from: u64, bytes: u64) {
        at_once(Work::Upload { to, from, bytes })
    }

    fn cuMemcpyDtoH_v2(to: u64, from: u64, bytes: u64) {
        at_once(Work::Download { to, from, bytes })
    }

    fn cuMemsetD8_v2(to: u64, value: u8, bytes: u64) {
        at_once(Work::Fill { to, value, bytes })
    }

    // No real driver has this: it names a tensor inside an allocation, so that bounds are checked against the tensor.
    fn kilnDescribeMemory(start: u64, bytes: u64, name: *const c_char) {
        let mut card = current()?;
        let described = card.gpu.memory.describe(start, bytes, &CStr::from_ptr(name).to_string_lossy());
        card.poison = described.err().map(Error::from);
        Ok(())
    }
}
