//! An installed set of variants: its manifest, and the check that a library is the one that was shipped.

use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kiln_abi::ABI_VERSION;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::select::Target;

/// The variants in one `lib/kiln` folder. No library outside its manifest is ever loaded.
#[derive(Clone, Debug)]
pub struct Install {
    pub(crate) folder: PathBuf,
    pub(crate) version: String,
    pub(crate) target: String,
    pub(crate) variants: Vec<Entry>,
}

/// One variant of the manifest.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub id: String,
    pub target: Target,
    pub library: PathBuf,
    pub sha256: String,
    bytes: u64,
}

#[derive(Deserialize)]
struct Manifest {
    version: String,
    target: String,
    abi: u32,
    variants: Vec<Listed>,
}

#[derive(Deserialize)]
struct Listed {
    id: String,
    library: PathBuf,
    sha256: String,
    bytes: u64,
}

impl Install {
    /// The install that the running program is part of.
    pub fn of_this_program() -> Result<Self> {
        Self::of_program(&std::env::current_exe().context("cannot tell where this program is")?)
    }

    /// The install of a `kiln` program, or of a link to one.
    pub fn of_program(program: &Path) -> Result<Self> {
        let program = dunce::canonicalize(program).with_context(|| format!("cannot find {}", program.display()))?;
        #[cfg(windows)]
        let program = crate::launcher::behind(&program)?.unwrap_or(program);
        Self::open(&program.ancestors().nth(2).unwrap_or(&program).join("lib").join("kiln"))
    }

    /// The install whose `manifest.json` is in `folder`.
    pub fn open(folder: &Path) -> Result<Self> {
        let folder = std::path::absolute(folder)?;
        let manifest = folder.join("manifest.json");
        Self::read(&manifest, folder)
            .map_err(|error| anyhow::anyhow!("cannot use {}: {error:#}; reinstall Kiln", manifest.display()))
    }

    fn read(manifest: &Path, folder: PathBuf) -> Result<Self> {
        let Manifest { version, target, abi, variants } = serde_json::from_slice(&fs::read(manifest)?)?;
        ensure!(abi == ABI_VERSION, "its libraries have ABI {abi}, and this program {ABI_VERSION}");
        let entry = |Listed { id, library, sha256, bytes }| {
            let inside = library.components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(inside, "the library of {id} lies outside the install");
            Ok(Entry { target: id.parse()?, id, library: folder.join(PathBuf::from_iter(&library)), sha256, bytes })
        };
        let variants = variants.into_iter().map(entry).collect::<Result<_>>()?;
        Ok(Self { folder, version, target, variants })
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// The ids of the installed variants.
    pub fn variants(&self) -> impl Iterator<Item = &str> {
        self.variants.iter().map(|entry| entry.id.as_str())
    }

    /// This install, reduced to one variant.
    pub(crate) fn only(&self, id: &str) -> Result<Self> {
        let Some(entry) = self.variants.iter().find(|entry| entry.id == id) else {
            bail!("there is no variant {id:?}; this install has {}", self.variants().collect::<Vec<_>>().join(", "));
        };
        Ok(Self { variants: vec![entry.clone()], ..self.clone() })
    }
}

impl Entry {
    /// Checks the library against the manifest, and says how it differs.
    pub fn verify(&self) -> Result<(), String> {
        let flaw = self.flaw().unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => Some("is missing".into()),
            _ => Some(format!("cannot be read: {error}")),
        });
        flaw.map_or(Ok(()), |flaw| Err(format!("{} {flaw}", self.library.display())))
    }

    fn flaw(&self) -> io::Result<Option<String>> {
        let bytes = fs::metadata(&self.library)?.len();
        if bytes != self.bytes {
            return Ok(Some(format!("is damaged: it has {bytes} bytes, and the manifest says {}", self.bytes)));
        }
        let mut hash = Sha256::new();
        io::copy(&mut File::open(&self.library)?, &mut hash)?;
        let differs = format!("{:x}", hash.finalize()) != self.sha256;
        Ok(differs.then(|| "is damaged or swapped: its SHA-256 hash is not the manifest's".into()))
    }

    #[cfg(test)]
    pub fn named(id: &str) -> Self {
        Self { id: id.into(), target: id.parse().unwrap(), library: PathBuf::new(), sha256: id.into(), bytes: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn install(folder: &Path, abi: u32, library: &str) -> Result<Install> {
        let sha256 = format!("{:x}", Sha256::digest("library"));
        let variant = serde_json::json!({"id": "cpu/x86-64-v1", "library": library, "sha256": sha256, "bytes": 7});
        let manifest = serde_json::json!({"version": "1", "target": "t", "abi": abi, "variants": [variant]});
        fs::write(folder.join("manifest.json"), manifest.to_string())?;
        Install::open(folder)
    }

    #[test]
    fn a_missing_cut_or_swapped_library_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let entry = install(folder.path(), ABI_VERSION, "libkiln.so").unwrap().variants.remove(0);
        assert!(entry.verify().unwrap_err().ends_with("libkiln.so is missing"));
        for (content, flaw) in [("lib", "has 3 bytes"), ("another", "hash")] {
            fs::write(&entry.library, content).unwrap();
            assert!(entry.verify().unwrap_err().contains(flaw));
        }
        fs::write(&entry.library, "library").unwrap();
        assert_eq!(entry.verify(), Ok(()));
    }

    #[test]
    fn a_manifest_of_another_abi_or_with_foreign_libraries_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let error = |abi, library| install(folder.path(), abi, library).unwrap_err().to_string();
        assert!(error(ABI_VERSION + 1, "libkiln.so").contains("ABI"));
        assert!(error(ABI_VERSION, "../libkiln.so").contains("outside"));
        assert!(error(ABI_VERSION, "/lib/libkiln.so").contains("outside"));
    }
}
