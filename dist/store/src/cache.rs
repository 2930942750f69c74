//! The Hugging Face cache, as `huggingface_hub` lays it out.
//!
//! ```text
//! models--OWNER--REPO/refs/main               the latest commit
//! models--OWNER--REPO/blobs/ETAG              a file's contents, or with `.incomplete` the start of them
//! models--OWNER--REPO/snapshots/COMMIT/FILE   a link to its blob, or the file itself where there are no links
//! .locks/models--OWNER--REPO/ETAG.lock        locked by whoever downloads the blob
//! ```

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kiln_gguf::checkpoint;

use crate::offer::{self, Offer};
use crate::receipts::Receipts;
use crate::{Local, Name, Origin, files};

/// How many levels a repository's files may lie below its top.
pub const MAX_DEPTH: usize = 8;
pub const PARTIAL: &str = ".incomplete";

pub struct Cache {
    pub folder: PathBuf,
    /// Whether it may have symbolic links.
    pub links: bool,
    pub receipts: Receipts,
}

pub struct Repository {
    name: String,
    pub folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn models(&self) -> impl Iterator<Item = Local> {
        self.repositories().flat_map(|repository| self.latest(&repository)).map(|(_, model)| model)
    }

    pub fn find(&self, name: &Name) -> Result<Option<Local>> {
        let Some(repository) = self.repository(name) else { return Ok(None) };
        let (offers, models): (Vec<_>, Vec<_>) = self.latest(&repository).into_iter().unzip();
        let chosen = offer::choose(&offers, name.tag.as_deref())?;
        Ok(offers.iter().zip(models).find(|(offer, _)| Some(*offer) == chosen).map(|(_, model)| model))
    }

    /// The hub ignores the case of a name.
    pub fn repository(&self, name: &Name) -> Option<Repository> {
        let alike = self.repositories().filter(|repository| repository.name.eq_ignore_ascii_case(&name.repository));
        alike.min_by_key(|repository| repository.name != name.repository)
    }

    fn repositories(&self) -> impl Iterator<Item = Repository> {
        let name = |entry: String| Name::parse(&entry.strip_prefix("models--")?.replace("--", "/"));
        files::entries(&self.folder)
            .into_iter()
            .filter_map(name)
            .map(|name| Repository::new(&self.folder, &name.repository))
    }

    /// Each of a repository's models, from the latest snapshot that has all of it. That need not be the latest of all,
    /// since any download from the repository may start a snapshot.
    pub fn latest(&self, repository: &Repository) -> Vec<(Offer, Local)> {
        let mut whole = BTreeMap::new();
        for snapshot in repository.snapshots().into_iter().rev() {
            for offer in offer::offers(&files::walk(&snapshot, MAX_DEPTH)) {
                whole.extend(weights(&snapshot, &offer).map(|weights| (offer, (snapshot.clone(), weights))));
            }
        }
        let offers = Vec::from_iter(whole.keys().cloned());
        let describe = |(offer, (snapshot, weights)): (Offer, (PathBuf, Vec<PathBuf>))| {
            let path = if offer == Offer::Checkpoint { snapshot } else { weights[0].clone() };
            let is_kilns = weights.iter().any(|file| self.receipts.subject(file).is_some());
            let origin = if is_kilns { Origin::Kiln } else { Origin::HuggingFace };
            let model = Local::new(repository.name_of(&offer, &offers), path, &weights, origin).ok()?;
            Some((offer, model))
        };
        whole.into_iter().filter_map(describe).collect()
    }
}

/// The files of a model's weights, if the snapshot has all that loading it takes.
fn weights(snapshot: &Path, offer: &Offer) -> Option<Vec<PathBuf>> {
    let present = |name: &str| Some(snapshot.join(name)).filter(|file| file.is_file());
    match offer {
        Offer::Gguf(gguf) => gguf.files().map(|name| present(&name)).collect(),
        Offer::Checkpoint => {
            present(checkpoint::TOKENIZER)?;
            checkpoint::weights(snapshot).ok()?.iter().map(|name| present(name)).collect()
        }
    }
}

impl Repository {
    pub fn new(cache: &Path, name: &str) -> Self {
        let entry = format!("models--{}", name.replace('/', "--"));
        Self { name: name.into(), folder: cache.join(&entry), locks: cache.join(".locks").join(entry) }
    }

    /// The name of one of its models, among `all` of them.
    pub fn name_of(&self, offer: &Offer, all: &[Offer]) -> String {
        Name { repository: self.name.clone(), tag: (all != [Offer::Checkpoint]).then(|| offer.tag(all)) }.to_string()
    }

    pub fn main(&self) -> PathBuf {
        self.folder.join("refs").join("main")
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub fn partial(&self, etag: &str) -> PathBuf {
        self.blob(&format!("{etag}{PARTIAL}"))
    }

    pub fn blobs(&self) -> impl Iterator<Item = PathBuf> {
        files::entries(&self.folder.join("blobs")).into_iter().map(|etag| self.blob(&etag))
    }

    /// The name and the path of each file in each snapshot.
    pub fn files(&self) -> impl Iterator<Item = (String, PathBuf)> {
        self.snapshots().into_iter().flat_map(|snapshot| {
            files::walk(&snapshot, MAX_DEPTH).into_iter().map(move |file| (file.clone(), snapshot.join(file)))
        })
    }

    /// That of the main branch, then the others from the newest on.
    pub fn snapshots(&self) -> Vec<PathBuf> {
        let (main, folder) = (files::read_small(&self.main()).unwrap_or_default(), self.folder.join("snapshots"));
        let mut commits = files::entries(&folder);
        commits.sort_by_cached_key(|commit| {
            let modified = folder.join(commit).metadata().and_then(|snapshot| snapshot.modified());
            Reverse((commit.as_bytes() == main.trim_ascii(), modified.ok()))
        });
        commits.iter().map(|commit| folder.join(commit)).collect()
    }

    /// Holds a blob's lock until the result is dropped. If another has it, says that it is `waiting`.
    pub fn lock(&self, etag: &str, waiting: impl FnOnce()) -> Result<File> {
        if let Some(lock) = self.try_lock(etag)? {
            return Ok(lock);
        }
        waiting();
        let lock = self.lock_file(etag)?;
        lock.lock()?;
        Ok(lock)
    }

    /// Where the file system has no locks, two downloads write the same bytes to the same places.
    pub fn try_lock(&self, etag: &str) -> Result<Option<File>> {
        let lock = self.lock_file(etag)?;
        Ok((!matches!(lock.try_lock(), Err(TryLockError::WouldBlock))).then_some(lock))
    }

    fn lock_file(&self, etag: &str) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        // In a cache that users share, the file may be another's. Reading it is enough to lock it.
        let opened = File::open(&path).or_else(|_| fs::create_dir_all(&self.locks).and_then(|()| File::create(&path)));
        opened.with_context(|| format!("cannot write {}", path.display()))
    }
}
