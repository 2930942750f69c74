//! The build cache: files named by their content, and steps named by their inputs.
//!
//! Everything arrives by a rename, so an interrupted or concurrent build leaves whole entries or none.
//! Using an entry renews its date, which is what pruning goes by.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

/// Part of every key. Raise it when a step makes something else of the same inputs.
const RECIPES: u32 = 1;
const FOLDERS: [&str; 5] = ["blobs", "steps", "ptx", "toolkits", "scratch"];
/// Marks the folder as a cache, for backup programs and so that `prune` empties no other.
const TAG: (&str, &str) = ("CACHEDIR.TAG", "Signature: 8a477f597d28d172789f06886806bc55\n# Kiln's build cache\n");

pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// Names a step by all that decides its result.
pub fn key(inputs: impl Serialize) -> String {
    sha256(&serde_json::to_vec(&(RECIPES, inputs)).expect("inputs are plain data"))
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Replaces the file at `path` in one step.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder)?;
        file.write_all(bytes)?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A file in the cache.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    pub sha256: String,
    pub bytes: u64,
}

/// What a step leaves. It counts as done only while its files are still there.
pub trait Product: Serialize + DeserializeOwned {
    fn blobs(&self) -> Vec<&Blob> {
        Vec::new()
    }
}

impl Product for () {}

impl Product for Vec<PathBuf> {}

impl Product for Blob {
    fn blobs(&self) -> Vec<&Blob> {
        vec![self]
    }
}

pub struct Cache {
    root: PathBuf,
    /// Shared by builds, and held alone by `prune`.
    lock: File,
}

impl Cache {
    /// The cache in `KILN_BUILD_CACHE`, or else in the user's cache folder.
    pub fn of_user() -> Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let root = variable("KILN_BUILD_CACHE").or_else(|| Some(caches()?.join("kiln-build")));
        let root = root.context("there is no home folder: set KILN_BUILD_CACHE")?;
        Self::open(&root).with_context(|| format!("cannot use {} as the build cache", root.display()))
    }

    pub fn open(root: &Path) -> Result<Self> {
        let root = std::path::absolute(root)?;
        if !root.join(TAG.0).exists() {
            let holds_files = |name: &&str| fs::read_dir(root.join(name)).is_ok_and(|mut all| all.next().is_some());
            if let Some(name) = FOLDERS.into_iter().find(holds_files).filter(|_| !root.join(TAG.0).exists()) {
                bail!("it holds a folder `{name}` that Kiln did not make; name another in KILN_BUILD_CACHE");
            }
            write(&root.join(TAG.0), TAG.1.as_bytes())?;
        }
        FOLDERS.iter().try_for_each(|name| fs::create_dir_all(root.join(name)))?;
        let lock = File::open(&root)?;
        lock.lock_shared()?;
        Ok(Self { root, lock })
    }

    /// Holds `<sha256 of a cubin>.ptx` for the simulator.
    pub fn ptx_folder(&self) -> PathBuf {
        self.root.join("ptx")
    }

    pub fn toolkits_folder(&self) -> PathBuf {
        self.root.join("toolkits")
    }

    /// A folder that is removed when dropped, on the same file system as the cache.
    pub fn scratch(&self) -> Result<TempDir> {
        TempDir::new_in(self.root.join("scratch")).context("cannot write to the build cache")
    }

    pub fn path(&self, blob: &Blob) -> PathBuf {
        self.root.join("blobs").join(&blob.sha256)
    }

    pub fn store(&self, bytes: &[u8]) -> Result<Blob> {
        let blob = Blob { sha256: sha256(bytes), bytes: bytes.len() as u64 };
        write(&self.path(&blob), bytes)?;
        Ok(blob)
    }

    /// The content of `blob`, checked against its name.
    pub fn load(&self, blob: &Blob) -> Result<Vec<u8>> {
        let path = self.path(blob);
        let bytes = read(&path)?;
        if sha256(&bytes) != blob.sha256 {
            fs::remove_file(&path)?;
            bail!("{} was damaged, and has been removed: run the command again", path.display());
        }
        Ok(bytes)
    }

    /// Copies `blob` to `path`, unless it is there.
    pub fn export(&self, blob: &Blob, path: &Path) -> Result<()> {
        if fs::read(path).is_ok_and(|bytes| sha256(&bytes) == blob.sha256) {
            return Ok(());
        }
        write(path, &self.load(blob)?)
    }

    /// Files `ptx` under the hash of the cubin that was assembled from it.
    pub fn keep_ptx(&self, cubin: &Blob, ptx: &Blob) -> Result<()> {
        let name = self.ptx_folder().join(format!("{}.ptx", cubin.sha256));
        let inode = |path: &Path| fs::metadata(path).map(|file| file.ino()).ok();
        if inode(&name) != inode(&self.path(ptx)) {
            let scratch = self.scratch()?;
            fs::hard_link(self.path(ptx), scratch.path().join("link"))?;
            fs::rename(scratch.path().join("link"), name)?;
        }
        Ok(())
    }

    pub fn recall<T: Product>(&self, key: &str) -> Option<T> {
        let path = self.root.join("steps").join(key);
        let product: T = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
        let is_whole = |blob: &Blob| renew(&self.path(blob)).is_ok_and(|bytes| bytes == blob.bytes);
        (product.blobs().into_iter().all(is_whole) && renew(&path).is_ok()).then_some(product)
    }

    pub fn remember(&self, key: &str, product: &impl Product) -> Result<()> {
        write(&self.root.join("steps").join(key), &serde_json::to_vec(product)?)
    }

    /// The product of the step named `key`, made only if the cache lacks it.
    pub fn step<T: Product>(&self, key: &str, make: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Some(product) = self.recall(key) {
            return Ok(product);
        }
        let product = make()?;
        self.remember(key, &product)?;
        Ok(product)
    }

    /// Removes what no build has used for `unused`, once running builds have ended. Returns how many entries went.
    pub fn prune(&self, unused: Duration) -> Result<usize> {
        self.lock.lock()?;
        let mut removed = 0;
        for folder in FOLDERS {
            for entry in fs::read_dir(self.root.join(folder))? {
                let entry = entry?;
                let file = entry.metadata()?;
                if folder == "scratch" || file.modified()?.elapsed().unwrap_or_default() >= unused {
                    // Moved first, so that a kill cannot leave half a toolkit under its name.
                    fs::rename(entry.path(), self.scratch()?.path().join("pruned"))?;
                    removed += 1;
                }
            }
        }
        Ok(removed)
    }
}

/// Marks a file or folder as used now, and returns its size.
pub fn renew(path: &Path) -> std::io::Result<u64> {
    let file = File::open(path)?;
    file.set_modified(SystemTime::now())?;
    Ok(file.metadata()?.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache() -> (TempDir, Cache) {
        let folder = TempDir::new().unwrap();
        let cache = Cache::open(folder.path()).unwrap();
        (folder, cache)
    }

    #[test]
    fn a_step_is_made_again_only_when_its_file_is_cut_or_damaged() {
        let (_folder, cache) = cache();
        let blob = cache.step("step", || cache.store(b"cubin")).unwrap();
        assert_eq!(cache.recall("step"), Some(blob.clone()));

        fs::write(cache.path(&blob), b"cub").unwrap();
        assert_eq!(cache.recall::<Blob>("step"), None);

        fs::write(cache.path(&blob), b"cubiX").unwrap();
        assert!(cache.load(&blob).unwrap_err().to_string().contains("damaged"));
        assert_eq!(cache.recall::<Blob>("step"), None);
    }

    #[test]
    fn builds_that_race_read_whole_entries() {
        let folder = TempDir::new().unwrap();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    let cache = Cache::open(folder.path()).unwrap();
                    for byte in 0..50 {
                        let content = vec![byte; 50_000];
                        let blob = cache.step(&key(byte), || cache.store(&content)).unwrap();
                        assert_eq!(cache.load(&blob).unwrap(), content);
                    }
                });
            }
        });
    }

    #[test]
    fn pruning_keeps_what_was_used_lately() {
        let (_folder, cache) = cache();
        let day = Duration::from_secs(86_400);
        let [used, unused] = ["used", "unused"].map(|name| {
            let blob = cache.step(name, || cache.store(name.as_bytes())).unwrap();
            File::open(cache.path(&blob)).unwrap().set_modified(SystemTime::now() - 2 * day).unwrap();
            blob
        });
        cache.recall::<Blob>("used").unwrap();
        assert_eq!(cache.prune(day).unwrap(), 1);
        assert!(cache.path(&used).exists() && !cache.path(&unused).exists());
    }

    #[test]
    fn a_folder_with_files_of_its_own_is_not_taken_for_a_cache() {
        let folder = TempDir::new().unwrap();
        write(&folder.path().join("scratch/thesis.txt"), b"mine").unwrap();
        assert!(Cache::open(folder.path()).is_err());
    }
}
