//! One card, or the CPU, on its way down its list of candidates.

use std::collections::VecDeque;
use std::fs;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use serde::Serialize;

use crate::cpu::Processor;
use crate::failure::Failure;
use crate::install::Entry;
use crate::link::{Link, Wait};
use crate::notice::Problem;
use crate::passes::Passes;
use crate::probe::Probe;
use crate::protocol::{Card, Driver, Reply, Request};
use crate::{os, select};

pub struct Device {
    pub hardware: Hardware,
    /// The variants still in the running, best first. Unknown until the device is first needed.
    candidates: Option<VecDeque<Entry>>,
    /// A worker that has started the driver, and has no variant yet.
    spare: Option<Link>,
    /// A worker that has loaded the best candidate, and passed the self-test with it.
    pub link: Option<Link>,
    pub rejected: Vec<Rejection>,
    pub problems: Vec<Problem>,
}

pub enum Hardware {
    Cpu(Processor),
    Gpu { driver: Driver, ordinal: u32, card: Option<Card> },
}

/// A variant that a device does not use, and why.
#[derive(Clone, Debug, Serialize)]
pub struct Rejection {
    pub variant: String,
    pub reason: String,
}

impl Device {
    pub fn cpu(processor: Processor) -> Self {
        Self::new(Hardware::Cpu(processor), None)
    }

    pub fn gpu(driver: Driver, ordinal: u32, spare: Option<Link>) -> Self {
        Self::new(Hardware::Gpu { driver, ordinal, card: None }, spare)
    }

    fn new(hardware: Hardware, spare: Option<Link>) -> Self {
        Self { hardware, candidates: None, spare, link: None, rejected: Vec::new(), problems: Vec::new() }
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.hardware, Hardware::Gpu { .. })
    }

    pub fn is_spent(&self) -> bool {
        self.candidates.as_ref().is_some_and(VecDeque::is_empty)
    }

    pub fn name(&self) -> String {
        match &self.hardware {
            Hardware::Cpu(_) => "the CPU".into(),
            Hardware::Gpu { ordinal, card: None, .. } => format!("GPU {ordinal}"),
            Hardware::Gpu { ordinal, card: Some(card), .. } => format!("GPU {ordinal} ({})", card.name),
        }
    }

    /// Of a device that is ready.
    pub fn link(&mut self) -> &mut Link {
        self.link.as_mut().expect("the device is ready")
    }

    /// Of a device that is ready, or in use.
    pub fn variant(&self) -> &Entry {
        self.best().expect("a variant has passed")
    }

    /// Goes down the candidates until one passes, and says whether the device is ready. It is not when none is left,
    /// or after an interrupt, which costs the device nothing.
    pub fn prepare(&mut self, probe: &Probe, interrupt: &AtomicBool) -> Result<bool, Failure> {
        while self.link.is_none() && !self.is_spent() {
            let step = match self.best().cloned() {
                None => self.rank(probe, interrupt).map(|()| None),
                Some(entry) => self.try_variant(&entry, probe, interrupt).map(Some),
            };
            match step {
                Ok(link) => self.link = link,
                Err(Failure::Interrupted) => break,
                Err(failure @ Failure::Invalid(_)) => return Err(failure),
                Err(failure) => self.reject(&failure, probe),
            }
        }
        self.spare = None;
        Ok(self.link.is_some())
    }

    /// Drops the best candidate, or the whole device if no other variant could fare better on it.
    pub fn reject(&mut self, failure: &Failure, probe: &Probe) {
        let whole_device = match failure {
            Failure::OutOfMemory(_) | Failure::Unsupported(_) => true,
            Failure::Driver { .. } | Failure::NoDriver(_) | Failure::Vanished => true,
            Failure::Hung(_) => self.is_gpu(),
            _ => self.best().is_none(),
        };
        self.link = None;
        let mut subject = format!("{} is not used", self.name());
        if let Some(entry) = self.candidates.get_or_insert_default().pop_front() {
            if !matches!(failure, Failure::OutOfMemory(_) | Failure::Unsupported(_) | Failure::Library(_)) {
                self.passes(&entry, probe).forget();
            }
            if !whole_device {
                subject = format!("{} is rejected on {}", entry.id, self.name());
            }
            self.rejected.push(Rejection { variant: entry.id, reason: failure.to_string() });
        }
        if whole_device {
            self.give_up();
        }
        probe.raise(&mut self.problems, Problem::of(&subject, failure, &probe.settings));
    }

    /// Lists the only candidate that is left a second time.
    pub fn repeat_last(&mut self) -> bool {
        let only = self.candidates.as_mut().filter(|candidates| candidates.len() == 1);
        only.map(|candidates| candidates.push_back(candidates[0].clone())).is_some()
    }

    pub fn give_up(&mut self) {
        self.candidates = Some(VecDeque::new());
        (self.spare, self.link) = (None, None);
    }

    /// A wait for work whose length depends on the model. The CPU may take any time while it computes. A GPU gets a
    /// limit even then, since a worker spins while it waits for a hung kernel.
    pub fn long_wait<'a>(&self, probe: &'a Probe, what: String, interrupt: &'a AtomicBool) -> Wait<'a> {
        let grace = if self.is_gpu() { probe.settings.timeout.saturating_mul(20) } else { Duration::MAX };
        Wait { grace, announce: self.is_gpu(), ..probe.wait(what, interrupt) }
    }

    /// A wait for work that a healthy GPU does in a moment.
    pub fn short_wait<'a>(&self, probe: &'a Probe, what: String, interrupt: &'a AtomicBool) -> Wait<'a> {
        if self.is_gpu() { probe.wait(what, interrupt) } else { self.long_wait(probe, what, interrupt) }
    }

    fn best(&self) -> Option<&Entry> {
        self.candidates.as_ref()?.front()
    }

    /// Learns what the device is, and lists its candidates.
    fn rank(&mut self, probe: &Probe, interrupt: &AtomicBool) -> Result<(), Failure> {
        let (ranked, problem) = match &self.hardware {
            Hardware::Cpu(Processor { level, .. }) => {
                let ranked = select::for_cpu(&probe.install.variants, *level);
                let problem = match &probe.options.variant {
                    Some(id) => Problem::unsuited(id, "the CPU", &format!("of level {level}")),
                    None => Problem::no_cpu_code(*level),
                };
                (ranked, problem)
            }
            Hardware::Gpu { driver, .. } => {
                let cuda = driver.cuda.unwrap_or(select::Version(0, 0));
                let card = self.describe(probe, interrupt)?;
                self.rank_for_card(&card, cuda, probe)
            }
        };
        if ranked.is_empty() {
            probe.raise(&mut self.problems, problem);
        }
        self.candidates = Some(ranked.into());
        Ok(())
    }

    /// The candidates that the driver can load, and the problem to raise if there are none.
    fn rank_for_card(&mut self, card: &Card, cuda: select::Version, probe: &Probe) -> (Vec<Entry>, Problem) {
        let ranked = select::for_gpu(&probe.install.variants, card.compute);
        let needs = |entry: &Entry| entry.target.least_driver().unwrap_or(cuda);
        for entry in ranked.iter().take_while(|entry| needs(entry) > cuda) {
            let reason = format!("it needs a driver for CUDA {}, and this one is for {cuda}", needs(entry));
            self.rejected.push(Rejection { variant: entry.id.clone(), reason });
        }
        let problem = match (ranked.iter().map(needs).min(), &probe.options.variant) {
            (Some(needed), _) => Problem::old_driver(&self.name(), cuda, needed),
            (None, Some(id)) => Problem::unsuited(id, &self.name(), &format!("of compute {}", card.compute)),
            (None, None) => Problem::no_code(&self.name(), card.compute, &probe.install.variants),
        };
        (ranked.into_iter().filter(|entry| needs(entry) <= cuda).collect(), problem)
    }

    fn describe(&mut self, probe: &Probe, interrupt: &AtomicBool) -> Result<Card, Failure> {
        let wait = probe.wait(format!("{} to start", self.name()), interrupt);
        let mut link = self.worker(probe, &wait)?;
        let Hardware::Gpu { ordinal, card, .. } = &mut self.hardware else { unreachable!("only cards are described") };
        let Reply::Card(found) = link.call(Request::Describe { ordinal: *ordinal }, &wait)? else { unreachable!() };
        self.spare = Some(link);
        Ok(card.insert(found).clone())
    }

    fn try_variant(&mut self, entry: &Entry, probe: &Probe, interrupt: &AtomicBool) -> Result<Link, Failure> {
        entry.verify().map_err(Failure::Library)?;
        let wait = self.short_wait(probe, format!("{} to start on {}", entry.id, self.name()), interrupt);
        let mut link = self.worker(probe, &wait)?;
        let card = match &self.hardware {
            Hardware::Gpu { ordinal, card: Some(card), .. } => Some((card.uuid.clone(), *ordinal)),
            _ => None,
        };
        link.call(Request::LoadVariant { library: entry.library.clone().into(), card }, &wait)?;

        // Even on the CPU a self-test is over in a moment, so one that spins has hung.
        let wait = probe.wait(format!("the self-test of {} on {}", entry.id, self.name()), interrupt);
        let passes = self.passes(entry, probe);
        for case in probe.cases.iter().filter(|case| probe.retest || !passes.contains(&case.to_string())) {
            link.call(Request::SelfTest { case: case.clone(), threads: probe.threads() }, &wait)?;
            passes.remember(&case.to_string());
        }
        Ok(link)
    }

    /// A worker without a variant. One that has held a variant never takes another, since a fault may have
    /// poisoned it.
    fn worker(&mut self, probe: &Probe, wait: &Wait) -> Result<Link, Failure> {
        if let Some(link) = self.spare.take() {
            return Ok(link);
        }
        let mut link = Link::spawn(&probe.settings)?;
        if let Hardware::Gpu { driver, .. } = &self.hardware {
            link.call(Request::StartDriver { library: driver.file.clone() }, wait)?;
        }
        Ok(link)
    }

    fn passes(&self, entry: &Entry, probe: &Probe) -> Passes {
        let identity = match &self.hardware {
            Hardware::Cpu(processor) => format!("{processor:?}"),
            // Releases of the driver can share a CUDA level and a file name, but not a file.
            Hardware::Gpu { driver, card, .. } => {
                format!("{card:?} {driver:?} {:?}", fs::metadata(&driver.file).ok().map(|file| os::stamp(&file)))
            }
        };
        Passes::new(probe.home.as_deref(), &identity, &entry.sha256)
    }
}
