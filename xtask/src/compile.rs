//! Compiles one CUDA file: source to annotated PTX with nvcc, and that, stripped, to a cubin with ptxas.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::cache::{Blob, Product, key, read, sha256};
use crate::cicc::Level;
use crate::ptx;
use crate::toolkit::Toolkit;
use crate::workshop::{Workshop, run};

/// One file, and how to compile it. The toolkit must have been provided.
pub struct Unit<'a> {
    pub toolkit: &'a Toolkit,
    /// Where nvcc runs, and looks for headers.
    pub folder: &'a Path,
    /// Relative to `folder`, so that copies of the sources share their cubins.
    pub source: &'a Path,
    /// Such as `sm_90a`.
    pub target: &'a str,
    pub level: Level,
    pub flags: &'a [String],
    /// Whether warnings are errors.
    pub strict: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Compiled {
    pub cubin: Blob,
    /// With line information.
    pub ptx: Blob,
    /// By kernel.
    pub resources: BTreeMap<String, Resources>,
    pub seconds: f64,
    /// Whether it was compiled just now.
    #[serde(skip)]
    pub is_new: bool,
}

impl Product for Compiled {
    fn blobs(&self) -> Vec<&Blob> {
        vec![&self.cubin, &self.ptx]
    }
}

/// What ptxas says that a kernel uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub registers: u32,
    pub static_shared_bytes: u32,
    pub spill_bytes: u32,
}

#[derive(Serialize, Deserialize)]
struct Assembled(Blob, BTreeMap<String, Resources>);

impl Product for Assembled {
    fn blobs(&self) -> Vec<&Blob> {
        vec![&self.0]
    }
}

/// Compiles `unit` unless the cache has it, and files its PTX for the simulator.
///
/// The cache is asked twice: which files this source read when it was last compiled, then for the cubin of
/// those files as they are now. A source cannot come to read other files unless one of these changes.
pub fn compile(workshop: &Workshop, unit: &Unit) -> Result<Compiled> {
    let cache = &workshop.cache;
    let source = sha256(&read(&unit.folder.join(unit.source))?);
    let recipe = key((&unit.toolkit.identity, &workshop.cpp.version, unit.arguments(), unit.source, source));
    let content = |inputs: &[PathBuf]| -> Result<String> {
        let hashes = inputs.iter().map(|input| Ok((input, sha256(&read(&unit.folder.join(input))?))));
        Ok(key((&recipe, hashes.collect::<Result<Vec<_>>>()?)))
    };

    let cached = cache.recall::<Vec<PathBuf>>(&recipe).and_then(|inputs| cache.recall(&content(&inputs).ok()?));
    let compiled = match cached {
        Some(compiled) => compiled,
        None => {
            let (start, clock) = (SystemTime::now(), Instant::now());
            let (ptx, inputs) = unit.translate(workshop)?;
            let mut compiled = assemble(workshop, unit.toolkit, &ptx, unit.target, unit.strict)?;
            compiled.seconds = clock.elapsed().as_secs_f64();
            let content = content(&inputs)?;
            // A file that was saved meanwhile may not be what nvcc read.
            let modified = |input: &PathBuf| fs::metadata(unit.folder.join(input))?.modified();
            if !inputs.iter().flat_map(modified).any(|time| (start..SystemTime::now()).contains(&time)) {
                cache.remember(&content, &compiled)?;
                cache.remember(&recipe, &inputs)?;
            }
            compiled
        }
    };
    cache.keep_ptx(&compiled.cubin, &compiled.ptx)?;
    Ok(compiled)
}

/// Assembles annotated PTX. An edit that only moves lines does not run ptxas again.
pub fn assemble(workshop: &Workshop, toolkit: &Toolkit, ptx: &str, target: &str, strict: bool) -> Result<Compiled> {
    let cache = &workshop.cache;
    let code = ptx::strip(ptx);
    let mut arguments = vec!["--verbose", "--gpu-name", target, "module.ptx", "--output-file", "module.cubin"];
    arguments.extend(strict.then_some("--warning-as-error"));
    let Assembled(cubin, resources) =
        cache.step(&key((&toolkit.identity, &arguments, sha256(code.as_bytes()))), || {
            let scratch = cache.scratch()?;
            fs::write(scratch.path().join("module.ptx"), &code)?;
            let log = run(toolkit.tool("ptxas").args(&arguments).current_dir(&scratch)).map_err(without_statistics)?;
            Ok(Assembled(cache.store(&read(&scratch.path().join("module.cubin"))?)?, resources(&log)))
        })?;
    Ok(Compiled { cubin, ptx: cache.store(ptx.as_bytes())?, resources, seconds: 0.0, is_new: true })
}

impl Unit<'_> {
    fn arguments(&self) -> Vec<String> {
        let (target, level) = (self.target, self.level);
        let strictness = if self.strict { " -Werror all-warnings" } else { "" };
        let fixed =
            format!("-ptx -lineinfo -I . -Wno-deprecated-gpu-targets -arch {target} -Xcicc -{level}{strictness}");
        fixed.split(' ').map(String::from).chain(self.flags.iter().cloned()).collect()
    }

    /// The annotated PTX, and the files that went into it.
    fn translate(&self, workshop: &Workshop) -> Result<(String, Vec<PathBuf>)> {
        let scratch = workshop.cache.scratch()?;
        let output = scratch.path().join("module.ptx");
        let mut nvcc = self.toolkit.nvcc(workshop);
        nvcc.args(self.arguments()).arg(self.source).arg("-o").arg(&output).current_dir(self.folder);
        // nvcc's own dependency list costs a second pass, which is the host's and misses device-only headers.
        run(nvcc.arg("--keep").arg("--keep-dir").arg(scratch.path()).env("TMPDIR", scratch.path()))?;

        let name = self.source.file_name().context("the source is no file")?;
        let preprocessed = read(&scratch.path().join(name).with_extension("cpp1.ii"))?;
        let inputs = inputs(&String::from_utf8_lossy(&preprocessed), &self.toolkit.root);
        Ok((ptx::relocate(&fs::read_to_string(output)?, &self.folder.canonicalize()?), inputs))
    }
}

/// The files that the preprocessor's line markers enter, but for the system's and the toolkit's.
fn inputs(preprocessed: &str, toolkit: &Path) -> Vec<PathBuf> {
    let mut markers =
        preprocessed.lines().filter_map(|line| line.strip_prefix("# ")?.split_once('"')?.1.rsplit_once('"'));
    let source = markers.next().map(|(path, _)| path);
    let headers = markers.filter(|(_, flags)| *flags == " 1").map(|(path, _)| path);
    let is_ours = |path: &&str| !path.starts_with('<') && !Path::new(path).starts_with(toolkit);
    let paths: BTreeSet<_> = source.into_iter().chain(headers).filter(is_ours).map(PathBuf::from).collect();
    paths.into_iter().collect()
}

/// Reads the statistics of `ptxas --verbose`. A kernel's own come first after its name.
fn resources(log: &str) -> BTreeMap<String, Resources> {
    let kernels = log.split("Compiling entry function '").skip(1).filter_map(|entry| entry.split_once('\''));
    let read = |(name, text): (&str, &str)| {
        let figure = |unit| text.split_once(unit).and_then(|(before, _)| before.rsplit(' ').next()?.parse().ok());
        let [registers, static_shared_bytes, spill_bytes] =
            [" registers", " bytes smem", " bytes spill stores"].map(|unit| figure(unit).unwrap_or(0));
        (name.to_owned(), Resources { registers, static_shared_bytes, spill_bytes })
    };
    kernels.map(read).collect()
}

fn without_statistics(error: anyhow::Error) -> anyhow::Error {
    let text = format!("{error:#}");
    let is_complaint = |line: &&str| !line.starts_with("ptxas info") && !line.contains("bytes stack frame");
    anyhow::Error::msg(text.lines().filter(is_complaint).collect::<Vec<_>>().join("\n"))
}

#[cfg(test)]
mod tests;
