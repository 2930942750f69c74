//! Machine profiles: a driver, its cards and their faults. The files beside this crate come from public bug reports,
//! and `docs/simulator.md` lists their keys.

mod stage;

use std::collections::BTreeMap;
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result};
use serde::Deserialize;

pub use stage::{first_version, stage, stage_as};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Machine {
    pub about: Option<String>,
    pub source: Option<String>,
    pub os: Option<String>,
    pub cpu: Option<Cpu>,
    pub driver: Option<Driver>,
    #[serde(default, rename = "gpu")]
    pub gpus: Vec<Gpu>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub expect: Option<Expect>,
}

impl Machine {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || anyhow::Ok(toml::from_str(&fs::read_to_string(path)?)?);
        read().with_context(|| format!("cannot read the machine profile {}", path.display()))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cpu {
    pub arch: String,
    pub level: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Driver {
    pub version: Option<String>,
    pub cuda: Version,
    #[serde(default)]
    pub init: Init,
    /// How long `cuInit` takes.
    #[serde(default)]
    pub init_seconds: f64,
}

/// What `cuInit` does.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(try_from = "toml::Value")]
pub enum Init {
    #[default]
    Ok,
    Hang,
    Crash,
    Error(u32),
}

impl TryFrom<toml::Value> for Init {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, &'static str> {
        match value.as_str().map_or_else(|| value.to_string(), str::to_owned).as_str() {
            "ok" | "0" => Ok(Self::Ok),
            "hang" => Ok(Self::Hang),
            "crash" => Ok(Self::Crash),
            code => code.parse().map(Self::Error).map_err(|_| r#"expected "ok", "hang", "crash" or a CUresult number"#),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gpu {
    pub name: String,
    pub compute: Version,
    pub memory_mib: u64,
    /// How much can really be allocated, whatever is reported as free.
    pub allocatable_bytes: Option<u64>,
    /// The largest piece of host memory that can be registered.
    pub pinnable_bytes: Option<u64>,
    pub fault: Option<Fault>,
    /// Limits the fault to one toolkit's kernels, such as `cuda_v13`.
    pub fault_toolkit: Option<String>,
    /// How many launches in a process go well first.
    #[serde(default, alias = "fault_after")]
    pub fault_after_launches: u64,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    IllegalInstruction,
    WrongResult,
    Nan,
    Hang,
    Crash,
    NoContext,
}

/// What the loader must choose.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expect {
    pub gpus: Vec<String>,
    pub cpu: String,
}

/// A CUDA version or a compute capability.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(try_from = "String")]
pub struct Version(pub u32, pub u32);

impl TryFrom<String> for Version {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse = |(major, minor): (&str, &str)| Some(Self(major.parse().ok()?, minor.parse().ok()?));
        text.split_once('.').and_then(parse).ok_or(r#"expected two numbers, such as "12.4""#)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}
