//! Pinned conda packages, fetched into a folder of the cache when they are first needed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cache::{key, renew};
use crate::cargo;
use crate::workshop::{Workshop, command, run};

/// The SHA-256 of each package, by its path in the channel.
pub type Packages = BTreeMap<String, String>;

#[derive(Clone, Debug)]
pub struct Download {
    pub folder: PathBuf,
    name: String,
    channel: String,
    packages: Packages,
}

impl Download {
    pub fn new(workshop: &Workshop, name: &str, channel: &str, packages: Packages) -> Self {
        let folder = workshop.cache.toolkits_folder().join(format!("{name}-{}", &key(&packages)[..12]));
        Self { folder, name: name.into(), channel: channel.into(), packages }
    }

    /// A table of xtask/supplies.toml.
    pub fn supply(workshop: &Workshop, name: &str, channel: &str) -> Option<Self> {
        let mut supplies: BTreeMap<String, Packages> =
            toml::from_str(include_str!("../supplies.toml")).expect("supplies.toml is tables of strings");
        Some(Self::new(workshop, name, channel, supplies.remove(name)?))
    }

    /// The folder, fetched if the cache lacks it. This waits for a job, so no job may call it.
    pub fn provide(&self, workshop: &Workshop) -> Result<&Path> {
        let Self { folder, name, channel, packages } = self;
        let fetch = |unpacked: &Path| {
            let fetcher = workshop.jobs.one(|| cargo::fetcher(workshop))?.path;
            eprintln!("fetching {name} from {channel}");
            let pins = packages.iter().map(|(file, sha256)| format!("{file}={sha256}"));
            run(&mut command!(&workshop.root, "{fetcher} {channel} {unpacked} {pins...}")).map(drop)
        };
        make_once(workshop, folder, fetch).with_context(|| format!("cannot fetch {name}"))?;
        Ok(folder)
    }
}

/// Has `make` fill `folder`, unless the cache has it. The folder appears whole or not at all.
pub fn make_once(workshop: &Workshop, folder: &Path, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if renew(folder).is_ok() {
        return Ok(());
    }
    let turn = File::open(workshop.cache.toolkits_folder())?;
    turn.lock()?;
    if !folder.exists() {
        let scratch = workshop.cache.scratch()?;
        let unfinished = scratch.path().join("folder");
        make(&unfinished)?;
        fs::rename(unfinished, folder)?;
    }
    Ok(())
}
