//! What every device is held to while a variant is chosen for it, and the search for the driver.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::device::Device;
use crate::failure::Failure;
use crate::install::Install;
use crate::link::{Link, Wait};
use crate::notice::{Notice, Problem};
use crate::protocol::{Driver, Reply, Request};
use crate::self_test::Case;
use crate::settings::{self, Settings};
use crate::{os, worker};

/// For waits that nothing interrupts.
pub static NEVER: AtomicBool = AtomicBool::new(false);

pub struct Probe {
    /// Holds only the variant that the user named, if there is one.
    pub install: Install,
    pub named_variant: Option<String>,
    pub settings: Settings,
    pub home: Option<PathBuf>,
    pub cases: Vec<Case>,
    /// Whether cases that have passed before are run all the same.
    pub retest: bool,
    /// A card with less memory is not worth testing.
    pub least_memory: u64,
    /// CPU threads, or 0 for the default.
    pub threads: u32,
    pub notify: Box<dyn Fn(Notice) + Send + Sync>,
}

/// What the search for the driver found.
#[derive(Default)]
pub struct Discovery {
    /// The library that works, or else the first that loaded.
    pub driver: Option<Driver>,
    pub gpus: Vec<Device>,
    pub problems: Vec<Problem>,
}

impl Probe {
    pub fn new(
        install: &Install,
        named_variant: Option<&str>,
        notify: impl Fn(Notice) + Send + Sync + 'static,
    ) -> Result<Self> {
        ensure!(worker::is_prepared(), "this program must call kiln_loader::become_worker_if_asked() first in main");
        let named_variant = named_variant.filter(|id| !id.is_empty());
        Ok(Self {
            install: named_variant.map_or_else(|| Ok(install.clone()), |id| install.only(id))?,
            named_variant: named_variant.map(String::from),
            settings: Settings::from_environment()?,
            home: settings::home(),
            cases: Case::typical(),
            retest: false,
            least_memory: 0,
            threads: 0,
            notify: Box::new(notify),
        })
    }

    /// A wait that ends at the timeout, whatever the worker is doing.
    pub fn wait<'a>(&'a self, what: String, interrupt: &'a AtomicBool) -> Wait<'a> {
        let timeout = self.settings.timeout;
        Wait { what, timeout, grace: Duration::ZERO, announce: false, interrupt, notify: &self.notify }
    }

    pub fn named_cpu(&self) -> bool {
        self.named_variant.as_ref().is_some_and(|id| id.starts_with("cpu/"))
    }

    pub fn named_gpu(&self) -> bool {
        self.named_variant.is_some() && !self.named_cpu()
    }

    /// Tries each driver library, in a worker of its own, until one lists cards. That worker goes to the first card.
    pub fn discover(&self) -> Result<Discovery> {
        let mut found = Discovery::default();
        if self.named_cpu() {
            return Ok(found);
        }
        if self.settings.gpus_hidden() {
            (self.notify)(Notice::GpusHidden);
            return Ok(found);
        }
        let libraries = self.settings.driver.clone().map_or_else(os::driver_libraries, |library| vec![library]);
        let mut tried: Vec<PathBuf> = Vec::new();
        for library in &libraries {
            // A bare name is not a file: it stands for the system's search.
            let file = library.is_absolute().then(|| library.canonicalize().ok()).flatten();
            if file.as_ref().is_some_and(|file| tried.contains(file)) {
                continue;
            }
            let mut link = Link::spawn(&self.settings)?;
            let wait = self.wait("the NVIDIA driver to start".into(), &NEVER);
            let (file, failure) = match load_driver(&mut link, library.into(), &wait) {
                // Nothing is there, or the search met a file that is tried under its own name next.
                Err(Failure::NoDriver(_)) if file.is_none() => continue,
                Err(failure) => (file.unwrap_or_else(|| library.clone()), failure),
                Ok(driver) => match start_driver(&mut link, &wait) {
                    Ok(cards) => {
                        let mut link = Some(link);
                        let gpus = (0..cards).map(|at| Device::gpu(driver.clone(), at, link.take())).collect();
                        return Ok(Discovery { driver: Some(driver), gpus, ..found });
                    }
                    Err(failure) => {
                        found.driver.get_or_insert(driver.clone());
                        (driver.file.into(), failure)
                    }
                },
            };
            let subject = format!("the NVIDIA driver {} is not used", file.display());
            self.raise(&mut found.problems, Problem::of(&subject, &failure, &self.settings));
            // Another library would reach the same kernel module, and hang as well.
            if matches!(failure, Failure::Hung(_)) {
                break;
            }
            tried.push(file);
        }
        if found.problems.is_empty() {
            self.raise(&mut found.problems, Problem::no_driver(&libraries[0]));
        }
        Ok(found)
    }

    /// Tells the user of a problem, and keeps it for the report.
    pub fn raise(&self, problems: &mut Vec<Problem>, problem: Problem) {
        (self.notify)(Notice::Problem(problem.clone()));
        problems.push(problem);
    }
}

pub fn load_driver(link: &mut Link, library: OsString, wait: &Wait) -> Result<Driver, Failure> {
    let Reply::Driver(driver) = link.call(&Request::LoadDriver { library }, wait)? else { unreachable!() };
    Ok(driver)
}

pub fn start_driver(link: &mut Link, wait: &Wait) -> Result<u32, Failure> {
    let Reply::Cards(count) = link.call(&Request::StartDriver, wait)? else { unreachable!() };
    Ok(count)
}
