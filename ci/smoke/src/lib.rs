//! The smoke suite, and the report of running it on one variant.

mod suite;

use std::collections::BTreeMap;
use std::time::Instant;

use kiln_abi::{Backend, ErrorKind, Gpu, KernelUse, Variant};
use kiln_model::check::{Case, Verdict};
use serde::{Deserialize, Serialize};

pub use suite::suite;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub cases: Vec<Outcome>,
    /// Each kernel of the variant, as `module/name`, and whether any case launched it.
    pub kernels: BTreeMap<String, bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub name: String,
    pub family: String,
    pub format: String,
    pub passed: bool,
    /// Absent where the case gave no finite logits.
    pub error: Option<f64>,
    pub tolerance: Option<f64>,
    /// What the variant said when it failed outright.
    pub failure: Option<String>,
    /// The kernels that the case launched, as `module/name`.
    pub launched: Vec<String>,
    pub seconds: f64,
}

impl Report {
    /// Runs the cases in order. A fault ends the run, since it leaves the device unusable.
    pub fn of(variant: Variant, gpu: Option<Gpu>, cases: impl Iterator<Item = (String, Case)>) -> Self {
        let mut report = Self::default();
        for (name, case) in cases {
            let clock = Instant::now();
            let (result, kernels) = run(variant, gpu, &case);
            if name.contains("past-4-GiB") && result.as_ref().is_err_and(|error| error.kind == ErrorKind::OutOfMemory) {
                eprintln!("warning: {name} is left out, since this device has too little memory");
                continue;
            }
            let mut launched = Vec::new();
            for KernelUse { module, name, launches } in kernels {
                let kernel = format!("{module}/{name}");
                *report.kernels.entry(kernel.clone()).or_default() |= launches > 0;
                launched.extend((launches > 0).then_some(kernel));
            }
            let verdict = result.as_ref().ok();
            report.cases.push(Outcome {
                name,
                family: case.recipe.family.to_string(),
                format: case.recipe.format.to_string(),
                passed: verdict.is_some_and(|verdict| verdict.passed()),
                error: verdict.map(|verdict| verdict.error).filter(|error| error.is_finite()),
                tolerance: verdict.map(|verdict| verdict.tolerance),
                failure: result.as_ref().err().map(ToString::to_string),
                launched,
                seconds: clock.elapsed().as_secs_f64(),
            });
            if result.is_err_and(|error| error.kind == ErrorKind::Fault) {
                break;
            }
        }
        report
    }

    pub fn passed(&self) -> bool {
        !self.cases.is_empty() && self.cases.iter().all(|case| case.passed)
    }
}

fn run(variant: Variant, gpu: Option<Gpu>, case: &Case) -> (kiln_abi::Result<Verdict>, Vec<KernelUse>) {
    let model = case.recipe.generate();
    let options = case.options(&model, gpu);
    match variant.open(&options) {
        Ok(mut session) => (case.run(&mut session, &options), session.kernels()),
        Err(error) => (Err(error), Vec::new()),
    }
}
