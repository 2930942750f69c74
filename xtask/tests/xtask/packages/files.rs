//! The files beside the packages: checksums, signatures, the SBOM and the notices.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::{VERSION, release};
use crate::{XTASK, executable, fails, passes, repository};

/// CycloneDX's own library carries the published schemas.
const VALIDATE: &str = "import sys
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
sys.exit(JsonStrictValidator(SchemaVersion.V1_5).validate_str(open(sys.argv[1], encoding='utf-8').read()))";

fn check_sums(release: &Path) -> String {
    passes(Command::new("sha256sum").args(["--check", "--strict", "SHA256SUMS"]).current_dir(release))
}

#[test]
#[ignore = "needs a finished release, and the linters of .ci/run"]
fn the_sbom_is_valid_and_lists_the_crates_that_are_linked() {
    let listed = check_sums(&release());
    for (target, triple) in [
        ("linux-x86_64", "x86_64-unknown-linux-gnu"),
        ("linux-aarch64", "aarch64-unknown-linux-gnu"),
        ("windows-x86_64", "x86_64-pc-windows-gnu"),
    ] {
        let [sbom, notices] = ["cdx.json", "notices.txt"].map(|ending| format!("kiln-{VERSION}-{target}.{ending}"));
        assert!(listed.contains(&sbom) && listed.contains(&notices));
        passes(
            Command::new(repository().join("target/linters/bin/python"))
                .args(["-c", VALIDATE])
                .arg(release().join(&sbom)),
        );

        let [sbom, notices] = [sbom, notices].map(|name| fs::read_to_string(release().join(name)).unwrap());
        let sbom: Value = serde_json::from_str(&sbom).unwrap();
        let has = |name: &str| sbom["components"].as_array().unwrap().iter().any(|component| component["name"] == name);
        let tree =
            format!("tree -q -p kiln -p kiln-cpu -p kiln-cuda -e normal,no-proc-macro --prefix none --target {triple}");
        for line in
            passes(Command::new(env!("CARGO")).args(tree.split(' '))).lines().filter(|line| !line.starts_with("kiln"))
        {
            let Some((name, _)) = line.split_once(" v") else { continue };
            assert!(has(name) && notices.contains(&format!("\n{name} ")), "{name} is missing for {target}");
        }
        assert!(!has("xshell") && !has("serde_derive") && notices.contains("Permission is hereby granted"));
    }
}

#[test]
#[ignore = "needs minisign, NSIS and Wine, and builds a variant"]
fn code_is_signed_before_it_is_hashed_and_the_installer_checks_the_signature() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let shell = |line: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-ec", line]).current_dir(folder.path()).env("KILN_HOME", path("state"));
        shell
    };
    passes(&mut shell("minisign -G -W -p public -s secret; minisign -G -W -p other.public -s other"));
    executable(&path("hook"), b"#!/bin/sh\necho \"$KILN_TARGET ${1##*/}\" >>\"$0.log\"; echo '# signed' >>\"$1\"");

    // One target at a time: the second run keeps the first one's packages in the release.
    for target in ["linux-x86_64", "windows-x86_64"] {
        let mut dist = Command::new(XTASK);
        dist.args(["dist", "--only", "cpu/x86-64-v3", "--target", target, "--out"]).arg(path("out"));
        passes(dist.arg("--sign-key").arg(path("secret")).arg("--sign-command").arg(path("hook")));
    }
    let log = fs::read_to_string(path("hook.log")).unwrap();
    for file in ["kiln", "libkiln.so", "kiln.exe", "kiln.dll", "kiln-setup.exe", "install.ps1"] {
        assert!(log.contains(&format!("x86_64 {file}\n")), "{log}");
    }
    assert_eq!(log.lines().count(), 7, "the uninstaller is the seventh: {log}");
    assert_eq!(check_sums(&path("out")).lines().count(), 10);
    passes(&mut shell("minisign -V -p public -m out/SHA256SUMS"));

    let install = "sh out/install.sh --prefix prefix";
    passes(&mut shell(&format!(
        "{install}; prefix/bin/kiln doctor; tail -c 9 prefix/lib/kiln/current/lib/kiln/cpu/*/* | grep signed"
    )));
    for (damage, complaint) in [
        ("echo >>out/SHA256SUMS", "does not have Kiln's signature"),
        ("minisign -S -s other -m out/SHA256SUMS", "does not have Kiln's signature"),
        ("rm out/SHA256SUMS.minisig", "cannot get SHA256SUMS.minisig"),
    ] {
        let said = fails(&mut shell(&format!("{damage}; {install}")));
        assert!(said.contains(complaint), "{said}");
    }
}
