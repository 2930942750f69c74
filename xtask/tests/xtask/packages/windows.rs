//! install.ps1, in PowerShell 7 for Windows, and setup.exe, both under Wine.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::machine::source;
use super::scenarios::Trial;
use super::{Installer, Machine, VERSION, release};
use crate::{XTASK, executable, fails, passes, serve};

const APP: &str = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Uninstall\Kiln";

/// The calls with which kiln.exe changes anything, or starts a program. Wine announces each on stderr.
const CHANGES: &str = "KERNEL32.CreateDirectoryW;ntdll.NtWriteFile;KERNEL32.FlushFileBuffers;KERNEL32.MoveFileExW;\
                       KERNEL32.DeleteFileW;KERNEL32.SetFileInformationByHandle;KERNEL32.CreateProcessW;\
                       advapi32.RegSetValueExW";

/// Sets Wine up, and leaves it running.
fn boot(machine: &mut Machine) {
    let settings = [
        ("WINEPREFIX", &*machine.scratch.join("wine").display().to_string()),
        ("POWERSHELL_TELEMETRY_OPTOUT", "1"),
        ("POWERSHELL_UPDATECHECK", "Off"),
    ]
    .map(|(name, value)| (name.to_owned(), value.to_owned()));
    machine.environment.extend(settings);
    // Wine's services hold on to the streams of whatever starts them.
    let start = "exec >/dev/null 2>&1; mkdir wine; wineserver -p; wine wineboot --init; wine winecfg -v win10";
    machine.shell(start, &[]);
    // PowerShell needs the mscoree that the builder turns off.
    machine.environment.insert("WINEDLLOVERRIDES".into(), "winemenubuilder.exe=".into());

    // The temporary folder is on the disk that fills up, and the PATH is longer than NSIS's strings.
    machine.shell(r#"mkdir "$1/temp"; mount --bind "$1/temp" wine/drive_c/users/root/Temp"#, &[&machine.disk]);
    let path: String = (0..100).map(|number| format!(r"%USERPROFILE%\tool {number};")).collect();
    for (key, name, kind, value) in [
        (r"HKCU\Environment", "Path", "REG_EXPAND_SZ", &*path),
        (r"HKCU\Software\Wine\Debug", "RelayInclude", "REG_SZ", CHANGES),
        (r"HKCU\Software\Wine\Debug", "RelayFromInclude", "REG_SZ", "kiln.exe"),
    ] {
        passes(machine.command("wine").args(["reg", "add", key, "/f", "/v", name, "/t", kind, "/d", value]));
    }
}

fn prefix(machine: &Machine) -> PathBuf {
    machine.home.join("Programs/Kiln")
}

fn windows_path(path: &Path) -> String {
    format!("Z:{}", path.display()).replace('/', r"\")
}

fn wine(machine: &Machine, program: &Path) -> Command {
    let mut command = machine.command("wine");
    command.arg(program);
    command
}

fn registry(machine: &Machine) -> String {
    let query = |key| machine.command("wine").args(["reg", "query", key]).output().unwrap().stdout;
    String::from_utf8_lossy(&[r"HKCU\Environment", APP].map(query).concat()).into()
}

/// What both installers run once they have unpacked `package`.
fn kiln_setup(machine: &Machine, package: &Path, version: &str) -> Command {
    let mut command = wine(machine, &package.with_file_name(format!("kiln-{version}-{}/bin/kiln.exe", machine.target)));
    command.args(["setup", "install", "--prefix", &windows_path(&prefix(machine))]);
    command
}

struct Script {
    powershell: PathBuf,
}

impl Script {
    /// Under Wine, PowerShell does nothing without a terminal, which `script` gives it.
    fn powershell(&self, machine: &Machine, arguments: &[&str]) -> Command {
        let quoted: String = arguments.iter().map(|word| format!(" '{}'", word.replace('\'', r"'\''"))).collect();
        let line = format!(r#"said=$(wine "$POWERSHELL" -NoProfile -NonInteractive{quoted} 2>&1)"#);
        let mut command = machine.command("script");
        command.args(["-qec", &format!(r#"{line}; status=$?; printf '%s' "$said"; exit $status"#), "/dev/null"]);
        command.env("POWERSHELL", &self.powershell).env("SHELL", "/bin/sh");
        command
    }

    fn run(&self, machine: &Machine, script: &Path, options: &[&str]) -> Command {
        let (script, prefix) = (windows_path(script), windows_path(&prefix(machine)));
        self.powershell(machine, &[&["-File", &script, "-Prefix", &prefix], options].concat())
    }
}

impl Installer for Script {
    const STEPS: (&str, &[&str]) = Setup::STEPS;

    fn name(&self, machine: &Machine, version: &str) -> String {
        format!("kiln-{version}-{}.zip", machine.target)
    }

    fn pack(&self, machine: &Machine, _version: &str, files: &Path, package: &Path) {
        machine.shell(r#"cd "${1%/*}"; zip -1qr "$2" "${1##*/}""#, &[files, package]);
    }

    fn install(&self, machine: &Machine, package: &Path) -> Command {
        self.run(machine, &release().join("install.ps1"), &["-From", &windows_path(package.parent().unwrap())])
    }

    fn roll_back(&self, machine: &Machine, version: &str, _package: &Path) -> Command {
        self.run(machine, &release().join("install.ps1"), &["-Version", version])
    }

    fn uninstall(&self, machine: &Machine) -> Command {
        self.run(machine, &release().join("install.ps1"), &["-Uninstall"])
    }

    fn kiln(&self, machine: &Machine) -> Command {
        Setup.kiln(machine)
    }

    fn settings(&self, machine: &Machine) -> String {
        registry(machine)
    }
}

struct Setup;

impl Installer for Setup {
    const STEPS: (&str, &[&str]) = ("write", &[":Call KERNEL32", ":Call ntdll", ":Call advapi32"]);

    fn name(&self, machine: &Machine, version: &str) -> String {
        format!("kiln-{version}-{}-setup.exe", machine.target)
    }

    fn pack(&self, machine: &Machine, version: &str, files: &Path, package: &Path) {
        let make = format!(
            r#"export KILN_SCRATCH=${{2%/*}}; cp -r "$2" "$KILN_SCRATCH/files"
            makensis -V1 -DVERSION={version} "$1"; mv "$KILN_SCRATCH/kiln-setup.exe" "$3""#
        );
        machine.shell(&make, &[&source("setup.nsi"), files, package]);
    }

    fn install(&self, machine: &Machine, package: &Path) -> Command {
        // NSIS takes the rest of the line for the folder, and no quotes.
        let mut command = wine(machine, package);
        command.arg("/S").args(format!("/D={}", windows_path(&prefix(machine))).split(' '));
        command
    }

    fn upgrade(&self, machine: &Machine, package: &Path) -> Command {
        let version = package.parent().unwrap().file_name().unwrap().to_str().unwrap();
        let mut command = kiln_setup(machine, package, version);
        command.args(["--uninstaller", &windows_path(&prefix(machine).join("uninstall.exe"))]);
        command.env("WINEDEBUG", "-all,+relay");
        command
    }

    fn uninstall(&self, machine: &Machine) -> Command {
        let mut command = wine(machine, &prefix(machine).join("uninstall.exe"));
        command.arg("/S");
        command
    }

    fn kiln(&self, machine: &Machine) -> Command {
        wine(machine, &prefix(machine).join("bin/kiln.exe"))
    }

    fn settings(&self, machine: &Machine) -> String {
        registry(machine)
    }
}

#[test]
#[ignore = "needs a finished release, user namespaces, Wine, NSIS and strace"]
fn setup() {
    let Some(mut machine) = Machine::enter("windows-x86_64") else { return };
    boot(&mut machine);
    let trial = Trial::new(&machine, &Setup);
    trial.run(&Trial::EVERY);

    let launcher = prefix(&machine).join("bin/kiln.exe");
    executable(&launcher, b"pottery");
    fails(&mut Setup.install(&machine, &trial.packages[VERSION]));
    assert_eq!(fs::read(&launcher).unwrap(), b"pottery");

    // Into the default folder, where a new terminal finds it.
    passes(wine(&machine, &trial.packages[VERSION]).arg("/S"));
    let settings = registry(&machine);
    assert!(settings.contains(r"REG_EXPAND_SZ    C:\users\root\AppData\Local\Programs\Kiln\bin;%USERPROFILE%\tool 0;"));
    assert!(settings.contains(&format!("DisplayVersion    REG_SZ    {VERSION}")), "{settings}");
    assert!(passes(machine.command("wine").args(["cmd", "/c", "kiln", "--version"])).contains(VERSION));
}

/// It changes the prefix only through `kiln setup`, which the test of setup.exe kills at every step.
#[test]
#[ignore = "needs a finished release, user namespaces and Wine"]
fn script() {
    let supplied =
        Command::new(XTASK).args(["supply", "powershell-windows"]).stderr(Stdio::inherit()).output().unwrap();
    let powershell = Path::new(str::from_utf8(&supplied.stdout).unwrap().trim_end()).join("powershell/pwsh.exe");
    let Some(mut machine) = Machine::enter("windows-x86_64") else { return };
    boot(&mut machine);
    let script = Script { powershell };
    let trial = Trial::new(&machine, &script);
    trial.run(&[Trial::upgrade_and_roll_back, Trial::cut_and_corrupt_downloads, Trial::full_disk]);
    trial.run(&[Trial::two_at_once, Trial::upgrades_while_running]);

    // Piped from an address: every cut of it, and then the whole.
    let (address, prefix) = (serve(release()), windows_path(&prefix(&machine)).replace('\'', "''"));
    let piped = format!(
        "$text = (irm {address}/install.ps1).TrimEnd()
        function Pipe($length) {{ & ([scriptblock]::Create($text.Substring(0, $length))) -From {address} -Prefix '{prefix}' }}
        foreach ($length in 0..($text.Length - 1)) {{ if (($text.Length - $length) % 50 -eq 1) {{ try {{ Pipe $length }} catch {{}} }} }}
        if (Test-Path -LiteralPath '{prefix}') {{ exit 3 }}
        Pipe $text.Length
        kiln completions powershell | Out-String | iex
        (TabExpansion2 'kiln doc' 8).CompletionMatches.CompletionText"
    );
    let said = passes(&mut script.powershell(&machine, &["-Command", &piped]));
    assert!(said.contains("uses cpu/x86-64") && said.trim_end().ends_with("doctor"), "{said}");

    // A version that does not start, or that has no working variant, is refused.
    let files = machine.files_of("0.0.4");
    fs::remove_dir_all(files.join("lib/kiln/cpu")).unwrap();
    assert!(fails(&mut kiln_setup(&machine, &files, "0.0.4")).contains("no variant of version 0.0.4 works"));
    fs::write(files.join("bin/kiln.exe"), "pottery").unwrap();
    let broken = trial.pack("0.0.4", &files);
    fails(&mut script.install(&machine, &broken));

    // No minisign for Windows is at hand, so a stand-in says what it was asked and refuses.
    let signed =
        fs::read_to_string(source("install.ps1")).unwrap().replace("$release_key = ''", "$release_key = 'RWkey'");
    let (keyed, place) = (machine.scratch.join("install.ps1"), trial.packages["0.0.1"].parent().unwrap());
    fs::write(&keyed, signed).unwrap();
    fs::write(machine.scratch.join("wine/drive_c/windows/minisign.cmd"), "@echo asked %*\r\n@exit /b 1").unwrap();
    let install = || fails(&mut script.run(&machine, &keyed, &["-From", &windows_path(place)]));
    assert!(install().contains("cannot get SHA256SUMS.minisig"));
    fs::write(place.join("SHA256SUMS.minisig"), "").unwrap();
    let said = install();
    assert!(said.contains("asked -V -q -P RWkey -m") && said.contains("does not have Kiln's signature"), "{said}");
    assert_eq!(trial.version(), VERSION);
}
