//! The settings that Hugging Face's and Ollama's own programs take from the environment.

use std::env;
use std::path::{self, PathBuf};

/// Where Ollama's Linux service keeps its models.
const OLLAMA_SERVICE: &str = "/usr/share/ollama/.ollama/models";

pub struct Settings {
    /// The Hugging Face cache.
    pub cache: PathBuf,
    /// Ollama's stores, which need not exist.
    pub ollama: Vec<PathBuf>,
}

impl Settings {
    pub fn from_environment() -> Self {
        let caches = folder("XDG_CACHE_HOME").unwrap_or_else(|| home().join(".cache"));
        let hugging_face = folder("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let cache = folder("HF_HUB_CACHE").or_else(|| folder("HUGGINGFACE_HUB_CACHE"));
        let usual_ollama = || vec![home().join(".ollama/models"), OLLAMA_SERVICE.into()];
        Self {
            cache: cache.unwrap_or_else(|| hugging_face.join("hub")),
            ollama: folder("OLLAMA_MODELS").map_or_else(usual_ollama, |folder| vec![folder]),
        }
    }
}

/// An empty variable counts as unset, and a leading `~` is the user's home.
fn folder(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable)?);
    path::absolute(path.strip_prefix("~").map_or(path.clone(), |rest| home().join(rest))).ok()
}

fn home() -> PathBuf {
    env::home_dir().unwrap_or_default()
}
