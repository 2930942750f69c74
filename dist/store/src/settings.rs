//! The settings that Hugging Face's and Ollama's own programs take from the environment.

use std::env;
use std::path::{self, PathBuf};
use std::time::Duration;

use crate::files;

/// Where Ollama's Linux service keeps its models.
const OLLAMA_SERVICE: &str = "/usr/share/ollama/.ollama/models";

pub struct Settings {
    /// The Hugging Face cache.
    pub cache: PathBuf,
    /// Whether the cache may have symbolic links.
    pub links: bool,
    /// Ollama's stores, which need not exist.
    pub ollama: Vec<PathBuf>,
    pub network: Network,
}

#[derive(Default)]
pub struct Network {
    pub offline: bool,
    /// The hub's address, with no slash at its end.
    pub endpoint: String,
    pub token: Option<String>,
    /// How long a server may be silent.
    pub timeout: Duration,
    pub http_proxy: Option<String>,
    pub https_proxy: Option<String>,
    /// Hosts, separated by commas, that are reached directly, as are all below them.
    pub no_proxy: String,
}

impl Settings {
    pub fn from_environment() -> Self {
        let caches = folder(&["XDG_CACHE_HOME"]).unwrap_or_else(|| home().join(".cache"));
        let hugging_face = folder(&["HF_HOME"]).unwrap_or_else(|| caches.join("huggingface"));
        let saved_token = || {
            let file = files::read_small(&folder(&["HF_TOKEN_PATH"]).unwrap_or_else(|| hugging_face.join("token")));
            cleaned(&String::from_utf8_lossy(&file.ok()?))
        };
        let token = || text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(saved_token);
        let seconds = text(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|text| text.parse::<u32>().ok());
        let network = Network {
            offline: flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            endpoint: text(&["HF_ENDPOINT"])
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .into(),
            token: if flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) { None } else { token() },
            timeout: Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(10).into()),
            http_proxy: text(&["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"]),
            https_proxy: text(&["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]),
            no_proxy: text(&["no_proxy", "NO_PROXY"]).unwrap_or_default(),
        };
        let usual_ollama = || vec![home().join(".ollama/models"), OLLAMA_SERVICE.into()];
        Self {
            cache: folder(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| hugging_face.join("hub")),
            links: !flag(&["HF_HUB_DISABLE_SYMLINKS"]),
            ollama: folder(&["OLLAMA_MODELS"]).map_or_else(usual_ollama, |folder| vec![folder]),
            network,
        }
    }
}

/// The first of the variables that is set and not empty.
fn text(variables: &[&str]) -> Option<String> {
    variables.iter().find_map(|variable| cleaned(&env::var(variable).ok()?))
}

/// Without what an editor puts around a line.
fn cleaned(text: &str) -> Option<String> {
    Some(text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|text| !text.is_empty())
}

fn flag(variables: &[&str]) -> bool {
    text(variables).is_some_and(|text| ["1", "on", "yes", "true"].contains(&text.to_lowercase().as_str()))
}

/// A leading `~` is the user's home.
fn folder(variables: &[&str]) -> Option<PathBuf> {
    let path = PathBuf::from(variables.iter().filter_map(env::var_os).find(|value| !value.is_empty())?);
    path::absolute(path.strip_prefix("~").map_or(path.clone(), |rest| home().join(rest))).ok()
}

fn home() -> PathBuf {
    env::home_dir().unwrap_or_default()
}
