//! A temporary install, with the baseline CPU variant and a small seeded model.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use kiln_gguf::Format;
use kiln_model::Family;
use kiln_model::seeded::Recipe;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

pub const CPU: &str = "cpu/x86-64-v1";
/// In the folder where commands run.
pub const MODEL: &str = "modèle 小.gguf";

pub struct Install(TempDir);

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Install {
    pub fn new() -> Self {
        let install = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let program = Path::new(env!("CARGO_BIN_EXE_kiln"));
        fs::create_dir(install.path("bin")).unwrap();
        fs::hard_link(program, install.path("bin/kiln")).unwrap();

        let library = fs::read(program.with_file_name("examples/libcpu_variant.so"));
        let library = library.expect("the cpu_variant example is built by `cargo test` without `--test`");
        let manifest = serde_json::json!({
            "version": env!("CARGO_PKG_VERSION"),
            "target": "linux-x86_64",
            "abi": kiln_abi::ABI_VERSION,
            "variants": [{
                "id": CPU,
                "library": format!("{CPU}/libkiln.so"),
                "sha256": format!("{:x}", Sha256::digest(&library)),
                "bytes": library.len(),
            }],
        });
        install.write(&format!("lib/kiln/{CPU}/libkiln.so"), library);
        install.write("lib/kiln/manifest.json", manifest.to_string());
        install.write(MODEL, Recipe::new(Family::Llama, Format::F32).generate());
        install
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// The installed program, with no setting of the caller's and no GPU driver.
    pub fn kiln(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.path("bin/kiln"));
        command.args(arguments).current_dir(&self.0).env_clear();
        command.env("KILN_HOME", self.path("home")).env("KILN_DRIVER", self.path("no driver"));
        command
    }

    pub fn run(&self, arguments: &[&str], stdin: impl AsRef<[u8]>) -> Outcome {
        self.write("stdin", stdin);
        Outcome::of(self.kiln(arguments).stdin(fs::File::open(self.path("stdin")).unwrap()))
    }
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code().unwrap(), stdout, stderr }
    }
}
