//! The files of a release: each target's packages and SBOM, the install scripts, and the signed checksums.
//!
//! They are made in the cache, and reach the release's folder only once all of them exist.

mod components;
mod deb;
mod notices;
mod nsis;
mod payload;
mod sbom;
mod script;
mod signing;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::build::Built;
use crate::cache::{Blob, read, sha256};
use crate::plan::Plan;
use crate::target::Target;
use crate::workshop::Workshop;
use components::Components;
pub use payload::Program;
use script::Script;
pub use signing::Signing;

const LARGEST_PACKAGE: u64 = 50_000_000;
const CHECKSUMS: &str = "SHA256SUMS";
const SIGNATURE: &str = "SHA256SUMS.minisig";

pub struct Release<'a> {
    workshop: &'a Workshop,
    signing: &'a Signing,
    out: &'a Path,
    url: &'a str,
    files: BTreeMap<String, Blob>,
}

/// What one target adds to a release.
struct Names {
    /// The one folder in the archive.
    folder: String,
    archive: String,
    /// The .deb, or setup.exe.
    native: String,
    sbom: String,
    notices: String,
}

impl Names {
    fn of(version: &str, target: Target) -> Self {
        let folder = format!("kiln-{version}-{target}");
        let (archive, native) = match deb::architecture(target) {
            Some(architecture) => (format!("{folder}.tar.gz"), format!("kiln_{version}_{architecture}.deb")),
            None => (format!("{folder}.zip"), format!("{folder}-setup.exe")),
        };
        Self { archive, native, sbom: format!("{folder}.cdx.json"), notices: format!("{folder}.notices.txt"), folder }
    }

    fn files(self) -> [String; 4] {
        [self.archive, self.native, self.sbom, self.notices]
    }
}

impl<'a> Release<'a> {
    /// Withdraws what an earlier run left in `out` for the targets of `plans`, so that a failure leaves no package
    /// beside reports that are not about it. This version's packages for other targets remain part of the release.
    pub fn begin(workshop: &'a Workshop, plans: &[&'a Plan], signing: &'a Signing, out: &'a Path) -> Result<Self> {
        let earlier = fs::read_to_string(out.join(CHECKSUMS)).unwrap_or_default();
        let mut files = BTreeMap::new();
        for &target in <Target as clap::ValueEnum>::value_variants() {
            for name in Names::of(&workshop.version, target).files() {
                if plans.iter().any(|plan| plan.target == target) {
                    _ = fs::remove_file(out.join(name));
                } else if let Ok(bytes) = fs::read(out.join(&name))
                    && earlier.contains(&checksum_line(&name, &sha256(&bytes)))
                {
                    files.insert(name, workshop.cache.store(&bytes)?);
                }
            }
        }
        for name in [CHECKSUMS, SIGNATURE, script::SHELL.name, script::POWERSHELL.name] {
            _ = fs::remove_file(out.join(name));
        }
        Ok(Self { workshop, signing, out, url: &plans[0].matrix.release_url, files })
    }

    /// Packages one target, and returns its archive.
    pub fn add(&mut self, plan: &Plan, program: &Program, variants: &[&Built]) -> Result<Blob> {
        let (workshop, signing, target) = (self.workshop, self.signing, plan.target);
        let names = Names::of(&workshop.version, target);
        let components = Components::of(workshop, target, variants)?;
        let notices = notices::text(&components)?;
        let mut payload = payload::gather(workshop, signing, target, names.folder, program, variants)?;
        payload.text(payload::NOTICES, notices.clone().into());

        let (archive, native) = match deb::architecture(target) {
            Some(architecture) => (payload.tar_gz()?, deb::pack(workshop, architecture, &payload, program)?),
            None => (payload.zip()?, nsis::pack(workshop, signing, &payload)?),
        };
        let sbom = serde_json::to_vec_pretty(&sbom::document(&workshop.version, &components, &payload))?;
        for (name, blob) in [
            (names.archive, archive.clone()),
            (names.native, native),
            (names.sbom, workshop.cache.store(&sbom)?),
            (names.notices, workshop.cache.store(notices.as_bytes())?),
        ] {
            ensure!(
                blob.bytes <= LARGEST_PACKAGE,
                "{name} has {} bytes, and the limit is {LARGEST_PACKAGE}",
                blob.bytes
            );
            self.files.insert(name, blob);
        }
        Ok(archive)
    }

    /// Adds the install scripts and the checksums, writes everything, and returns a line about each package.
    pub fn finish(mut self) -> Result<String> {
        let (cache, key) = (&self.workshop.cache, self.signing.public_key(&self.workshop.cache)?);
        for script in [script::SHELL, script::POWERSHELL] {
            if self.files.keys().any(|name| name.ends_with(script.installs)) {
                self.files.insert(script.name.into(), self.script(&script, &key)?);
            }
        }
        let checksums: String = self.files.iter().map(|(name, blob)| checksum_line(name, &blob.sha256)).collect();
        let checksums = cache.store(checksums.as_bytes())?;
        let signature = self.signing.sign(cache, &checksums, &format!("Kiln {}", self.workshop.version))?;

        let mut packages = String::new();
        let files = self.files.iter().map(|(name, blob)| (name.as_str(), blob));
        for (name, blob) in files.chain(signature.iter().map(|blob| (SIGNATURE, blob))).chain([(CHECKSUMS, &checksums)])
        {
            let path = self.out.join(name);
            cache.export(blob, &path)?;
            match name.rsplit('.').next() {
                Some("sh") => fs::set_permissions(path, PermissionsExt::from_mode(0o755))?,
                Some("gz" | "zip" | "deb" | "exe") => {
                    packages += &format!("{} ({:.1} MB)\n", path.display(), blob.bytes as f64 / 1e6);
                }
                _ => {}
            }
        }
        Ok(packages)
    }

    fn script(&self, script: &Script, key: &str) -> Result<Blob> {
        let cache = &self.workshop.cache;
        let settings = [("built_version", &*self.workshop.version), ("release_url", self.url), ("release_key", key)];
        let filled = cache.store(script.fill(&source(self.workshop, script.name)?, &settings).as_bytes())?;
        // Only Windows has a signature that lives in a script.
        if script.name != script::POWERSHELL.name {
            return Ok(filled);
        }
        self.signing.sign_code(cache, Target::WindowsX86_64, script.name, &filled)
    }
}

fn checksum_line(name: &str, sha256: &str) -> String {
    format!("{sha256}  {name}\n")
}

/// A file of dist/install.
fn source(workshop: &Workshop, name: &str) -> Result<String> {
    String::from_utf8(read(&workshop.root.join("dist/install").join(name))?)
        .with_context(|| format!("cannot read {name}"))
}
