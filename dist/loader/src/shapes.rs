//! How a model with many jobs divides the memory for its caches: a few long sequences, or many short ones.
//!
//! A change of shape loads the model again, and so empties its caches. It is made only when a job would not fit, or
//! when jobs wait for a sequence and none has lately needed a long one.

use std::time::{Duration, Instant};

use crate::failure::Failure;
use crate::fleet::{Demand, Fleet};
use crate::placement::{Contexts, Placement, Site, Summary};

/// Caches take up to this part of the devices' memory, or what one sequence would take by default if that is more.
const SHARE: u64 = 4;
const SHORTEST: usize = 1024;
/// With few jobs, the context is the longest that leaves this many sequences, but no shorter than `USUAL`.
const FEW: usize = 4;
const USUAL: usize = 8192;
/// For how long a job's need of a context counts.
const MEMORY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
struct Shape {
    context: usize,
    sequences: usize,
}

pub struct Shapes {
    most_sequences: usize,
    /// Those that fit, longest first, down to one that has all the sequences.
    fitting: Vec<Shape>,
    /// The context for few jobs.
    home: usize,
    /// The longest context that a job has lately needed, and when.
    needed: (usize, Instant),
    jobs: usize,
}

impl Shapes {
    pub fn new(most_sequences: usize) -> Self {
        Self { most_sequences, fitting: Vec::new(), home: 0, needed: (0, Instant::now()), jobs: 0 }
    }

    pub fn longest_context(&self) -> usize {
        self.fitting[0].context
    }

    pub fn needed(&self) -> usize {
        self.needed.0
    }

    pub fn forget_need(&mut self) {
        self.needed.0 = 0;
    }

    /// Learns which shapes fit where the plan for a `single` sequence does, and plans the best for the jobs at hand.
    pub fn plan(&mut self, fleet: &mut Fleet, single: &Placement, demand: Demand) -> Result<Placement, Failure> {
        let (model, asked) = (demand.model, demand.probe.options.context);
        let summary = fleet.summarize(single, model);
        let budget: u64 = summary.devices.iter().map(|duty| duty.budget_bytes).sum();
        let allowance = cache_bytes(&summary).max(if summary.is_whole() { budget / SHARE } else { 0 });
        // Only a model that has a device to itself can take more without getting slower.
        let longest = asked.or(summary.is_whole().then_some(model.trained_context)).unwrap_or(single.context());
        let halves = std::iter::successors(Some(longest), |&context| Some(context.next_power_of_two() / 2));
        let mut contexts: Vec<_> =
            halves.take_while(|&context| context >= SHORTEST).chain([single.context()]).collect();
        contexts.sort_by(|a, b| b.cmp(a));
        contexts.dedup();

        let mut plans: Vec<(Shape, Placement)> = Vec::new();
        for context in contexts {
            let alone = Shape { context, sequences: 1 };
            let known = Some(single.clone()).filter(|single| single.context() == context);
            let Some(plan) = known.or(rehearse(fleet, demand, alone, single)?) else { continue };
            let allowed = allowance / cache_bytes(&fleet.summarize(&plan, model)).max(1);
            let (mut widest, mut sequences) = ((alone, plan), self.most_sequences.min(allowed as usize));
            while sequences > widest.0.sequences {
                let shape = Shape { context, sequences };
                widest = rehearse(fleet, demand, shape, single)?.map_or(widest, |plan| (shape, plan));
                sequences /= 2;
            }
            if plans.push_mut(widest).0.sequences == self.most_sequences && context <= single.context() {
                break;
            }
        }
        self.fitting = plans.iter().map(|(shape, _)| *shape).collect();
        self.home = asked.unwrap_or_else(|| self.usual_context(single.context()));
        let best = self.best();
        Ok(plans.into_iter().find(|(shape, _)| *shape == best).expect("it is one of them").1)
    }

    /// Says whether to load the model again. Each job is the context that it should have, and whether it is about to
    /// start: one that has started goes on until its context is full.
    pub fn call_for_change(&mut self, now: &Summary, jobs: impl ExactSizeIterator<Item = (usize, bool)>) -> bool {
        let (mut needed, mut is_cramped) = (0, false);
        self.jobs = jobs.len();
        for (context, is_starting) in jobs {
            let context = context.min(self.longest_context());
            (needed, is_cramped) = (needed.max(context), is_cramped || (is_starting && context > now.context));
        }
        if needed >= self.needed.0 || self.needed.1.elapsed() > MEMORY {
            self.needed = (needed, Instant::now());
        }
        is_cramped || (self.jobs > now.sequences && self.best().sequences > now.sequences)
    }

    fn usual_context(&self, default: usize) -> usize {
        let has_few = self.fitting.iter().find(|shape| shape.sequences >= FEW.min(self.most_sequences));
        has_few.map_or(0, |shape| shape.context).max(USUAL).min(default)
    }

    fn best(&self) -> Shape {
        let widest = |context| *self.fitting.iter().rfind(|shape| shape.context >= context).unwrap_or(&self.fitting[0]);
        let roomy = widest(self.needed.0.max(self.home));
        if self.jobs <= roomy.sequences { roomy } else { widest(self.needed.0) }
    }
}

/// The plan for a shape, unless it leaves more off the cards than `single` does.
fn rehearse(fleet: &mut Fleet, demand: Demand, shape: Shape, single: &Placement) -> Result<Option<Placement>, Failure> {
    let (contexts, sequences) = (Contexts::exactly(shape.context as u32), shape.sequences as u32);
    let loss = |plan: &Placement| (plan.helped_steps(), plan.count(Site::Paged) > 0);
    Ok(fleet.rehearse(Demand { contexts, sequences, ..demand })?.filter(|plan| loss(plan) <= loss(single)))
}

fn cache_bytes(summary: &Summary) -> u64 {
    summary.devices.iter().map(|duty| duty.cache_bytes).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_job_widens_the_context_and_a_crowd_narrows_it_once_no_job_is_long() {
        let fitting = [(65_536, 2), (32_768, 4), (8192, 16), (2048, 64)];
        let fitting = fitting.map(|(context, sequences)| Shape { context, sequences }).into();
        let mut shapes = Shapes { fitting, ..Shapes::new(64) };
        shapes.home = shapes.usual_context(32_768);
        let mut now = shapes.best();
        let mut after = |jobs, needed, is_later: bool| {
            if is_later {
                shapes.forget_need();
            }
            let summary = Summary { context: now.context, sequences: now.sequences, devices: Vec::new() };
            if shapes.call_for_change(&summary, std::iter::repeat_n((needed, true), jobs)) {
                now = shapes.best();
            }
            (now.context, now.sequences)
        };
        assert_eq!(after(4, 100, false), (32_768, 4));
        assert_eq!(after(5, 100, false), (2048, 64));
        assert_eq!(after(1, 2000, false), (2048, 64));
        assert_eq!(after(9, 3000, false), (8192, 16));
        assert_eq!(after(1, 99_000, false), (65_536, 2));
        assert_eq!(after(50, 100, false), (65_536, 2));
        assert_eq!(after(50, 100, true), (2048, 64));
        assert_eq!(after(1, 3000, false), (32_768, 4));
    }
}
