//! What stands for the link `PREFIX/bin/kiln` on Windows, where a link needs privileges and a running program cannot
//! be replaced: `PREFIX\bin\kiln.exe` is a copy of some version's program, which only starts the current version's.

use std::io::ErrorKind;
use std::os::windows::io::AsRawHandle;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use windows_sys::Win32::System::Console::SetConsoleCtrlHandler;
use windows_sys::Win32::System::JobObjects::AssignProcessToJobObject;
use windows_sys::Win32::System::Threading::GetCurrentProcess;
use windows_sys::core::BOOL;

use super::windows::mortal_job;

/// Old launchers start new versions, so this must never change.
pub struct Layout {
    /// Holds an unpacked archive for each version.
    pub versions: PathBuf,
    /// Names the folders of the kept versions, one a line, the current one first.
    pub list: PathBuf,
}

impl Layout {
    pub fn of(prefix: &Path) -> Self {
        Self { versions: prefix.join(r"lib\kiln\versions"), list: prefix.join(r"lib\kiln\current.txt") }
    }

    /// Of a prefix, or of a version's folder.
    pub fn program(folder: &Path) -> PathBuf {
        folder.join(r"bin\kiln.exe")
    }

    pub fn kept(&self) -> Result<Vec<PathBuf>> {
        let list = match fs::read_to_string(&self.list) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            list => list.with_context(|| format!("cannot read {}", self.list.display()))?,
        };
        Ok(list.lines().map(|name| self.versions.join(name)).collect())
    }
}

/// The current version's program, if `program` is a launcher.
pub(crate) fn behind(program: &Path) -> Result<Option<PathBuf>> {
    let Some(prefix) = program.ancestors().nth(2) else { return Ok(None) };
    Ok(Layout::of(prefix).kept()?.first().map(|current| Layout::program(current)))
}

/// In a launcher, runs the current version with the same arguments and streams, and exits as that does.
pub fn forward_if_launcher() -> Result<()> {
    extern "system" fn leave_to_the_program(_event: u32) -> BOOL {
        1
    }
    let Some(program) = behind(&dunce::canonicalize(env::current_exe()?)?)? else { return Ok(()) };
    // The program is born into the job, so it ends when the launcher is killed. Ctrl-C reaches it by itself.
    let job = std::mem::ManuallyDrop::new(mortal_job());
    // SAFETY: the handles are open, and the handler does nothing.
    unsafe {
        job.as_ref().map(|job| AssignProcessToJobObject(job.as_raw_handle(), GetCurrentProcess()));
        SetConsoleCtrlHandler(Some(leave_to_the_program), 1);
    }
    let status = Command::new(&program).args(env::args_os().skip(1)).status();
    let status = status.with_context(|| format!("cannot start {}; reinstall Kiln", program.display()))?;
    std::process::exit(status.code().unwrap_or(1))
}
