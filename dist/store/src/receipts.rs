//! The record of the files that Kiln has put in the Hugging Face cache, which other programs use too.
//!
//! Each file has a receipt of its own in Kiln's state folder, so that pulls that run at once need no lock here. It
//! holds the file's size and time: a file that was edited, or removed and then fetched by another program, is not Kiln's.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};

use crate::cache::PARTIAL;
use crate::files;

pub struct Receipts {
    folder: Option<PathBuf>,
}

impl Receipts {
    pub fn new(home: Option<PathBuf>) -> Self {
        Self { folder: home.map(|home| home.join("pulled")) }
    }

    /// Records that `fresh`, once it is moved to `path`, is what Kiln pulled for the repository's file `subject`.
    pub fn issue(&self, fresh: &Path, path: &Path, subject: &str) -> Result<()> {
        let (folder, receipt) = self.folder.as_ref().zip(self.receipt(path)).context("KILN_HOME is not set")?;
        let written = fs::create_dir_all(folder).and_then(|()| fs::write(receipt, stamp(fresh, path) + subject));
        written.with_context(|| format!("cannot write in {}", folder.display()))
    }

    /// The repository's file that `path` was pulled for, if Kiln put it there.
    pub fn subject(&self, path: &Path) -> Option<String> {
        let receipt = fs::read_to_string(self.receipt(path)?).ok()?;
        Some(receipt.strip_prefix(&stamp(path, path))?.to_owned())
    }

    pub fn discard(&self, path: &Path) {
        _ = self.receipt(path).map(fs::remove_file);
    }

    fn receipt(&self, path: &Path) -> Option<PathBuf> {
        let path = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
        Some(self.folder.as_ref()?.join(files::sha256(path.as_os_str().as_encoded_bytes())))
    }
}

/// The first line of the receipt for `file` at `path`. A download that is under way has no lasting size or time.
fn stamp(file: &Path, path: &Path) -> String {
    let file = fs::symlink_metadata(file).ok().filter(|_| !path.to_string_lossy().ends_with(PARTIAL));
    let figures = file.and_then(|file| Some((file.len(), file.modified().ok()?.duration_since(UNIX_EPOCH).ok()?)));
    figures.map_or("partial\n".into(), |(bytes, time)| format!("{bytes} {}\n", time.as_nanos()))
}
