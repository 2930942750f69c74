//! Brings a model into the cache. A file appears in its snapshot only when it is whole and verified, and the weights
//! come last, so a model that is listed has all its files.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kiln_gguf::checkpoint;

use crate::cache::{Cache, Repository};
use crate::download::{download, matches};
use crate::hub::{Remote, RemoteFile};
use crate::offer::{self, Offer};
use crate::{Local, Name, Network, files};

const NO_ROOM: &str = "free some space or set HF_HUB_CACHE, and pull again to resume";

/// Hears how a pull goes.
pub trait Progress {
    /// Starts `doing` something to the `total` bytes of a file, of which `done` need nothing more.
    fn start(&mut self, doing: &str, file: &str, done: u64, total: u64);
    fn advance(&mut self, done: u64);
    fn note(&mut self, text: &str);
}

/// What becomes of a file in the cache that is unlike the hub's. Publishers tell their users to edit settings.
#[derive(PartialEq)]
enum Unlike {
    IsKept,
    IsReplaced,
}

struct Pull<'a> {
    cache: &'a Cache,
    remote: Remote<'a>,
    repository: Repository,
    snapshot: PathBuf,
    progress: &'a mut dyn Progress,
}

pub fn pull(cache: &Cache, network: &Network, name: &Name, progress: &mut dyn Progress) -> Result<Local> {
    let remote = Remote::open(network, &name.repository)?;
    let offers = offer::offers(&remote.files);
    ensure!(!offers.is_empty(), "the repository has no GGUF file, and no {}", checkpoint::WEIGHTS);
    let Some(offer) = offer::choose(&offers, name.tag.as_deref())? else {
        bail!("the repository has no such type; it has {}", offer::tags(&offers, &offers));
    };
    let repository = cache.repository(name).unwrap_or_else(|| Repository::new(&cache.folder, &remote.name));
    let snapshot = repository.folder.join("snapshots").join(&remote.commit);
    let mut pull = Pull { cache, remote, repository, snapshot, progress };
    pull.model(offer).map_err(|error| match error.downcast_ref().map(io::Error::kind) {
        Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge) => {
            error.context(format!("the disk of {} is full; {NO_ROOM}", cache.folder.display()))
        }
        _ => error,
    })?;
    let pulled = cache.latest(&pull.repository).into_iter().find(|(stored, _)| stored == offer);
    Ok(pulled.context("it was removed as it arrived")?.1)
}

impl Pull<'_> {
    fn model(&mut self, offer: &Offer) -> Result<()> {
        let weights = match offer {
            Offer::Gguf(gguf) => gguf.files().collect(),
            Offer::Checkpoint => self.settings()?,
        };
        let weights = weights.iter().map(|name| self.remote.describe(name)).collect::<Result<Vec<_>>>()?;
        self.ensure_room(&weights)?;
        weights.iter().try_for_each(|file| self.fetch(file, Unlike::IsReplaced))?;

        let (fresh, main) = (self.repository.partial(&format!("main-{}", std::process::id())), self.repository.main());
        fs::create_dir_all(self.repository.folder.join("refs"))?;
        fs::write(&fresh, &self.remote.commit)
            .and_then(|()| fs::rename(&fresh, &main))
            .with_context(|| cannot_write(&main))
    }

    /// Fetches a checkpoint's small files. If they are of a model that Kiln can load, returns the names of the rest.
    fn settings(&mut self) -> Result<Vec<String>> {
        let offered =
            checkpoint::SETTINGS.map(|name| self.remote.files.iter().any(|file| file == name).then_some(name));
        for name in offered.into_iter().flatten() {
            let file = self.remote.describe(name)?;
            ensure!(file.bytes <= checkpoint::MAX_SETTINGS_BYTES, "{name} has the absurd size of {} bytes", file.bytes);
            self.fetch(&file, Unlike::IsKept)?;
        }
        checkpoint::check(&self.snapshot)?;
        checkpoint::weights(&self.snapshot)
    }

    /// Refuses what is sure to fill the disk, which would harm other programs too.
    fn ensure_room(&self, files: &[RemoteFile]) -> Result<()> {
        let missing = |file: &RemoteFile| {
            let places =
                [self.snapshot.join(&file.name), self.repository.blob(&file.etag), self.repository.partial(&file.etag)];
            file.bytes.saturating_sub(places.iter().flat_map(fs::metadata).map(|own| own.len()).max().unwrap_or(0))
        };
        let needed = files.iter().map(missing).fold(0, u64::saturating_add);
        let disk = self.snapshot.ancestors().find_map(|folder| fs4::statvfs(folder).ok());
        // Some network file systems give every figure as 0.
        let Some(free) = disk.filter(|disk| disk.total_space() > 0).map(|disk| disk.available_space()) else {
            return Ok(());
        };
        let ([needed_size, free_size], cache) = ([needed, free].map(files::size), self.cache.folder.display());
        ensure!(
            needed <= free,
            "the disk of {cache} is too full: it needs {needed_size} and has {free_size}; {NO_ROOM}"
        );
        Ok(())
    }

    fn fetch(&mut self, file: &RemoteFile, unlike: Unlike) -> Result<()> {
        let (own, blob) = (self.snapshot.join(&file.name), self.repository.blob(&file.etag));
        for folder in [&own, &blob].into_iter().flat_map(|path| path.parent()) {
            fs::create_dir_all(folder).with_context(|| cannot_write(folder))?;
        }
        let waiting = || self.progress.note(&format!("waiting for another program that is downloading {}", file.name));
        let _lock = self.repository.lock(&file.etag, waiting)?;
        if let Some(cached) = [&own, &blob].into_iter().find(|path| path.is_file()) {
            let is_right = matches(cached, file, self.progress)?;
            if is_right || unlike == Unlike::IsKept {
                if !is_right {
                    let (name, path) = (&file.name, cached.canonicalize()?);
                    self.progress
                        .note(&format!("{name} differs from the hub's; to get theirs, delete {}", path.display()));
                }
                return if *cached == own { Ok(()) } else { self.expose(&blob, &own, file, false) };
            }
            self.progress.note(&format!("{} is damaged in the cache", file.name));
        }
        let partial = self.repository.partial(&file.etag);
        self.record(&partial, &partial, file);
        download(&self.remote, file, &partial, self.progress).with_context(|| format!("in {}", file.name))?;
        self.place(&partial, &blob, file)?;
        self.cache.receipts.discard(&partial);
        self.expose(&blob, &own, file, true)
    }

    /// Puts a blob in the snapshot. Where there are no links, one that is new moves there, and another is copied.
    fn expose(&mut self, blob: &Path, own: &Path, file: &RemoteFile, is_new: bool) -> Result<()> {
        let fresh = self.repository.partial(&format!("{}.link", file.etag));
        let target = format!("{}../blobs/{}", "../".repeat(file.name.split('/').count()), file.etag);
        _ = fs::remove_file(&fresh);
        if self.cache.links && files::link(&target, &fresh) {
            self.place(&fresh, own, file)
        } else if is_new {
            self.place(blob, own, file).inspect(|()| self.cache.receipts.discard(blob))
        } else {
            fs::copy(blob, &fresh)
                .and_then(|_| File::options().write(true).open(&fresh)?.sync_all())
                .with_context(|| cannot_write(own))?;
            self.place(&fresh, own, file)
        }
    }

    /// The receipt comes first, so that a pull that is killed leaves no file that `kiln rm` would not know.
    fn place(&mut self, fresh: &Path, path: &Path, file: &RemoteFile) -> Result<()> {
        self.record(fresh, path, file);
        fs::rename(fresh, path).with_context(|| cannot_write(path))
    }

    fn record(&mut self, fresh: &Path, path: &Path, file: &RemoteFile) {
        if let Err(error) = self.cache.receipts.issue(fresh, path, &file.name) {
            self.progress.note(&format!("`kiln rm` will not know {}: {error:#}", file.name));
        }
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
