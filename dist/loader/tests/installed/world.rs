//! A pretend machine in a folder of its own, with a tiny model and an installed `kiln`.

use std::ffi::OsString;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs};

use kiln_abi::guest::Open;
use kiln_abi::{Backend, Batch, Output, Source, Span};
use kiln_gguf::Format;
use kiln_model::check::HALF_TOLERANCE;
use kiln_model::reference::Reference;
use kiln_model::seeded::Recipe;
use kiln_model::{Engine, Family};
use serde_json::Value;
use tempfile::TempDir;

/// A healthy card that both toolkits serve. Keys that follow it belong to the card.
pub const BLACKWELL: &str = r#"
    [driver]
    cuda = "13.0"
    [[gpu]]
    name = "Blackwell"
    compute = "12.0"
    memory_mib = 8192
"#;

/// A second card, which only the older toolkit serves.
pub const PASCAL: &str = r#"
    [[gpu]]
    name = "Pascal"
    compute = "6.0"
    memory_mib = 8192
"#;

pub struct World {
    pub folder: TempDir,
    pub program: PathBuf,
    /// Words to start `kiln` with.
    pub launcher: Vec<String>,
    pub variables: Vec<(OsString, OsString)>,
}

/// How a command ended, with the lines that `kiln` wrote about itself kept apart from the rest.
#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub text: String,
    pub notes: String,
}

/// A command in progress. Its stdout and stderr share a socket, so that their order shows, and so that it stalls
/// after a few hundred writes that are not read.
pub struct Running {
    pub process: Child,
    output: UnixStream,
    seen: Vec<u8>,
}

pub fn target_folder() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap()
}

static INSTALLED: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(program) = env::var_os("KILN") {
        return program.into();
    }
    let (dist, prefix) = (target_folder().join("dist"), target_folder().join("tmp/loader"));
    _ = fs::remove_dir_all(&prefix);
    let mut install = Command::new("sh");
    install.arg(dist.join("install.sh")).arg("--from").arg(&dist).arg("--prefix").arg(&prefix);
    let output = install.env("KILN_HOME", prefix.join("home")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    prefix.join("bin/kiln")
});

pub fn build_cache() -> PathBuf {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let caches = variable("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap().join(".cache"));
    variable("KILN_BUILD_CACHE").unwrap_or(caches.join("kiln-build"))
}

impl World {
    pub fn new(profile: &str) -> Self {
        let mut world = Self { program: INSTALLED.clone(), ..Self::bare() };
        world.become_machine(profile);
        world
    }

    /// With neither a program nor a machine yet.
    pub fn bare() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut world = Self { folder, program: PathBuf::new(), launcher: Vec::new(), variables: Vec::new() };
        world.write_model(&Recipe::new(Family::Llama, Format::F16));
        world.set("KILN_HOME", world.path("home")).set("KILN_SIM_PTX", build_cache().join("ptx"));
        // Simulated cards share a few busy cores. Tests of deadlines set their own.
        world.set("KILN_TIMEOUT", "200").set("KILN_SIM_THREADS", "1");
        world
    }

    /// The driver's file is left as it is, if there is one, so that passes stay remembered.
    pub fn become_machine(&mut self, profile: &str) {
        let path = self.path("machine.toml");
        fs::write(&path, profile).unwrap();
        if fs::create_dir(self.path("driver")).is_ok() {
            let simulator = target_folder().join("release/libkiln_simulator.so");
            self.variables.extend(kiln_machines::stage(&path, &simulator, &self.path("driver")).unwrap());
        }
    }

    pub fn write_model(&self, recipe: &Recipe) {
        fs::write(self.path("model.gguf"), recipe.generate()).unwrap();
    }

    /// Switches to a private copy of the install, and returns the path of a variant's library there.
    pub fn own_library(&mut self, variant: &str) -> PathBuf {
        let (shared, own) = (self.program.canonicalize().unwrap(), self.path("install"));
        if !own.exists() {
            let copy = Command::new("cp").arg("-r").args([shared.ancestors().nth(2).unwrap(), &own]).status();
            assert!(copy.unwrap().success());
            self.program = own.join("bin/kiln");
        }
        own.join("lib/kiln").join(variant).join("libkiln.so")
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) -> &mut Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut words = self.launcher.iter().map(OsString::from).chain([self.program.clone().into()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args(arguments.split(' ')).env_clear().env("PATH", env::var_os("PATH").unwrap());
        command.envs(self.variables.clone()).current_dir(self.folder.path()).process_group(0);
        command
    }

    pub fn start(&self, arguments: &str) -> Running {
        let (output, input) = UnixStream::pair().unwrap();
        let (input, mut command) = (OwnedFd::from(input), self.command(arguments));
        command.stdin(Stdio::null()).stdout(input.try_clone().unwrap()).stderr(input);
        Running { process: command.spawn().unwrap(), output, seen: Vec::new() }
    }

    pub fn kiln(&self, arguments: &str) -> Outcome {
        self.start(arguments).finish()
    }

    pub fn doctor(&self) -> Value {
        let outcome = self.kiln("doctor --json").succeeded();
        let json = &outcome.text[outcome.text.find("{\n").unwrap()..];
        serde_json::from_str(json).unwrap()
    }

    /// Has `kiln` compute some logits, holds them against the reference, and returns its notes.
    pub fn right_logits(&self) -> String {
        self.logits_are_right(&[1, 5, 9, 200], "")
    }

    /// Likewise for a longer prompt, with more flags.
    pub fn right_logits_with(&self, flags: &str) -> String {
        self.logits_are_right(&[1, 5, 9, 200, 17, 33, 5, 280, 64, 2, 90, 11, 150], flags)
    }

    fn logits_are_right(&self, tokens: &[u32], flags: &str) -> String {
        let (list, length) = (tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(","), tokens.len() as u32);
        let notes =
            self.kiln(format!("logits model.gguf --tokens {list} --out logits {flags}").trim_end()).succeeded().notes;
        let found: Vec<f32> = bytemuck::pod_collect_to_vec(&fs::read(self.path("logits")).unwrap());

        let model = Source::File(&self.path("model.gguf"));
        let options = kiln_abi::Options {
            model,
            context: length,
            sequences: 1,
            threads: 1,
            gpu: None,
            share: Default::default(),
        };
        let mut reference = Engine::<Reference>::open(&options).unwrap();
        let spans = [Span { sequence: 0, position: 0, length, outputs: length }];
        let output = reference.forward(&Batch { tokens, spans: &spans, top: 0 }).unwrap();
        let Output::Logits(expected) = output else { unreachable!() };

        assert_eq!(found.len(), expected.len());
        let wrong: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = f64::from(wrong / expected.iter().map(|b| b * b).sum::<f32>());
        assert!(error <= HALF_TOLERANCE, "an error of {error:e}, with {notes}");
        notes
    }

    /// How many cases of the self-test are remembered as passed.
    pub fn passes(&self) -> usize {
        let folders = fs::read_dir(self.path("home/self-tests")).into_iter().flatten();
        folders.map(|folder| fs::read_dir(folder.unwrap().path()).unwrap().count()).sum()
    }
}

impl Running {
    /// Waits for a note that holds `text`, and for `more` bytes after it.
    pub fn wait_for(&mut self, text: &str, more: usize) {
        let mut byte = [0];
        let mut read = |seen: &mut Vec<u8>| {
            let count = self.output.read(&mut byte).unwrap();
            assert_eq!(count, 1, "kiln ended early: {}", String::from_utf8_lossy(seen));
            seen.extend(byte);
        };
        let from = self.seen.len();
        while !(self.seen.ends_with(b"\n") && String::from_utf8_lossy(&self.seen[from..]).contains(text)) {
            read(&mut self.seen);
        }
        (0..more).for_each(|_| read(&mut self.seen));
    }

    pub fn finish(mut self) -> Outcome {
        self.output.read_to_end(&mut self.seen).unwrap();
        let all = String::from_utf8_lossy(&self.seen);
        let mut pieces = all.split("kiln: ");
        let (mut text, mut notes) = (pieces.next().unwrap().to_owned(), String::new());
        for piece in pieces {
            let (note, rest) = piece.split_once('\n').unwrap();
            notes += &format!("[after {}] {note}\n", text.len());
            text += rest;
        }
        Outcome { status: self.process.wait().unwrap().code(), text, notes }
    }
}

impl Outcome {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn failed(self) -> Self {
        assert_eq!(self.status, Some(1), "{self:#?}");
        self
    }
}

/// Asserts that `text` holds each of `parts`, in this order.
#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    let rest = parts.iter().try_fold(text, |rest, part| Some(rest.split_once(part)?.1));
    assert!(rest.is_some(), "expected {parts:?} in:\n{text}");
}

/// The variant of each card in a report, as profiles write it.
pub fn gpu_variants(report: &Value) -> Vec<&str> {
    report["gpus"].as_array().unwrap().iter().map(|gpu| gpu["variant"].as_str().unwrap_or("none")).collect()
}
