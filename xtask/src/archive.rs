//! A tar.gz of one folder, whose bytes depend on nothing but the names and contents of its files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use tar::{EntryType, Header};

use crate::cache::{Blob, Cache, key, sha256};

/// Any fixed time would do, but tar warns of zero.
const MODIFIED: u64 = 1_000_000_000;

pub struct Archive<'a> {
    cache: &'a Cache,
    folder: String,
    files: BTreeMap<PathBuf, File>,
}

struct File {
    mode: u32,
    blob: Blob,
    /// Absent where the cache has it.
    content: Option<Vec<u8>>,
}

impl<'a> Archive<'a> {
    pub fn new(cache: &'a Cache, folder: String) -> Self {
        Self { cache, folder, files: BTreeMap::new() }
    }

    pub fn file_name(folder: &str) -> String {
        format!("{folder}.tar.gz")
    }

    pub fn text(&mut self, path: &str, content: Vec<u8>) {
        self.add(path, 0o644, content);
    }

    pub fn program(&mut self, path: &str, content: Vec<u8>) {
        self.add(path, 0o755, content);
    }

    pub fn library(&mut self, path: &str, blob: &Blob) {
        self.files.insert(Path::new(&self.folder).join(path), File { mode: 0o755, blob: blob.clone(), content: None });
    }

    fn add(&mut self, path: &str, mode: u32, content: Vec<u8>) {
        let blob = Blob { sha256: sha256(&content), bytes: content.len() as u64 };
        self.files.insert(Path::new(&self.folder).join(path), File { mode, blob, content: Some(content) });
    }

    /// Packs the archive into the cache, unless it is there.
    pub fn pack(&self) -> Result<Blob> {
        let listing: Vec<_> = self.files.iter().map(|(path, file)| (path, file.mode, &file.blob)).collect();
        self.cache.step(&key(listing), || self.cache.store(&self.bytes()?))
    }

    pub fn write(&self, out: &Path) -> Result<(PathBuf, Blob)> {
        let (path, blob) = (out.join(Self::file_name(&self.folder)), self.pack()?);
        self.cache.export(&blob, &path)?;
        Ok((path, blob))
    }

    fn bytes(&self) -> Result<Vec<u8>> {
        let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
        let mut append = |path: &Path, kind, mode, content: &[u8]| {
            let mut header = Header::new_ustar();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(MODIFIED);
            header.set_size(content.len() as u64);
            tar.append_data(&mut header, path, content)
        };
        let folders: BTreeSet<_> = self.files.keys().flat_map(|path| path.ancestors().skip(1)).collect();
        for folder in folders.into_iter().filter(|folder| *folder != Path::new("")) {
            append(folder, EntryType::Directory, 0o755, &[])?;
        }
        for (path, file) in &self.files {
            let content = file.content.clone().map_or_else(|| self.cache.load(&file.blob), Ok)?;
            append(path, EntryType::Regular, file.mode, &content)?;
        }
        Ok(tar.into_inner()?.finish()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_adding_and_the_cache_leave_no_trace() {
        let [first, second] = [["bin/kiln", "LICENSE"], ["LICENSE", "bin/kiln"]].map(|paths| {
            let folder = tempfile::tempdir().unwrap();
            let cache = Cache::open(folder.path()).unwrap();
            let mut archive = Archive::new(&cache, "kiln".into());
            paths.iter().for_each(|path| archive.program(path, path.as_bytes().into()));
            archive.bytes().unwrap()
        });
        assert_eq!(first, second);
        let mut tar = tar::Archive::new(flate2::read::GzDecoder::new(&first[..]));
        let paths: Vec<_> = tar.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().into_owned()).collect();
        assert_eq!(paths, ["kiln", "kiln/bin", "kiln/LICENSE", "kiln/bin/kiln"].map(PathBuf::from));
    }
}
