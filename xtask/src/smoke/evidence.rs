//! What running a library showed, and what follows for shipping it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::build::Built;
use crate::cache::{self, Product};
use crate::cicc::Level;
use crate::plan::list;
use crate::target::Target;

/// From the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// The shipped library, over the stand-in driver, or under Wine or QEMU.
    Simulated,
    /// The variant's PTX, assembled for another card.
    Proxy,
    /// The shipped library, on a device that selection could give it to.
    Native,
}

impl Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// All that is known of one library.
#[derive(Clone, Serialize, Deserialize)]
pub struct Evidence {
    pub id: String,
    #[serde(default)]
    pub target: Target,
    /// Of the shipped library, which binds the runs to it.
    pub sha256: String,
    pub runs: Vec<Run>,
    #[serde(default)]
    pub demotions: Vec<Demotion>,
    /// What bisection made of a failure that it could not cure.
    pub diagnosis: Option<String>,
}

/// The suite on one device.
#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub evidence: Kind,
    pub device: String,
    pub seconds: f64,
    /// Why the suite gave no answer.
    pub crash: Option<String>,
    #[serde(flatten)]
    pub answer: Answer,
}

impl Product for Run {}

/// What `kiln-smoke` prints. Its own types would make every edit of the engine rebuild the builder.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Answer {
    pub cases: Vec<Case>,
    /// Whether any case launched each `module/kernel`. On a CPU these are the sides of run-time branches.
    pub kernels: BTreeMap<String, bool>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Case {
    pub name: String,
    pub family: String,
    pub format: String,
    pub passed: bool,
    pub error: Option<f64>,
    pub tolerance: Option<f64>,
    pub failure: Option<String>,
    pub launched: Vec<String>,
}

/// A module that passes only below the cicc level that variants.toml gives it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Demotion {
    pub module: String,
    pub from: Level,
    pub to: Level,
    /// What failed.
    pub cause: String,
    /// The lines to add to variants.toml.
    pub pin: String,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Passed,
    /// No device here can run it.
    NotRun,
    Failed(String),
}

impl Run {
    pub fn failed_case(&self) -> Option<&Case> {
        self.answer.cases.iter().find(|case| !case.passed)
    }

    /// What went wrong first.
    pub fn failure(&self) -> Option<String> {
        let (case, what) = match (self.failed_case(), &self.crash) {
            (Some(case), _) => (case.name.as_str(), case.complaint()),
            (None, Some(crash)) => ("the suite", crash.clone()),
            (None, None) if self.answer.cases.is_empty() => ("the suite", "it ran no case".into()),
            (None, None) => return None,
        };
        Some(format!("{case} ({}, {}): {what}", self.evidence, self.device))
    }
}

impl Case {
    fn complaint(&self) -> String {
        match (&self.failure, self.error.zip(self.tolerance)) {
            (Some(failure), _) => failure.clone(),
            (None, Some((error, most))) => format!("the logits are wrong by {error:.1e}, where {most:.0e} is allowed"),
            (None, None) => "the logits are not finite, or the top candidates are not the best of them".into(),
        }
    }
}

impl Evidence {
    pub fn new(id: String, target: Target, sha256: String, runs: Vec<Run>) -> Self {
        Self { id, target, sha256, runs, demotions: Vec::new(), diagnosis: None }
    }

    /// The variant, and its target unless that is this machine's.
    pub fn name(&self) -> String {
        if self.target.is_host() { self.id.clone() } else { format!("{} for {}", self.id, self.target) }
    }

    pub fn failure(&self) -> Option<String> {
        self.runs.iter().find_map(Run::failure)
    }

    pub fn strongest(&self) -> Option<&Run> {
        self.runs.iter().max_by_key(|run| run.evidence)
    }

    /// Whether any run launched each kernel. The builder's own list counts too, so that the engine cannot hide one.
    pub fn coverage(&self, built: &Built) -> BTreeMap<String, bool> {
        let runs = || self.runs.iter().flat_map(|run| &run.answer.kernels);
        let launched: BTreeSet<_> = runs().filter(|(_, launched)| **launched).map(|(name, _)| name).collect();
        let audited = built
            .modules
            .iter()
            .flat_map(|module| module.kernels.iter().map(move |kernel| format!("{}/{}", module.name, kernel.name)));
        let names = audited.chain(runs().map(|(name, _)| name.clone()));
        names.map(|name| (name.clone(), launched.contains(&name))).collect()
    }

    pub fn unlaunched(&self, built: &Built) -> Vec<String> {
        self.coverage(built).into_iter().filter(|(_, launched)| !launched).map(|(name, _)| name).collect()
    }

    /// Every run must pass, and together they must launch every GPU kernel.
    pub fn verdict(&self, built: &Built) -> Verdict {
        let unlaunched = self.unlaunched(built);
        if let Some(failure) = self.failure() {
            Verdict::Failed(self.diagnosis.iter().fold(failure, |failure, why| format!("{failure}\n{why}")))
        } else if self.runs.is_empty() {
            Verdict::NotRun
        } else if built.variant.cuda().is_some() && !unlaunched.is_empty() {
            Verdict::Failed(format!(
                "the coverage gate: no case launched {}: add one to ci/smoke, or remove the kernel",
                list(unlaunched)
            ))
        } else {
            Verdict::Passed
        }
    }
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&cache::read(path)?).with_context(|| format!("{} is not what smoke wrote", path.display()))
}
