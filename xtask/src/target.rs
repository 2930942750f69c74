//! The things that a variant is built for: a platform, and a CPU level or a GPU architecture.

use std::fmt::{self, Display};
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail};
use clap::ValueEnum;
use serde::{Deserialize, Deserializer, Serialize};

use crate::matrix::Parsing;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Target {
    #[default]
    #[serde(rename = "linux-x86_64")]
    #[value(name = "linux-x86_64")]
    LinuxX86_64,
    #[serde(rename = "windows-x86_64")]
    #[value(name = "windows-x86_64")]
    WindowsX86_64,
    LinuxAarch64,
}

impl Target {
    pub fn host() -> Result<Self> {
        match (std::env::consts::OS, std::env::consts::ARCH) {
            ("linux", "x86_64") => Ok(Self::LinuxX86_64),
            (system, processor) => bail!("the builder runs on linux-x86_64, and this is {system}-{processor}"),
        }
    }

    pub fn triple(self) -> &'static str {
        match self {
            Self::LinuxX86_64 => "x86_64-unknown-linux-gnu",
            Self::WindowsX86_64 => "x86_64-pc-windows-gnu",
            Self::LinuxAarch64 => "aarch64-unknown-linux-gnu",
        }
    }

    pub fn is_host(self) -> bool {
        Self::host().is_ok_and(|host| host == self)
    }

    pub fn is_windows(self) -> bool {
        self == Self::WindowsX86_64
    }

    pub fn is_arm(self) -> bool {
        self == Self::LinuxAarch64
    }

    pub fn program(self) -> &'static str {
        if self.is_windows() { "kiln.exe" } else { "kiln" }
    }

    /// The name of each variant's library.
    pub fn library(self) -> &'static str {
        if self.is_windows() { "kiln.dll" } else { "libkiln.so" }
    }

    /// The name of NVIDIA's driver.
    pub fn driver(self) -> &'static str {
        if self.is_windows() { "nvcuda.dll" } else { "libcuda.so.1" }
    }
}

impl Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CpuLevel {
    #[serde(rename = "x86-64-v1")]
    V1,
    #[serde(rename = "x86-64-v2")]
    V2,
    #[serde(rename = "x86-64-v3")]
    V3,
    #[serde(rename = "x86-64-v4")]
    V4,
    #[serde(rename = "armv8")]
    Armv8,
}

impl CpuLevel {
    pub fn of_host() -> Self {
        macro_rules! has {
            ($($feature:tt)*) => { $(std::arch::is_x86_feature_detected!($feature))&&* };
        }
        let steps = [
            has!("cmpxchg16b" "popcnt" "sse3" "sse4.1" "sse4.2" "ssse3"),
            has!("avx" "avx2" "bmi1" "bmi2" "f16c" "fma" "lzcnt" "movbe" "xsave"),
            has!("avx512f" "avx512bw" "avx512cd" "avx512dq" "avx512vl"),
        ];
        [Self::V1, Self::V2, Self::V3, Self::V4][steps.into_iter().take_while(|step| *step).count()]
    }

    pub fn belongs_to(self, target: Target) -> bool {
        (self == Self::Armv8) == target.is_arm()
    }

    /// Its name in rustc's `-C target-cpu`.
    pub fn target_cpu(self) -> String {
        match self {
            Self::V1 => "x86-64".into(),
            Self::Armv8 => "generic".into(),
            _ => self.to_string(),
        }
    }
}

impl Display for CpuLevel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// A GPU architecture: `sm_86` is `Architecture(86)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "String")]
pub struct Architecture(pub u32);

impl Architecture {
    /// What nvcc is asked for. Compute 9.0 has no later minor, so `sm_90a` adds wgmma and loses no card.
    pub fn compiled_as(self) -> String {
        if self.0 == 90 { "sm_90a".into() } else { self.to_string() }
    }

    /// Its compute capability, such as `8.6`.
    pub fn compute(self) -> String {
        format!("{}.{}", self.0 / 10, self.0 % 10)
    }

    pub fn runs_on(self, card: Self) -> bool {
        self.0 / 10 == card.0 / 10 && self <= card
    }
}

impl FromStr for Architecture {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let number = name.strip_prefix("sm_").and_then(|digits| digits.parse().ok());
        number.map(Self).with_context(|| format!("`{name}` is no architecture: write `sm_` and a number, as in sm_86"))
    }
}

impl<'de> Deserialize<'de> for Architecture {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Parsing(str::parse))
    }
}

impl From<Architecture> for String {
    fn from(architecture: Architecture) -> Self {
        architecture.to_string()
    }
}

impl Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "sm_{}", self.0)
    }
}
