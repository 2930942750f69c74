//! Small steps on the file system that the stores share.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

/// The names in a folder, in order. One that cannot be read has none.
pub fn entries(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    names.sort();
    names
}

/// The files and links at most `depth` levels below a folder, as paths from it, with slashes.
pub fn walk(folder: &Path, depth: usize) -> Vec<String> {
    let below = |name: String| match folder.join(&name) {
        path if !path.is_dir() => vec![name],
        path if depth > 1 => walk(&path, depth - 1).iter().map(|file| format!("{name}/{file}")).collect(),
        _ => Vec::new(),
    };
    entries(folder).into_iter().flat_map(below).collect()
}

/// The start of a file that ought to be small.
pub fn read_small(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    // Asked before opening, which would block on a pipe.
    if fs::metadata(path)?.is_file() {
        File::open(path)?.take(1 << 20).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

/// Whether a symbolic link could be made. On Windows most users may not make one, so Kiln never does.
pub fn link(target: &str, path: &Path) -> bool {
    cfg_select! {
        unix => std::os::unix::fs::symlink(target, path).is_ok(),
        _ => { _ = (target, path); false }
    }
}

/// Removes a folder and those below it, but for any that hold a file.
pub fn prune(folder: &Path, depth: usize) {
    if depth > 0 && !folder.is_symlink() {
        entries(folder).iter().for_each(|entry| prune(&folder.join(entry), depth - 1));
        _ = fs::remove_dir(folder);
    }
}

/// Such as `4.9 GB`.
pub fn size(bytes: u64) -> String {
    match bytes as f64 {
        bytes @ 1e9.. => format!("{:.1} GB", bytes / 1e9),
        bytes @ 1e6.. => format!("{:.0} MB", bytes / 1e6),
        bytes @ 1e3.. => format!("{:.0} kB", bytes / 1e3),
        bytes => format!("{bytes} B"),
    }
}

pub fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(ring::digest::digest(&ring::digest::SHA256, bytes))
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
