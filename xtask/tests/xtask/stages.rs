//! The stages one by one, on a machine that cannot run every variant, helped by a smoke kit from one that can.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::{XTASK, fails, passes, take_turn};

fn json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[test]
#[ignore = "needs QEMU, and builds every CPU variant"]
fn only_what_has_run_is_packaged() {
    let (_turn, folder) = (take_turn(), tempfile::tempdir().unwrap());
    let folder = folder.path();
    // The builder takes the emulated processor, an x86-64-v2, for the machine's.
    let old_machine = |stage: &str| {
        let mut command = Command::new("qemu-x86_64-static");
        command.args(["-cpu", "Nehalem", XTASK, stage, "--only", "cpu/*"]);
        command.args((stage != "smoke").then_some(["--out".as_ref(), folder]).into_iter().flatten());
        command
    };
    let evidence = || -> Value {
        let report = json(&folder.join("report.json"));
        report["variants"].as_array().unwrap().iter().map(|variant| variant["smoke"]["evidence"].clone()).collect()
    };
    let archive = folder.join(format!("kiln-{}-linux-x86_64.tar.gz", env!("CARGO_PKG_VERSION")));
    let holds = |id: &str| passes(Command::new("tar").arg("-tzf").arg(&archive)).contains(id);

    passes(&mut old_machine("smoke"));
    assert!(passes(&mut old_machine("package")).contains("warning: cpu/x86-64-v4 is left out"));
    assert_eq!(evidence(), json!(["native", "native", "simulated", null]));
    assert!(holds("cpu/x86-64-v3") && !holds("cpu/x86-64-v4"));
    passes(Command::new("sha256sum").args(["--check", "SHA256SUMS"]).current_dir(folder));
    assert!(fails(old_machine("package").arg("--release")).contains("cpu/x86-64-v4 is left out"));
    assert!(!archive.exists());

    passes(old_machine("kit").args(["--arch", "sm_90"]));
    passes(Command::new("sh").args(["-c", "tar -xzf kiln-smoke-kit-sm_90.tar.gz && */run"]).current_dir(folder));
    let returned = folder.join("evidence.json");
    passes(old_machine("package").arg("--evidence").arg(&returned));
    assert_eq!(holds("cpu/x86-64-v4"), std::arch::is_x86_feature_detected!("avx512vl"));

    let genuine = json(&returned);
    for (field, value, complaint) in [
        ("/0/sha256", json!("0123"), "is about another cpu/x86-64-v1"),
        ("/0/runs/0/cases/0/passed", json!(false), "cpu/x86-64-v1 failed"),
    ] {
        let mut altered = genuine.clone();
        *altered.pointer_mut(field).unwrap() = value;
        fs::write(&returned, altered.to_string()).unwrap();
        let said = fails(old_machine("package").arg("--evidence").arg(&returned));
        assert!(said.contains(complaint), "{said}");
    }

    // Leaves this machine's own evidence in target/, and shows that nothing is done twice.
    let dist = || passes(Command::new(XTASK).args(["dist", "--only", "cpu/*", "--out"]).arg(folder));
    dist();
    let said = dist();
    assert!(!said.contains("compiled") && !said.contains("smoked"), "{said}");
}
