//! Where the parts of an install lie, and the record of what installing has made.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use kiln_loader::launcher::Layout;
use serde::{Deserialize, Serialize};

use crate::files;

pub struct Prefix {
    pub root: PathBuf,
    pub layout: Layout,
    pub bin: PathBuf,
    pub launcher: PathBuf,
    pub uninstaller: PathBuf,
    pub record: PathBuf,
    /// Where a file is written before it takes its name.
    pub draft: PathBuf,
}

/// What uninstalling must undo. Each thing is recorded before it is done, and the record is the last file to go.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Made {
    pub folders: Vec<PathBuf>,
    pub uninstaller: bool,
    pub path_entry: bool,
}

impl Prefix {
    pub fn at(root: &Path) -> Result<Self> {
        let root = PathBuf::from_iter(std::path::absolute(root)?.components());
        ensure!(!root.to_string_lossy().contains(';'), "a folder with a semicolon in its path cannot be on the PATH");
        let (layout, bin) = (Layout::of(&root), root.join("bin"));
        Ok(Self {
            launcher: Layout::program(&root),
            uninstaller: root.join("uninstall.exe"),
            record: layout.list.with_file_name("made.json"),
            draft: layout.list.with_file_name("draft"),
            bin,
            layout,
            root,
        })
    }

    /// Every version's folder, whole or not.
    pub fn versions(&self) -> Vec<PathBuf> {
        fs::read_dir(&self.layout.versions).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
    }

    /// None where Kiln is not installed.
    pub fn made(&self) -> Result<Option<Made>> {
        let made = match fs::read(&self.record) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        made.with_context(|| format!("cannot read {}", self.record.display()))
    }

    /// Gives `file` its new content in one step.
    pub fn replace(&self, file: &Path, content: &[u8]) -> Result<()> {
        files::write(&self.draft, content)
            .and_then(|()| files::patiently(|| fs::rename(&self.draft, file)))
            .with_context(|| format!("cannot write {}", file.display()))
    }
}
