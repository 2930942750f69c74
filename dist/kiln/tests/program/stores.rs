//! `kiln list` and `kiln rm`, and the models that other programs stored.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::hub::{Mishap, sha256};
use crate::user::{CACHE, User, tree};

/// Puts a file in the cache as `huggingface_hub` would.
fn download_elsewhere(user: &User, commit: &str, name: &str) {
    let bytes = user.hub.state().files[name].clone();
    let (blob, snapshot) = (format!("blobs/{}", sha256(&bytes)), user.cached("snapshots").join(commit.repeat(40)));
    for folder in [&snapshot, &user.cached("blobs"), &user.cached("refs")] {
        fs::create_dir_all(folder).unwrap();
    }
    if !user.cached(&blob).exists() {
        fs::write(user.cached(&blob), bytes).unwrap();
    }
    symlink(format!("../../{blob}"), snapshot.join(name)).unwrap();
    fs::write(user.cached("refs/main"), commit.repeat(40)).unwrap();
}

#[test]
fn rm_takes_what_kiln_pulled_and_leaves_the_rest() {
    let user = User::new(&["m-Q4_0.gguf", "m-UD-Q8_0.gguf", "m-Q8_0.gguf"]);
    download_elsewhere(&user, "1", "m-Q8_0.gguf");
    let theirs = tree(&user.cached(""));
    for tag in ["Q4_0", "UD-Q8_0", "Q8_0"] {
        user.succeeds(&format!("pull Owner/Model:{tag}"));
    }
    assert_eq!(user.listed(), ["Owner/Model:Q4_0 kiln", "Owner/Model:Q8_0 huggingface", "Owner/Model:UD-Q8_0 kiln"]);
    user.fails("rm Owner/Model", "after a colon: Q4_0, UD-Q8_0");
    user.fails("rm Owner/Model:Q8_0", "Kiln did not pull it");
    user.fails("rm Owner/Other", "no such model");
    user.fails("rm bin/kiln", "it is a path");
    user.succeeds("rm owner/model:q4_0 Owner/Model:UD-Q8_0");
    assert!(tree(&user.cached("")) == theirs);
}

#[test]
fn rm_leaves_a_blob_that_another_program_links_to_or_fetched_again() {
    let user = User::new(&["m-Q4_0.gguf"]);
    let path = user.succeeds("pull Owner/Model").stdout;
    fs::remove_dir_all(user.cached("")).unwrap();
    download_elsewhere(&user, "1", "m-Q4_0.gguf");
    user.fails("rm Owner/Model", "Kiln did not pull it");
    assert!(fs::exists(path.trim_end()).unwrap());

    fs::remove_dir_all(user.cached("")).unwrap();
    user.succeeds("pull Owner/Model");
    download_elsewhere(&user, "2", "m-Q4_0.gguf");
    assert!(user.succeeds("rm Owner/Model").stderr.contains("still there"));
    user.succeeds("tokenize Owner/Model");
    assert_eq!(user.listed(), ["Owner/Model:Q4_0 huggingface"]);
}

#[test]
fn rm_leaves_the_settings_that_another_programs_weights_need() {
    let user = User::new(&["config.json", "model.safetensors"]);
    user.fails("pull Owner/Model", "in config.json");
    download_elsewhere(&user, "1", "model.safetensors");
    let before = tree(&user.cached(""));
    user.fails("rm Owner/Model", "cannot remove");
    assert!(tree(&user.cached("")) == before);
}

#[test]
fn rm_takes_old_revisions_and_unfinished_downloads_with_links_or_without() {
    for disables_links in [0, 1] {
        let mut user = User::new(&["m-Q4_0.gguf", "m-Q8_0.gguf"]);
        user.set("HF_HUB_DISABLE_SYMLINKS", disables_links);
        let old = user.succeeds("pull Owner/Model:Q4_0").stdout;
        assert_eq!(fs::read_link(old.trim_end()).is_err(), disables_links == 1);

        user.hub.state().commit = "2".repeat(40);
        user.succeeds("pull Owner/Model:Q8_0");
        assert_eq!(user.listed(), ["Owner/Model:Q4_0 kiln", "Owner/Model:Q8_0 kiln"]);
        user.hub.state().files.get_mut("m-Q4_0.gguf").unwrap().push(1);
        assert!(user.succeeds("pull Owner/Model:Q4_0").stdout.contains(&"2".repeat(40)));
        user.hub.state().files.get_mut("m-Q4_0.gguf").unwrap().push(2);
        user.hub.state().commit = "3".repeat(40);
        user.hub.state().mishaps = [Mishap::CutAfter(100), Mishap::Status(400)].into();
        user.fails("pull Owner/Model:Q4_0", "400");
        user.succeeds("tokenize Owner/Model:Q4_0");

        user.succeeds("rm Owner/Model:Q4_0 Owner/Model");
        assert!(!user.cached("").exists() && tree(&user.install.path("home/pulled")).is_empty());
    }
}

#[test]
fn ollamas_models_are_read_in_place() {
    let user = User::new(&[]);
    let blob = |bytes: &[u8]| {
        user.install.write(&format!("ollama/blobs/sha256-{}", sha256(bytes)), bytes);
        format!("sha256:{}", sha256(bytes))
    };
    let layer = |kind: &str, digest: &str| json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": digest});
    let (weights, other) = (layer("model", &blob(&user.model)), blob(b"other"));
    let plain = json!({"layers": [layer("template", &other), weights]});
    let listed = [json!({"layers": [layer("tensor", &other)]}), plain.clone()]
        .map(|one| layer("", &blob(one.to_string().as_bytes())));
    for (path, manifest) in [
        ("manifests/registry.ollama.ai/library/tiny/latest", plain.clone()),
        ("manifests/registry.ollama.ai/someone/tiny/1b", plain.clone()),
        ("manifests/hf.co/Owner/Model/Q4_0", plain),
        ("manifests-v2/ollama.com/library/newer/7b", json!({"manifests": listed})),
        ("manifests/registry.ollama.ai/library/tuned/latest", json!({"layers": [weights, layer("adapter", &other)]})),
        (
            "manifests/registry.ollama.ai/library/astray/latest",
            json!({"layers": [layer("model", "sha256:../../../bin/kiln")]}),
        ),
        ("manifests/registry.ollama.ai/library/cloud/latest", json!({"layers": null})),
    ] {
        user.install.write(&format!("ollama/{path}"), manifest.to_string());
    }
    let before = tree(&user.install.path("ollama"));

    let names = ["hf.co/Owner/Model:Q4_0", "newer:7b", "someone/tiny:1b", "tiny:latest"];
    assert_eq!(user.listed(), names.map(|name| format!("{name} ollama")));
    assert!(
        user.succeeds("list")
            .stdout
            .lines()
            .any(|line| line.starts_with("tiny:latest ") && line.contains(" llama   F32 "))
    );
    for name in names.into_iter().chain(["Tiny", "registry.ollama.ai/library/tiny", "Owner/Model:Q4_0"]) {
        user.succeeds(&format!("tokenize {name}"));
    }
    user.succeeds("run tiny abc -n 2");
    user.succeeds("pull someone/tiny:1b");
    user.fails("rm tiny", "use `ollama rm`");
    for (name, cause) in
        [("tuned", "LoRA"), ("astray", "no digest"), ("cloud", "not one GGUF"), ("tiny:2b", "no such model")]
    {
        user.fails(&format!("run {name} abc"), cause);
    }
    assert!(tree(&user.install.path("ollama")) == before);
    assert!(user.hub.state().asked.is_empty() && !user.install.path(CACHE).exists());
}
