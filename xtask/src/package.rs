//! Writes the release: the archive of the variants that passed, its installer, the checksums and the reports.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::archive::Archive;
use crate::build::{Builder, Built, LIBRARY};
use crate::cache::{self, Blob, read, sha256};
use crate::cargo;
use crate::report::Report;
use crate::smoke::evidence::Verdict;
use crate::smoke::{self, Smoked};

const LARGEST_ARCHIVE: u64 = 50_000_000;
const INSTALLER: &str = "install.sh";
const CHECKSUMS: &str = "SHA256SUMS";

#[derive(clap::Args)]
pub struct Options {
    /// Where the release goes [default: target/dist]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Fail on a variant that cannot run here, and on a demotion that variants.toml does not pin
    #[arg(long)]
    release: bool,
    /// Add what a smoke kit found on another machine
    #[arg(long, value_name = "FILE")]
    evidence: Vec<PathBuf>,
}

/// The reports are written whatever the evidence says; the rest only if it allows.
pub fn package(builder: Builder, mut smoked: Vec<Smoked>, options: &Options) -> Result<()> {
    let out = std::path::absolute(options.out.clone().unwrap_or(builder.workshop.output.join("dist")))?;
    smoke::merge(&mut smoked, &options.evidence)?;
    let name = format!("kiln-{}-{}", builder.workshop.version, builder.plan.target);
    let released = smoke::gate(&smoked, options.release).and_then(|()| release(builder, &smoked, &name, &out));
    if released.is_err() {
        // An earlier archive must not lie beside reports that are not about it.
        [CHECKSUMS, &Archive::file_name(&name), INSTALLER]
            .iter()
            .for_each(|file| drop(fs::remove_file(out.join(file))));
    }

    let report = Report::new(builder, &smoked, released.as_ref().ok().map(|(_, archive)| archive));
    cache::write(&out.join("report.json"), &serde_json::to_vec_pretty(&report)?)?;
    cache::write(&out.join("report.html"), report.html().as_bytes())?;
    print!("{}", report.table());
    let (path, archive) = released?;
    println!("{} ({:.1} MB)", path.display(), archive.bytes as f64 / 1e6);
    Ok(())
}

fn release(builder: Builder, smoked: &[Smoked], name: &str, out: &Path) -> Result<(PathBuf, Blob)> {
    let passed: Vec<_> =
        smoked.iter().filter(|variant| variant.verdict() == Verdict::Passed).map(|variant| &variant.built).collect();
    ensure!(!passed.is_empty(), "no variant could run here, so there is nothing to package");
    if passed.iter().all(|built| built.variant.cuda().is_some()) {
        eprintln!("warning: this package has no CPU variant to fall back on");
    }
    let archive = archive(builder, &passed, name)?;
    let bytes = archive.pack()?.bytes;
    ensure!(bytes <= LARGEST_ARCHIVE, "the archive has {bytes} bytes, and the limit is {LARGEST_ARCHIVE}");
    let (path, archive) = archive.write(out)?;

    let template = String::from_utf8(read(&builder.workshop.root.join("dist/install").join(INSTALLER))?)?;
    let installer = installer(&template, &builder.workshop.version, &builder.plan.matrix.release_url);
    cache::write(&out.join(INSTALLER), installer.as_bytes())?;
    fs::set_permissions(out.join(INSTALLER), PermissionsExt::from_mode(0o755))?;

    let (installer, file) = (sha256(installer.as_bytes()), Archive::file_name(name));
    cache::write(&out.join(CHECKSUMS), format!("{installer}  {INSTALLER}\n{}  {file}\n", archive.sha256).as_bytes())?;
    Ok((path, archive))
}

fn archive<'a>(builder: Builder<'a>, variants: &[&Built], name: &str) -> Result<Archive<'a>> {
    let workshop = builder.workshop;
    let mut archive = Archive::new(&workshop.cache, name.into());
    archive.program("bin/kiln", read(&cargo::program(workshop)?.path)?);
    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        archive.text(licence, read(&workshop.root.join(licence))?);
    }
    let mut listed = Vec::new();
    for Built { variant, compiler, library, .. } in variants {
        let (id, Blob { sha256, bytes }) = (variant.id(), library);
        let path = format!("{id}/{LIBRARY}");
        archive.library(&format!("lib/kiln/{path}"), library);
        listed.push(json!({"id": id, "library": path, "sha256": sha256, "bytes": bytes, "compiler": compiler}));
    }
    let target = builder.plan.target.to_string();
    let manifest =
        json!({"version": workshop.version, "target": target, "abi": kiln_abi::ABI_VERSION, "variants": listed});
    archive.text("lib/kiln/manifest.json", serde_json::to_vec_pretty(&manifest)?);
    Ok(archive)
}

/// install.sh, with its two settings filled in.
fn installer(template: &str, version: &str, release_url: &str) -> String {
    let set = |script: String, (name, value): (&str, &str)| {
        script.replacen(&format!("\n{name}=''\n"), &format!("\n{name}='{}'\n", value.replace('\'', r"'\''")), 1)
    };
    [("built_version", version), ("release_url", release_url)].into_iter().fold(template.into(), set)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_installers_settings_stay_text() {
        let script = super::installer(include_str!("../../dist/install/install.sh"), "1.2.3", "it's $(here)");
        assert!(script.contains("\nbuilt_version='1.2.3'\nrelease_url='it'\\''s $(here)'\n"));
    }
}
