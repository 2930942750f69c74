//! How hard cicc, the CUDA-to-PTX compiler inside nvcc, may optimise each kernel module.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use cargo_metadata::semver::{Version, VersionReq};
use serde::{Deserialize, Serialize};
use toml::Spanned;

use crate::target::Architecture;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Level {
    O0,
    O1,
    O2,
    O3,
}

impl Level {
    pub const ALL: [Self; 4] = [Self::O0, Self::O1, Self::O2, Self::O3];
}

impl Display for Level {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{self:?}")
    }
}

/// The level of each module, by name.
pub type Levels = BTreeMap<String, Level>;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    default: Level,
    #[serde(default, rename = "override")]
    pub overrides: Vec<Override>,
}

/// A condition that is left out holds everywhere.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Override {
    toolkits: Option<VersionReq>,
    architectures: Option<Vec<Architectures>>,
    pub modules: Option<Vec<Spanned<String>>>,
    level: Level,
    pub reason: Spanned<String>,
}

/// `sm_100`, or `sm_100+` for that and all later ones.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
struct Architectures(std::ops::RangeInclusive<Architecture>);

impl TryFrom<String> for Architectures {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        Ok(Self(match text.strip_suffix('+') {
            Some(first) => first.parse()?..=Architecture(u32::MAX),
            None => text.parse()?..=text.parse()?,
        }))
    }
}

impl Rules {
    /// The level of the last override that matches, or else the default.
    pub fn level(&self, toolkit: &Version, architecture: Architecture, module: &str) -> Level {
        let matches = |rule: &&Override| {
            rule.toolkits.as_ref().is_none_or(|range| range.matches(toolkit))
                && rule.architectures.as_ref().is_none_or(|all| all.iter().any(|one| one.0.contains(&architecture)))
                && rule.modules.as_ref().is_none_or(|all| all.iter().any(|one| one.get_ref() == module))
        };
        self.overrides.iter().rfind(matches).map_or(self.default, |rule| rule.level)
    }
}

/// The lines of variants.toml that hold one module of one variant at `level`.
pub fn pin(toolkit: &Version, architecture: Architecture, module: &str, level: Level, reason: &str) -> String {
    let reason = toml::Value::from(reason);
    format!(
        "[[cicc.override]]\ntoolkits = \"={toolkit}\"\narchitectures = [\"{architecture}\"]\n\
         modules = [\"{module}\"]\nlevel = \"{level}\"\nreason = {reason}\n"
    )
}
