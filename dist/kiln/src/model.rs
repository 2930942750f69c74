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
    /// The context's size in tokens [default: what fits, up to 32768, or what the prompt calls for]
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
    /// Use only these GPUs, such as 1,0, by their numbers in `kiln doctor`
    #[arg(long, value_name = "N,...", value_delimiter = ',', help_heading = "Engine")]
    gpus: Vec<u32>,
    /// Take at most this much of each GPU's memory, such as 8G, or 8G,4G for two
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = size, help_heading = "Engine")]
    gpu_memory: Vec<u64>,
    /// Take at most this much host memory for the model [default: what is available]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Engine")]
    cpu_memory: Option<u64>,
}

impl Engine {
    pub fn options(&self) -> Options {
        Options {
            context: self.ctx.map(usize::from),
            threads: self.threads.map(usize::from),
            variant: self.variant.clone().filter(|id| !id.is_empty()),
            require_gpu: self.require_gpu,
            gpus: self.gpus.clone(),
            gpu_memory: self.gpu_memory.clone(),
            cpu_memory: self.cpu_memory,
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

/// A number and a binary unit, as cards are sold: 8G, 8GB and 8GiB are the same.
fn size(text: &str) -> Result<u64, &'static str> {
    let text = text.to_ascii_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.trim_end().strip_suffix("IB").or(unit.trim_end().strip_suffix('B')).unwrap_or(unit.trim_end());
    let power = ["K", "M", "G", "T"].iter().position(|known| *known == unit);
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
    let bytes = number.zip(power).map(|(number, power)| (number * 1024f64.powi(power as i32 + 1)) as u64);
    bytes.ok_or("a size is a number and a unit, such as 8G or 7500M")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_binary_units() {
        assert_eq!(["8G", "8gb", "8 GiB ", "8192M", "0.0078125T"].map(size), [Ok(8 << 30); 5]);
        assert!(["8", "G", "-1G", "8X", "8GG", "", "1e9"].map(size).iter().all(Result::is_err));
    }
}
