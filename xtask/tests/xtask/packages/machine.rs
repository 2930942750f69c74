//! A user's machine: a disk that can fill up, and a way to run the target's programs.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use kiln_gguf::Format;
use kiln_model::Family;
use kiln_model::seeded::Recipe;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{VERSION, release};
use crate::{XTASK, passes, repository};

/// Set in the namespace, to the scratch folder.
const INSIDE: &str = "KILN_TEST_MACHINE";

pub struct Machine {
    pub target: &'static str,
    /// Not on the machine's disk.
    pub scratch: PathBuf,
    pub disk: PathBuf,
    /// On the disk. Kiln is installed somewhere in it.
    pub home: PathBuf,
    pub model: PathBuf,
    pub environment: BTreeMap<String, String>,
}

impl Machine {
    /// Runs the calling test again in namespaces of its own, where it may mount things and all its processes end with
    /// it. There this returns the machine; here it returns none, once that run has passed.
    pub fn enter(target: &'static str) -> Option<Self> {
        if let Some(scratch) = env::var_os(INSIDE) {
            return Some(Self::new(target, scratch.into()));
        }
        let mut simulate = Command::new(XTASK);
        simulate.args(["simulate", "/dev/null", "--target", target, "--", "unshare", "--map-root-user", "--mount"]);
        simulate.args([
            "--pid",
            "--kill-child",
            "--mount-proc",
            "--net",
            "sh",
            "-c",
            "ip link set lo up && \"$@\"",
            "sh",
        ]);
        simulate.arg(env::current_exe().unwrap());
        simulate.args(["--ignored", "--nocapture", "--exact", thread::current().name().unwrap()]);
        let scratch = tempfile::tempdir().unwrap();
        let said = passes(simulate.env(INSIDE, scratch.path()));
        assert!(said.contains("1 passed"), "{said}");
        println!("{said}");
        None
    }

    fn new(target: &'static str, scratch: PathBuf) -> Self {
        let disk = scratch.join("disk");
        fs::create_dir(&disk).unwrap();
        passes(Command::new("mount").args(["-t", "tmpfs", "tmpfs"]).arg(&disk));
        let home = disk.join("Zoë's [new] 家");
        let model = home.join("modèle.gguf");
        fs::create_dir(&home).unwrap();
        fs::write(&model, Recipe::new(Family::Llama, Format::Q8_0).generate()).unwrap();
        let state = scratch.join("state").display().to_string();
        let environment = [("KILN_HOME", &*state), ("no_proxy", "127.0.0.1"), ("KILN_TIMEOUT", "120")];
        let environment = environment.map(|(name, value)| (name.into(), value.into())).into();
        Self { target, scratch, disk, home, model, environment }
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.envs(&self.environment).current_dir(&self.scratch);
        command
    }

    /// Runs a shell's `line`, in which $1, $2 and so on are `paths`.
    pub fn shell(&self, line: &str, paths: &[&Path]) -> String {
        passes(self.command("sh").args(["-ec", line, "sh"]).args(paths))
    }

    /// Every name in the home folder, but for dpkg's own records.
    pub fn tree(&self) -> String {
        self.shell(r#"cd "$1"; find . -name dpkg -prune -o -print | sort"#, &[&self.home])
    }

    pub fn leave_free(&self, mebibytes: usize) {
        let resize =
            format!(r#"mount -o remount,size=$(($(df --output=used "$1" | tail -1) + {mebibytes} * 1024))k "$1""#);
        self.shell(&resize, &[&self.disk]);
    }

    /// The release's unpacked archive, as another version. It has only the program and the least CPU variant, whose
    /// library is made to differ from every other version's.
    pub fn files_of(&self, version: &str) -> PathBuf {
        let [released, name] = [VERSION, version].map(|version| format!("kiln-{version}-{}", self.target));
        let (folder, unpacked) = (self.scratch.join(version), self.scratch.join(&released));
        if !unpacked.exists() {
            self.shell(
                r#"if [ -f "$1.zip" ]; then unzip "$1.zip"; else tar -xf "$1.tar.gz"; fi"#,
                &[&release().join(released)],
            );
        }
        let files = folder.join(name);
        self.shell(r#"mkdir -p "$2"; cp -r "$1/bin" "$2""#, &[&unpacked, &files]);

        let mut manifest: Value =
            serde_json::from_slice(&fs::read(unpacked.join("lib/kiln/manifest.json")).unwrap()).unwrap();
        let mut variant = manifest["variants"][0].take();
        let path = Path::new("lib/kiln").join(variant["library"].as_str().unwrap());
        assert!(path.starts_with("lib/kiln/cpu"));
        let library = [fs::read(unpacked.join(&path)).unwrap(), version.into()].concat();
        crate::executable(&files.join(path), &library);
        (variant["sha256"], variant["bytes"]) =
            (json!(format!("{:x}", Sha256::digest(&library))), json!(library.len()));
        (manifest["version"], manifest["variants"]) = (json!(version), json!([variant]));
        fs::write(files.join("lib/kiln/manifest.json"), manifest.to_string()).unwrap();
        files
    }
}

pub fn source(name: &str) -> PathBuf {
    repository().join("dist/install").join(name)
}
