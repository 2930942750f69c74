//! The settings that come from the environment.

use std::env;
use std::ffi::OsString;
use std::path::{self, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::os;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Settings {
    /// `KILN_TIMEOUT`: how long a worker may go without a sign of life.
    pub timeout: Duration,
    /// `KILN_DRIVER`: the only driver library to try.
    pub driver: Option<PathBuf>,
    /// `KILN_WORKER_PREFIX`: a command, such as an emulator, that workers are started through.
    pub launcher: Vec<String>,
    /// `CUDA_VISIBLE_DEVICES`. The driver interprets it; the loader only quotes it, or sees that it hides every card.
    pub visible_devices: Option<String>,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let timeout = variable("KILN_TIMEOUT").map(|text| {
            let seconds = text.to_str().and_then(|text| text.trim().parse().ok()).filter(|&seconds| seconds > 0.0);
            (seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
                .with_context(|| format!("KILN_TIMEOUT must be a number of seconds above 0, not {text:?}"))
        });
        let launcher = variable("KILN_WORKER_PREFIX").unwrap_or_default();
        Ok(Self {
            timeout: timeout.transpose()?.unwrap_or(DEFAULT_TIMEOUT),
            driver: variable("KILN_DRIVER").map(path::absolute).transpose()?,
            launcher: launcher.to_string_lossy().split_whitespace().map(String::from).collect(),
            visible_devices: env::var_os("CUDA_VISIBLE_DEVICES").map(|value| value.to_string_lossy().into_owned()),
        })
    }

    /// Whether the user has hidden every GPU in one of the customary ways.
    pub fn gpus_hidden(&self) -> bool {
        self.visible_devices.as_deref().map(str::trim).is_some_and(|value| {
            value.starts_with('-') || ["", "none", "NoDevFiles"].iter().any(|word| value.eq_ignore_ascii_case(word))
        })
    }
}

/// The folder for Kiln's own state: `KILN_HOME`, or else `kiln` in the user's state folder.
pub fn home() -> Option<PathBuf> {
    variable("KILN_HOME").map(PathBuf::from).or_else(os::state_folder)
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}
