//! What was built and what ran: report.json, a table for the terminal, and report.html.

mod html;

use std::collections::BTreeMap;

use serde::Serialize;

use crate::audit::{self, Usage};
use crate::cache::Blob;
use crate::cicc::Levels;
use crate::plan::{list, summary};
use crate::smoke::Smoked;
use crate::smoke::evidence::{Case, Demotion, Kind, Run, Verdict};
use crate::target::Target;
use crate::workshop::Workshop;

pub type Archives = BTreeMap<Target, Blob>;

#[derive(Serialize)]
pub struct Report<'a> {
    version: &'a str,
    /// Several are listed with commas.
    target: String,
    /// The first of `archives`.
    archive: Option<&'a Blob>,
    /// Empty where the build failed.
    archives: &'a Archives,
    variants: Vec<Variant<'a>>,
}

#[derive(Serialize)]
struct Variant<'a> {
    id: &'a str,
    #[serde(skip)]
    name: String,
    target: Target,
    compiler: &'a str,
    cicc: Levels,
    sha256: &'a str,
    bytes: u64,
    build_seconds: f64,
    packaged: bool,
    smoke: Smoke<'a>,
    demotions: &'a [Demotion],
    shared_bytes_limit: Option<u32>,
    resources: Vec<&'a Usage>,
}

#[derive(Serialize)]
struct Smoke<'a> {
    /// The strongest of the runs; absent where there was none.
    evidence: Option<Kind>,
    passed: bool,
    cases: usize,
    kernels: usize,
    kernels_run: usize,
    /// On a CPU, the sides of run-time branches that no machine at hand could take.
    not_run: Vec<String>,
    failure: Option<String>,
    runs: Vec<RunSummary<'a>>,
}

#[derive(Serialize)]
struct RunSummary<'a> {
    evidence: Kind,
    device: &'a str,
    seconds: f64,
    passed: bool,
    results: Vec<CaseSummary<'a>>,
}

#[derive(Serialize)]
struct CaseSummary<'a> {
    name: &'a str,
    family: &'a str,
    format: &'a str,
    passed: bool,
    error: Option<f64>,
    tolerance: Option<f64>,
}

impl<'a> Report<'a> {
    pub fn new(workshop: &'a Workshop, smoked: impl IntoIterator<Item = &'a Smoked>, archives: &'a Archives) -> Self {
        let variant = |smoked: &'a Smoked| {
            let (Smoked { built, evidence }, cuda) = (smoked, smoked.built.variant.cuda());
            Variant {
                id: &evidence.id,
                name: evidence.name(),
                target: evidence.target,
                compiler: &built.compiler,
                cicc: cuda.map(|cuda| cuda.cicc.clone()).unwrap_or_default(),
                sha256: &built.library.sha256,
                bytes: built.library.bytes,
                build_seconds: built.seconds,
                packaged: archives.contains_key(&evidence.target) && smoked.verdict() == Verdict::Passed,
                smoke: Smoke::of(smoked),
                demotions: &evidence.demotions,
                shared_bytes_limit: cuda.and_then(|cuda| Some(audit::limits(cuda.architecture).ok()?.shared_bytes)),
                resources: built.modules.iter().flat_map(|module| &module.kernels).collect(),
            }
        };
        let variants: Vec<_> = smoked.into_iter().map(variant).collect();
        let target = list(variants.chunk_by(Variant::shares_target).map(|variants| variants[0].target));
        Self { version: &workshop.version, target, archive: archives.values().next(), archives, variants }
    }

    pub fn table(&self) -> String {
        let row = |[id, size, outcome, evidence, cases, kernels, spills, cicc]: [&str; 8]| {
            let line =
                format!("{id:<17}{size:>6}  {outcome:<9}{evidence:<10}{cases:>5}{kernels:>9}{spills:>8}  {cicc}");
            format!("{}\n", line.trim_end())
        };
        let line = |variant: &Variant| {
            let smoke = &variant.smoke;
            row([
                variant.id,
                &format!("{:.1}", variant.bytes as f64 / 1e6),
                smoke.outcome(),
                &smoke.evidence.map(|kind| kind.to_string()).unwrap_or_default(),
                &smoke.cases.to_string(),
                &format!("{}/{}", smoke.kernels_run, smoke.kernels),
                &variant.spilling().count().to_string(),
                &summary(&variant.cicc),
            ])
        };
        let table = |variants: &[Variant]| {
            row([&variants[0].target.to_string(), "MB", "smoke", "evidence", "cases", "kernels", "spills", "cicc"])
                + &variants.iter().map(line).collect::<String>()
        };
        self.variants.chunk_by(Variant::shares_target).map(table).collect::<Vec<_>>().join("\n")
    }
}

impl Variant<'_> {
    fn shares_target(&self, other: &Self) -> bool {
        self.target == other.target
    }

    fn spilling(&self) -> impl Iterator<Item = &&Usage> {
        self.resources.iter().filter(|kernel| kernel.spill_bytes > 0)
    }
}

impl<'a> Smoke<'a> {
    fn of(smoked: &'a Smoked) -> Self {
        let (Smoked { built, evidence }, verdict) = (smoked, smoked.verdict());
        let (kernels, not_run) = (evidence.coverage(built).len(), evidence.unlaunched(built));
        let case = |Case { name, family, format, passed, error, tolerance, .. }: &'a Case| CaseSummary {
            name,
            family,
            format,
            passed: *passed,
            error: *error,
            tolerance: *tolerance,
        };
        let run = |run: &'a Run| RunSummary {
            evidence: run.evidence,
            device: &run.device,
            seconds: run.seconds,
            passed: run.failure().is_none(),
            results: run.answer.cases.iter().map(case).collect(),
        };
        Self {
            evidence: evidence.strongest().map(|run| run.evidence),
            passed: verdict == Verdict::Passed,
            cases: evidence.strongest().map_or(0, |run| run.answer.cases.len()),
            kernels,
            kernels_run: kernels - not_run.len(),
            not_run,
            failure: if let Verdict::Failed(failure) = verdict { Some(failure) } else { None },
            runs: evidence.runs.iter().map(run).collect(),
        }
    }

    fn outcome(&self) -> &'static str {
        match (self.passed, &self.failure) {
            (true, _) => "passed",
            (false, Some(_)) => "failed",
            (false, None) => "not run",
        }
    }
}
