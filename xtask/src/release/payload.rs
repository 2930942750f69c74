//! What every package of a target holds: the program, its variants and their manifest, manuals and licences.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Signing;
use crate::archive::Archive;
use crate::build::Built;
use crate::cache::{Blob, Cache, Product, key, read};
use crate::target::Target;
use crate::workshop::Workshop;

pub const NOTICES: &str = "THIRD-PARTY-NOTICES.txt";
pub const MAN_PAGE: &str = "share/man/man1/kiln.1";
pub const ZSH_COMPLETIONS: &str = "share/zsh/site-functions/_kiln";

/// The files that `kiln` prints itself, and the arguments that make it. install.sh links those that Linux looks for.
const MANUALS: [(&str, &[&str]); 5] = [
    (MAN_PAGE, &["manual"]),
    ("share/bash-completion/completions/kiln", &["completions", "bash"]),
    ("share/fish/vendor_completions.d/kiln.fish", &["completions", "fish"]),
    ("share/powershell/kiln.ps1", &["completions", "powershell"]),
    (ZSH_COMPLETIONS, &["completions", "zsh"]),
];

/// The `kiln` program of one target, with its man page and completions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub binary: Blob,
    pub manuals: BTreeMap<String, Blob>,
}

impl Product for Program {
    fn blobs(&self) -> Vec<&Blob> {
        self.manuals.values().chain([&self.binary]).collect()
    }
}

impl Program {
    /// `start` gives a command that runs `binary`.
    pub fn new(cache: &Cache, binary: Blob, start: impl Fn() -> Command) -> Result<Self> {
        let print = |(path, arguments): (&str, &[&str])| {
            let output = start().args(arguments).output().context("cannot run the kiln that was built")?;
            let complaint = String::from_utf8_lossy(&output.stderr);
            ensure!(output.status.success(), "`kiln {}` failed ({})\n{complaint}", arguments.join(" "), output.status);
            Ok((path.to_owned(), cache.store(&output.stdout)?))
        };
        let key = key((MANUALS, &binary));
        cache.step(&key, || Ok(Self { binary, manuals: MANUALS.into_iter().map(print).collect::<Result<_>>()? }))
    }
}

/// Code is signed first, so the manifest has the hashes of what ships.
pub fn gather<'a>(
    workshop: &'a Workshop,
    signing: &Signing,
    target: Target,
    folder: String,
    program: &Program,
    variants: &[&Built],
) -> Result<Archive<'a>> {
    let cache = &workshop.cache;
    let mut payload = Archive::new(cache, folder);
    let binary = signing.sign_code(cache, target, target.program(), &program.binary)?;
    payload.library(&format!("bin/{}", target.program()), &binary);
    for (path, manual) in &program.manuals {
        payload.text(path, cache.load(manual)?);
    }
    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        payload.text(licence, read(&workshop.root.join(licence))?);
    }

    let mut listed = Vec::new();
    for Built { variant, compiler, library: smoked, .. } in variants {
        let (id, library) = (variant.id(), signing.sign_code(cache, target, target.library(), smoked)?);
        let path = format!("{id}/{}", target.library());
        payload.library(&format!("lib/kiln/{path}"), &library);
        listed.push(json!({
            "id": id, "library": path, "sha256": library.sha256, "bytes": library.bytes, "compiler": compiler,
            "smoked": smoked.sha256,
        }));
    }
    let (version, abi) = (&workshop.version, kiln_abi::ABI_VERSION);
    let manifest = json!({"version": version, "target": target.to_string(), "abi": abi, "variants": listed});
    payload.text("lib/kiln/manifest.json", serde_json::to_vec_pretty(&manifest)?);
    Ok(payload)
}
