//! What every device is held to while a variant is chosen for it.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::install::Install;
use crate::link::Wait;
use crate::loader::Options;
use crate::notice::{Notice, Problem};
use crate::self_test::Case;
use crate::settings::Settings;

/// For waits that nothing interrupts.
pub static NEVER: AtomicBool = AtomicBool::new(false);

pub struct Probe {
    /// Holds only the variant that the user named, if there is one.
    pub install: Install,
    pub options: Options,
    pub settings: Settings,
    pub home: Option<PathBuf>,
    pub cases: Vec<Case>,
    /// Whether cases that have passed before are run all the same.
    pub retest: bool,
    pub notify: Box<dyn Fn(Notice) + Send + Sync>,
}

impl Probe {
    pub fn allows_gpu(&self) -> bool {
        self.options.variant.as_ref().is_none_or(|id| !id.starts_with("cpu/"))
    }

    pub fn allows_cpu(&self) -> bool {
        !self.options.require_gpu && self.options.variant.as_ref().is_none_or(|id| id.starts_with("cpu/"))
    }

    /// As the ABI counts them.
    pub fn threads(&self) -> u32 {
        self.options.threads.map_or(0, |threads| threads.try_into().unwrap_or(u32::MAX))
    }

    /// A wait that ends at the timeout, whatever the worker is doing.
    pub fn wait<'a>(&'a self, what: String, interrupt: &'a AtomicBool) -> Wait<'a> {
        let timeout = self.settings.timeout;
        Wait {
            what,
            timeout,
            grace: Duration::ZERO,
            must_read: false,
            announce: false,
            interrupt,
            notify: &self.notify,
        }
    }

    /// Tells the user of a problem, and keeps it for the report.
    pub fn raise(&self, problems: &mut Vec<Problem>, problem: Problem) {
        (self.notify)(Notice::Problem(problem.clone()));
        problems.push(problem);
    }
}
