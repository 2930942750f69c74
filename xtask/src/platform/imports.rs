//! Holds what a linked file asks of the user's system against what the oldest system of its target has.

use anyhow::{Context, Result, ensure};
use object::elf::{DT_NEEDED, DT_RPATH, DT_RUNPATH, EM_AARCH64, EM_X86_64, FileHeader64, SHT_DYNSYM, STB_WEAK};
use object::read::elf::{Dyn, FileHeader, Sym};
use object::read::pe::PeFile64;
use object::{LittleEndian, Object};

use crate::target::Target;

const OLDEST_GLIBC: [u32; 2] = [2, 17];

/// The parts of glibc.
const LINUX_LIBRARIES: &str =
    "libc.so.6 libdl.so.2 libm.so.6 libpthread.so.0 librt.so.1 libutil.so.1 ld-linux-aarch64.so.1 ld-linux-x86-64.so.2";

/// Parts of Windows 10. Its msvcrt is no Visual C++ runtime that a user would install.
const WINDOWS_LIBRARIES: &str = "advapi32 bcrypt bcryptprimitives combase crypt32 gdi32 kernel32 ktmw32 msvcrt ntdll \
                                 ole32 oleaut32 secur32 shell32 user32 userenv ws2_32";

pub fn audit(target: Target, file: &[u8]) -> Result<()> {
    match target {
        Target::LinuxX86_64 => linux(file, EM_X86_64),
        Target::LinuxAarch64 => linux(file, EM_AARCH64),
        Target::WindowsX86_64 => windows(file),
    }
}

fn linux(file: &[u8], machine: u16) -> Result<()> {
    let (header, order) = (FileHeader64::<LittleEndian>::parse(file)?, LittleEndian);
    ensure!(header.e_machine(order) == machine, "it is for another processor");
    let sections = header.sections(order, file)?;
    let (entries, strings) = sections.dynamic(order, file)?.context("it is not dynamically linked")?;
    let strings = sections.strings(order, file, strings)?;
    for entry in entries {
        let text = || entry.string(order, strings).map(String::from_utf8_lossy);
        match entry.tag32(order) {
            Some(DT_NEEDED) => {
                let library = text()?;
                let is_glibc = LINUX_LIBRARIES.split(' ').any(|part| part == library);
                ensure!(is_glibc, "it needs {library}, which is no part of glibc");
            }
            Some(DT_RPATH | DT_RUNPATH) => anyhow::bail!("it looks for libraries in {}", text()?),
            _ => {}
        }
    }

    let symbols = sections.symbols(order, file, SHT_DYNSYM)?;
    let versions = sections.versions(order, file)?.unwrap_or_default();
    for (index, symbol) in symbols.enumerate().skip(1).filter(|(_, symbol)| symbol.is_undefined(order)) {
        let name = String::from_utf8_lossy(symbols.symbol_name(order, symbol)?);
        let Some(version) = versions.version(versions.version_index(order, index))? else {
            ensure!(symbol.st_bind() == STB_WEAK, "it needs {name}, which glibc did not have when it was linked");
            continue;
        };
        let version = String::from_utf8_lossy(version.name());
        let numbers = version.trim_start_matches("GLIBC_").split('.').map(|number| number.parse().unwrap_or(u32::MAX));
        let [major, minor] = OLDEST_GLIBC;
        ensure!(numbers.le(OLDEST_GLIBC), "it needs {name} of {version}, and must run on glibc {major}.{minor}");
    }
    Ok(())
}

fn windows(file: &[u8]) -> Result<()> {
    for import in PeFile64::parse(file)?.imports()? {
        let library = String::from_utf8_lossy(import.library()).to_lowercase();
        let stem = library.trim_end_matches(".dll");
        let is_windows = stem.starts_with("api-ms-win-core-") || WINDOWS_LIBRARIES.split(' ').any(|part| part == stem);
        ensure!(is_windows, "it needs {library}, which is not known to be a part of Windows");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Why a library that `compiler` makes of `source` is refused.
    fn refusal(target: Target, compiler: &str, source: &str) -> Option<String> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("source.c"), source).unwrap();
        let mut words = compiler.split(' ');
        let mut compile = Command::new(words.next().unwrap());
        compile.args(["-shared", "-fPIC", "-w", "source.c", "-o", "made.dll"]).args(words).current_dir(&folder);
        crate::workshop::run(&mut compile).unwrap();
        audit(target, &std::fs::read(folder.path().join("made.dll")).unwrap()).err().map(|error| error.to_string())
    }

    #[test]
    fn a_linux_file_may_need_only_an_old_glibc() {
        let calling = |function: &str| format!("int {function}(); int f() {{ return {function}(); }}");
        assert_eq!(refusal(Target::LinuxX86_64, "cc", &calling("getpid")), None);
        for (target, compiler, function, cause) in [
            (Target::LinuxX86_64, "cc", "memfd_create", "memfd_create of GLIBC_2.27"),
            (Target::LinuxX86_64, "cc", "unheard_of", "unheard_of, which glibc did not have"),
            (Target::LinuxX86_64, "cc -lstdc++", "__cxa_rethrow", "libstdc++.so.6, which is no part of glibc"),
            (Target::LinuxX86_64, "cc -Wl,-rpath,/opt", "getpid", "looks for libraries in /opt"),
            (Target::LinuxAarch64, "cc", "getpid", "another processor"),
        ] {
            assert!(refusal(target, compiler, &calling(function)).unwrap().contains(cause), "{cause}");
        }
    }

    #[test]
    #[ignore = "needs MinGW"]
    fn a_windows_file_may_need_no_runtime() {
        let (target, compiler) = (Target::WindowsX86_64, "x86_64-w64-mingw32-gcc");
        let source = "int _purecall(); int f() { return _purecall(); }";
        assert_eq!(refusal(target, compiler, source), None);
        assert!(refusal(target, &format!("{compiler} -lmsvcr120"), source).unwrap().contains("msvcr120.dll"));
    }
}
