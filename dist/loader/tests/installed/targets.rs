//! The other targets' packages under Wine and QEMU, and the host's on the oldest glibc.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use kiln_machines::Machine;
use serde_json::Value;

use crate::machines::profiles;
use crate::processes::{LONG_ANSWER, signal};
use crate::world::{BLACKWELL, World, assert_says, build_cache, gpu_variants, target_folder};

const WINDOWS: &str = "windows-x86_64";
const ARM: &str = "linux-aarch64";

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

impl World {
    /// A machine of another target, with that target's archive unpacked in a folder that is awkward to name.
    fn of(target: &str, profile: &str) -> Self {
        let dist = env::var_os("KILN_OTHER_TARGETS").map_or(target_folder().join("other-targets"), PathBuf::from);
        let (name, mut world) = (format!("kiln-{}-{target}", env!("CARGO_PKG_VERSION")), Self::bare());
        let install = world.path("Jürgen's 模型");
        fs::create_dir(&install).unwrap();
        let (unpack, ending, program) = match target {
            WINDOWS => (["unzip", "-q"], "zip", "bin/kiln.exe"),
            _ => (["tar", "-xzf"], "tar.gz", "bin/kiln"),
        };
        output(Command::new(unpack[0]).arg(unpack[1]).arg(dist.join(format!("{name}.{ending}"))).current_dir(&install));
        world.program = install.join(name).join(program);

        fs::write(world.path("machine.toml"), profile).unwrap();
        let mut simulate = Command::new(target_folder().join("release/xtask"));
        simulate.arg("simulate").arg(world.path("machine.toml")).args(["--target", target, "--", "env", "-0"]);
        let environment = output(&mut simulate);
        let variables = environment.split('\0').filter_map(|variable| variable.split_once('='));
        world.variables.splice(..0, variables.map(|(name, value)| (name.into(), value.into())));
        world.launcher = vec![world.get("KILN_RUNNER")];
        world
    }

    fn get(&self, name: &str) -> String {
        self.variables.iter().rfind(|(known, _)| known == name).unwrap().1.to_str().unwrap().into()
    }

    fn has(&self, variant: &str) -> bool {
        self.program.ancestors().nth(2).unwrap().join("lib/kiln").join(variant).exists()
    }

    /// Wine's processes are not their parents' children, so a worker is known by its folder.
    fn worker(&self) -> Option<i32> {
        let is_worker = |process: &Path| {
            let is_here = fs::read_link(process.join("cwd")).is_ok_and(|folder| folder == self.folder.path());
            is_here && fs::read_to_string(process.join("cmdline")).is_ok_and(|words| words.contains("--kiln-worker"))
        };
        let process = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path()).find(|path| is_worker(path))?;
        process.file_name()?.to_str()?.parse().ok()
    }
}

/// Plays each of a target's profiles whose variants the archive has. One of them must use a card.
fn play(target: &str, is_its: fn(&Machine) -> bool) {
    let mut cards = 0;
    for path in profiles().into_iter().filter(|path| is_its(&Machine::read(path).unwrap())) {
        let (world, expect) =
            (World::of(target, &fs::read_to_string(&path).unwrap()), Machine::read(&path).unwrap().expect.unwrap());
        let used: Vec<_> = expect.gpus.iter().filter(|id| *id != "none").collect();
        if !used.iter().all(|id| world.has(id)) {
            println!("{} is not played, since the archive lacks its variant", path.display());
            continue;
        }
        let report = world.doctor();
        assert_eq!(gpu_variants(&report), expect.gpus, "{report:#}");
        assert_eq!(report["target"], target);
        // Wine shows the real processor, whatever level the profile has.
        let cpu = report["cpu"]["variant"].as_str().unwrap();
        assert!(cpu == expect.cpu || target == WINDOWS, "{report:#}");
        assert_says(&world.right_logits(), &[&format!("using {} on", used.first().map_or(cpu, |id| id))]);
        cards += used.len();
    }
    assert!(cards > 0);
}

#[test]
#[ignore = "needs the other targets' dist"]
fn windows_profiles_get_their_variants_and_right_logits() {
    play(WINDOWS, |machine| machine.os.as_deref() == Some("windows"));
}

#[test]
#[ignore = "needs the other targets' dist"]
fn arm_profiles_get_their_variants_and_right_logits() {
    play(ARM, |machine| machine.cpu.as_ref().is_some_and(|cpu| cpu.arch == "aarch64"));
}

#[test]
#[ignore = "needs a dist and QEMU"]
fn glibc_2_17_alone_is_enough() {
    let supplies = fs::read_dir(build_cache().join("toolkits")).unwrap().map(|entry| entry.unwrap().path());
    let sysroot =
        supplies.map(|folder| folder.join("x86_64-conda-linux-gnu/sysroot")).find(|root| root.exists()).unwrap();
    assert!(sysroot.join("lib64/libc-2.17.so").exists());
    let (mut world, emulator) = (World::new(""), "qemu-x86_64-static -E LD_LIBRARY_PATH=/lib64");
    world.launcher = emulator.split(' ').map(String::from).collect();
    world.set("KILN_WORKER_PREFIX", emulator).set("QEMU_LD_PREFIX", &sysroot);
    assert_says(&world.right_logits(), &["using cpu/"]);
}

#[test]
#[ignore = "needs the other targets' dist"]
fn windows_takes_its_driver_from_system32_alone_and_keeps_state_in_local_app_data() {
    let mut world = World::of(WINDOWS, BLACKWELL);
    let (driver, prefix) = (world.get("KILN_DRIVER"), world.path("wine"));
    output(Command::new("cp").arg("-a").arg(world.get("WINEPREFIX")).arg(&prefix));
    let search_path = format!("{};Z:{}", world.get("WINEPATH"), world.path("on-path").display());
    world.set("WINEPREFIX", &prefix).set("WINEPATH", search_path).set("KILN_DRIVER", "").set("KILN_HOME", "");
    let plant = |folder: &Path, name: &str| {
        fs::create_dir_all(folder).unwrap();
        fs::copy(&driver, folder.join(name)).unwrap();
    };
    for folder in [world.folder.path(), world.program.parent().unwrap(), &world.path("on-path")] {
        plant(folder, "nvcuda.dll");
        // cudarc's own search would take this one first, and nothing would have started it.
        plant(folder, "cuda.dll");
    }
    assert_eq!(world.doctor()["driver"], Value::Null);

    plant(&prefix.join("drive_c/windows/system32"), "nvcuda.dll");
    assert_eq!(world.doctor()["driver"]["library"], r"C:\windows\system32\nvcuda.dll");
    assert_says(&world.right_logits(), &["using cuda_v13/sm_120"]);
    let mut users = fs::read_dir(prefix.join("drive_c/users")).unwrap().map(|user| user.unwrap().path());
    assert!(users.any(|user| user.join("AppData/Local/kiln/self-tests").exists()));
    output(Command::new("wineserver").arg("--wait").env("WINEPREFIX", &prefix));
}

#[test]
#[ignore = "needs the other targets' dist"]
fn on_windows_a_driver_that_hangs_or_crashes_leaves_the_cpu() {
    for (init, cause) in [("hang", "no answer in 5 s"), ("crash", "crashed")] {
        let mut world = World::of(WINDOWS, &BLACKWELL.replace("[driver]", &format!("[driver]\ninit = '{init}'")));
        assert_says(&world.set("KILN_TIMEOUT", "5").right_logits(), &["nvcuda.dll is not used", cause, "using cpu/"]);
    }
}

#[test]
#[ignore = "needs the other targets' dist"]
fn on_windows_a_killed_worker_is_replaced_and_none_outlives_kiln() {
    let world = World::of(WINDOWS, "");
    fs::rename(world.path("model.gguf"), world.path("módel模型.gguf")).unwrap();
    let long_answer = LONG_ANSWER.replace("model.gguf", "módel模型.gguf");
    let whole = world.kiln(&long_answer).succeeded().text;
    let in_mid_answer = || {
        let mut running = world.start(&long_answer);
        running.wait_for("using", 1);
        running
    };

    let running = in_mid_answer();
    signal(world.worker().unwrap(), libc::SIGKILL);
    let outcome = running.finish().succeeded();
    assert_says(&outcome.notes, &["using cpu/", "crashed or was killed", "using cpu/"]);
    assert_eq!(outcome.text, whole);

    let mut running = in_mid_answer();
    assert!(world.worker().is_some());
    running.process.kill().unwrap();
    let start = Instant::now();
    while world.worker().is_some() {
        assert!(start.elapsed() < Duration::from_secs(30), "the worker is an orphan");
        thread::sleep(Duration::from_millis(50));
    }
}
