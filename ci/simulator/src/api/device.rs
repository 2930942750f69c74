//! The driver, its devices and their contexts.

use std::ffi::c_char;

use kiln_machines::{Fault, Init, Version};

use super::Out;
use crate::card::Handle;
use crate::driver::{self, CURRENT, card, current};
use crate::status::Error;

/// A primary context's handle is this plus its device.
const FIRST_CONTEXT: Handle = 0x100;

export! {
    fn cuInit(_flags: u32) {
        driver::initialise()
    }

    fn cuDriverGetVersion(version: Out<u32>) {
        match *driver::profile()? {
            kiln_machines::Driver { init: Init::Error(34), .. } => Err(Error::STUB_LIBRARY),
            kiln_machines::Driver { cuda: Version(major, minor), .. } => version.set(1000 * major + 10 * minor),
        }
    }

    fn cuDeviceGetCount(count: Out<u32>) {
        count.set(driver::cards()?.len() as u32)
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        card(ordinal).and_then(|_| device.set(ordinal))
    }

    fn cuDeviceGetName(name: *mut u8, room: i32, device: i32) {
        let text = &card(device)?.profile.name;
        let length = text.len().min(usize::try_from(room - 1).map_err(|_| Error::INVALID_VALUE)?);
        name.copy_from(text.as_ptr(), length);
        Out(name.add(length)).set(0)
    }

    fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: i32) {
        uuid.set(card(device)?.uuid)
    }

    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) {
        uuid.set(card(device)?.uuid)
    }

    fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: i32) {
        bytes.set(card(device)?.total_bytes())
    }

    fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, device: i32) {
        value.set(card(device)?.attribute(attribute)?)
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) {
        let mut card = card(device)?;
        if card.profile.fault == Some(Fault::NoContext) {
            return Err(Error::DEVICE_UNAVAILABLE);
        }
        card.retained += 1;
        context.set(FIRST_CONTEXT + device as Handle)
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        let mut card = card(device)?;
        card.retained = card.retained.checked_sub(1).ok_or(Error::INVALID_CONTEXT)?;
        Ok(())
    }

    fn cuCtxSetCurrent(context: Handle) {
        let device = (context != 0).then(|| context.wrapping_sub(FIRST_CONTEXT) as i32);
        device.map(card).transpose().map(|_| CURRENT.set(device)).map_err(|_| Error::INVALID_CONTEXT)
    }

    fn cuCtxGetCurrent(context: Out<Handle>) {
        context.set(CURRENT.get().map_or(0, |device| FIRST_CONTEXT + device as Handle))
    }

    fn cuCtxSynchronize() {
        current()?.finish_all()
    }
}

/// These two work even where the profile could not be read, so that the caller can say why.
#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: u32, name: Out<*const c_char>) -> u32 {
    error_text(code, 0, name)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: u32, text: Out<*const c_char>) -> u32 {
    error_text(code, 1, text)
}

fn error_text(code: u32, which: usize, text: Out<*const c_char>) -> u32 {
    let texts = Error(code).texts();
    let given = text.set(texts.map_or(std::ptr::null(), |texts| texts[which].as_ptr()));
    if given.is_ok() && texts.is_some() { 0 } else { Error::INVALID_VALUE.0 }
}
