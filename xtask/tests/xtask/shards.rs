//! The steps of the release workflow, each job with a folder of its own.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::{XTASK, fails, passes, take_turn};

const SELECTION: &str = "--target linux-x86_64 --target windows-x86_64 --only cpu/x86-64-v3 --only cuda_v13/sm_120";

fn xtask(arguments: &str) -> Command {
    let mut command = Command::new(XTASK);
    command.args(arguments.split_whitespace());
    command
}

/// Runs `check` while a file holds what `edit` makes of it.
fn with_edit(path: &Path, edit: impl FnOnce(&[u8]) -> Vec<u8>, check: impl FnOnce()) {
    let original = fs::read(path).unwrap();
    fs::write(path, edit(&original)).unwrap();
    check();
    fs::write(path, original).unwrap();
}

#[test]
#[ignore = "needs MinGW and Wine, and builds two variants for two targets"]
fn shards_give_the_release_of_one_machine_or_none() {
    let (_turn, folder) = (take_turn(), tempfile::tempdir().unwrap());
    let path = |name: &str| folder.path().join(name);
    let plan: Value = serde_json::from_str(&passes(&mut xtask(&format!("plan --json {SELECTION}")))).unwrap();
    for job in plan["jobs"].as_array().unwrap() {
        let [name, selection] = ["name", "selection"].map(|field| job[field].as_str().unwrap());
        let program = if job["program"] == true { "--program" } else { "" };
        passes(xtask(&format!("shard {selection} {program} --out")).arg(path("shards").join(name)));
    }
    // The last job has an empty cache, and no compiler for Windows.
    let merge = || {
        let mut command = xtask(&format!("package --release {SELECTION} --shards"));
        command.arg(path("shards")).arg("--out").arg(path("merged")).env("KILN_BUILD_CACHE", path("cache"));
        command.env("CC_x86_64_pc_windows_gnu", "none");
        command
    };
    passes(&mut merge());
    passes(xtask(&format!("dist {SELECTION} --out")).arg(path("whole")));
    let [merged, whole] = ["merged", "whole"].map(|out| fs::read_to_string(path(out).join("SHA256SUMS")).unwrap());
    assert!(merged == whole && whole.contains(".tar.gz") && whole.contains(".zip"), "{merged}\n{whole}");

    let refused = |cause: &str| {
        let said = fails(&mut merge());
        assert!(said.contains(cause), "{said}");
    };
    let index = path("shards/linux-x86_64-2/shard.json");
    let shard: Value = serde_json::from_slice(&fs::read(&index).unwrap()).unwrap();
    for (field, value, cause) in [
        ("/variants/0/evidence/sha256", json!("0123"), "evidence for another hash"),
        ("/variants/0/evidence/runs", json!([]), "cuda_v13/sm_120 is left out"),
        ("/variants/0/compiler", json!("13.2.51"), "used nvcc 13.2.51"),
        ("/source", json!("0123"), "another commit"),
    ] {
        let mut altered = shard.clone();
        *altered.pointer_mut(field).unwrap() = value;
        with_edit(&index, |_| altered.to_string().into(), || refused(cause));
    }
    let library = index.with_file_name(shard["variants"][0]["library"]["sha256"].as_str().unwrap());
    with_edit(&library, |bytes| bytes[..1000].into(), || refused("is damaged"));

    let mut evidence = json!([shard["variants"][0]["evidence"]]);
    evidence[0]["sha256"] = json!("0123");
    fs::write(path("shards/evidence.json"), evidence.to_string()).unwrap();
    refused("is about another cuda_v13/sm_120");

    for (job, part) in
        [("windows-x86_64-2", "cuda_v13/sm_120 for windows-x86_64"), ("linux-x86_64-1", "kiln for linux")]
    {
        fs::remove_dir_all(path("shards").join(job)).unwrap();
        refused(part);
    }
}
