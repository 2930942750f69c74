//! Downloads one file: it resumes what an earlier try left, and hashes the bytes as they pass.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use ring::digest::{self, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::http::PAUSES;
use crate::hub::{Remote, RemoteFile};
use crate::{Progress, files};

const CHUNK_BYTES: usize = 256 << 10;

/// The bytes of a file that have been seen so far.
struct Tally<'a> {
    file: &'a RemoteFile,
    bytes: u64,
    hash: Option<digest::Context>,
    progress: &'a mut dyn Progress,
}

/// Whether the file at `path` is the hub's.
pub fn matches(path: &Path, file: &RemoteFile, progress: &mut dyn Progress) -> Result<bool> {
    if !fs::metadata(path).is_ok_and(|own| own.len() == file.bytes) {
        return Ok(false);
    }
    let own = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Tally::of(&own, file, progress)?.verify())
}

/// Makes `partial` the whole file, verified and on the disk. After a failure it holds all that arrived.
pub fn download(remote: &Remote, file: &RemoteFile, partial: &Path, progress: &mut dyn Progress) -> Result<()> {
    let opened = File::options().read(true).write(true).create(true).truncate(false).open(partial);
    let mut own = opened.with_context(|| format!("cannot write {}", partial.display()))?;
    let mut tally = Tally::of(&own, file, progress)?;
    let resumes = tally.bytes > 0;
    tally.fetch_rest(remote, &mut own)?;
    if tally.verify() {
        if hasher(file).is_none() {
            progress.note(&format!("the hub gives no hash for {}, so only its size is verified", file.name));
        }
        return Ok(own.sync_all()?);
    }
    drop(own);
    fs::remove_file(partial)?;
    ensure!(resumes, "what arrived does not match the hub's hash, and was discarded; try again");
    progress.note(&format!("the earlier part of {} was damaged; starting again", file.name));
    download(remote, file, partial, progress)
}

/// The hub names a large file by its SHA-256, and a small one as Git does.
fn hasher(file: &RemoteFile) -> Option<digest::Context> {
    let mut git = digest::Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    git.update(format!("blob {}\0", file.bytes).as_bytes());
    let large = files::is_hex(&file.etag, 64).then(|| digest::Context::new(&SHA256));
    large.or(files::is_hex(&file.etag, 40).then_some(git))
}

impl<'a> Tally<'a> {
    /// Reads `own` to its end.
    fn of(own: &File, file: &'a RemoteFile, progress: &'a mut dyn Progress) -> Result<Self> {
        let mut tally = Self { file, bytes: 0, hash: hasher(file), progress };
        let length = own.metadata()?.len();
        if length > 0 {
            tally.progress.start("verifying", &file.name, 0, length);
            tally.copy(own, io::sink())??;
        }
        Ok(tally)
    }

    /// Keeps trying for as long as bytes arrive, and a few times more.
    fn fetch_rest(&mut self, remote: &Remote, own: &mut File) -> Result<()> {
        self.progress.start("pulling", &self.file.name, self.bytes, self.file.bytes);
        let mut pauses = PAUSES.iter();
        while self.bytes < self.file.bytes {
            let before = self.bytes;
            let failure = match remote.read(self.file, before) {
                Ok(body) => self.copy(body, &mut *own)?.err().map(anyhow::Error::from),
                Err(error) if error.is::<ureq::Error>() => Some(error),
                Err(refusal) => return Err(refusal),
            };
            if self.bytes > before {
                pauses = PAUSES.iter();
            } else if let Some(&pause) = pauses.next() {
                thread::sleep(pause);
            } else {
                let cause = failure.map_or("the server sends no more".into(), |error| format!("{error:#}"));
                bail!("it stopped at byte {before} of {} ({cause}); pull again to resume", self.file.bytes);
            }
        }
        Ok(())
    }

    /// The outer error is that of writing, and the inner one that of reading.
    fn copy(&mut self, mut source: impl Read, mut sink: impl Write) -> Result<io::Result<()>> {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let chunk = match source.read(&mut buffer) {
                Ok(0) => return Ok(Ok(())),
                Ok(length) => &buffer[..length],
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Ok(Err(error)),
            };
            sink.write_all(chunk).context("cannot write to the cache")?;
            self.hash.iter_mut().for_each(|hash| hash.update(chunk));
            self.bytes += chunk.len() as u64;
            self.progress.advance(self.bytes);
        }
    }

    /// Whether they are the whole file.
    fn verify(self) -> bool {
        let is_named = |hash: digest::Context| files::hex(hash.finish()).eq_ignore_ascii_case(&self.file.etag);
        self.bytes == self.file.bytes && self.hash.is_none_or(is_named)
    }
}
