//! variants.toml and the options that select from it.

use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::{fails, passes, repository};

/// A copy of variants.toml, two empty modules, and a cache of their own.
struct Project(TempDir);

impl Project {
    fn with(edit: impl Fn(String) -> String) -> Self {
        let folder = TempDir::new().unwrap();
        let matrix = edit(fs::read_to_string(repository().join("variants.toml")).unwrap());
        for (name, text) in [("matrix.toml", matrix.as_str()), ("attention.cu", ""), ("iq3_s.cu", "")] {
            fs::write(folder.path().join(name), text).unwrap();
        }
        Self(folder)
    }

    fn xtask(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
        command.args(arguments.split(' ')).env("KILN_BUILD_CACHE", self.0.path().join("cache"));
        command.arg("--matrix").arg(self.0.path().join("matrix.toml")).arg("--kernels").arg(self.0.path());
        command
    }

    fn variants(&self, options: &str) -> Vec<Value> {
        let plan: Value = serde_json::from_str(&passes(&mut self.xtask(&format!("plan --json{options}")))).unwrap();
        plan["variants"].as_array().unwrap().clone()
    }
}

#[test]
fn the_matrix_has_23_variants_however_an_editor_saved_it() {
    let variants = Project::with(|text| text).variants("");
    assert_eq!(variants.len(), 23);
    assert_eq!(Project::with(|text| format!("\u{feff}{}", text.replace('\n', "\r\n"))).variants(""), variants);
}

#[test]
fn the_last_override_that_matches_sets_a_modules_level() {
    let rule = "[[cicc.override]]\nmodules = ['iq3_s']\narchitectures = ['sm_120']\nlevel = 'O0'\nreason = 'a test'\n";
    let project = Project::with(|text| text + rule);
    let levels = |options| -> Vec<String> {
        let pair = |cicc: &Value| format!("{} {}", cicc["attention"], cicc["iq3_s"]).replace('"', "");
        project.variants(options).iter().map(|variant| pair(&variant["cicc"])).collect()
    };
    assert_eq!(levels(" --only cuda_v13/sm_90 --only cuda_v13/sm_1??"), ["O3 O3", "O3 O3", "O3 O0"]);
    assert_eq!(levels(" --only *3/sm_90 --only *3/sm_1?? --toolkit cuda_v13=13.2.51"), ["O3 O3", "O1 O1", "O1 O0"]);
}

#[test]
fn a_bare_version_in_an_override_covers_no_later_one() {
    for (toolkits, level) in [("13.0.88", "O3"), ("13.0", "O3"), ("13.2", "O1"), ("13.2.51", "O1"), ("13.2.5", "O3")] {
        let project = Project::with(|text| text.replace(">=13.2.0, <13.2.86", toolkits));
        let variants = project.variants(" --only cuda_v13/sm_120 --toolkit cuda_v13=13.2.51");
        assert_eq!(variants[0]["cicc"]["iq3_s"], level, "{toolkits}");
    }
}

#[test]
fn a_mistake_is_shown_with_its_line_and_fix_before_any_work() {
    for (right, wrong, fix) in [
        ("levels = [", "level = [", "expected `levels`"),
        ("\"x86-64-v4\"", "\"x86-64-v5\"", "expected one of `x86-64-v1`"),
        ("= [\"sm_75\"", "= [\"sm_70\"", "nvcc 13.0.88 cannot target sm_70: remove it, or use one of sm_75"),
        ("= [\"sm_75\"", "= [\"7.5\"", "as in sm_86"),
        ("\"sm_52\"", "\"sm52\"", "as in sm_86"),
        ("sm_100+", "sm_10+", "no toolkit can target sm_10: use one of sm_50"),
        (">=13.2.0, <", ">=13.2.0 <", "a range such as"),
        ("toolkit = \"12.8.93\"", "toolkit = \"12.9.1\"", "`cargo xtask pin 12.9.1`"),
        ("toolkit = \"12.8.93\"", "toolkit = \"/no/cuda\"", "holds no working CUDA toolkit"),
        ("[cuda.cuda_v13]", "[cuda.cuda_v14]", "compiles cuda_v13"),
        ("default = \"O3\"", "default = \"O4\"", "`O3`"),
        ("toolkits = ", "modules = ['iq3s']\ntoolkits = ", "use attention, iq3_s"),
        ("reason = \"O2", "reason = \"\" # ", "say why"),
    ] {
        let project = Project::with(|text| text.replacen(right, wrong, 1));
        let before = fs::read_to_string(repository().join("variants.toml")).unwrap();
        let line = before[..before.find(right).unwrap()].matches('\n').count() + 1;
        let said = fails(&mut project.xtask("dist"));
        assert!(said.starts_with("error") && said.contains(&format!("line {line}:")) && said.contains(fix), "{said}");
    }
}

#[test]
fn options_that_select_nothing_real_are_refused() {
    let project = Project::with(|text| text);
    for (options, cause) in [
        ("--only sm_90", "matches none of the variants: cpu/x86-64-v1"),
        ("--toolkit cuda_13=13.2.51", "the families are cuda_v12, cuda_v13"),
        ("--toolkit cuda_v12=13.2.51", "compiles cuda_v13, not cuda_v12"),
        ("--target linux-aarch64 --only cpu/x86*", "matches none of the variants: cpu/armv8"),
        ("--target linux-aarch64 --target linux-x86_64 --only cpu/x86*", "leaves no variant for linux-aarch64"),
    ] {
        let said = fails(&mut project.xtask(&format!("dist {options}")));
        assert!(said.contains(cause), "{said}");
    }
}
