//! Models by name: those in the Hugging Face cache and in Ollama's store.
//!
//! A lookup compares the name with what the stores hold. It never makes a path of it, and never uses the network.

mod cache;
mod files;
mod local;
mod name;
mod offer;
mod ollama;
mod receipts;
mod settings;

use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::Result;

use cache::Cache;
pub use local::{Details, Local, Origin};
pub use name::Name;
use ollama::Ollama;
use receipts::Receipts;
pub use settings::Settings;

pub struct Store {
    cache: Cache,
    ollama: Ollama,
}

impl Store {
    /// `home` is the folder for Kiln's own state.
    pub fn from_environment(home: Option<PathBuf>) -> Self {
        Self::new(Settings::from_environment(), home)
    }

    pub fn new(settings: Settings, home: Option<PathBuf>) -> Self {
        let cache = Cache { folder: settings.cache, receipts: Receipts::new(home) };
        Self { cache, ollama: Ollama { folders: settings.ollama } }
    }

    /// Every whole model of a kind that Kiln loads, newest first.
    pub fn list(&self) -> Vec<Local> {
        let mut models = Vec::from_iter(self.cache.models().chain(self.ollama.models()));
        models.sort_by_key(|model| (Reverse(model.modified), model.name.clone()));
        models
    }

    /// The model that `name` means, whatever its case. It is an error if it could mean several, or one that is unusable.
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
}
