//! variants.toml: the only list of toolkits, architectures, cicc levels and CPU levels.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow};
use cargo_metadata::semver::Version;
use serde::{Deserialize, Serialize, de};
use toml::Spanned;

use crate::cicc;
use crate::download::Packages;
use crate::target::{Architecture, CpuLevel, Target};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Matrix {
    /// The conda channel that toolkits come from: a name, or a mirror's address.
    pub channel: String,
    /// Where the install scripts download from when they are given no place.
    #[serde(default)]
    pub release_url: String,
    #[serde(default)]
    pub cpu: Cpu,
    /// By name, such as `cuda_v12`.
    #[serde(default)]
    pub cuda: BTreeMap<Spanned<String>, Family>,
    pub cicc: cicc::Rules,
    #[serde(default, rename = "toolkit")]
    pub pins: BTreeMap<Version, Pin>,
    #[serde(skip)]
    pub path: PathBuf,
    #[serde(skip)]
    pub text: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cpu {
    pub levels: Vec<CpuLevel>,
}

/// The variants that one major version of CUDA compiles.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Family {
    /// A pinned version, or the folder of an installed toolkit.
    pub toolkit: Spanned<String>,
    pub architectures: Vec<Spanned<Architecture>>,
    /// Where they differ: older cards never came with Arm, and Jetson boards come with nothing else.
    aarch64_architectures: Option<Vec<Spanned<Architecture>>>,
}

impl Family {
    pub fn architectures(&self, target: Target) -> &[Spanned<Architecture>] {
        self.aarch64_architectures.as_ref().filter(|_| target.is_arm()).unwrap_or(&self.architectures)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pin {
    /// All that its nvcc can target.
    pub targets: Vec<Architecture>,
    pub packages: Packages,
}

impl Matrix {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        Self::parse(path, text)
    }

    pub fn parse(path: &Path, text: String) -> Result<Self> {
        let parsed = toml::from_str(&text)
            .map_err(|error| mistake(path, &text, error.span().unwrap_or_default(), error.message()))?;
        let matrix = Self { path: path.to_owned(), text, ..parsed };
        if let Some(rule) = matrix.cicc.overrides.iter().find(|rule| rule.reason.get_ref().trim().is_empty()) {
            return Err(matrix.mistake(&rule.reason, "say why this override is needed"));
        }
        Ok(matrix)
    }

    /// An error that points at the line of `value`.
    pub fn mistake<T>(&self, value: &Spanned<T>, message: impl Display) -> Error {
        mistake(&self.path, &self.text, value.span(), message)
    }
}

/// Parses a string while it is being read, so that a mistake is placed at that string and not at the list around it.
pub struct Parsing<T>(pub fn(&str) -> Result<T>);

impl<T> de::Visitor<'_> for Parsing<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.0(text).map_err(E::custom)
    }
}

fn mistake(path: &Path, text: &str, span: Range<usize>, message: impl Display) -> Error {
    let index = text.bytes().take(span.start).filter(|byte| *byte == b'\n').count();
    let line: String = text.lines().nth(index).unwrap_or_default().trim().chars().take(120).collect();
    anyhow!("{}, line {}: {message}\n    {line}", path.display(), index + 1)
}
