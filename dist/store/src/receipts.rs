//! The record of the files that Kiln has put in the Hugging Face cache, which other programs use too.
//!
//! Each file has a receipt of its own in Kiln's state folder, so that pulls that run at once need no lock here. It
//! holds the file's size and time: a file that was removed, and then fetched by another program, is not Kiln's.

use std::fs;
use std::path::{Path, PathBuf};

use crate::files;

pub struct Receipts {
    folder: Option<PathBuf>,
}

impl Receipts {
    pub fn new(home: Option<PathBuf>) -> Self {
        Self { folder: home.map(|home| home.join("pulled")) }
    }

    pub fn cover(&self, file: &Path) -> bool {
        let receipt = self.receipt(file).and_then(|receipt| fs::read_to_string(receipt).ok());
        receipt.is_some() && receipt == stamp(file)
    }

    fn receipt(&self, file: &Path) -> Option<PathBuf> {
        let path = file.parent()?.canonicalize().ok()?.join(file.file_name()?);
        Some(self.folder.as_ref()?.join(files::sha256(path.as_os_str().as_encoded_bytes())))
    }
}

fn stamp(file: &Path) -> Option<String> {
    let file = fs::symlink_metadata(file).ok()?;
    Some(format!("{} {}", file.len(), file.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_nanos()))
}
