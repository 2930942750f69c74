//! Decides what to build. A plan is plain data, and every mistake in the matrix is found while making it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use glob::Pattern;
use serde_json::json;

use crate::cicc::Levels;
use crate::matrix::Matrix;
use crate::target::{Architecture, CpuLevel, Target};
use crate::toolkit::Toolkit;
use crate::workshop::Workshop;

/// Which variants to work on.
#[derive(clap::Args, Default)]
pub struct Selection {
    /// Only the variants whose id matches, such as 'cpu/*' or '*/sm_90'
    #[arg(long, value_name = "GLOB")]
    only: Vec<Pattern>,
    /// The platform to build for; may be repeated [default: the host]
    #[arg(long)]
    target: Vec<Target>,
    /// Another compiler for a family: a pinned version, or an installed toolkit's folder
    #[arg(long, value_name = "cuda_vN=VERSION|FOLDER", value_parser = assignment)]
    toolkit: Vec<(String, String)>,
    /// The list of variants [default: variants.toml]
    #[arg(long, value_name = "FILE")]
    matrix: Option<PathBuf>,
    /// The CUDA sources [default: kernels/cuda]
    #[arg(long, value_name = "DIR")]
    kernels: Option<PathBuf>,
}

fn assignment(text: &str) -> Result<(String, String)> {
    let (family, toolkit) = text.split_once('=').context("write it as in cuda_v13=13.2.51")?;
    Ok((family.into(), toolkit.into()))
}

pub struct Plan {
    pub matrix: Matrix,
    pub target: Target,
    pub kernels: PathBuf,
    /// Each module's source, relative to `kernels`.
    pub modules: BTreeMap<String, PathBuf>,
    /// Receives a folder for each variant.
    pub output: PathBuf,
    /// The selected variants.
    pub variants: Vec<Variant>,
    /// Every CUDA variant of the matrix, selected or not.
    pub all_cuda: Vec<Cuda>,
}

#[derive(Clone)]
pub enum Variant {
    Cpu(CpuLevel),
    Cuda(Cuda),
}

#[derive(Clone)]
pub struct Cuda {
    pub toolkit: Toolkit,
    pub architecture: Architecture,
    pub cicc: Levels,
}

impl Variant {
    pub fn id(&self) -> String {
        match self {
            Self::Cpu(level) => format!("cpu/{level}"),
            Self::Cuda(cuda) => cuda.id(),
        }
    }

    pub fn cpu(&self) -> Option<CpuLevel> {
        if let Self::Cpu(level) = self { Some(*level) } else { None }
    }

    pub fn cuda(&self) -> Option<&Cuda> {
        if let Self::Cuda(cuda) = self { Some(cuda) } else { None }
    }
}

impl Cuda {
    pub fn id(&self) -> String {
        format!("cuda_v{}/{}", self.toolkit.version.major, self.architecture)
    }
}

impl Plan {
    /// A plan for each target that is selected.
    pub fn all(workshop: &Workshop, selection: &Selection) -> Result<Vec<Self>> {
        let mut targets = BTreeSet::from_iter(selection.target.iter().copied());
        targets.extend(targets.is_empty().then(Target::host).transpose()?);
        let mut plans: Vec<_> =
            targets.into_iter().map(|target| Self::whole(workshop, selection, target)).collect::<Result<_>>()?;
        let ids: Vec<_> = plans.iter().flat_map(|plan| &plan.variants).map(Variant::id).collect();
        if let Some(pattern) = selection.only.iter().find(|pattern| !ids.iter().any(|id| pattern.matches(id))) {
            bail!("--only '{pattern}' matches none of the variants: {}", list(BTreeSet::from_iter(ids)));
        }
        for Self { variants, modules, kernels, target, .. } in &mut plans {
            variants
                .retain(|variant| selection.only.is_empty() || selection.only.iter().any(|p| p.matches(&variant.id())));
            ensure!(!variants.is_empty(), "--only leaves no variant for {target}");
            let needs_kernels = variants.iter().any(|variant| variant.cuda().is_some());
            ensure!(!needs_kernels || !modules.is_empty(), "{} holds no .cu file", kernels.display());
        }
        Ok(plans)
    }

    /// Every variant of the matrix for one target.
    fn whole(workshop: &Workshop, selection: &Selection, target: Target) -> Result<Self> {
        let matrix = Matrix::read(&selection.matrix.clone().unwrap_or(workshop.root.join("variants.toml")))?;
        let kernels = std::path::absolute(selection.kernels.clone().unwrap_or(workshop.root.join("kernels/cuda")))?;
        let modules = modules(&kernels)?;
        let all_cuda = cuda_variants(workshop, &matrix, target, &selection.toolkit, &modules)?;
        check_overrides(&matrix, &all_cuda, &modules)?;
        let levels = BTreeSet::from_iter(matrix.cpu.levels.iter().copied().filter(|level| level.belongs_to(target)));
        let variants: Vec<_> =
            levels.into_iter().map(Variant::Cpu).chain(all_cuda.iter().cloned().map(Variant::Cuda)).collect();
        ensure!(!variants.is_empty(), "{} lists no variant for {target}", matrix.path.display());
        // A build of other sources, such as a drill's, must not be mistaken for the real one.
        let folder = if selection.kernels.is_some() { "trial-variants" } else { "variants" };
        let output = workshop.output.join(folder).join(target.to_string());
        Ok(Self { matrix, target, kernels, modules, output, variants, all_cuda })
    }

    pub fn json(&self) -> impl Iterator<Item = serde_json::Value> {
        self.variants.iter().map(|variant| {
            let (compiler, cicc) = variant.cuda().map(|cuda| (&cuda.toolkit.version, &cuda.cicc)).unzip();
            json!({"id": variant.id(), "target": self.target, "compiler": compiler, "cicc": cicc})
        })
    }

    pub fn table(&self) -> String {
        let row = |variant: &Variant| {
            let how = match variant {
                Variant::Cpu(level) => format!("rustc, target-cpu={}", level.target_cpu()),
                Variant::Cuda(cuda) => format!("nvcc {}, cicc {}", cuda.toolkit.version, summary(&cuda.cicc)),
            };
            format!("{:<17} {:<14}  {how}\n", variant.id(), self.target)
        };
        self.variants.iter().map(row).collect()
    }
}

/// The highest level, and the modules below it: `O3, iq3_s O1`.
pub fn summary(levels: &Levels) -> String {
    let highest = levels.values().max();
    let lower = levels.iter().filter(|(_, level)| Some(*level) != highest);
    list(highest.map(ToString::to_string).into_iter().chain(lower.map(|(module, level)| format!("{module} {level}"))))
}

pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Every `.cu` file under `folder`, by its stem.
fn modules(folder: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let mut modules = BTreeMap::new();
    for path in glob::glob(&format!("{}/**/[!.]*.cu", Pattern::escape(&folder.to_string_lossy())))? {
        let source = path?.strip_prefix(folder)?.to_owned();
        let name = source.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let is_identifier = name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
        ensure!(is_identifier, "{} names a module: use a letter, then letters, digits and `_`", source.display());
        if let Some(twin) = modules.insert(name, source.clone()) {
            bail!("{} and {} would be the same module: rename one", twin.display(), source.display());
        }
    }
    Ok(modules)
}

/// An override that names something unknown would silently never apply.
fn check_overrides(matrix: &Matrix, variants: &[Cuda], modules: &BTreeMap<String, PathBuf>) -> Result<()> {
    let rules = || matrix.cicc.overrides.iter();
    let mut named = rules().flat_map(|rule| rule.modules.iter().flatten());
    if let Some(unknown) = named.find(|name| !modules.contains_key(name.get_ref())) {
        return Err(matrix.mistake(unknown, format!("no module is `{unknown}`: use {}", list(modules.keys()))));
    }
    let pinned = matrix.pins.values().flat_map(|pin| &pin.targets);
    let known: BTreeSet<_> = pinned.chain(variants.iter().flat_map(|cuda| &cuda.toolkit.architectures)).collect();
    for range in rules().flat_map(|rule| rule.architectures.iter().flatten()) {
        let first = range.get_ref().0.start();
        if !known.is_empty() && !known.contains(first) {
            return Err(matrix.mistake(range, format!("no toolkit can target {first}: use one of {}", list(&known))));
        }
    }
    Ok(())
}

fn cuda_variants(
    workshop: &Workshop,
    matrix: &Matrix,
    target: Target,
    replacements: &[(String, String)],
    modules: &BTreeMap<String, PathBuf>,
) -> Result<Vec<Cuda>> {
    if let Some((unknown, _)) = replacements.iter().find(|(name, _)| !matrix.cuda.contains_key(name.as_str())) {
        bail!("--toolkit names {unknown}, but the families are {}", list(matrix.cuda.keys()));
    }
    let mut variants = Vec::new();
    for (name, family) in &matrix.cuda {
        let toolkit = match replacements.iter().rfind(|(replaced, _)| replaced == name.get_ref()) {
            Some((_, replacement)) => Toolkit::named(workshop, matrix, replacement)?,
            None => Toolkit::named(workshop, matrix, family.toolkit.get_ref())
                .map_err(|error| matrix.mistake(&family.toolkit, format!("{error:#}")))?,
        };
        let version = &toolkit.version;
        // The loader reads from a variant's name which drivers can run it.
        if *name.get_ref() != format!("cuda_v{}", version.major) {
            return Err(matrix.mistake(name, format!("nvcc {version} compiles cuda_v{}, not {name}", version.major)));
        }
        for listed in BTreeSet::from_iter(family.architectures(target)) {
            let architecture = *listed.get_ref();
            if !toolkit.architectures.contains(&architecture) {
                let fix = format!("remove it, or use one of {}", list(&toolkit.architectures));
                return Err(matrix.mistake(listed, format!("nvcc {version} cannot target {architecture}: {fix}")));
            }
            crate::audit::limits(architecture).map_err(|error| matrix.mistake(listed, error))?;
            let level = |module: &String| (module.clone(), matrix.cicc.level(version, architecture, module));
            variants.push(Cuda { toolkit: toolkit.clone(), architecture, cicc: modules.keys().map(level).collect() });
        }
    }
    Ok(variants)
}
