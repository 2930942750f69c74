//! The choice on each machine, and the deadlines that it is made under.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fs, thread};

use kiln_gguf::Format;
use kiln_machines::{Init, Machine};
use kiln_model::Family;
use kiln_model::seeded::Recipe;

use crate::world::{BLACKWELL, PASCAL, World, assert_says, gpu_variants};

pub fn profiles() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../ci/machines");
    let mut profiles: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    profiles.retain(|path| path.extension().is_some_and(|end| end == "toml") && !path.ends_with("Cargo.toml"));
    assert!(profiles.len() > 30);
    profiles
}

#[test]
#[ignore = "needs a dist and QEMU"]
fn every_profile_gets_its_variants_and_right_logits() {
    let (queue, failed) = (Mutex::new(profiles()), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().pop();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while let Some(path) = next() {
                    if std::panic::catch_unwind(|| play(&path)).is_err() {
                        failed.lock().unwrap().push(path);
                    }
                }
            });
        }
    });
    assert_eq!(failed.into_inner().unwrap(), [] as [&Path; 0]);
}

fn play(profile: &Path) {
    let machine = Machine::read(profile).unwrap();
    let (cpu, expect) = (machine.cpu.unwrap(), machine.expect.unwrap());
    if cpu.arch != "x86_64" {
        return;
    }
    let mut world = World::new(&fs::read_to_string(profile).unwrap());
    let emulator = match cpu.level.as_str() {
        "x86-64-v1" => "qemu-x86_64-static -cpu qemu64",
        "x86-64-v2" => "qemu-x86_64-static -cpu Nehalem",
        "x86-64-v3" => "qemu-x86_64-static -cpu Haswell,check=off",
        // QEMU has no AVX-512. Where this machine lacks it too, the unit test on recorded CPUID values stands in.
        _ => "",
    };
    world.launcher = emulator.split_whitespace().map(String::from).collect();
    // A child leaves the emulator unless told. Below v3 that would hide code that needs more than the baseline.
    if cpu.level.as_str() < "x86-64-v3" || !is_x86_feature_detected!("avx2") {
        world.set("KILN_WORKER_PREFIX", emulator);
    }
    let init = machine.driver.map(|driver| driver.init);
    if init == Some(Init::Hang) {
        world.set("KILN_TIMEOUT", "5");
    }

    let report = world.doctor();
    assert_eq!(gpu_variants(&report), expect.gpus, "{report:#}");
    if !emulator.is_empty() || is_x86_feature_detected!("avx512vl") {
        assert_eq!(report["cpu"]["variant"], expect.cpu, "{report:#}");
    }
    let problems = report["problems"].as_array().unwrap();
    let faulty = machine.gpus.iter().any(|gpu| gpu.fault.is_some()) || expect.gpus.iter().any(|id| id == "none");
    assert_eq!(!problems.is_empty(), faulty || init != Some(Init::Ok), "{report:#}");
    if let Some(Init::Error(code)) = init {
        assert_says(problems[0]["what"].as_str().unwrap(), &[&format!("error {code} (")]);
    }

    let first = expect.gpus.iter().map(String::as_str).find(|&id| id != "none");
    let used = first.or(report["cpu"]["variant"].as_str()).unwrap();
    assert_says(&world.right_logits(), &[&format!("using {used} on")]);
}

#[test]
#[ignore = "needs a dist"]
fn the_default_deadline_outlasts_a_slow_driver_but_not_a_hung_one() {
    let notes = |init: &str| {
        let mut world = World::new(&BLACKWELL.replace("[driver]", &format!("[driver]\n{init}")));
        world.set("KILN_TIMEOUT", "").right_logits()
    };
    let waiting = "waiting for the NVIDIA driver to start (for up to 15 s)";
    thread::scope(|scope| {
        scope.spawn(|| assert_says(&notes("init_seconds = 10"), &[waiting, "using cuda_v13/sm_120"]));
        assert_says(&notes("init = 'hang'"), &[waiting, "no answer in 15 s", "KILN_TIMEOUT=60", "using cpu/"]);
    });
}

#[test]
#[ignore = "needs a dist"]
fn a_bad_card_costs_only_itself() {
    for (fault, rejections, cause) in [("hang", 1, "hung"), ("crash", 2, "crashed"), ("no-context", 1, "error")] {
        let mut world = World::new(&format!("{BLACKWELL}fault = '{fault}'\n{PASCAL}"));
        let report = world.set("KILN_TIMEOUT", "8").doctor();
        assert_eq!(gpu_variants(&report), ["none", "cuda_v12/sm_60"], "{report:#}");
        assert_eq!(report["gpus"][0]["rejected"].as_array().unwrap().len(), rejections, "{report:#}");
        assert_says(&world.right_logits(), &["GPU 0", cause, "Fix: ", "using cuda_v12/sm_60 on GPU 1"]);
    }
}

#[test]
#[ignore = "needs a dist"]
fn a_card_that_is_not_needed_is_not_waited_for() {
    let notes = World::new(&format!("{BLACKWELL}{PASCAL}fault = 'hang'")).right_logits();
    assert!(!notes.contains("hung"), "{notes}");
}

#[test]
#[ignore = "needs a dist"]
fn a_driver_that_crashes_leaves_the_cpu() {
    let world = World::new(&BLACKWELL.replace("[driver]", "[driver]\ninit = 'crash'"));
    assert_says(&world.right_logits(), &["libcuda.so.1 is not used", "crashed", "using cpu/"]);
}

#[test]
#[ignore = "needs a dist"]
fn a_card_from_the_future_asks_for_an_upgrade() {
    let world = World::new(&BLACKWELL.replace("12.0", "14.0"));
    assert_says(&world.right_logits(), &["compute 14.0 is newer than this release", "upgrade Kiln", "using cpu/"]);
}

#[test]
#[ignore = "needs a dist"]
fn what_the_user_demands_is_met_or_refused() {
    let run = |world: &World, flags: &str| world.kiln(&format!("run model.gguf hi -n 1 {flags}"));
    let mut world = World::new(BLACKWELL);
    assert_says(&run(&world, "--variant cuda_v12/sm_120").succeeded().notes, &["using cuda_v12/sm_120"]);
    assert_says(&run(&world, "--variant cpu/x86-64-v1").succeeded().notes, &["using cpu/x86-64-v1"]);
    assert_says(&run(&world, "--variant cuda_v12/sm_60").failed().notes, &["does not run on GPU 0", "compute 12.0"]);
    assert_says(&run(&world, "--variant sm_60").failed().notes, &["there is no variant", "cuda_v12/sm_60"]);
    world.become_machine(&format!("{BLACKWELL}fault = 'nan'"));
    world.set("KILN_HOME", world.path("fresh"));
    assert_says(&run(&world, "--require-gpu").failed().notes, &["wrong numbers", "wrong numbers", "--require-gpu"]);
}

#[test]
#[ignore = "needs a dist"]
fn a_full_card_gets_less_context_and_then_fewer_layers() {
    let mut world = World::new(BLACKWELL);
    world.write_model(&Recipe { layers: 4, heads: 16, kv_heads: 16, ..Recipe::new(Family::Llama, Format::F16) });
    world.become_machine(&BLACKWELL.replace("8192", "128"));
    let notes = world.kiln("run model.gguf hi -n 1 --raw").succeeded().notes;
    assert_says(&notes, &["using cuda_v13/sm_120 on GPU 0 (Blackwell), context 4096"]);

    let passes = world.passes();
    let notes = world.kiln("run model.gguf hi -n 1 --raw --ctx 8192").succeeded().notes;
    assert_says(&notes, &["using cuda_v13/sm_120", "and the output", "cpu/", "for layer", "context 8192"]);
    assert_eq!(world.passes(), 2 * passes, "the card's passes stay, and the CPU's are added");

    let notes = world.kiln("run model.gguf hi -n 1 --raw --gpu-memory 10K").succeeded().notes;
    assert_says(&notes, &["GPU 0 (Blackwell) is not used: no part of the model fits", "using cpu/"]);
}
