//! What was built and what ran: report.json, a table for the terminal, and report.html.

mod html;

use serde::Serialize;

use crate::audit::{self, Usage};
use crate::build::Builder;
use crate::cache::Blob;
use crate::cicc::Levels;
use crate::plan::summary;
use crate::smoke::Smoked;
use crate::smoke::evidence::{Case, Demotion, Kind, Run, Verdict};

#[derive(Serialize)]
pub struct Report<'a> {
    version: &'a str,
    target: String,
    /// Absent where the build failed.
    archive: Option<&'a Blob>,
    variants: Vec<Variant<'a>>,
}

#[derive(Serialize)]
struct Variant<'a> {
    id: &'a str,
    target: String,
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
    pub fn new(builder: Builder<'a>, smoked: &'a [Smoked], archive: Option<&'a Blob>) -> Self {
        let target = builder.plan.target.to_string();
        let variant = |smoked: &'a Smoked| {
            let (Smoked { built, evidence }, cuda) = (smoked, smoked.built.variant.cuda());
            Variant {
                id: &evidence.id,
                target: target.clone(),
                compiler: &built.compiler,
                cicc: cuda.map(|cuda| cuda.cicc.clone()).unwrap_or_default(),
                sha256: &built.library.sha256,
                bytes: built.library.bytes,
                build_seconds: built.seconds,
                packaged: archive.is_some() && smoked.verdict() == Verdict::Passed,
                smoke: Smoke::of(smoked),
                demotions: &evidence.demotions,
                shared_bytes_limit: cuda.and_then(|cuda| Some(audit::limits(cuda.architecture).ok()?.shared_bytes)),
                resources: built.modules.iter().flat_map(|module| &module.kernels).collect(),
            }
        };
        let variants = smoked.iter().map(variant).collect();
        Self { version: &builder.workshop.version, target, archive, variants }
    }

    pub fn table(&self) -> String {
        let row = |[id, size, outcome, evidence, cases, kernels, spills, cicc]: [&str; 8]| {
            let line =
                format!("{id:<17}{size:>6}  {outcome:<9}{evidence:<10}{cases:>5}{kernels:>9}{spills:>8}  {cicc}");
            format!("{}\n", line.trim_end())
        };
        let rows = self.variants.iter().map(|variant| {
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
        });
        row(["variant", "MB", "smoke", "evidence", "cases", "kernels", "spills", "cicc"]) + &rows.collect::<String>()
    }
}

impl Variant<'_> {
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
