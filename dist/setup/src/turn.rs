//! One installer at a time for each user, since all of them change the same PATH.

use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle};
use std::{env, io, ptr};

use anyhow::{Context, Result, ensure};
use windows_registry::HSTRING;
use windows_sys::Win32::Foundation::{WAIT_FAILED, WAIT_TIMEOUT};
use windows_sys::Win32::System::Threading::{CreateMutexW, INFINITE, WaitForSingleObject};

/// A named mutex, which Windows passes on when this process ends, in whatever way.
pub struct Turn(OwnedHandle);

impl Turn {
    pub fn take() -> Result<Self> {
        let name = HSTRING::from(format!(r"Global\Kiln setup of {}", env::var("USERNAME").unwrap_or_default()));
        // SAFETY: the name ends with a zero, and the handle is new.
        let mutex = unsafe { HandleOrNull::from_raw_handle(CreateMutexW(ptr::null(), 0, name.as_ptr())) };
        let mutex = OwnedHandle::try_from(mutex).map_err(|_| io::Error::last_os_error());
        let turn = Self(mutex.context("cannot tell whether another installer is at work")?);
        if turn.wait(0)? == WAIT_TIMEOUT {
            println!("Waiting for another installer.");
            turn.wait(INFINITE)?;
        }
        Ok(turn)
    }

    fn wait(&self, milliseconds: u32) -> Result<u32> {
        // SAFETY: the handle is open.
        let outcome = unsafe { WaitForSingleObject(self.0.as_raw_handle(), milliseconds) };
        ensure!(outcome != WAIT_FAILED, "cannot wait for another installer: {}", io::Error::last_os_error());
        Ok(outcome)
    }
}
