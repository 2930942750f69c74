//! The selection rule: pure functions from what a device is to the variants that may run on it, best first.

use std::cmp::Reverse;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::install::Entry;

/// A version with two parts: a card's compute capability, or the CUDA level of a driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u32, pub u32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// What a variant was built for, as its id says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cuda { toolkit: u32, architecture: Version },
    Cpu { level: u32 },
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(id: &str) -> anyhow::Result<Self> {
        if let Some((toolkit, sm)) = id.strip_prefix("cuda_v").and_then(|rest| rest.split_once("/sm_")) {
            let sm: u32 = sm.parse()?;
            return Ok(Self::Cuda { toolkit: toolkit.parse()?, architecture: Version(sm / 10, sm % 10) });
        }
        match id.strip_prefix("cpu/x86-64-v") {
            Some(level) => Ok(Self::Cpu { level: level.parse()? }),
            None if id == "cpu/armv8" => Ok(Self::Cpu { level: 1 }),
            None => anyhow::bail!("{id:?} is not a variant id"),
        }
    }
}

impl Target {
    pub fn architecture(self) -> Option<Version> {
        match self {
            Self::Cuda { architecture, .. } => Some(architecture),
            Self::Cpu { .. } => None,
        }
    }

    /// The oldest driver that loads this variant.
    pub fn least_driver(self) -> Option<Version> {
        match self {
            Self::Cuda { toolkit, .. } => Some(Version(toolkit, 0)),
            Self::Cpu { .. } => None,
        }
    }
}

/// The variants whose code runs on a card: the nearest architecture first, and within it the newer toolkit.
pub fn for_gpu(variants: &[Entry], compute: Version) -> Vec<Entry> {
    let runs = |architecture: Version| architecture.0 == compute.0 && architecture <= compute;
    let mut ranked: Vec<Entry> =
        variants.iter().filter(|entry| entry.target.architecture().is_some_and(runs)).cloned().collect();
    ranked.sort_by_key(|entry| Reverse((entry.target.architecture(), entry.target.least_driver())));
    ranked
}

/// The variants that a processor of this level runs, the highest first.
pub fn for_cpu(variants: &[Entry], level: u32) -> Vec<Entry> {
    let at = |level| variants.iter().find(|entry| entry.target == Target::Cpu { level });
    (1..=level).rev().filter_map(at).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn installed() -> Vec<Entry> {
        let v12 = [50, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 120].map(|sm| format!("cuda_v12/sm_{sm}"));
        let v13 = [75, 80, 86, 89, 90, 100, 120].map(|sm| format!("cuda_v13/sm_{sm}"));
        let cpu = [1, 2, 4].map(|level| format!("cpu/x86-64-v{level}"));
        v12.iter().chain(&v13).chain(&cpu).map(|id| Entry::named(id)).collect()
    }

    fn ids(ranked: Vec<Entry>) -> String {
        ranked.into_iter().map(|entry| entry.id).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn nearest_architecture_comes_before_newer_toolkit() {
        let ranked = |major, minor| ids(for_gpu(&installed(), Version(major, minor)));
        assert_eq!(ranked(8, 7), "cuda_v13/sm_86 cuda_v12/sm_86 cuda_v13/sm_80 cuda_v12/sm_80");
        assert_eq!(ranked(7, 5), "cuda_v13/sm_75 cuda_v12/sm_75 cuda_v12/sm_70");
        assert_eq!(ranked(6, 0), "cuda_v12/sm_60");
        assert_eq!(ranked(10, 3), "cuda_v13/sm_100 cuda_v12/sm_100");
        assert_eq!(ranked(12, 1), "cuda_v13/sm_120 cuda_v12/sm_120");
    }

    #[test]
    fn code_never_crosses_a_major_version() {
        for compute in [Version(3, 7), Version(11, 0), Version(13, 0)] {
            assert_eq!(ids(for_gpu(&installed(), compute)), "", "{compute}");
        }
    }

    #[test]
    fn a_cpu_takes_the_highest_level_that_is_installed() {
        assert_eq!(ids(for_cpu(&installed(), 4)), "cpu/x86-64-v4 cpu/x86-64-v2 cpu/x86-64-v1");
        assert_eq!(ids(for_cpu(&installed(), 3)), "cpu/x86-64-v2 cpu/x86-64-v1");
    }
}
