//! The host's record of the jobs in flight. It has every token so far, so a new worker can go on with all of them.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::Instant;

use crate::engine::Attempt;
use crate::failure::Failure;
use crate::job::{Client, Event, Finish, Job, JobId, Order};
use crate::link::{Wait, Watch};
use crate::probe::NEVER;
use crate::protocol::{Reply, Request};

/// A part of a prompt may take this many times as long as the slowest step before it. Parts grow at most eightfold.
const PATIENCE: u32 = 16;
/// The context that a job is given beyond its text, unless it needs less.
const ROOM: usize = 1024;

pub struct Flight<'a, C> {
    client: &'a mut C,
    vocabulary: usize,
    jobs: BTreeMap<JobId, Entry>,
}

struct Entry {
    job: Job,
    stage: Stage,
}

/// How far the worker at hand has come with a job.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unsent,
    Reading,
    Writing,
}

impl Entry {
    /// The context that it should have.
    fn needed(&self) -> usize {
        let Job { prompt, answer, limit, .. } = &self.job;
        prompt.len() + (answer.len() + ROOM).min(*limit).saturating_sub(1)
    }
}

impl<'a, C: Client> Flight<'a, C> {
    pub fn new(client: &'a mut C, vocabulary: usize) -> Self {
        Self { client, vocabulary, jobs: BTreeMap::new() }
    }

    /// Has a worker that knows none of the jobs go on with them, and with those that come, until none is left. Or
    /// takes them back, to be continued once the model has been loaded in another shape.
    pub fn carry(&mut self, attempt: Attempt) -> Result<ControlFlow<()>, Failure> {
        let Attempt { link, device, probe, summary, mut shapes } = attempt;
        self.client.placed(summary);
        let what = format!("an answer from {}", device.name());
        // Where the CPU has a part of the model, any token may take long.
        let is_helped = summary.devices.iter().any(|duty| duty.variant.starts_with("cpu/"));
        let token = if is_helped {
            Wait { announce: false, ..device.long_wait(probe, what.clone(), &NEVER) }
        } else {
            device.short_wait(probe, what.clone(), &NEVER)
        };
        let mut part = device.long_wait(probe, what, &NEVER);
        let longest_grace = part.grace;
        self.jobs.values_mut().for_each(|entry| entry.stage = Stage::Unsent);

        let (mut watch, mut since) = (Watch::default(), Instant::now());
        loop {
            let mut orders = self.take_orders();
            let needs = self.jobs.values().map(|entry| (entry.needed(), entry.stage == Stage::Unsent));
            if shapes.as_mut().is_some_and(|shapes| shapes.call_for_change(summary, needs)) {
                orders.extend(self.jobs.keys().copied().map(Order::Cancel));
                return link.post(Request::Orders(orders), &token).map(ControlFlow::Continue);
            }
            self.start_unsent(summary.context, &mut orders);
            let grammar = self.jobs.values().find_map(|entry| entry.job.grammar.as_ref());
            if let Some(grammar) = grammar.filter(|_| !link.can_spell) {
                link.post(Request::Spellings((*grammar.spellings).clone()), &token)?;
                link.can_spell = true;
            }
            if !orders.is_empty() {
                link.post(Request::Orders(orders), &token)?;
            }
            if self.jobs.is_empty() {
                return Ok(ControlFlow::Break(()));
            }

            let is_reading = self.jobs.values().any(|entry| entry.stage == Stage::Reading);
            part.grace = (link.slowest_step * PATIENCE).max(part.timeout).max(token.grace).min(longest_grace);
            let wait: &Wait = if is_reading { &part } else { &token };
            if let Some(Reply::Step(events)) = link.poll(wait, &mut watch)? {
                link.slowest_step = link.slowest_step.max(since.elapsed());
                (watch, since) = (Watch::default(), Instant::now());
                events.into_iter().for_each(|(id, event)| self.record(id, event));
            }
        }
    }

    /// Takes the client's orders, and returns the cancellations among them.
    fn take_orders(&mut self) -> Vec<Order> {
        let mut orders = Vec::new();
        while let Some(order) = self.client.order() {
            match order {
                Order::Start(id, job) => match job.check(self.vocabulary) {
                    Ok(()) => _ = self.jobs.insert(id, Entry { job: *job, stage: Stage::Unsent }),
                    Err(error) => self.client.hear(id, Event::Refused(error.to_string())),
                },
                Order::Cancel(id) => orders.extend(self.jobs.remove(&id).map(|_| order)),
            }
        }
        orders
    }

    fn start_unsent(&mut self, context: usize, orders: &mut Vec<Order>) {
        self.jobs.retain(|&id, Entry { job, stage }| {
            if *stage != Stage::Unsent {
                return true;
            }
            // The last token is never fed, so it needs no room.
            let limit = job.limit.min((context + 1).saturating_sub(job.prompt.len()));
            if limit <= job.answer.len() {
                self.client.hear(id, Event::Finished(if limit == job.limit { Finish::Limit } else { Finish::Context }));
                return false;
            }
            *stage = Stage::Reading;
            orders.push(Order::Start(id, Box::new(Job { limit, ..job.clone() })));
            true
        });
    }

    fn record(&mut self, id: JobId, event: Event) {
        let Some(Entry { job, stage }) = self.jobs.get_mut(&id) else { return };
        match event {
            Event::Started { .. } => {}
            Event::Token(token, _) => {
                job.answer.push(token);
                *stage = Stage::Writing;
            }
            // It was the context that set the worker's limit.
            Event::Finished(Finish::Limit) if job.answer.len() < job.limit => return *stage = Stage::Unsent,
            Event::Finished(_) | Event::Refused(_) => _ = self.jobs.remove(&id),
        }
        self.client.hear(id, event);
    }
}
