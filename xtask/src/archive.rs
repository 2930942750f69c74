//! A tree of files as a tar.gz or a zip, whose bytes depend on nothing but the files' names, modes and contents.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;
use tar::{EntryType, Header};
use zip::write::{SimpleFileOptions, ZipWriter};

use crate::cache::{self, Blob, Cache, key, sha256};

/// Any fixed time would do, but tar warns of zero.
pub const MODIFIED: u64 = 1_000_000_000;

pub struct Archive<'a> {
    cache: &'a Cache,
    /// Holds everything else.
    folder: PathBuf,
    files: BTreeMap<PathBuf, File>,
    /// Only a tar has these. They come last, so that each appears after what it leads to.
    links: BTreeMap<PathBuf, PathBuf>,
}

#[derive(Clone, Serialize)]
struct File {
    mode: u32,
    blob: Blob,
    /// Absent where the cache has it.
    #[serde(skip)]
    content: Option<Vec<u8>>,
}

impl<'a> Archive<'a> {
    pub fn new(cache: &'a Cache, folder: String) -> Self {
        Self { cache, folder: folder.into(), files: BTreeMap::new(), links: BTreeMap::new() }
    }

    pub fn text(&mut self, path: &str, content: Vec<u8>) {
        self.add(path, 0o644, content);
    }

    pub fn program(&mut self, path: &str, content: Vec<u8>) {
        self.add(path, 0o755, content);
    }

    pub fn library(&mut self, path: &str, blob: &Blob) {
        self.files.insert(path.into(), File { mode: 0o755, blob: blob.clone(), content: None });
    }

    pub fn link(&mut self, path: &str, leads_to: &str) {
        self.links.insert(path.into(), leads_to.into());
    }

    /// Adds a file of `other` under another name.
    pub fn borrow(&mut self, path: &str, other: &Self, source: &str) {
        self.files.insert(path.into(), other.files[Path::new(source)].clone());
    }

    fn add(&mut self, path: &str, mode: u32, content: Vec<u8>) {
        let blob = Blob { sha256: sha256(&content), bytes: content.len() as u64 };
        self.files.insert(path.into(), File { mode, blob, content: Some(content) });
    }

    pub fn files(&self) -> impl Iterator<Item = (&str, &Blob)> {
        self.files.iter().map(|(path, file)| (path.to_str().expect("it was text"), &file.blob))
    }

    /// Changes whenever anything in the archive does.
    pub fn key(&self) -> String {
        key((&self.folder, &self.files, &self.links))
    }

    /// Writes `FOLDER.tar.gz` into `out`.
    pub fn write(&self, out: &Path) -> Result<(PathBuf, Blob)> {
        let (path, blob) = (out.join(&self.folder).with_added_extension("tar.gz"), self.tar_gz()?);
        self.cache.export(&blob, &path)?;
        Ok((path, blob))
    }

    /// Writes the files themselves into `out`.
    pub fn unpack(&self, out: &Path) -> Result<()> {
        self.files.iter().try_for_each(|(path, file)| cache::write(&out.join(path), &self.content(file)?))
    }

    pub fn tar_gz(&self) -> Result<Blob> {
        self.cache.step(&key(("tar.gz", self.key())), || {
            let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
            let paths: Vec<_> = self.files.keys().chain(self.links.keys()).map(|path| self.folder.join(path)).collect();
            let folders: BTreeSet<_> = paths.iter().flat_map(|path| path.ancestors().skip(1)).collect();
            for folder in folders.into_iter().filter(|folder| *folder != Path::new("")) {
                tar.append_data(&mut header(EntryType::Directory, 0o755, 0), folder, &[][..])?;
            }
            for (path, file) in &self.files {
                let mut header = header(EntryType::Regular, file.mode, file.blob.bytes);
                tar.append_data(&mut header, self.folder.join(path), &self.content(file)?[..])?;
            }
            for (path, leads_to) in &self.links {
                tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), self.folder.join(path), leads_to)?;
            }
            self.cache.store(&tar.into_inner()?.finish()?)
        })
    }

    pub fn zip(&self) -> Result<Blob> {
        self.cache.step(&key(("zip", self.key())), || {
            let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
            let options = SimpleFileOptions::default().last_modified_time(zip::DateTime::default());
            for (path, file) in &self.files {
                zip.start_file_from_path(self.folder.join(path), options.unix_permissions(file.mode))?;
                zip.write_all(&self.content(file)?)?;
            }
            self.cache.store(zip.finish()?.get_ref())
        })
    }

    fn content(&self, file: &File) -> Result<Vec<u8>> {
        file.content.clone().map_or_else(|| self.cache.load(&file.blob), Ok)
    }
}

fn header(kind: EntryType, mode: u32, bytes: u64) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(MODIFIED);
    header.set_size(bytes);
    header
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
            [archive.tar_gz(), archive.zip()].map(|blob| cache.load(&blob.unwrap()).unwrap())
        });
        assert_eq!(first, second);
        let mut tar = tar::Archive::new(flate2::read::GzDecoder::new(&first[0][..]));
        let paths: Vec<_> = tar.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().into_owned()).collect();
        assert_eq!(paths, ["kiln", "kiln/bin", "kiln/LICENSE", "kiln/bin/kiln"].map(PathBuf::from));
        let zip = zip::ZipArchive::new(Cursor::new(&first[1])).unwrap();
        assert_eq!(["kiln/LICENSE", "kiln/bin/kiln"].map(|name| zip.index_for_name(name)), [Some(0), Some(1)]);
    }
}
