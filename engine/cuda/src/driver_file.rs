//! Makes cudarc open the driver that the loader chose.
//!
//! It searches by bare names, where a toolkit's stub, or any `cuda.dll` on the `PATH`, can win. The builder links this
//! library with `--wrap` for the call that opens libraries, which sends that search here.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

static CHOSEN: OnceLock<PathBuf> = OnceLock::new();

/// Whether `file` is this process's driver, which the first call decides.
pub fn choose(file: &Path) -> bool {
    CHOSEN.get_or_init(|| file.into()) == file
}

#[cfg(all(unix, not(test)))]
mod linux {
    use std::ffi::{CString, c_char, c_int, c_void};

    unsafe extern "C" {
        fn __real_dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn __wrap_dlopen(name: *const c_char, flags: c_int) -> *mut c_void {
        let chosen = super::CHOSEN.get().and_then(|file| CString::new(file.as_os_str().as_encoded_bytes()).ok());
        unsafe { __real_dlopen(chosen.as_ref().map_or(name, |file| file.as_ptr()), flags) }
    }
}

#[cfg(all(windows, not(test)))]
mod windows {
    use std::os::windows::ffi::OsStrExt;

    unsafe extern "system" {
        fn __real_LoadLibraryExW(name: *const u16, file: usize, flags: u32) -> usize;
    }

    #[unsafe(no_mangle)]
    unsafe extern "system" fn __wrap_LoadLibraryExW(name: *const u16, file: usize, flags: u32) -> usize {
        let chosen = super::CHOSEN.get().map(|file| Vec::from_iter(file.as_os_str().encode_wide().chain([0])));
        unsafe { __real_LoadLibraryExW(chosen.as_ref().map_or(name, |file| file.as_ptr()), file, flags) }
    }
}
