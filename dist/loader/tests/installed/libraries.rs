//! Which files get loaded: the install's own libraries, and the real driver.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use sha2::{Digest, Sha256};

use crate::world::{BLACKWELL, World, assert_says};

fn compile(source: &str, library: &Path) {
    fs::create_dir_all(library.parent().unwrap()).unwrap();
    let file = library.with_extension("c");
    fs::write(&file, source).unwrap();
    assert!(Command::new("cc").args(["-shared", "-fPIC", "-o"]).arg(library).arg(file).status().unwrap().success());
}

/// Lets the loader search for the driver, in these folders before the simulated one.
fn search(world: &mut World, first: &[OsString]) {
    let path = env::join_paths(first.iter().cloned().chain([world.path("driver").into()])).unwrap();
    world.set("KILN_DRIVER", "").set("LD_LIBRARY_PATH", path);
}

#[test]
#[ignore = "needs a dist"]
fn a_swapped_cut_or_missing_library_is_named_and_passed_over() {
    let mut world = World::new(BLACKWELL);
    let (newer, older) = (world.own_library("cuda_v13/sm_120"), world.own_library("cuda_v12/sm_120"));
    let passed_over =
        |flaw| assert_says(&world.right_logits(), &["v13/sm_120/libkiln.so", flaw, "using cuda_v12/sm_120"]);
    let mut bytes = fs::read(&newer).unwrap();
    bytes[5000] ^= 1;
    fs::write(&newer, &bytes).unwrap();
    passed_over("hash");
    fs::write(&newer, &bytes[..5000]).unwrap();
    passed_over("has 5000 bytes");
    fs::copy(older, &newer).unwrap();
    passed_over("is damaged");
    fs::remove_file(&newer).unwrap();
    passed_over("is missing");
}

#[test]
#[ignore = "needs a dist"]
fn a_library_of_another_abi_is_passed_over() {
    let mut world = World::new(BLACKWELL);
    let library = world.own_library("cuda_v13/sm_120");
    compile("const unsigned kiln_variant = 999;", &library);
    let (bytes, path) = (fs::read(library).unwrap(), world.path("install/lib/kiln/manifest.json"));
    let mut manifest: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let entry = manifest["variants"].as_array_mut().unwrap().iter_mut().find(|entry| entry["id"] == "cuda_v13/sm_120");
    let entry = entry.unwrap();
    (entry["bytes"], entry["sha256"]) = (bytes.len().into(), format!("{:x}", Sha256::digest(&bytes)).into());
    fs::write(path, manifest.to_string()).unwrap();
    assert_says(&world.right_logits(), &["ABI version 999", "using cuda_v12/sm_120"]);
}

#[test]
#[ignore = "needs a dist"]
fn the_real_driver_is_found_behind_impostors() {
    let mut world = World::new(BLACKWELL);
    compile("int cuInit(unsigned flags) { return 34; }", &world.path("stubs/libcuda.so.1"));
    compile("int cuInit(unsigned flags) { return 12345; }", &world.path("future/libcuda.so.1"));
    compile("int unrelated;", &world.path("other/libcuda.so.1"));
    fs::create_dir(world.path("cut")).unwrap();
    fs::write(world.path("cut/libcuda.so.1"), "").unwrap();
    let folders = ["stubs", "future", "other", "cut"].map(|name| world.path(name).into());
    search(&mut world, &folders);
    let notes = world.right_logits();
    assert_says(
        &notes,
        &["stubs/", "error 34", "future/", "error 12345", "other/", "cuInit", "cut/", "using cuda_v13"],
    );
    assert_eq!(notes.matches("is not used").count(), 4, "{notes}");
}

#[test]
#[ignore = "needs a dist"]
fn nothing_is_loaded_from_the_working_directory() {
    let mut world = World::new(BLACKWELL);
    let marker = "#include <stdio.h>\n__attribute__((constructor)) void mark(void) { fopen(\"loaded\", \"w\"); }";
    for name in ["libcuda.so.1", "libcuda.so", "libkiln.so"] {
        compile(marker, &world.path(name));
    }
    search(&mut world, &["".into(), ".".into()]);
    assert_says(&world.right_logits(), &["using cuda_v13/sm_120"]);
    assert!(!world.path("loaded").exists());
}
