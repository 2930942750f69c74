//! Files, as Windows treats them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION};

/// The content is on the disk when this returns, so a power cut cannot undo it and keep a later rename.
pub fn write(file: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = File::create(file)?;
    file.write_all(content)?;
    file.sync_all()
}

pub fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_file() {
        return write(to, &fs::read(from)?);
    }
    fs::create_dir(to)?;
    from.read_dir()?.try_for_each(|entry| entry.and_then(|entry| copy_tree(&entry.path(), &to.join(entry.file_name()))))
}

/// Removes a file or a tree, if it is there.
pub fn remove(path: &Path) -> io::Result<()> {
    match patiently(|| if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Nobody may write to the file of a program that runs.
pub fn is_running(program: &Path) -> bool {
    File::options().write(true).open(program).is_err_and(|error| has_code(&error, ERROR_SHARING_VIOLATION))
}

/// Goes on trying for five seconds while the file is open elsewhere, as a new one is in a virus scanner.
pub fn patiently(change: impl Fn() -> io::Result<()>) -> io::Result<()> {
    for _ in 0..50 {
        match change() {
            Err(error) if has_code(&error, ERROR_ACCESS_DENIED) || has_code(&error, ERROR_SHARING_VIOLATION) => {
                std::thread::sleep(Duration::from_millis(100));
            }
            outcome => return outcome,
        }
    }
    change()
}

fn has_code(error: &io::Error, code: u32) -> bool {
    error.raw_os_error() == Some(code as i32)
}
