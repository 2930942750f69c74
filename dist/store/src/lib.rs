//! Models by name: those in the Hugging Face cache and in Ollama's store, and downloads into the first.
//!
//! A lookup compares the name with what the stores hold. It never makes a path of it, and never uses the network.

mod cache;
mod download;
mod files;
mod http;
mod hub;
mod local;
mod name;
mod offer;
mod ollama;
mod pull;
mod receipts;
mod remove;
mod settings;

use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use cache::Cache;
pub use files::size;
pub use local::{Details, Local, Origin};
pub use name::Name;
use ollama::Ollama;
pub use pull::Progress;
use receipts::Receipts;
pub use remove::Removal;
pub use settings::{Network, Settings};

pub struct Store {
    cache: Cache,
    ollama: Ollama,
    network: Network,
}

impl Store {
    /// `home` is the folder for Kiln's own state.
    pub fn from_environment(home: Option<PathBuf>) -> Self {
        Self::new(Settings::from_environment(), home)
    }

    pub fn new(Settings { cache, links, ollama, network }: Settings, home: Option<PathBuf>) -> Self {
        let cache = Cache { folder: cache, links, receipts: Receipts::new(home) };
        Self { cache, ollama: Ollama { folders: ollama }, network }
    }

    /// Every whole model of a kind that Kiln loads, newest first.
    pub fn list(&self) -> Vec<Local> {
        let mut models = Vec::from_iter(self.cache.models().chain(self.ollama.models()));
        models.sort_by_key(|model| (Reverse(model.modified), model.name.clone()));
        models
    }

    /// The model that `name` means, whatever its case. It is an error if it could mean several, or an unusable one.
    pub fn find(&self, name: &str) -> Result<Option<Local>> {
        if let Some(model) = self.ollama.find(name)? {
            return Ok(Some(model));
        }
        let Some(name) = Name::parse(name) else { return Ok(None) };
        match self.cache.find(&name)? {
            None => self.ollama.find(&format!("hf.co/{name}")),
            found => Ok(found),
        }
    }

    /// Brings a model of the hub up to date in the cache. One of Ollama's, or any when offline, is taken as it is.
    pub fn pull(&self, name: &str, progress: &mut dyn Progress) -> Result<Local> {
        if let Some(model) = self.ollama.find(name)? {
            return Ok(model);
        }
        let Some(name) = Name::parse(name) else {
            bail!(
                "there is no such file, `kiln list` has no such model, and it is no Hugging Face name (owner/repo[:TYPE])"
            );
        };
        if self.network.offline {
            return self.cache.find(&name)?.context("it is not in the cache, and HF_HUB_OFFLINE forbids a download");
        }
        pull::pull(&self.cache, &self.network, &name, progress)
    }

    /// Removes those of a model's files that Kiln downloaded, whole or in part. It is an error if there are none.
    pub fn remove(&self, name: &str) -> Result<Removal> {
        let removal = Name::parse(name).map(|name| remove::remove(&self.cache, &name)).transpose()?;
        match (removal.flatten(), self.find(name)) {
            (Some(removal), _) => Ok(removal),
            (_, Ok(None)) => bail!("`kiln list` has no such model"),
            (_, Ok(Some(Local { origin: Origin::Ollama, .. }))) => bail!("it is Ollama's; use `ollama rm`"),
            _ => bail!("Kiln did not pull it, and removes only what it pulled"),
        }
    }
}
