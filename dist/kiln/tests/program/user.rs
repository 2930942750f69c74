//! Someone with an install, a home folder and a hub.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::hub::{FOLDER, Hub};
use crate::install::{Install, MODEL, Outcome};

pub const CACHE: &str = ".cache/huggingface/hub";

pub struct User {
    pub install: Install,
    pub hub: Hub,
    /// Of the install's model, which the hub has under each name that was asked for.
    pub model: Vec<u8>,
    pub settings: BTreeMap<&'static str, String>,
}

impl User {
    /// Each file differs from the model by some bytes after its end.
    pub fn new(files: &[&str]) -> Self {
        let install = Install::new();
        let model = fs::read(install.path(MODEL)).unwrap();
        let hub = Hub::new(files.iter().map(|&name| (name, [&model, name.as_bytes()].concat())));
        let [home, ollama] = ["", "ollama"].map(|name| install.path(name).display().to_string());
        let settings = [("HOME", home), ("OLLAMA_MODELS", ollama), ("HF_ENDPOINT", hub.address.clone())].into();
        Self { install, hub, model, settings }
    }

    pub fn set(&mut self, variable: &'static str, value: impl ToString) {
        self.settings.insert(variable, value.to_string());
    }

    pub fn kiln(&self, line: &str) -> Command {
        let mut command = self.install.kiln(&Vec::from_iter(line.split(' ')));
        command.envs(&self.settings);
        command
    }

    #[track_caller]
    pub fn succeeds(&self, line: &str) -> Outcome {
        let outcome = Outcome::of(&mut self.kiln(line));
        assert_eq!(outcome.status, 0, "{line}: {outcome:?}");
        outcome
    }

    #[track_caller]
    pub fn fails(&self, line: &str, cause: &str) {
        let outcome = Outcome::of(&mut self.kiln(line));
        let last = outcome.stderr.lines().last().unwrap_or_default();
        assert!(
            outcome.status == 1 && last.starts_with("kiln: error: ") && last.contains(cause),
            "{line}: {outcome:?}"
        );
    }

    /// `NAME FROM` for each model, in order.
    pub fn listed(&self) -> Vec<String> {
        let models: Vec<serde_json::Value> = serde_json::from_str(&self.succeeds("list --json").stdout).unwrap();
        let mut lines =
            Vec::from_iter(models.iter().map(|model| format!("{} {}", model["name"], model["from"]).replace('"', "")));
        lines.sort();
        lines
    }

    /// A path in the repository's folder in the default cache.
    pub fn cached(&self, name: &str) -> PathBuf {
        self.install.path(CACHE).join(FOLDER).join(name)
    }

    /// The first byte that each download since the last call asked for.
    pub fn downloads(&self) -> Vec<usize> {
        let start = |head: String| {
            head.split_once("range: bytes=").map_or(0, |(_, rest)| rest.split('-').next().unwrap().parse().unwrap())
        };
        self.hub.state().downloads.drain(..).map(start).collect()
    }
}

/// Every file below a folder, with its contents.
pub fn tree(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let below =
        |path: PathBuf| if path.is_dir() { tree(&path) } else { [(path.clone(), fs::read(path).unwrap())].into() };
    fs::read_dir(folder).into_iter().flatten().flat_map(|entry| below(entry.unwrap().path())).collect()
}
