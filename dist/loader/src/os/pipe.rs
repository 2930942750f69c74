//! A named pipe that behaves as a Unix socket does: one thread may read while another writes, and a write can time out.

use std::fs::OpenOptions;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::{AsRawHandle, HandleOrInvalid, HandleOrNull, OwnedHandle};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use windows_sys::Win32::Foundation::{ERROR_IO_PENDING, ERROR_OPERATION_ABORTED, HANDLE, WAIT_TIMEOUT};
use windows_sys::Win32::Storage::FileSystem::{
    FILE_FLAG_FIRST_PIPE_INSTANCE, FILE_FLAG_OVERLAPPED, PIPE_ACCESS_DUPLEX, ReadFile, WriteFile,
};
use windows_sys::Win32::System::IO::{CancelIoEx, GetOverlappedResult, OVERLAPPED};
use windows_sys::Win32::System::Pipes::{CreateNamedPipeW, DisconnectNamedPipe, PIPE_REJECT_REMOTE_CLIENTS};
use windows_sys::Win32::System::Threading::{CreateEventW, INFINITE, WaitForSingleObject};
use windows_sys::core::BOOL;

use super::windows::{check, wide};

/// What each direction holds, and the most that one call moves.
const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct Pipe(Arc<End>);

struct End {
    handle: OwnedHandle,
    write_milliseconds: AtomicU32,
}

impl Pipe {
    /// The host's end, and the worker's. The pipe takes one client, so no other process can join them.
    pub(super) fn pair() -> io::Result<(Self, OwnedHandle)> {
        let name = format!(r"\\.\pipe\kiln-{}-{:x}", std::process::id(), RandomState::new().hash_one(()));
        let (mode, bytes) =
            (PIPE_ACCESS_DUPLEX | FILE_FLAG_OVERLAPPED | FILE_FLAG_FIRST_PIPE_INSTANCE, BUFFER_BYTES as u32);
        // SAFETY: the name ends with a zero, and the handle is new.
        let ours = unsafe {
            let name = wide(name.as_ref());
            HandleOrInvalid::from_raw_handle(CreateNamedPipeW(
                name.as_ptr(),
                mode,
                PIPE_REJECT_REMOTE_CLIENTS,
                1,
                bytes,
                bytes,
                0,
                null(),
            ))
        };
        let ours = OwnedHandle::try_from(ours).map_err(|_| io::Error::last_os_error())?;
        let theirs = OpenOptions::new().read(true).write(true).custom_flags(FILE_FLAG_OVERLAPPED).open(name)?;
        Ok((ours.into(), theirs.into()))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(self.clone())
    }

    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        let milliseconds = timeout.and_then(|timeout| timeout.as_millis().try_into().ok());
        self.0.write_milliseconds.store(milliseconds.unwrap_or(INFINITE), Ordering::Relaxed);
        Ok(())
    }

    /// On the host's end, fails every read and write of both ends, those in progress too.
    pub fn shutdown(&self, _: Shutdown) -> io::Result<()> {
        // SAFETY: the handle is open.
        check(unsafe { DisconnectNamedPipe(self.0.handle.as_raw_handle()) })
    }

    /// Has `start` begin a read or a write, and waits for its end. Returns how many bytes it moved.
    fn transfer(&self, milliseconds: u32, start: impl FnOnce(HANDLE, *mut OVERLAPPED) -> BOOL) -> io::Result<usize> {
        let pipe = self.0.handle.as_raw_handle();
        // SAFETY: the event is new. Once begun, a transfer is waited for, so `state` and its bytes outlive it.
        unsafe {
            let event = HandleOrNull::from_raw_handle(CreateEventW(null(), 1, 0, null()));
            let event = OwnedHandle::try_from(event).map_err(|_| io::Error::last_os_error())?;
            let (mut state, mut moved) = (OVERLAPPED { hEvent: event.as_raw_handle(), ..Default::default() }, 0);
            let state = &raw mut state;
            match check(start(pipe, state)) {
                Err(error) if error.raw_os_error() != Some(ERROR_IO_PENDING as i32) => return Err(error),
                Err(_) if WaitForSingleObject(event.as_raw_handle(), milliseconds) == WAIT_TIMEOUT => {
                    CancelIoEx(pipe, state);
                }
                _ => {}
            }
            match check(GetOverlappedResult(pipe, state, &mut moved, 1)) {
                Err(error) if error.raw_os_error() == Some(ERROR_OPERATION_ABORTED as i32) => {
                    Err(ErrorKind::TimedOut.into())
                }
                outcome => outcome.map(|()| moved as usize),
            }
        }
    }
}

impl From<OwnedHandle> for Pipe {
    fn from(handle: OwnedHandle) -> Self {
        Self(Arc::new(End { handle, write_milliseconds: INFINITE.into() }))
    }
}

impl Read for Pipe {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let (start, length) = (bytes.as_mut_ptr(), bytes.len().min(BUFFER_BYTES) as u32);
        // SAFETY: no more is asked for than `bytes` holds.
        match self.transfer(INFINITE, |pipe, state| unsafe { ReadFile(pipe, start, length, null_mut(), state) }) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(0),
            outcome => outcome,
        }
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (start, length) = (bytes.as_ptr(), bytes.len().min(BUFFER_BYTES) as u32);
        let milliseconds = self.0.write_milliseconds.load(Ordering::Relaxed);
        // SAFETY: as in `read`.
        self.transfer(milliseconds, |pipe, state| unsafe { WriteFile(pipe, start, length, null_mut(), state) })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
