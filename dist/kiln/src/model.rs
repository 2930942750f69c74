//! The arguments that name a model and say how to load it.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kiln_gguf::Gguf;
use kiln_loader::{Install, Loader, Options};
use kiln_model::Plan;
use kiln_store::{Local, Store};
use kiln_text::Tokenizer;

use crate::{console, pull};

pub const HELP: &str = "A path, a Hugging Face repository as owner/repo[:TYPE], or a model that `kiln list` shows";

#[derive(clap::Args)]
pub struct Model {
    #[arg(value_name = "MODEL", help = HELP)]
    pub name: PathBuf,
    #[command(flatten)]
    pub engine: Engine,
}

#[derive(clap::Args)]
pub struct Engine {
    /// The context's size in tokens [default: 8192, or what the model and the prompt call for]
    #[arg(long, value_name = "N", help_heading = "Engine")]
    ctx: Option<NonZeroUsize>,
    /// CPU threads [default: the cores that Kiln may use]
    #[arg(long, value_name = "N", help_heading = "Engine")]
    threads: Option<NonZeroUsize>,
    /// Use this variant, such as cuda_v12/sm_86 or cpu/x86-64-v3
    #[arg(long, value_name = "ID", env = "KILN_VARIANT", help_heading = "Engine")]
    variant: Option<String>,
    /// Fail rather than fall back to the CPU
    #[arg(long, help_heading = "Engine")]
    require_gpu: bool,
}

impl Engine {
    pub fn options(&self) -> Options {
        Options {
            context: self.ctx.map(usize::from),
            threads: self.threads.map(usize::from),
            variant: self.variant.clone().filter(|id| !id.is_empty()),
            require_gpu: self.require_gpu,
            ..Options::default()
        }
    }
}

impl Model {
    /// The most tokens that the context can come to hold.
    pub fn longest_context(&self, gguf: &Gguf) -> Result<usize> {
        let trained = || Ok(Plan::read(gguf).with_context(|| cannot_load(&self.name))?.trained_context as usize);
        self.engine.ctx.map_or_else(trained, |context| Ok(context.get()))
    }
}

pub fn store() -> Store {
    Store::from_environment(kiln_loader::home())
}

/// The model that the user means: a path, or else a model of the stores, or else one to pull.
pub fn locate(name: &Path) -> Result<Local> {
    if is_path(name) {
        return Local::at(name);
    }
    store().find(&name.to_string_lossy()).with_context(|| cannot_load(name))?.map_or_else(|| pull::pull(name), Ok)
}

/// What to open for the model that [`locate`] gives.
pub fn path(name: &Path) -> Result<PathBuf> {
    Ok(if is_path(name) { name.into() } else { locate(name)?.path })
}

/// A mistyped `models/llama.gguf` is not worth asking a hub about, though it has the shape of a repository's name.
pub fn is_path(name: &Path) -> bool {
    let names_file = name.extension().is_some_and(|ending| ending == "gguf" || ending == "safetensors");
    let text = name.to_string_lossy();
    let names_hub = text.contains(':') || text.starts_with("hf.co/");
    name.exists() || name.is_absolute() || text.starts_with('.') || (names_file && !names_hub)
}

/// Starts the driver, without waiting for it.
pub fn loader(options: Options) -> Result<Loader> {
    Loader::start(&Install::of_this_program()?, options, console::note)
}

pub fn tokenizer(path: &Path, gguf: &Gguf) -> Result<Tokenizer> {
    Tokenizer::new(gguf).with_context(|| cannot_load(path))
}

fn cannot_load(path: &Path) -> String {
    format!("cannot load {}", path.display())
}
