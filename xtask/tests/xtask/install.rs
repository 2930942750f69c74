//! install.sh, on small releases whose `kiln` is a script that prints its own version and its library's.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::{executable, fails, passes, repository, serve};

const WORKING: &str = r#"echo "VERSION $(cat "$(dirname "$(readlink -f "$0")")/../lib/kiln/engine")""#;

const MAN_PAGE: &str = "share/man/man1/kiln.1";

struct Machine {
    folder: TempDir,
    prefix: PathBuf,
}

fn script() -> PathBuf {
    repository().join("dist/install/install.sh")
}

impl Machine {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        Self { prefix: folder.path().join("Zoë's [new] home/.local"), folder }
    }

    fn with_version_1() -> Self {
        let machine = Self::new();
        passes(&mut machine.install(&machine.release("1.0.0")));
        machine
    }

    fn release(&self, version: &str) -> PathBuf {
        self.release_of(version, format!("#!/bin/sh\n{}", WORKING.replace("VERSION", version)).as_bytes())
    }

    fn release_of(&self, version: &str, program: &[u8]) -> PathBuf {
        let (release, name) = (self.folder.path().join(version), format!("kiln-{version}-linux-x86_64"));
        executable(&release.join(&name).join("bin/kiln"), program);
        executable(&release.join(&name).join("lib/kiln/engine"), version.as_bytes());
        executable(&release.join(&name).join("lib/kiln/weight"), &[0; 100_000]);
        if version != "0.1.0" {
            executable(&release.join(&name).join(MAN_PAGE), version.as_bytes());
        }
        let pack = format!("tar -czf {name}.tar.gz {name} && sha256sum {name}.tar.gz >SHA256SUMS");
        passes(Command::new("sh").args(["-c", &pack]).current_dir(&release));
        release
    }

    fn installer(&self) -> Command {
        let mut command = Command::new("sh");
        command.arg(script()).arg("--prefix").arg(&self.prefix);
        command
    }

    fn install(&self, release: &Path) -> Command {
        let mut command = self.installer();
        command.arg("--from").arg(release);
        command
    }

    /// The version that runs, which must be its library's and its man page's too.
    fn version(&self) -> String {
        let said = passes(&mut Command::new(self.prefix.join("bin/kiln")));
        let (program, library) = said.trim().split_once(' ').unwrap();
        assert_eq!(program, library);
        assert_eq!(fs::read_to_string(self.prefix.join(MAN_PAGE)).unwrap_or(program.into()), program);
        program.into()
    }

    fn kept(&self) -> Vec<String> {
        let versions = fs::read_dir(self.prefix.join("lib/kiln/versions")).unwrap();
        let mut kept: Vec<_> = versions.map(|entry| entry.unwrap().file_name().to_str().unwrap()[..5].into()).collect();
        kept.sort();
        kept
    }
}

#[test]
fn installs_upgrades_rolls_back_and_leaves_no_trace() {
    let machine = Machine::new();
    let said = passes(&mut machine.install(&machine.release("1.0.0")));
    let export = said.lines().find(|line| line.contains("export PATH")).unwrap();
    assert_eq!(passes(Command::new("sh").args(["-c", &format!("{export}; kiln")])), "1.0.0 1.0.0\n");

    for version in ["2.0.0", "3.0.0"] {
        passes(&mut machine.install(&machine.release(version)));
        assert_eq!(machine.version(), version);
    }
    passes(&mut machine.install(&machine.release("3.0.0")));
    assert_eq!(machine.kept(), ["2.0.0", "3.0.0"]);
    passes(machine.installer().args(["--version", "2.0.0"]));
    assert_eq!(machine.version(), "2.0.0");
    passes(machine.install(&machine.release("4.0.0")).arg("--version=v3.0.0"));
    assert_eq!(machine.version(), "3.0.0");
    assert!(fails(machine.install(&machine.release("4.0.0")).arg("--version=5.0.0")).contains("lists no kiln-5.0.0"));

    passes(machine.installer().arg("--uninstall"));
    assert!(!machine.prefix.parent().unwrap().exists());
}

#[test]
fn a_prefix_of_version_0_1_0_upgrades_and_rolls_back() {
    let machine = Machine::new();
    let (prefix, unpacked) = (&machine.prefix, machine.release("0.1.0").join("kiln-0.1.0-linux-x86_64"));
    let folders = ["lib/kiln/versions", "lib/kiln", "lib", "bin"].map(|folder| prefix.join(folder));
    folders.iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    fs::write(prefix.join("lib/kiln/folders"), folders.map(|folder| format!("{}\n", folder.display())).concat())
        .unwrap();
    fs::rename(unpacked, prefix.join("lib/kiln/versions/0.1.0_20270101120000_77")).unwrap();
    symlink("../lib/kiln/versions/0.1.0_20270101120000_77/bin/kiln", prefix.join("bin/kiln")).unwrap();

    passes(&mut machine.install(&machine.release("1.0.0")));
    assert!(machine.version() == "1.0.0" && prefix.join(MAN_PAGE).exists());
    passes(machine.installer().args(["--version", "0.1.0"]));
    assert!(machine.version() == "0.1.0" && !prefix.join(MAN_PAGE).is_symlink());
    passes(machine.installer().arg("--uninstall"));
    assert_eq!(fs::read_dir(prefix).unwrap().count(), 0);
}

#[test]
#[ignore = "needs BusyBox"]
fn busybox_is_enough() {
    let machine = Machine::new();
    let tools = machine.folder.path().join("tools");
    fs::create_dir(&tools).unwrap();
    passes(Command::new("busybox").args(["--install", "-s"]).arg(&tools));
    let run = |installer: &mut Command| passes(installer.env_clear().env("PATH", &tools).env("TMPDIR", "/nowhere"));
    for version in ["1.0.0", "2.0.0", "3.0.0"] {
        run(&mut machine.install(serve(machine.release(version)).as_ref()));
        assert_eq!(machine.version(), version);
    }
    assert_eq!(machine.kept(), ["2.0.0", "3.0.0"]);
    run(machine.installer().arg("--uninstall"));
    assert!(!machine.prefix.exists());
}

#[test]
fn what_is_not_kilns_stays() {
    let machine = Machine::new();
    let (release, program) = (machine.release("1.0.0"), machine.prefix.join("bin/kiln"));
    executable(&program, b"pottery");
    assert!(fails(&mut machine.install(&release)).contains("another program"));
    passes(machine.installer().arg("--uninstall"));
    assert_eq!(fs::read(&program).unwrap(), b"pottery");

    fs::remove_file(program).unwrap();
    executable(&machine.prefix.join(MAN_PAGE), b"pottery");
    passes(&mut machine.install(&release));
    executable(&machine.prefix.join("lib/kiln/model.gguf"), b"weights");
    passes(machine.installer().arg("--uninstall"));
    assert_eq!(fs::read(machine.prefix.join(MAN_PAGE)).unwrap(), b"pottery");
    assert_eq!(fs::read_dir(machine.prefix.join("bin")).unwrap().count(), 0);
    assert_eq!(fs::read_dir(machine.prefix.join("lib/kiln")).unwrap().count(), 1);
}

#[test]
fn a_bad_release_or_a_full_disk_leaves_the_old_version() {
    let machine = Machine::with_version_1();
    let cut = machine.release("2.0.0");
    let archive = fs::File::options().write(true).open(cut.join("kiln-2.0.0-linux-x86_64.tar.gz")).unwrap();
    archive.set_len(200).unwrap();
    let mut no_room = Command::new("sh");
    no_room
        .args(["-c", "ulimit -f 20; exec sh \"$@\"", "sh"])
        .args(machine.install(&machine.release("5.0.0")).get_args());

    for (mut install, cause) in [
        (machine.install(&cut), "cut or corrupt"),
        (machine.install(&machine.release_of("3.0.0", b"#!/bin/sh\nexit 1")), "does not start"),
        (machine.install(&machine.release_of("4.0.0", b"#!/bin/sh\n[ $1 != doctor ]")), "no variant"),
        (no_room, "disk full"),
        (machine.install("nowhere".as_ref()), "cannot get SHA256SUMS"),
    ] {
        let said = fails(&mut install);
        assert!(said.contains(cause), "{said}");
        assert_eq!((machine.version().as_str(), machine.kept().len()), ("1.0.0", 1));
    }
}

#[test]
fn a_kill_at_any_step_leaves_one_whole_version() {
    let machine = Machine::with_version_1();
    let (old, new) = (machine.folder.path().join("1.0.0"), machine.release("2.0.0"));
    // Each tool that writes counts its calls, and kills the installer after the chosen one.
    let (shims, calls) = (machine.folder.path().join("shims"), machine.folder.path().join("calls"));
    for tool in ["cat", "ln", "mkdir", "mv", "rm", "rmdir", "tar", "tr"] {
        let shim = format!(
            "#!/bin/sh\nPATH=${{PATH#*:}}; {tool} \"$@\"; status=$?; echo >>\"$CALLS\"\n\
             [ $(wc -l <\"$CALLS\") != $LAST_CALL ] || kill -9 $INSTALLER; exit $status"
        );
        executable(&shims.join(tool), shim.as_bytes());
    }
    let mut survivors = Vec::new();
    for last_call in 1.. {
        fs::write(&calls, "").unwrap();
        let mut install = Command::new("sh");
        install
            .args(["-c", "PATH=$0:$PATH INSTALLER=$$ exec sh \"$@\""])
            .arg(&shims)
            .args(machine.install(&new).get_args());
        if install.env("CALLS", &calls).env("LAST_CALL", last_call.to_string()).output().unwrap().status.success() {
            break;
        }
        survivors.push(machine.version());
        passes(&mut machine.install(&old));
        assert_eq!(
            fs::read_dir(machine.prefix.join("lib/kiln")).unwrap().count(),
            3,
            "the dead installer's work stays"
        );
    }
    survivors.dedup();
    assert_eq!(survivors, ["1.0.0", "2.0.0"]);
}

#[test]
fn installers_at_once_take_turns() {
    let machine = Machine::new();
    let releases = ["1.0.0", "2.0.0", "3.0.0"].map(|version| machine.release(version));
    std::thread::scope(|scope| releases.iter().for_each(|one| drop(scope.spawn(|| passes(&mut machine.install(one))))));
    let kept = machine.kept();
    assert!(kept.len() == 2 && kept.contains(&machine.version()), "{kept:?}");
}

#[test]
fn a_running_version_outlives_upgrades() {
    let machine = Machine::new();
    passes(&mut machine.install(&machine.release_of("1.0.0", &fs::read("/bin/cat").unwrap())));
    let mut running = Command::new(machine.prefix.join("bin/kiln")).stdin(Stdio::piped()).spawn().unwrap();
    for version in ["2.0.0", "3.0.0"] {
        passes(&mut machine.install(&machine.release(version)));
    }
    assert_eq!(machine.kept(), ["1.0.0", "2.0.0", "3.0.0"]);
    running.wait().unwrap();
    passes(&mut machine.install(&machine.release("4.0.0")));
    assert_eq!(machine.kept(), ["3.0.0", "4.0.0"]);
}

#[test]
fn piped_it_downloads_and_cut_it_does_nothing() {
    let machine = Machine::new();
    let address = serve(machine.release("1.0.0"));
    let pipe = |bytes: usize| {
        let line = format!("head -c {bytes} \"$0\" | sh -s -- --from {address} --prefix \"$1\"");
        let mut shell = Command::new("sh");
        shell.args(["-c", &line]).arg(script()).arg(&machine.prefix).env("no_proxy", "127.0.0.1").output().unwrap();
    };
    let whole = fs::read_to_string(script()).unwrap().trim_end().len();
    for bytes in (0..whole).step_by(211).chain(whole - 60..whole) {
        pipe(bytes);
        assert!(!machine.prefix.exists(), "{bytes} bytes did something");
    }
    pipe(whole);
    assert_eq!(machine.version(), "1.0.0");
}
