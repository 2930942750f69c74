//! Spreads a release over machines: the jobs, the folder that each leaves, and putting those together again.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use glob::Pattern;
use serde::{Deserialize, Serialize};

use crate::build::{Builder, Built, Module};
use crate::cache::{self, Blob, Product, key, read};
use crate::contents::{self, Contents};
use crate::plan::{Plan, Variant, list};
use crate::release::Program;
use crate::smoke::evidence::{Evidence, read_json};
use crate::smoke::{self, Smoked};
use crate::target::Target;
use crate::workshop::{Workshop, command, run};

/// Beside it lie the files that it names, each under its hash.
const INDEX: &str = "shard.json";

/// One machine's share of a release.
#[derive(Serialize)]
pub struct Job {
    name: String,
    target: Target,
    /// The options that select its variants.
    selection: String,
    /// Whether it builds the program too.
    program: bool,
}

#[derive(Serialize, Deserialize)]
struct Shard {
    source: String,
    target: Target,
    program: Option<Program>,
    variants: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    id: String,
    compiler: String,
    library: Blob,
    modules: Vec<Module>,
    seconds: f64,
    evidence: Evidence,
}

/// A job for the CPU variants, and one for every `size` CUDA variants. The first also builds the program.
pub fn jobs(plan: &Plan, size: usize) -> Vec<Job> {
    let (cuda, cpu): (Vec<_>, Vec<_>) = plan.variants.iter().partition(|variant| variant.cuda().is_some());
    let target = plan.target;
    let job = |(index, variants): (usize, &[&Variant])| {
        let only: String = variants.iter().map(|variant| format!(" --only {}", variant.id())).collect();
        let (name, selection) = (format!("{target}-{}", index + 1), format!("--target {target}{only}"));
        Job { name, target, selection, program: index == 0 }
    };
    cpu.chunks(usize::MAX).chain(cuda.chunks(size)).enumerate().map(job).collect()
}

/// Writes what has been smoked into `out`, with the program if asked.
pub fn write(builder: Builder, smoked: Vec<Smoked>, with_program: bool, out: &Path) -> Result<()> {
    let entry = |Smoked { built: Built { variant, compiler, library, modules, seconds }, evidence }| Entry {
        id: variant.id(),
        compiler,
        library,
        modules,
        seconds,
        evidence,
    };
    let shard = Shard {
        source: source(builder.workshop, builder.plan)?,
        target: builder.plan.target,
        program: with_program.then(|| contents::program(builder)).transpose()?,
        variants: smoked.into_iter().map(entry).collect(),
    };
    for blob in shard.files() {
        builder.workshop.cache.export(blob, &out.join(&blob.sha256))?;
    }
    cache::write(&out.join(INDEX), &serde_json::to_vec(&shard)?)
}

/// What the shards under `folder` hold of `plan`, which must be all of it.
pub fn merge<'a>(workshop: &Workshop, plan: &'a Plan, folder: &Path) -> Result<Contents<'a>> {
    let (target, source) = (plan.target, source(workshop, plan)?);
    let (mut program, mut entries) = (None, Vec::<Entry>::new());
    for index in files_named(INDEX, folder)? {
        let shard: Shard = read_json(&index)?;
        if shard.target != target {
            continue;
        }
        ensure!(shard.source == source, "{} is of another commit or variants.toml: run its job again", index.display());
        for blob in shard.files() {
            let file = index.with_file_name(&blob.sha256);
            ensure!(workshop.cache.store(&read(&file)?)? == *blob, "{} is damaged: fetch it again", file.display());
        }
        program = program.or(shard.program);
        entries.extend(shard.variants);
    }

    let ids = plan.variants.iter().map(Variant::id);
    let missing = ids.filter(|id| entries.iter().all(|entry| entry.id != *id));
    let missing: Vec<_> = missing.chain(program.is_none().then(|| target.program().into())).collect();
    let Some(program) = program.filter(|_| missing.is_empty()) else {
        bail!("a shard is missing: none in {} holds {} for {target}", folder.display(), list(missing));
    };
    let mut smoked = |variant: &Variant| {
        let mut found = entries.extract_if(.., |entry| entry.id == variant.id());
        let entry = found.next().expect("none is missing");
        ensure!(found.all(|other| other.library == entry.library), "two shards hold different builds of it");
        entry.into_smoked(variant)
    };
    let variants =
        plan.variants.iter().map(|variant| smoked(variant).with_context(|| format!("{target} {}", variant.id())));
    Ok(Contents { plan, program, variants: variants.collect::<Result<_>>()? })
}

/// Every file of that name under `folder`, at any depth.
pub fn files_named(name: &str, folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(glob::glob(&format!("{}/**/{name}", Pattern::escape(&folder.to_string_lossy())))?.collect::<Result<_, _>>()?)
}

/// Stands for what a shard was built from: the commit, where there is one, and the matrix.
fn source(workshop: &Workshop, plan: &Plan) -> Result<String> {
    let commit = run(&mut command!(&workshop.root, "git rev-parse HEAD")).ok();
    Ok(key((&workshop.version, commit, &plan.matrix.text)))
}

impl Shard {
    fn files(&self) -> impl Iterator<Item = &Blob> {
        self.program.iter().flat_map(Program::blobs).chain(self.variants.iter().map(|entry| &entry.library))
    }
}

impl Entry {
    fn into_smoked(self, planned: &Variant) -> Result<Smoked> {
        let Self { compiler, library, modules, seconds, evidence, .. } = self;
        let (smoked, held) = (&evidence.sha256, &library.sha256);
        ensure!(smoked == held, "its shard has evidence for another hash ({smoked}, not {held})");
        if let Some(planned) = planned.cuda().map(|cuda| cuda.toolkit.version.to_string()) {
            ensure!(compiler == planned, "its shard used nvcc {compiler}, where {planned} is planned");
        }
        let variant = smoke::demoted(planned, &evidence);
        Ok(Smoked { built: Built { variant, compiler, library, modules, seconds }, evidence })
    }
}
