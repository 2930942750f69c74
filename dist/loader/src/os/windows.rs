//! The loader on Windows.

use std::ffi::{OsStr, OsString, c_void};
use std::fs::Metadata;
use std::os::windows::ffi::{OsStrExt, OsStringExt};
use std::os::windows::fs::MetadataExt;
use std::os::windows::io::{AsHandle, AsRawHandle, HandleOrNull, OwnedHandle};
use std::os::windows::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, io};

use windows_sys::Win32::Foundation::FILETIME;
use windows_sys::Win32::System::Diagnostics::Debug::{SEM_FAILCRITICALERRORS, SEM_NOGPFAULTERRORBOX, SetErrorMode};
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION,
    JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE, JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation,
    SetInformationJobObject,
};
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GetModuleFileNameW, GetModuleHandleExW, SetDllDirectoryW,
};
use windows_sys::Win32::System::SystemInformation::{GetSystemDirectoryW, GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::{
    CREATE_NEW_PROCESS_GROUP, GetCurrentProcess, GetProcessIoCounters, GetProcessTimes, IO_COUNTERS, TerminateProcess,
};
use windows_sys::core::BOOL;

use super::Effort;
pub use super::pipe::Pipe as Channel;

/// The driver's installer puts it in System32. A search would also take one from the working directory or the `PATH`.
pub fn driver_libraries() -> Vec<PathBuf> {
    // SAFETY: the call writes no more than it is told.
    let system = path_from(|buffer, length| unsafe { GetSystemDirectoryW(buffer, length) });
    Vec::from_iter(system.map(|folder| folder.join("nvcuda.dll")))
}

pub fn library_of(address: *const c_void) -> Option<PathBuf> {
    let mut module = null_mut();
    // SAFETY: with this flag the address is not read, and the second call writes no more than it is told.
    check(unsafe { GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, address.cast(), &mut module) }).ok()?;
    path_from(|buffer, length| unsafe { GetModuleFileNameW(module, buffer, length) })
}

pub fn state_folder() -> Option<PathBuf> {
    let local = env::var_os("LOCALAPPDATA").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(local.or_else(|| Some(env::home_dir()?.join(r"AppData\Local")))?.join("kiln"))
}

pub fn stamp(file: &Metadata) -> [u64; 4] {
    [file.creation_time(), file.len(), file.last_write_time(), 0]
}

pub fn available_memory() -> u64 {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the structure has the length that it gives.
    check(unsafe { GlobalMemoryStatusEx(&mut status) }).map_or(u64::MAX, |()| status.ullAvailPhys)
}

pub fn spawn_worker(launcher: &[String], argument: &str) -> io::Result<(Child, Channel)> {
    // Resolved once, since an upgrade may point a link in the path at another version.
    static THIS_PROGRAM: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| dunce::canonicalize(env::current_exe().ok()?).ok());
    static WORKERS: LazyLock<Option<OwnedHandle>> = LazyLock::new(mortal_job);

    let program = THIS_PROGRAM.clone().map_or_else(env::current_exe, Ok)?;
    let mut words = launcher.iter().map(OsStr::new).chain([program.as_os_str(), argument.as_ref()]);
    let mut command = Command::new(words.next().expect("the program is among them"));
    let (ours, theirs) = Channel::pair()?;
    let worker =
        command.args(words).stdin(theirs).stdout(io::stderr()).creation_flags(CREATE_NEW_PROCESS_GROUP).spawn()?;
    if let Some(job) = &*WORKERS {
        // SAFETY: both handles are open. A worker that cannot join still ends with its channel.
        unsafe { AssignProcessToJobObject(job.as_raw_handle(), worker.as_raw_handle()) };
    }
    Ok((worker, ours))
}

/// A job whose processes end with this one, even while they are suspended.
pub(super) fn mortal_job() -> Option<OwnedHandle> {
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags =
        JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION;
    let (kind, bytes) = (JobObjectExtendedLimitInformation, size_of_val(&limits) as u32);
    // SAFETY: the handle is new, and the limits are of the kind and size given.
    unsafe {
        let job = OwnedHandle::try_from(HandleOrNull::from_raw_handle(CreateJobObjectW(null(), null()))).ok()?;
        check(SetInformationJobObject(job.as_raw_handle(), kind, (&raw const limits).cast(), bytes)).ok()?;
        Some(job)
    }
}

pub fn attach_to_host() -> io::Result<Channel> {
    // SAFETY: neither call touches memory but the empty name.
    unsafe {
        // A crash or a damaged library is the host's to report. A dialog would wait for a click.
        SetErrorMode(SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX);
        // This takes the working directory out of the search for what a driver loads in its turn.
        SetDllDirectoryW(wide("".as_ref()).as_ptr());
    }
    Ok(io::stdin().as_handle().try_clone_to_owned()?.into())
}

pub fn exit_now() -> ! {
    // SAFETY: always allowed.
    unsafe { TerminateProcess(GetCurrentProcess(), 0) };
    std::process::abort()
}

pub fn effort(process: &Child) -> Effort {
    let ([mut start, mut end, mut kernel, mut user], mut transfers) =
        ([FILETIME::default(); 4], IO_COUNTERS::default());
    // SAFETY: the handle is open, and each pointer is to a live local. A failure leaves zeros.
    unsafe {
        GetProcessTimes(process.as_raw_handle(), &mut start, &mut end, &mut kernel, &mut user);
        GetProcessIoCounters(process.as_raw_handle(), &mut transfers);
    }
    let nanoseconds = |time: FILETIME| 100 * (u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime));
    Effort {
        cpu: Duration::from_nanos(nanoseconds(kernel) + nanoseconds(user)),
        bytes_read: transfers.ReadTransferCount,
    }
}

pub(super) fn check(succeeded: BOOL) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub(super) fn wide(text: &OsStr) -> Vec<u16> {
    text.encode_wide().chain([0]).collect()
}

/// The path that `fill` writes to a buffer of the length given. It returns how much it wrote, or 0.
fn path_from(fill: impl FnOnce(*mut u16, u32) -> u32) -> Option<PathBuf> {
    const LONGEST_PATH: usize = 1 << 15;
    let mut buffer = vec![0; LONGEST_PATH];
    let length = fill(buffer.as_mut_ptr(), LONGEST_PATH as u32) as usize;
    (length > 0).then(|| OsString::from_wide(&buffer[..length]).into())
}
