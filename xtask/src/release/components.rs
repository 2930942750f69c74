//! Other people's work in a target's package: the crates that cargo links, and what dist/third-party.toml lists.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cargo_metadata::{DependencyKind, Metadata, MetadataCommand, Package, PackageId, TargetKind};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::build::Built;
use crate::target::Target;
use crate::workshop::Workshop;

/// The crates that become the program and the variants.
const SHIPPED: [&str; 3] = ["kiln", "kiln-cpu", "kiln-cuda"];

pub struct Components {
    pub target: Target,
    /// By reference.
    pub all: BTreeMap<String, Component>,
    /// The references of those that Kiln's own code uses.
    pub direct: BTreeSet<String>,
    /// The name and version of each compiler that made a variant.
    pub compilers: BTreeSet<(&'static str, String)>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Component {
    pub name: String,
    /// An SPDX expression.
    pub licence: String,
    pub authors: Vec<String>,
    pub website: Option<String>,
    windows_only: bool,
    #[serde(skip)]
    pub source: Option<Crate>,
}

pub struct Crate {
    pub version: String,
    pub folder: PathBuf,
    pub sha256: Option<String>,
    /// References.
    pub uses: BTreeSet<String>,
}

#[derive(Deserialize)]
struct Lockfile {
    package: Vec<Locked>,
}

#[derive(Deserialize)]
struct Locked {
    name: String,
    version: String,
    checksum: Option<String>,
}

impl Components {
    pub fn of(workshop: &Workshop, target: Target, variants: &[&Built]) -> Result<Self> {
        let metadata = MetadataCommand::new()
            .current_dir(&workshop.root)
            .other_options(["--filter-platform".into(), target.triple().into()])
            .exec()?;
        let lockfile: Lockfile = read_toml(&workshop.root.join("Cargo.lock"))?;
        let mut all: BTreeMap<String, Component> = read_toml(&workshop.root.join("dist/third-party.toml"))?;
        all.retain(|_, component| !component.windows_only || target.is_windows());
        let mut direct: BTreeSet<_> = all.keys().cloned().collect();

        let mut waiting = metadata.workspace_packages();
        waiting.retain(|package| SHIPPED.contains(&package.name.as_str()));
        let mut seen = BTreeSet::new();
        while let Some(package) = waiting.pop() {
            if !seen.insert(&package.id) {
                continue;
            }
            let linked = linked(&metadata, &package.id);
            let uses = linked.iter().filter(|used| used.source.is_some()).map(|used| purl(used)).collect();
            waiting.extend(linked);
            match package.source {
                Some(_) => _ = all.insert(purl(package), Component::of(package, &lockfile, uses)?),
                None => direct.extend(uses),
            }
        }
        let compiler = |built: &&Built| (built.variant.cuda().map_or("rustc", |_| "nvcc"), built.compiler.clone());
        Ok(Self { target, all, direct, compilers: variants.iter().map(compiler).collect() })
    }
}

impl Component {
    fn of(package: &Package, lockfile: &Lockfile, uses: BTreeSet<String>) -> Result<Self> {
        let (name, version) = (package.name.to_string(), package.version.to_string());
        let locked = lockfile.package.iter().find(|locked| locked.name == name && locked.version == version);
        let licence = package.license.as_ref().with_context(|| format!("the crate {name} names no licence"))?;
        let folder = package.manifest_path.with_file_name("").into();
        Ok(Self {
            name,
            // Older crates write a slash.
            licence: licence.split('/').map(str::trim).collect::<Vec<_>>().join(" OR "),
            authors: package.authors.clone(),
            website: package.repository.clone(),
            windows_only: false,
            source: Some(Crate { version, folder, sha256: locked.and_then(|locked| locked.checksum.clone()), uses }),
        })
    }
}

/// The dependencies whose code is linked: no macros, and none for building or testing.
fn linked<'a>(metadata: &'a Metadata, id: &PackageId) -> Vec<&'a Package> {
    let dependencies = metadata.resolve.as_ref().expect("cargo was asked for dependencies")[id].deps.iter();
    dependencies
        .filter(|dependency| dependency.dep_kinds.iter().any(|edge| edge.kind == DependencyKind::Normal))
        .map(|dependency| &metadata[&dependency.pkg])
        .filter(|package| !package.targets.iter().any(|target| target.is_kind(TargetKind::ProcMacro)))
        .collect()
}

/// The package URL, which is a crate's reference.
fn purl(package: &Package) -> String {
    format!("pkg:cargo/{}@{}", package.name, package.version.to_string().replace('+', "%2B"))
}

fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(toml::from_str(&fs::read_to_string(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}
