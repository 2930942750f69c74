//! The devices of a machine together: what memory they have, the plan for a model, and the workers that carry it out.

use std::thread;
use std::time::Duration;

use crate::device::Device;
use crate::failure::Failure;
use crate::link::{Link, Wait};
use crate::model::Model;
use crate::notice::{Notice, Problem};
use crate::placement::{Assignment, Budget, Budgets, Contexts, Part, Placement, Planner, Site, Summary, mib};
use crate::probe::{NEVER, Probe};
use crate::protocol::{Helper, Load, Reply, Request, Role, Room};
use crate::{cpu, os, race};

/// Of a card, up to a tenth and at most this much is left to the driver, for code, graphs and stacks.
const RESERVE_BYTES: u64 = 128 << 20;
/// A disk that is slower, in bytes a second, counts as hung.
const SLOWEST_DISK: u64 = 5 << 20;

pub struct Fleet {
    /// The cards in the user's order, then the CPU.
    pub devices: Vec<Device>,
    /// As they were when no model was loaded.
    budgets: Budgets,
    /// For each device and for the host, what an allocation that failed has left of its budget.
    ceilings: Vec<u64>,
    host_ceiling: u64,
    may_pin: bool,
}

/// A model that is to be placed.
#[derive(Clone, Copy)]
pub struct Demand<'a> {
    pub model: &'a Model,
    pub contexts: Contexts,
    pub sequences: u32,
    pub probe: &'a Probe,
}

impl<'a> Demand<'a> {
    /// With the probe's options. A default context holds at least `needed` tokens.
    pub fn new(model: &'a Model, needed: usize, probe: &'a Probe) -> Result<Self, Failure> {
        let count = |number: usize, of: &str| {
            u32::try_from(number).map_err(|_| Failure::Invalid(format!("{number} {of} are too many")))
        };
        let contexts = match probe.options.context {
            Some(context) => Contexts::exactly(count(context, "tokens of context")?),
            None => Contexts::for_at_least(needed, model.trained_context as u32),
        };
        Ok(Self { model, contexts, sequences: count(probe.options.sequences, "sequences")?, probe })
    }
}

impl Fleet {
    pub fn new(mut devices: Vec<Device>, probe: &Probe) -> Self {
        devices.extend(probe.allows_cpu().then(|| Device::cpu(cpu::detect())));
        let ceilings = vec![u64::MAX; devices.len()];
        Self { devices, budgets: Budgets::default(), ceilings, host_ceiling: u64::MAX, may_pin: true }
    }

    /// Takes all devices to their first candidate that passes, side by side.
    pub fn prepare_all(&mut self, probe: &Probe) -> Result<(), Failure> {
        thread::scope(|scope| {
            let running: Vec<_> =
                self.devices.iter_mut().map(|device| scope.spawn(|| device.prepare(probe, &NEVER))).collect();
            running.into_iter().try_for_each(|thread| thread.join().expect("choosing does not panic").map(drop))
        })
    }

    /// Unloads whatever the workers hold, and finds a placement or the reason why there is none. It fails only for a
    /// bad request.
    pub fn plan(&mut self, demand: Demand) -> Result<Result<Placement, Problem>, Failure> {
        loop {
            match self.try_to_plan(demand) {
                Err(failure) => {
                    failure.blame().map(|(index, failure)| self.devices[index].reject(&failure, demand.probe))?
                }
                planned => return planned,
            }
        }
    }

    /// What [`plan`](Self::plan) would give on the devices that are ready, while they keep what they hold.
    pub fn rehearse(&mut self, demand: Demand) -> Result<Option<Placement>, Failure> {
        let ready = self.ready();
        self.budgets.cards.retain(|card| ready.contains(&card.device));
        self.budgets.cpu = self.budgets.cpu.filter(|cpu| ready.contains(cpu));
        self.with_planner(demand, |planner| planner.best(demand.contexts))
    }

    pub fn summarize(&self, placement: &Placement, model: &Model) -> Summary {
        let names = |device: usize| (self.devices[device].name(), self.devices[device].variant().id.clone());
        Summary::of(placement, &model.anatomy, self.budgets.cpu.map(|cpu| (cpu, self.budgets.host_bytes)), names)
    }

    /// Loads all parts side by side, and ends the workers of cards that have none.
    pub fn load(&mut self, placement: &Placement, Demand { model, probe, .. }: Demand) -> Result<(), Failure> {
        let (parts, mut waits) = (&placement.0, Vec::new());
        let is_used = |device| parts.iter().any(|part| part.budget.device == device);
        let helps = |device| placement.helped_steps() > 0 && self.budgets.cpu == Some(device);
        for index in (0..self.devices.len()).filter(|&index| !is_used(index) && !helps(index)) {
            self.devices[index].link = None;
        }
        let on_gpu = self.devices[placement.leader().budget.device].is_gpu() && placement.helped_steps() == 0;
        for (index, part) in parts.iter().enumerate() {
            let role = if index + 1 < parts.len() { Role::Peer } else { Role::Leader { peers: index, on_gpu } };
            let helper = self.helper(part, placement, model, probe);
            let request =
                Request::OpenModel { load: load(model, &part.assignment, probe), outline: model.outline, helper, role };
            let device = &mut self.devices[part.budget.device];
            let wait = device.long_wait(probe, format!("the model to load on {}", device.name()), &NEVER);
            let grace = wait.grace.saturating_add(Duration::from_secs(model.weight_bytes / SLOWEST_DISK));
            // Pinning is long work that reads nothing.
            let wait = Wait { announce: true, grace, must_read: device.is_gpu() && part.footprint.pinned == 0, ..wait };
            device.link().send(request, &wait).map_err(|failure| failure.of(part.budget.device))?;
            waits.push((part.budget.device, wait));
        }
        let wait_for = |(device, wait): &(usize, Wait)| {
            self.devices[*device].link().receive(wait).map(drop).map_err(|failure| failure.of(*device))
        };
        // Each is waited for, so that none has a reply left over.
        let outcomes: Vec<_> = waits.iter().map(wait_for).collect();
        outcomes.into_iter().collect()
    }

    /// Takes out the leader's link, with those of its peers inside.
    pub fn muster(&mut self, placement: &Placement) -> Link {
        let take =
            |part: &Part| (part.budget.device, self.devices[part.budget.device].link.take().expect("it is loaded"));
        let mut peers: Vec<_> = placement.0.iter().map(take).collect();
        let (_, mut leader) = peers.pop().expect("a model has parts");
        leader.peers = peers;
        leader
    }

    /// Undoes [`muster`](Self::muster), once the leader has ended whatever it needs its peers for.
    pub fn disband(&mut self, placement: &Placement, mut leader: Link, probe: &Probe) -> Result<(), Failure> {
        let index = placement.leader().budget.device;
        let wait = self.devices[index].long_wait(probe, format!("{} to finish", self.devices[index].name()), &NEVER);
        leader.call(Request::Settle, &wait).map_err(|failure| failure.of(index))?;
        std::mem::take(&mut leader.peers).into_iter().for_each(|(peer, link)| self.devices[peer].link = Some(link));
        self.devices[index].link = Some(leader);
        Ok(())
    }

    /// Sees to it that the next plan does not fail in the same way. A lack of memory costs a device a part of what
    /// `placement` gave it, and anything else its variant.
    pub fn penalize(&mut self, device: usize, failure: &Failure, placement: &Placement, probe: &Probe) {
        let less = |bytes: u64| bytes - bytes.div_ceil(8);
        let part = placement.0.iter().find(|part| part.budget.device == device);
        let planned = part.map_or(0, |part| part.footprint.on_device());
        match failure {
            Failure::OutOfHostMemory(_) if placement.count(Site::Paged) > 0 => self.may_pin = false,
            Failure::OutOfHostMemory(_) => self.host_ceiling = less(placement.host_bytes()),
            Failure::OutOfMemory(_) if self.devices[device].is_gpu() => self.ceilings[device] = less(planned),
            Failure::OutOfMemory(_) => self.host_ceiling = less(planned),
            _ => return self.devices[device].reject(failure, probe),
        }
        (probe.notify)(Notice::Replanning { device: self.devices[device].name(), cause: failure.to_string() });
    }

    /// If the first card can hold the model, no other device is touched.
    fn try_to_plan(&mut self, demand: Demand) -> Result<Result<Placement, Problem>, Failure> {
        if let Some(first) = race::first_card(&mut self.devices, demand.probe)? {
            self.survey(&[first], demand.probe)?;
            if let Some(placement) = self.with_planner(demand, |planner| planner.on_cards(demand.contexts))? {
                return Ok(Ok(placement));
            }
        }
        self.prepare_all(demand.probe)?;
        self.survey(&self.ready(), demand.probe)?;
        let Some(placement) = self.with_planner(demand, |planner| planner.best(demand.contexts))? else {
            return self.refusal(demand).map(Err);
        };
        if !self.devices[placement.leader().budget.device].is_gpu() {
            for card in &self.budgets.cards {
                let device = &mut self.devices[card.device];
                let problem = Problem::too_small(&device.name(), card.bytes, &demand.probe.settings);
                demand.probe.raise(&mut device.problems, problem);
            }
        }
        Ok(Ok(placement))
    }

    fn ready(&self) -> Vec<usize> {
        (0..self.devices.len()).filter(|&index| self.devices[index].link.is_some()).collect()
    }

    /// Unloads these devices, and learns their budgets.
    fn survey(&mut self, devices: &[usize], probe: &Probe) -> Result<(), Failure> {
        let mut budgets = Budgets::default();
        for &index in devices {
            let device = &mut self.devices[index];
            let wait = device.long_wait(probe, format!("{} to count its memory", device.name()), &NEVER);
            let Reply::Room(room) = device.link().call(Request::Unload, &wait).map_err(|failure| failure.of(index))?
            else {
                unreachable!("unloading has one reply")
            };
            let Some(Room { free, taken, is_host_memory }) = room else {
                budgets.cpu = Some(index);
                continue;
            };
            let usable = free.min(probe.options.cap(index).saturating_sub(taken));
            let bytes = (usable - RESERVE_BYTES.min(usable / 10)).min(self.ceilings[index]);
            budgets.cards.push(Budget { device: index, bytes });
            budgets.shared_bytes += if is_host_memory { bytes } else { 0 };
        }
        let available = probe.options.cpu_memory.unwrap_or_else(os::available_memory);
        budgets.host_bytes = available.min(self.host_ceiling);
        // Pinned pages cannot swap, whatever the user allows.
        let resident = budgets.host_bytes.min(os::available_memory());
        budgets.pinned_bytes = if self.may_pin { resident - resident / 10 } else { 0 };
        self.budgets = budgets;
        Ok(())
    }

    fn with_planner<T>(&mut self, demand: Demand, plan: impl FnOnce(&mut Planner) -> T) -> T {
        let Demand { model, sequences, probe, .. } = demand;
        let mut measure = |index: usize, assignment: &Assignment| {
            let device = &mut self.devices[index];
            let wait = device.short_wait(probe, format!("{} to size the model", device.name()), &NEVER);
            match device.link().call(Request::Measure(load(model, assignment, probe)), &wait) {
                Ok(Reply::Footprint(footprint)) => Ok(footprint),
                Ok(_) => unreachable!("measuring has one reply"),
                Err(failure) => Err(failure.of(index)),
            }
        };
        plan(&mut Planner::new(&model.anatomy, &self.budgets, sequences, &mut measure))
    }

    fn helper(&self, part: &Part, placement: &Placement, model: &Model, probe: &Probe) -> Option<Helper> {
        let cpu = self.budgets.cpu.filter(|_| part.assignment.of_helper().is_some())?;
        let threads = probe.options.threads.or_else(|| Some(thread::available_parallelism().ok()?.get()));
        let file_is_cached = 2 * placement.host_bytes() <= self.budgets.host_bytes;
        Some(Helper {
            library: self.devices[cpu].variant().library.clone().into(),
            streaming_tokens: model.anatomy.streaming_tokens(threads.unwrap_or(1), file_is_cached),
        })
    }

    /// Why there is no plan.
    fn refusal(&mut self, demand: Demand) -> Result<Problem, Failure> {
        let options = &demand.probe.options;
        let Some(shortfall) = self.with_planner(demand, |planner| planner.shortfall(demand.contexts))? else {
            return Ok(Problem::nothing_left(options));
        };
        let on = |card: &Budget| format!("{} MiB on {}", mib(card.bytes), self.devices[card.device].name());
        let host = match self.budgets.cpu {
            Some(_) => format!("{} MiB of host memory", mib(self.budgets.host_bytes)),
            None if options.require_gpu => "no CPU, which --require-gpu rules out".into(),
            None if options.variant.is_some() => "no CPU, which --variant rules out".into(),
            None => "no CPU variant".into(),
        };
        let there: Vec<_> = self.budgets.cards.iter().map(on).chain([host]).collect();
        let mut problem = shortfall.explain(&there.join(" and "));
        if self.budgets.cpu.is_some() {
            problem.fix += ", or free some memory, or raise --cpu-memory to let it swap";
        }
        Ok(problem)
    }
}

fn load(model: &Model, assignment: &Assignment, probe: &Probe) -> Load {
    Load { model: model.path.clone().into(), assignment: assignment.clone(), threads: probe.threads() }
}
