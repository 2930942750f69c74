//! What must hold for every installer.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Installer, Machine, VERSION, release};
use crate::passes;

const OLDER: [&str; 3] = ["0.0.1", "0.0.2", "0.0.3"];

pub struct Trial<'a, I> {
    machine: &'a Machine,
    installer: &'a I,
    /// By version.
    pub packages: BTreeMap<&'static str, PathBuf>,
}

impl<'a, I: Installer> Trial<'a, I> {
    pub const EVERY: [fn(&Self); 6] = [
        Self::upgrade_and_roll_back,
        Self::cut_and_corrupt_downloads,
        Self::full_disk,
        Self::two_at_once,
        Self::kill_at_every_step,
        Self::upgrades_while_running,
    ];

    pub fn new(machine: &'a Machine, installer: &'a I) -> Self {
        let packages = BTreeMap::from([(VERSION, release().join(installer.name(machine, VERSION)))]);
        let mut trial = Self { machine, installer, packages };
        trial.packages.extend(OLDER.map(|version| (version, trial.pack(version, &machine.files_of(version)))));
        trial
    }

    /// Makes a release beside `files`, and returns its package.
    pub fn pack(&self, version: &str, files: &Path) -> PathBuf {
        let package = files.with_file_name(self.installer.name(self.machine, version));
        self.installer.pack(self.machine, version, files, &package);
        self.machine.shell(r#"cd "${1%/*}"; sha256sum "${1##*/}" >SHA256SUMS"#, &[&package]);
        package
    }

    /// Each scenario starts with the first version installed, and ends by uninstalling.
    pub fn run(&self, scenarios: &[fn(&Self)]) {
        let state = || (self.machine.tree(), self.installer.settings(self.machine));
        let before = state();
        for scenario in scenarios {
            self.install(OLDER[0]);
            scenario(self);
            passes(&mut self.installer.uninstall(self.machine));
            // The uninstaller of setup.exe returns before it has finished.
            eventually(|| (self.machine.tree() == before.0).then_some(()));
            assert_eq!(state(), before);
        }
    }

    pub fn install(&self, version: &str) -> String {
        let said = passes(&mut self.installer.install(self.machine, &self.packages[version]));
        assert_eq!(self.version(), version);
        said
    }

    /// Of the `kiln` that starts, whose library must be that version's and pass its self-test.
    pub fn version(&self) -> String {
        let report = json_of(self.installer.kiln(self.machine).args(["doctor", "--json"])).expect("kiln is broken");
        report["version"].as_str().unwrap().into()
    }

    fn answer(&self) -> Vec<u8> {
        let mut kiln = self.installer.kiln(self.machine);
        kiln.arg("run").arg(&self.machine.model).args(["Hello", "--raw", "-n", "8", "--temp", "0"]);
        let output = kiln.output().unwrap();
        assert!(output.status.success() && output.stdout.len() > 1, "{output:?}");
        output.stdout
    }

    pub fn upgrade_and_roll_back(&self) {
        let answer = self.answer();
        self.install(VERSION);
        self.answer();
        passes(&mut self.installer.roll_back(self.machine, OLDER[0], &self.packages[OLDER[0]]));
        assert_eq!((&*self.version(), self.answer()), (OLDER[0], answer));
    }

    pub fn cut_and_corrupt_downloads(&self) {
        let (package, tree) = (&self.packages[OLDER[1]], self.machine.tree());
        let whole = fs::read(package).unwrap();
        let middle = whole.len() as u64 / 2;
        for is_cut in [true, false] {
            let file = fs::File::options().write(true).open(package).unwrap();
            if is_cut { file.set_len(middle) } else { file.write_all_at(b"noise", middle) }.unwrap();
            drop(file);
            assert!(!succeeds(&mut self.installer.install(self.machine, package)));
            assert_eq!((&*self.version(), &self.machine.tree()), (OLDER[0], &tree));
            fs::write(package, &whole).unwrap();
        }
    }

    pub fn full_disk(&self) {
        let tree = self.machine.tree();
        let enough = (0..200).step_by(7).find(|&free| {
            self.machine.leave_free(free);
            let succeeded = succeeds(&mut self.installer.install(self.machine, &self.packages[OLDER[1]]));
            assert_eq!(self.version(), OLDER[usize::from(succeeded)], "with {free} MiB free");
            assert!(succeeded || self.machine.tree() == tree, "with {free} MiB free, files were left");
            succeeded
        });
        assert!(enough > Some(0));
        self.machine.leave_free(2000);
    }

    /// An installer may wait for the other or, as dpkg does, refuse.
    pub fn two_at_once(&self) {
        let install = |version| succeeds(&mut self.installer.install(self.machine, &self.packages[version]));
        let succeeded = thread::scope(|scope| {
            [OLDER[1], OLDER[2]].map(|version| scope.spawn(move || install(version))).map(|one| one.join().unwrap())
        });
        let version = self.version();
        assert!(succeeded == [true; 2] || I::REFUSES_A_SECOND);
        assert!(succeeded[0] && version == OLDER[1] || succeeded[1] && version == OLDER[2], "{succeeded:?} {version}");
    }

    /// Two upgrades pass over a server, whose worker then dies.
    pub fn upgrades_while_running(&self) {
        let mut kiln = self.installer.kiln(self.machine);
        let mut server = kiln.arg("serve").arg(&self.machine.model).stdin(Stdio::null()).spawn().unwrap();
        let curl = |path: &str, options: &[&str]| {
            json_of(self.machine.command("curl").args(options).args(["-sf", &format!("127.0.0.1:11434/v1/{path}")]))
        };
        let models = eventually(|| curl("models", &[])).expect("the server did not start");
        let request = json!({"model": models["data"][0]["id"], "prompt": "Hello", "max_tokens": 8, "temperature": 0});
        let ask = || curl("completions", &["--json", &request.to_string()]).expect("no answer")["choices"].take();
        let answer = ask();

        self.install(OLDER[1]);
        self.install(OLDER[2]);
        // The namespace has only this test's processes.
        let workers = || self.machine.shell("grep -lse '--kiln-worke[r]' /proc/[0-9]*/cmdline | cut -d/ -f3", &[]);
        passes(Command::new("sh").args(["-c", "kill -9 $0", &workers()]));
        assert_eq!(ask(), answer);

        server.kill().unwrap();
        server.wait().unwrap();
        eventually(|| workers().is_empty().then_some(())).expect("a worker outlived the server");
    }

    /// After each kill one whole version runs, and the same installer then finishes the job.
    pub fn kill_at_every_step(&self) {
        let (machine, (calls, marks), package) = (self.machine, I::STEPS, &self.packages[OLDER[2]]);
        self.install(OLDER[1]);
        let (saved, trace) = (machine.scratch.join("saved"), machine.scratch.join("trace"));
        machine.shell(r#"cp -a "$1" "$2""#, &[&machine.home, &saved]);
        let upgrade = || self.installer.upgrade(machine, package);
        assert!(succeeds(&mut strace(&upgrade(), &trace, calls, None)));
        let files = machine.tree().lines().count();

        let (mut counts, mut survivors) = (BTreeMap::new(), Vec::new());
        for step in fs::read_to_string(&trace).unwrap().lines() {
            let call = step.split('(').next().unwrap();
            let count = counts.entry(call).and_modify(|count| *count += 1).or_insert(1);
            if !marks.iter().any(|mark| step.contains(mark)) {
                continue;
            }
            machine.shell(r#"rm -r "$1"; cp -a "$2" "$1""#, &[&machine.home, &saved]);
            assert!(!succeeds(&mut strace(&upgrade(), &trace, call, Some(*count))), "no kill at {step}");
            survivors.push(self.version());
            passes(&mut upgrade());
            assert_eq!(machine.tree().lines().count(), files, "after a kill at {step}:\n{}", machine.tree());
        }
        println!("killed at {} steps", survivors.len());
        survivors.dedup();
        assert_eq!(survivors, OLDER[1..]);
    }
}

/// Lists the `calls` of a command in `trace`, and kills it as it makes the one numbered `fatal`.
fn strace(command: &Command, trace: &Path, calls: &str, fatal: Option<u32>) -> Command {
    let mut strace = Command::new("strace");
    strace.args(["-qq", "-s", "80", "-e", "signal=none", "-e", &format!("trace={calls}"), "-o"]).arg(trace);
    strace.args(fatal.map(|number| format!("--inject={calls}:signal=KILL:when={number}")));
    strace.arg(command.get_program()).args(command.get_args()).current_dir(command.get_current_dir().unwrap());
    strace.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    strace
}

fn succeeds(command: &mut Command) -> bool {
    command.output().unwrap().status.success()
}

fn json_of(command: &mut Command) -> Option<Value> {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    output.status.success().then(|| serde_json::from_slice(&output.stdout).unwrap())
}

fn eventually<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            None if start.elapsed() < Duration::from_mins(1) => thread::sleep(Duration::from_millis(200)),
            outcome => return outcome,
        }
    }
}
