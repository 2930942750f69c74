//! `kiln pull`, and how a download looks on stderr.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use kiln_store::{Local, Origin, Progress, size};

use crate::{console, model};

const BAR: &str = "{msg} {wide_bar} {decimal_bytes:>9} of {decimal_total_bytes} {decimal_bytes_per_sec:>11} {eta:>3}";
/// A smaller file is done before a bar could be read.
const LEAST_SHOWN_BYTES: u64 = 1 << 20;
const LINE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Pull {
    /// A Hugging Face repository, as owner/repo or owner/repo:Q4_K_M
    model: PathBuf,
}

impl Pull {
    pub fn run(self) -> Result<()> {
        let model = if model::is_path(&self.model) { Local::at(&self.model)? } else { pull(&self.model)? };
        let state = match model.origin {
            Origin::Kiln | Origin::HuggingFace => "is ready",
            Origin::Ollama => "is read from Ollama's store, so there is nothing to pull",
            Origin::Path => "is on this machine, so there is nothing to pull",
        };
        console::note(format_args!("{} ({}) {state}", model.name, size(model.bytes)));
        console::print(&format!("{}\n", model.path.display()))
    }
}

pub fn pull(name: &Path) -> Result<Local> {
    // Past a limit on the size of files, a write should fail as on a full disk, and not end the program.
    #[cfg(unix)]
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, std::sync::Arc::default())?;
    let mut display = Display { bar: ProgressBar::hidden(), last_line: Instant::now() };
    let pulled = model::store().pull(&name.to_string_lossy(), &mut display);
    pulled.with_context(|| format!("cannot get {}", name.display()))
}

/// A bar on a terminal, and elsewhere a line every few seconds.
struct Display {
    bar: ProgressBar,
    last_line: Instant,
}

impl Progress for Display {
    fn start(&mut self, doing: &str, file: &str, done: u64, total: u64) {
        self.bar = ProgressBar::hidden();
        if total >= LEAST_SHOWN_BYTES {
            let style = ProgressStyle::with_template(BAR).expect("the template is valid");
            self.bar =
                ProgressBar::new(total).with_style(style).with_position(done).with_message(format!("{doing} {file}"));
            self.bar.reset_eta();
            self.line();
        }
    }

    fn advance(&mut self, done: u64) {
        self.bar.set_position(done);
        if self.last_line.elapsed() >= LINE_INTERVAL || self.bar.length() == Some(done) {
            self.line();
        }
    }

    fn note(&mut self, text: &str) {
        self.bar.suspend(|| console::note(text));
    }
}

impl Display {
    fn line(&mut self) {
        if let Some(total) = self.bar.length().filter(|_| !io::stderr().is_terminal()) {
            let percent = (100.0 * self.bar.position() as f64 / total as f64).floor();
            console::note(format_args!("{}: {percent}% of {}", self.bar.message(), size(total)));
        }
        self.last_line = Instant::now();
    }
}
