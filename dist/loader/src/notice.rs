//! What the loader tells the user, and its advice for each thing that goes wrong.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use crate::failure::Failure;
use crate::install::Entry;
use crate::loader::Options;
use crate::placement::{Summary, mib};
use crate::select::Version;
use crate::settings::Settings;

/// Something that the user should hear. It displays as one line.
#[derive(Clone, Debug)]
pub enum Notice {
    /// The model is loaded and will run on this variant.
    Picked { variant: String, device: String, context: usize },
    /// The model is loaded, and does not lie on one device alone.
    Split(Summary),
    /// An allocation failed, so the model is planned again with less memory.
    Replanning { device: String, cause: String },
    /// A driver, card or variant was passed over.
    Problem(Problem),
    /// A step is taking long. If it has a deadline, `limit` gives it.
    Waiting { what: String, limit: Option<Duration> },
    /// No GPU is tried, since the user hid them all.
    GpusHidden,
}

/// A cause, and what the user can do about it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Problem {
    pub what: String,
    pub fix: String,
}

impl Notice {
    pub(crate) fn placed(summary: &Summary) -> Self {
        let (first, context) = (summary.devices[0].clone(), summary.context);
        let picked = Self::Picked { variant: first.variant, device: first.device, context };
        if summary.is_whole() { picked } else { Self::Split(summary.clone()) }
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Picked { variant, device, context } => write!(f, "using {variant} on {device}, context {context}"),
            Self::Split(summary) => write!(f, "using {}", summary.line()),
            Self::Replanning { device, cause } => {
                write!(f, "{device} got less memory than was planned ({cause}); planning again with less")
            }
            Self::Problem(problem) => problem.fmt(f),
            Self::Waiting { what, limit: None } => write!(f, "waiting for {what}"),
            Self::Waiting { what, limit: Some(limit) } => {
                write!(f, "waiting for {what} (for up to {} s)", limit.as_secs_f32())
            }
            Self::GpusHidden => f.write_str("CUDA_VISIBLE_DEVICES hides every GPU"),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}. Fix: {}", self.what, self.fix)
    }
}

impl std::error::Error for Problem {}

impl Problem {
    fn new(what: String, fix: impl Into<String>) -> Self {
        Self { what: what.lines().map(str::trim).collect::<Vec<_>>().join(" "), fix: fix.into() }
    }

    /// `subject`, such as "GPU 0 is not used", is so because of `failure`.
    pub(crate) fn of(subject: &str, failure: &Failure, settings: &Settings) -> Self {
        Self::new(format!("{subject}: {failure}"), fix(failure, settings))
    }

    /// Machines without a card see this at every start, so it is short.
    pub(crate) fn no_driver(library: &Path) -> Self {
        let docker = if cfg!(windows) { "" } else { " (Docker: --gpus all)" };
        let fix = format!("if there is a card, install its driver{docker}");
        Self::new(format!("no NVIDIA driver ({}) was found", library.display()), fix)
    }

    pub(crate) fn old_driver(card: &str, driver: Version, needed: Version) -> Self {
        let release = match needed.0 {
            12 => " (release 525 or later)",
            13 => " (release 580 or later)",
            _ => "",
        };
        Self::new(
            format!("{card} is not used: the driver is too old, with CUDA {driver} where {needed} is needed"),
            format!("update the NVIDIA driver to one for CUDA {needed}{release}"),
        )
    }

    /// None of `variants` has code for a card.
    pub(crate) fn no_code(card: &str, compute: Version, variants: &[Entry]) -> Self {
        let built = || variants.iter().filter_map(|entry| entry.target.architecture());
        let (why, fix) = match (built().min(), built().max()) {
            (Some(oldest), _) if compute < oldest => (
                format!("is too old, as this install's code starts at {oldest}"),
                format!("use a card of compute {oldest} or later, or the CPU; a driver update will not help"),
            ),
            (_, Some(newest)) if compute > newest => (
                format!("is newer than this release, whose code ends at {newest}"),
                "upgrade Kiln to a release that knows this card".into(),
            ),
            _ => (
                "has no variant in this install".into(),
                format!("upgrade Kiln, or install a build with sm_{}{}", compute.0, compute.1),
            ),
        };
        Self::new(format!("{card} is not used: compute {compute} {why}"), fix)
    }

    /// The user named a variant that a device cannot run.
    pub(crate) fn unsuited(variant: &str, device: &str, is: &str) -> Self {
        let fix = "name another variant, or leave out --variant and KILN_VARIANT";
        Self::new(format!("{variant} does not run on {device}, which is {is}"), fix)
    }

    pub(crate) fn too_small(card: &str, bytes: u64, settings: &Settings) -> Self {
        let why = format!("no part of the model fits the {} MiB that it may take there", mib(bytes));
        Self::of(&format!("{card} is not used"), &Failure::OutOfMemory(why), settings)
    }

    /// No device has a variant that works.
    pub(crate) fn nothing_left(options: &Options) -> Self {
        let what = match &options.variant {
            Some(id) => format!("{id} was asked for, and cannot run the model on this machine"),
            None if options.require_gpu => "no GPU can run the model, and --require-gpu rules out the CPU".into(),
            None => "no variant can run the model on this machine".into(),
        };
        Self::new(what, "see what `kiln doctor` says of each device")
    }

    pub(crate) fn too_many_faults(faults: usize) -> Self {
        Self::new(format!("no GPU is tried again, after {faults} faults in one request"), REPORT_IT)
    }

    pub(crate) fn no_cpu_code(level: u32) -> Self {
        Self::new(format!("this install has no variant for a CPU of level {level}"), "install a complete build of Kiln")
    }
}

const REPORT_IT: &str =
    "undo any overclocking and update the driver; if it stays, report it with `kiln doctor`'s output";
const SYSTEM_LOG: &str = if cfg!(windows) { "the Event Viewer" } else { "`dmesg`" };
const RELOAD_UVM: &str = "reload the unified-memory module (`sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`)";

fn fix(failure: &Failure, settings: &Settings) -> String {
    match failure {
        Failure::Driver { code, .. } => driver_fix(*code, settings),
        Failure::NoDriver(_) => "remove that file, or reinstall the NVIDIA driver".into(),
        Failure::Hung(_) => {
            let longer = 4 * settings.timeout.as_secs().max(1);
            format!("set KILN_TIMEOUT={longer} to wait longer, or check the machine with `nvidia-smi` and reboot")
        }
        Failure::Of(_, failure) => fix(failure, settings),
        Failure::OutOfMemory(_) | Failure::OutOfHostMemory(_) => {
            "use a smaller model or --ctx, or close programs that hold memory there".into()
        }
        Failure::Unsupported(_) => "upgrade Kiln, or use another model".into(),
        Failure::Library(_) => "reinstall Kiln".into(),
        Failure::Vanished => "check the card with `nvidia-smi`, and reboot".into(),
        Failure::Died(_) => format!(
            "look in {SYSTEM_LOG} for a lack of memory or a driver fault; if there is none, report it with the output \
             of `kiln doctor`"
        ),
        Failure::Invalid(_) | Failure::Fault(_) | Failure::NotANumber | Failure::Interrupted => REPORT_IT.into(),
    }
}

fn driver_fix(code: u32, settings: &Settings) -> String {
    match (code, &settings.visible_devices) {
        (2, _) => "close programs that hold the card's memory; `nvidia-smi` lists them".into(),
        (3 | 34 | 803 | 804 | 999, _) if cfg!(windows) => "restart Windows, then reinstall the NVIDIA driver".into(),
        (3, _) => format!("run `sudo nvidia-modprobe -u`, {RELOAD_UVM}, or reboot"),
        (34, _) => "take the toolkit's `stubs` folder off LD_LIBRARY_PATH, and install the real driver".into(),
        (46, _) => "end the program that holds the card, or set its compute mode with `nvidia-smi -c DEFAULT`".into(),
        (100, Some(value)) => format!("check CUDA_VISIBLE_DEVICES={value:?} against the cards in `nvidia-smi -L`"),
        (100, None) if cfg!(windows) => "check that the card is enabled in the Device Manager".into(),
        (100, None) => "check that `nvidia-smi` lists the card; in a container, pass `--gpus all`; under WSL, remove \
                        the Linux driver packages, since Windows supplies the driver"
            .into(),
        (802, _) => "start nvidia-fabricmanager, in the same version as the driver".into(),
        (803, _) => {
            "reboot if the driver was just upgraded, and take any CUDA `compat` folder off the library path".into()
        }
        (804, _) => "take the CUDA `compat` folder off the library path, or remove the cuda-compat package".into(),
        (999, _) => format!("this often follows a suspend: {RELOAD_UVM}, or reboot"),
        _ => "check the card with `nvidia-smi`, then reboot or reinstall the NVIDIA driver".into(),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_known_driver_error_has_advice_of_its_own() {
        let settings = Settings { timeout: Duration::ZERO, driver: None, launcher: vec![], visible_devices: None };
        let fixes = [3, 34, 100, 802, 803, 804, 999, 12345].map(|code| driver_fix(code, &settings));
        assert_eq!(fixes.iter().collect::<HashSet<_>>().len(), fixes.len());
    }

    #[test]
    fn a_card_without_code_is_too_old_too_new_or_left_out() {
        let variants = ["cuda_v12/sm_50", "cuda_v13/sm_120", "cpu/x86-64-v1"].map(Entry::named);
        let what = |major, minor| Problem::no_code("GPU 0", Version(major, minor), &variants).what;
        assert!(what(3, 7).contains("too old"));
        assert!(what(13, 0).contains("newer than this release"));
        assert!(what(11, 0).contains("no variant"));
    }
}
