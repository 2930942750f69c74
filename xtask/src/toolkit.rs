//! CUDA toolkits: pinned ones, which are fetched into the cache, and installed ones.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use cargo_metadata::semver::Version;

use crate::cache::key;
use crate::download::Download;
use crate::matrix::{Matrix, Pin};
use crate::target::Architecture;
use crate::workshop::{Workshop, command, run};

/// Variables through which the caller's shell would change what nvcc makes, unseen by the cache.
const HIDDEN_INPUTS: [&str; 7] = [
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
    "PTXAS_FLAGS",
    "CUDAFE_FLAGS",
    "INCLUDES",
    "CPATH",
    "CPLUS_INCLUDE_PATH",
];

#[derive(Clone, Debug)]
pub struct Toolkit {
    pub version: Version,
    /// All that it can target.
    pub architectures: Vec<Architecture>,
    pub root: PathBuf,
    /// Stands for the compiler in cache keys.
    pub identity: String,
    /// Of a pinned toolkit.
    download: Option<Box<Download>>,
}

impl Toolkit {
    /// A version that `matrix` pins, or the folder of an installed toolkit. Nothing is fetched yet.
    pub fn named(workshop: &Workshop, matrix: &Matrix, name: &str) -> Result<Self> {
        if name.contains('/') {
            return Self::installed(name.as_ref()).with_context(|| format!("{name} holds no working CUDA toolkit"));
        }
        let Some((version, pin)) = matrix.pins.iter().find(|(version, _)| version.to_string() == name) else {
            let pinned = matrix.pins.keys().map(Version::to_string).collect::<Vec<_>>().join(", ");
            bail!("toolkit {name} is not pinned: use one of {pinned}, a toolkit's folder, or `cargo xtask pin {name}`");
        };
        Ok(Self::pinned(workshop, &matrix.channel, version, pin))
    }

    pub fn pinned(workshop: &Workshop, channel: &str, version: &Version, pin: &Pin) -> Self {
        let download = Download::new(workshop, &version.to_string(), channel, pin.packages.clone());
        Self {
            version: version.clone(),
            architectures: pin.targets.clone(),
            root: download.folder.clone(),
            identity: key(&pin.packages),
            download: Some(download.into()),
        }
    }

    pub fn installed(root: &Path) -> Result<Self> {
        let root = root.canonicalize()?;
        let banner = run(&mut command!(&root, "{root}/bin/nvcc --version"))?;
        let version = banner.split_whitespace().find_map(|word| word.strip_prefix('V')?.parse().ok());
        let targets = run(&mut command!(&root, "{root}/bin/nvcc --list-gpu-code"))?;
        let mut architectures: Vec<_> = targets.lines().filter_map(|line| line.parse().ok()).collect();
        architectures.sort();
        let version = version.context("its nvcc names no version")?;
        Ok(Self { version, architectures, identity: key((&root, banner)), root, download: None })
    }

    /// Fetches the toolkit if the cache lacks it, and checks that it accepts the host's compiler.
    pub fn provide(&self, workshop: &Workshop) -> Result<()> {
        if let Some(download) = &self.download {
            download.provide(workshop).with_context(|| format!("nvcc {} is needed", self.version))?;
        }
        workshop.cache.step(&key(("host compiler", &self.identity, &workshop.cpp.version)), || {
            let check = run(self.nvcc(workshop).args(["-E", "-x", "cu", "/dev/null", "-o", "/dev/null"]));
            let (version, host) = (&self.version, &workshop.cpp.version);
            check.map(drop).with_context(|| format!("nvcc {version} does not work with {host}: name another in CXX"))
        })
    }

    pub fn nvcc(&self, workshop: &Workshop) -> Command {
        let mut nvcc = self.tool("nvcc");
        nvcc.arg("-ccbin").arg(&workshop.cpp.path);
        nvcc
    }

    pub fn tool(&self, name: &str) -> Command {
        let mut command = Command::new(self.root.join("bin").join(name));
        for variable in HIDDEN_INPUTS {
            command.env_remove(variable);
        }
        command
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pinned() -> (Workshop, Matrix, Toolkit) {
        let workshop = Workshop::open().unwrap();
        let matrix = Matrix::read(&workshop.root.join("variants.toml")).unwrap();
        let toolkit = Toolkit::named(&workshop, &matrix, "13.0.88").unwrap();
        (workshop, matrix, toolkit)
    }

    #[test]
    #[ignore = "needs the pinned toolkits"]
    fn an_installed_toolkit_tells_its_version_and_checks_the_host_compiler() {
        let (mut workshop, matrix, pinned) = pinned();
        pinned.provide(&workshop).unwrap();
        let installed = Toolkit::named(&workshop, &matrix, pinned.root.to_str().unwrap()).unwrap();
        assert_eq!((&installed.version, &installed.architectures), (&pinned.version, &pinned.architectures));

        workshop.cpp = crate::workshop::Compiler { path: "/bin/false".into(), version: "false 1.0".into() };
        assert!(installed.provide(&workshop).unwrap_err().to_string().contains("does not work with false 1.0"));
    }

    #[test]
    #[ignore = "needs conda-forge"]
    fn a_package_that_misses_its_pin_is_not_unpacked() {
        let (workshop, matrix, toolkit) = pinned();
        let mut pin = matrix.pins[&toolkit.version].clone();
        pin.packages.values_mut().for_each(|sha256| *sha256 = "0".repeat(64));
        let forged = Toolkit::pinned(&workshop, &matrix.channel, &toolkit.version, &pin);
        assert!(format!("{:#}", forged.provide(&workshop).unwrap_err()).contains("but its pin is 0000"));
        assert!(!forged.root.exists());
    }
}
