//! The whole decision for a machine, as `kiln doctor` shows it.

use std::collections::BTreeMap;
use std::{env, fmt};

use anyhow::Result;
use serde::Serialize;

use crate::cpu;
use crate::device::{Hardware, Rejection};
use crate::discovery::Discovery;
use crate::fleet::{Demand, Fleet};
use crate::model::Model;
use crate::notice::Problem;
use crate::placement::Summary;
use crate::probe::Probe;

/// The variables that sway the decision.
const VARIABLES: [&str; 8] = [
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
    "KILN_DRIVER",
    "KILN_HOME",
    "KILN_TIMEOUT",
    "KILN_VARIANT",
    "KILN_WORKER_PREFIX",
    "LD_LIBRARY_PATH",
];

/// What each device of this machine gets, and why. It displays as text for a bug report.
#[derive(Debug, Serialize)]
pub struct Report {
    pub version: String,
    pub target: String,
    pub install: String,
    /// Those of the loader's settings that are set.
    pub environment: BTreeMap<&'static str, String>,
    pub driver: Option<DriverReport>,
    pub cpu: CpuReport,
    /// The cards that may be used, in the order in which they are tried.
    pub gpus: Vec<GpuReport>,
    /// If a model was named, and it fits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<Summary>,
    pub problems: Vec<Problem>,
}

#[derive(Debug, Serialize)]
pub struct DriverReport {
    pub library: String,
    pub cuda: String,
}

#[derive(Debug, Serialize)]
pub struct CpuReport {
    pub name: String,
    pub level: u32,
    #[serde(flatten)]
    pub choice: Choice,
}

#[derive(Debug, Serialize)]
pub struct GpuReport {
    /// The driver's number for it.
    pub ordinal: u32,
    pub name: String,
    pub uuid: String,
    pub compute: String,
    pub memory_mib: u64,
    #[serde(flatten)]
    pub choice: Choice,
}

/// The variant that passed the self-test on a device, and those that ranked above it.
#[derive(Debug, Serialize)]
pub struct Choice {
    pub variant: Option<String>,
    pub rejected: Vec<Rejection>,
}

const UNKNOWN: &str = "unknown";

impl Report {
    /// Takes each device to its first candidate that passes, and plans for the model if there is one.
    pub(crate) fn of(discovery: Discovery, model: Option<&Model>, probe: &Probe) -> Result<Self> {
        let (processor, mut fleet) = (cpu::detect(), Fleet::new(discovery.gpus, probe));
        fleet.prepare_all(probe)?;
        let plan = |model| {
            let placement = fleet.plan(Demand::new(model, 0, probe)?)?;
            anyhow::Ok(placement.map(|placement| fleet.summarize(&placement, model)))
        };
        let plan = model.map(plan).transpose()?;

        let value = |name| Some((name, env::var_os(name)?.display().to_string()));
        let mut report = Self {
            version: probe.install.version.clone(),
            target: probe.install.target.clone(),
            install: probe.install.folder.display().to_string(),
            environment: VARIABLES.into_iter().filter_map(value).collect(),
            driver: discovery.driver.map(|driver| DriverReport {
                library: driver.file.display().to_string(),
                cuda: driver.cuda.map_or(UNKNOWN.into(), |cuda| cuda.to_string()),
            }),
            cpu: CpuReport {
                name: processor.name,
                level: processor.level,
                choice: Choice { variant: None, rejected: vec![] },
            },
            gpus: Vec::new(),
            plan: plan.clone().and_then(Result::ok),
            problems: discovery.problems,
        };
        for device in fleet.devices {
            let variant = device.link.is_some().then(|| device.variant().id.clone());
            let choice = Choice { variant, rejected: device.rejected };
            report.problems.extend(device.problems);
            match device.hardware {
                Hardware::Cpu(_) => report.cpu.choice = choice,
                Hardware::Gpu { ordinal, card: Some(card), .. } => {
                    let (compute, memory_mib) = (card.compute.to_string(), card.memory >> 20);
                    report.gpus.push(GpuReport {
                        ordinal,
                        name: card.name,
                        uuid: card.uuid,
                        compute,
                        memory_mib,
                        choice,
                    });
                }
                Hardware::Gpu { ordinal, card: None, .. } => {
                    let [name, uuid, compute] = [UNKNOWN; 3].map(String::from);
                    report.gpus.push(GpuReport { ordinal, name, uuid, compute, memory_mib: 0, choice });
                }
            }
        }
        report.problems.extend(plan.and_then(Result::err));
        Ok(report)
    }

    /// Whether some variant works.
    pub fn is_usable(&self) -> bool {
        self.cpu.choice.variant.is_some() || self.gpus.iter().any(|gpu| gpu.choice.variant.is_some())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "Kiln     {} for {}, in {}", self.version, self.target, self.install)?;
        for (name, value) in &self.environment {
            writeln!(f, "Setting  {name}={value}")?;
        }
        if let Some(DriverReport { library, cuda }) = &self.driver {
            writeln!(f, "Driver   CUDA {cuda}, {library}")?;
        }
        for GpuReport { ordinal, name, uuid, compute, memory_mib, choice } in &self.gpus {
            write!(f, "GPU {ordinal:<4} {name}, compute {compute}, {memory_mib} MiB, {uuid}\n{choice}")?;
        }
        if self.gpus.is_empty() {
            writeln!(f, "GPU      none")?;
        }
        write!(f, "CPU      {}, level {}\n{}", self.cpu.name, self.cpu.level, self.cpu.choice)?;
        self.plan.iter().try_for_each(|plan| plan.fmt(f))?;
        self.problems.iter().try_for_each(|Problem { what, fix }| writeln!(f, "\nProblem  {what}\nFix      {fix}"))
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for Rejection { variant, reason } in &self.rejected {
            writeln!(f, "         not {variant}: {reason}")?;
        }
        match &self.variant {
            Some(variant) => writeln!(f, "         uses {variant}, which passed the self-test"),
            None => writeln!(f, "         not used"),
        }
    }
}
