//! The compilers and system libraries that make one target's files.

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};

use super::rust_std;
use crate::cache;
use crate::download::Download;
use crate::target::Target;
use crate::workshop::{Compiler, Workshop};

/// The version of libgcc in xtask/supplies.toml.
const LIBGCC: &str = "16.2.0";

pub struct Toolchain<'a> {
    pub workshop: &'a Workshop,
    pub target: Target,
    /// Compiles C for the target, and links.
    pub c: Compiler,
    channel: &'a str,
    /// On Linux, the oldest glibc that Kiln runs on, and a libgcc that was built for it.
    glibc: Option<Download>,
    /// Where the target's standard library is, if rustc has none of its own.
    rust_std: OnceLock<Option<PathBuf>>,
}

impl<'a> Toolchain<'a> {
    /// Finds the target's C compiler, or names what to install. Nothing is fetched yet.
    pub fn find(workshop: &'a Workshop, channel: &'a str, target: Target) -> Result<Self> {
        let (package, variable) = match target {
            Target::LinuxX86_64 => ("gcc", "CC".into()),
            Target::WindowsX86_64 => ("gcc-mingw-w64-x86-64", c_variable("CC", target)),
            Target::LinuxAarch64 => ("gcc-aarch64-linux-gnu", c_variable("CC", target)),
        };
        let c = Compiler::find(target, false).with_context(|| {
            format!("{target} needs a C compiler: install {package} (Debian, Ubuntu), or name one in {variable}")
        })?;
        ensure!(
            !target.is_windows() || !workshop.output.to_string_lossy().contains(' '),
            "MinGW's dlltool fails in {}, as that path has a space: name another folder in CARGO_TARGET_DIR",
            workshop.output.display()
        );
        let glibc = Download::supply(workshop, &format!("glibc-{target}"), channel);
        Ok(Self { workshop, target, c, channel, glibc, rust_std: OnceLock::new() })
    }

    /// Fetches or builds the system libraries that the cache lacks. This waits for a job, so no job may call it.
    pub fn provide(&self) -> Result<()> {
        if self.rust_std.get().is_some() {
            return Ok(());
        }
        if let Some(glibc) = &self.glibc {
            // Rust asks for libgcc_s only to unwind. With this in its place, users need nothing but glibc.
            cache::write(&glibc.provide(self.workshop)?.join("unwinder/libgcc_s.a"), b"GROUP(-lgcc_eh -lgcc)")?;
        }
        _ = self.rust_std.set(rust_std::provide(self)?);
        Ok(())
    }

    pub fn supply(&self, name: &str) -> Option<Download> {
        Download::supply(self.workshop, name, self.channel)
    }

    /// The root of a system that has only the oldest glibc.
    pub fn sysroot(&self) -> Option<PathBuf> {
        Some(self.glibc.as_ref()?.folder.join(self.conda_triple()).join("sysroot"))
    }

    /// What the C compiler needs to find the target's headers before its own.
    pub fn header_flags(&self) -> Vec<String> {
        Vec::from_iter(self.sysroot().map(|root| format!("-isystem{}/usr/include", root.display())))
    }

    /// What the C compiler needs to link any file for the target.
    pub fn link_flags(&self) -> Vec<String> {
        let Some((glibc, root)) = self.glibc.as_ref().zip(self.sysroot()) else {
            // The symbols' names, like the time, would differ from build to build. The stack is that of Linux.
            return ["-static-libgcc", "-Wl,--strip-all,--no-insert-timestamp,--stack,0x800000"]
                .map(String::from)
                .into();
        };
        let (folder, root) = (glibc.folder.display(), root.display());
        // Without -B, the compiler finds the host's glibc first, whatever the sysroot.
        vec![
            format!("--sysroot={root}"),
            format!("-L{folder}/unwinder"),
            format!("-B{root}/usr/lib64"),
            format!("-B{folder}/lib/gcc/{}/{LIBGCC}", self.conda_triple()),
        ]
    }

    /// Points a cargo command at the target. The host's own crates stay as `cargo test` compiles them, and are shared.
    pub fn configure(&self, cargo: &mut Command) {
        let target = self.target;
        if target.is_host() {
            return;
        }
        let linker = format!("CARGO_TARGET_{}_LINKER", target.triple().to_uppercase().replace('-', "_"));
        cargo.args(["--target", target.triple()]).env(linker, &self.c.path);
        let quoted = self.header_flags().into_iter().map(|flag| format!("'{}'", flag.replace('\'', r"'\''")));
        cargo.env(c_variable("CFLAGS", target), quoted.collect::<String>()).env("CC_SHELL_ESCAPED_FLAGS", "1");
        if let Some(Some(folder)) = self.rust_std.get() {
            cargo.env("CARGO_ENCODED_RUSTFLAGS", format!("--sysroot={}", folder.display()));
        }
    }

    fn conda_triple(&self) -> String {
        self.target.triple().replace("unknown", "conda")
    }
}

/// The name under which the `cc` crate reads a setting for one target.
fn c_variable(name: &str, target: Target) -> String {
    format!("{name}_{}", target.triple().replace('-', "_"))
}
