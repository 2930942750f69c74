//! How hard cicc, the CUDA-to-PTX compiler inside nvcc, may optimise each kernel module.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use anyhow::Context;
use cargo_metadata::semver::{Version, VersionReq};
use serde::{Deserialize, Deserializer, Serialize};
use toml::Spanned;

use crate::matrix::Parsing;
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
    toolkits: Option<Toolkits>,
    pub architectures: Option<Vec<Spanned<Architectures>>>,
    pub modules: Option<Vec<Spanned<String>>>,
    level: Level,
    pub reason: Spanned<String>,
}

/// A range of versions. A bare `13.2` or `13.2.51` means just that, where to cargo it would mean all later 13.x too.
#[derive(Debug)]
struct Toolkits(VersionReq);

impl<'de> Deserialize<'de> for Toolkits {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Parsing(|text| {
            let is_bare = text.trim().chars().all(|letter| letter.is_ascii_digit() || letter == '.');
            let range = if is_bare { format!("={text}").parse() } else { text.parse() };
            range.map(Self).with_context(|| format!("`{text}` is no version, nor a range such as `>=13.2.0, <13.2.86`"))
        }))
    }
}

/// `sm_100`, or `sm_100+` for that and all later ones.
#[derive(Debug)]
pub struct Architectures(pub RangeInclusive<Architecture>);

impl<'de> Deserialize<'de> for Architectures {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Parsing(|text| {
            Ok(Self(match text.strip_suffix('+') {
                Some(first) => first.parse()?..=Architecture(u32::MAX),
                None => text.parse()?..=text.parse()?,
            }))
        }))
    }
}

impl Rules {
    /// The level of the last override that matches, or else the default.
    pub fn level(&self, toolkit: &Version, architecture: Architecture, module: &str) -> Level {
        let covers = |range: &Spanned<Architectures>| range.get_ref().0.contains(&architecture);
        let matches = |rule: &&Override| {
            rule.toolkits.as_ref().is_none_or(|range| range.0.matches(toolkit))
                && rule.architectures.as_ref().is_none_or(|all| all.iter().any(covers))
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
