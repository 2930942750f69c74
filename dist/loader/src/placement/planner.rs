//! Tries the ways to place a model from the fastest to the slowest, and takes the first that fits.
//!
//! It has no sums of its own: every figure is a variant's answer for the very share that it would load.

use std::collections::HashMap;
use std::iter::successors;

use kiln_abi::Footprint;

use super::shortfall::Shortfall;
use super::{Anatomy, Assignment, Contexts, Part, Placement, Site};
use crate::failure::Failure;

const LEAST_CHUNK_TOKENS: u32 = 64;
/// Prefill in chunks this small is still faster than a split.
const SMALL_CHUNK_TOKENS: u32 = 256;
/// Scratch gets up to this part of a card, and so do the caches of a default context that displace weights.
const SIDE_SHARE: u64 = 8;

/// The bytes that a device may be given.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub device: usize,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Budgets {
    /// In the user's order.
    pub cards: Vec<Budget>,
    /// The device, if the CPU may compute.
    pub cpu: Option<usize>,
    pub host_bytes: u64,
    /// How many of those may be pinned.
    pub pinned_bytes: u64,
    /// How many of them are also those of cards that have no memory of their own.
    pub shared_bytes: u64,
}

/// Asks a device's variant what an assignment would take.
type Measure<'a> = &'a mut dyn FnMut(usize, &Assignment) -> Result<Footprint, Failure>;
type Found<T = Placement> = Result<Option<T>, Failure>;

pub struct Planner<'a> {
    anatomy: &'a Anatomy,
    budgets: &'a Budgets,
    /// The largest first.
    cards: Vec<Budget>,
    sequences: u32,
    measure: Measure<'a>,
    measured: HashMap<(usize, Assignment), Footprint>,
}

/// Returns from the function if the search has found something.
macro_rules! prefer {
    ($search:expr) => {
        if let found @ Some(_) = $search? {
            return Ok(found);
        }
    };
}

impl<'a> Planner<'a> {
    pub fn new(anatomy: &'a Anatomy, budgets: &'a Budgets, sequences: u32, measure: Measure<'a>) -> Self {
        let mut cards = budgets.cards.clone();
        cards.sort_by_key(|card| std::cmp::Reverse(card.bytes));
        Self { anatomy, budgets, cards, sequences, measure, measured: HashMap::new() }
    }

    pub fn best(&mut self, contexts: Contexts) -> Found {
        prefer!(self.on_cards(contexts));
        prefer!(self.overflowing(contexts));
        for context in contexts.all() {
            prefer!(self.on_cards(Contexts::exactly(context)));
        }
        self.on_cpu(contexts)
    }

    /// On one card, or else on as few as can hold all of it.
    pub fn on_cards(&mut self, contexts: Contexts) -> Found {
        let cards = self.cards.clone();
        for team in self.budgets.cards.chunks(1).chain((2..=cards.len()).map(|count| &cards[..count])) {
            for context in contexts.roomy() {
                let whole = self.sized_for(team, context)?;
                prefer!(self.spread(team, &whole));
            }
            let chunk_tokens = self.sized_for(team, contexts.tight())?.chunk_tokens.min(SMALL_CHUNK_TOKENS);
            prefer!(self.spread(team, &Assignment { chunk_tokens, ..self.whole(contexts.tight()) }));
        }
        Ok(None)
    }

    /// For when nothing was found. There is none where there is no device.
    pub fn shortfall(&mut self, contexts: Contexts) -> Found<Shortfall> {
        let Some(device) = self.cards.first().map(|card| card.device).or(self.budgets.cpu) else { return Ok(None) };
        let context = contexts.least();
        let needs = self.footprint(device, &Assignment { chunk_tokens: LEAST_CHUNK_TOKENS, ..self.whole(context) })?;
        let shorter: Vec<_> = (6..u32::BITS).rev().map(|bits| 1 << bits).filter(|&other| other < context).collect();
        let fitting_context = first_found(&shorter, |&other| Ok(self.best(Contexts::exactly(other))?.map(|_| other)))?;
        let host_bytes = self.budgets.cpu.map_or(0, |_| self.budgets.host_bytes);
        let bytes = self.cards.iter().map(|card| card.bytes).sum::<u64>() + host_bytes;
        let bytes = bytes.saturating_sub(self.budgets.shared_bytes.min(host_bytes));
        Ok(Some(Shortfall { context, sequences: self.sequences, needs, fitting_context, bytes }))
    }

    fn overflowing(&mut self, contexts: Contexts) -> Found {
        let cards = self.cards.clone();
        let Some(largest) = cards.first() else { return Ok(None) };
        let side = cards.iter().map(|card| card.bytes).sum::<u64>() / SIDE_SHARE;
        for context in contexts.all() {
            let whole = self.sized_for(&cards, context)?;
            if contexts.is_modest(context) || self.footprint(largest.device, &whole)?.caches <= side {
                prefer!(self.with_paged_experts(&whole));
                prefer!(self.with_streamed_networks(&whole));
                prefer!(self.with_layers_on_cpu(&whole));
            }
        }
        Ok(None)
    }

    /// First more and more layers keep only half of their experts on a card, and then all keep fewer.
    fn with_paged_experts(&mut self, whole: &Assignment) -> Found {
        let &Anatomy { ref mixtures, experts, used, .. } = self.anatomy;
        let half = used.max(experts / 2);
        let some = (1..=mixtures.len()).map(|count| moved(whole, &mixtures[..count], Site::Paged, half));
        let all = (used..half).rev().map(|slots| moved(whole, mixtures, Site::Paged, slots));
        let found = self.first_that_spreads(&some.chain(all).collect::<Vec<_>>())?;
        Ok(found.filter(|placement| placement.host_bytes() + self.budgets.shared_bytes <= self.budgets.pinned_bytes))
    }

    fn with_streamed_networks(&mut self, whole: &Assignment) -> Found {
        let networks = &self.anatomy.networks;
        let ladder = (1..=networks.len()).map(|count| moved(whole, &networks[..count], Site::Streamed, 0));
        let found = self.first_that_spreads(&ladder.collect::<Vec<_>>())?;
        found.map_or(Ok(None), |placement| self.with_helpers(placement))
    }

    /// The cards take the last layers that they can, without routed experts, and the CPU takes those around them.
    fn with_layers_on_cpu(&mut self, whole: &Assignment) -> Found {
        let (lean, cards) = (moved(whole, &self.anatomy.mixtures, Site::Helper, 0), self.cards.clone());
        for end in self.anatomy.cuts.iter().copied().chain([self.anatomy.steps()]).rev() {
            let (mut parts, start) = self.pack(&cards, &lean, end)?;
            if let Some(last) = parts.len().checked_sub(1) {
                parts[0].assignment.sites[..start].fill(Site::Helper);
                parts[last].assignment.sites[end..].fill(Site::Helper);
                return self.with_helpers(Placement(parts));
            }
        }
        Ok(None)
    }

    fn on_cpu(&mut self, contexts: Contexts) -> Found {
        let Some(device) = self.budgets.cpu else { return Ok(None) };
        for context in contexts.all() {
            prefer!(self.spread(&[Budget { device, bytes: self.budgets.host_bytes }], &self.whole(context)));
        }
        Ok(None)
    }

    /// The placement, if there is a CPU to help its cards and memory for what that is to hold.
    fn with_helpers(&mut self, mut placement: Placement) -> Found {
        let Some(cpu) = self.budgets.cpu else { return Ok(None) };
        for part in &mut placement.0 {
            if let Some(helper) = part.assignment.of_helper() {
                part.helper_footprint = self.footprint(cpu, &helper)?;
            }
        }
        Ok(Some(placement)
            .filter(|placement| placement.host_bytes() + self.budgets.shared_bytes <= self.budgets.host_bytes))
    }

    /// Each assignment must ask less of the cards than the one before.
    fn first_that_spreads(&mut self, ladder: &[Assignment]) -> Found {
        let cards = self.cards.clone();
        first_found(ladder, |assignment| self.spread(&cards, assignment))
    }

    /// All of the model over these devices.
    fn spread(&mut self, team: &[Budget], assignment: &Assignment) -> Found {
        if let &[only] = team {
            return Ok(self.part(only, assignment.clone())?.map(|part| Placement(vec![part])));
        }
        let (parts, start) = self.pack(team, assignment, self.anatomy.steps())?;
        Ok((start == 0).then_some(Placement(parts)))
    }

    /// Gives each card in turn as many as it can hold of the steps before `end`. Also returns where they then start.
    fn pack(&mut self, cards: &[Budget], all: &Assignment, mut end: usize) -> Result<(Vec<Part>, usize), Failure> {
        let (mut parts, cuts) = (Vec::new(), &self.anatomy.cuts);
        for &card in cards {
            let starts = &cuts[..cuts.partition_point(|&cut| cut < end)];
            let from = |&start: &usize| Ok(self.part(card, all.only(start..end))?.map(|part| (start, part)));
            if let Some((start, part)) = first_found(starts, from)? {
                parts.insert(0, part);
                end = start;
            }
        }
        Ok((parts, end))
    }

    fn part(&mut self, budget: Budget, assignment: Assignment) -> Found<Part> {
        let (footprint, helper_footprint) = (self.footprint(budget.device, &assignment)?, Footprint::default());
        Ok((footprint.on_device() <= budget.bytes).then_some(Part { budget, assignment, footprint, helper_footprint }))
    }

    /// All of the model, in the largest chunks whose scratch crowds none of these cards.
    fn sized_for(&mut self, team: &[Budget], context: u32) -> Result<Assignment, Failure> {
        let smallest = team.iter().min_by_key(|card| card.bytes).expect("a team has cards");
        let mut whole = self.whole(context);
        let halved = |&tokens: &u32| (tokens > LEAST_CHUNK_TOKENS).then_some(tokens / 2);
        for chunk_tokens in successors(Some(whole.chunk_tokens), halved) {
            whole.chunk_tokens = chunk_tokens;
            if self.footprint(smallest.device, &whole)?.scratch <= smallest.bytes / SIDE_SHARE {
                break;
            }
        }
        Ok(whole)
    }

    fn whole(&self, context: u32) -> Assignment {
        let (sites, chunk_tokens) = (vec![Site::Own; self.anatomy.steps()], self.anatomy.chunk_tokens);
        Assignment { sites, context, sequences: self.sequences, chunk_tokens, expert_slots: 0 }
    }

    fn footprint(&mut self, device: usize, assignment: &Assignment) -> Result<Footprint, Failure> {
        let key = (device, assignment.clone());
        let footprint = self.measured.get(&key).copied().map_or_else(|| (self.measure)(device, assignment), Ok)?;
        self.measured.insert(key, footprint);
        Ok(footprint)
    }
}

fn moved(whole: &Assignment, steps: &[usize], site: Site, expert_slots: u32) -> Assignment {
    let mut assignment = Assignment { expert_slots, ..whole.clone() };
    steps.iter().for_each(|&step| assignment.sites[step] = site);
    assignment
}

/// By bisection, so whatever follows an item that gives something must give something too.
fn first_found<I, T>(mut items: &[I], mut attempt: impl FnMut(&I) -> Found<T>) -> Found<T> {
    let mut first = None;
    while !items.is_empty() {
        let middle = items.len() / 2;
        match attempt(&items[middle])? {
            None => items = &items[middle + 1..],
            found => (first, items) = (found, &items[..middle]),
        }
    }
    Ok(first)
}
