//! What every step works with: the checkout, the cache, the job pool and the host's compilers.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cargo_metadata::MetadataCommand;

use crate::cache::Cache;
use crate::cargo::Artifacts;
use crate::jobs::Jobs;
use crate::target::Target;

pub struct Workshop {
    pub root: PathBuf,
    /// Cargo's target folder.
    pub output: PathBuf,
    /// Of the product.
    pub version: String,
    pub cache: Cache,
    pub jobs: Jobs,
    pub c: Compiler,
    /// Preprocesses for nvcc.
    pub cpp: Compiler,
    pub artifacts: Artifacts,
}

impl Workshop {
    pub fn open() -> Result<Self> {
        let workspace = MetadataCommand::new().no_deps().exec().context("run this inside Kiln's checkout")?;
        let builder = workspace.packages.iter().find(|package| package.name == env!("CARGO_PKG_NAME"));
        let host = Target::host()?;
        Ok(Self {
            version: builder.context("run this inside Kiln's checkout")?.version.to_string(),
            root: workspace.workspace_root.into(),
            output: workspace.target_directory.into(),
            cache: Cache::of_user()?,
            jobs: Jobs::fitting_this_process()?,
            c: Compiler::find(host, false).context("no C compiler works: install gcc, or name one in CC")?,
            cpp: Compiler::find(host, true).context("no C++ compiler works: install g++, or name one in CXX")?,
            artifacts: Artifacts::default(),
        })
    }

    /// Waits until no other build writes to this checkout's target folder, and keeps it so while the file lives.
    pub fn claim_output(&self) -> Result<File> {
        fs::create_dir_all(&self.output)?;
        let lock = File::create(self.output.join("xtask.lock"))?;
        if lock.try_lock().is_err() {
            eprintln!("waiting for another build in {}", self.output.display());
            lock.lock()?;
        }
        Ok(lock)
    }
}

pub struct Compiler {
    pub path: PathBuf,
    /// The first line of its `--version`.
    pub version: String,
}

impl Compiler {
    pub fn find(target: Target, cpp: bool) -> Result<Self> {
        let mut build = cc::Build::new();
        build
            .cpp(cpp)
            .host(Target::host()?.triple())
            .target(target.triple())
            .opt_level(2)
            .debug(false)
            .cargo_metadata(false)
            .cargo_warnings(false);
        let path = build.try_get_compiler()?.path().to_owned();
        let version = run(Command::new(&path).arg("--version"))?.lines().next().unwrap_or_default().to_owned();
        Ok(Self { path, version })
    }
}

/// Runs a tool to its end and returns all that it printed, which is the error if it fails.
pub fn run(command: &mut Command) -> Result<String> {
    let tool = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {tool}"))?;
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let name = tool.rsplit('/').next().unwrap_or_default();
    ensure!(output.status.success(), "{name} failed ({})\n{}", output.status, printed.trim_end());
    Ok(printed)
}

/// `cmd!` of xshell, as a command of the standard library's that starts in `folder`.
macro_rules! command {
    ($folder:expr, $line:literal) => {{
        let shell = xshell::Shell::new()?;
        shell.change_dir($folder);
        std::process::Command::from(xshell::cmd!(shell, $line))
    }};
}
pub(crate) use command;
