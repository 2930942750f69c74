//! A loaded model at work on any number of jobs. The whole loop of forward pass and sampling runs here, so that a token
//! costs no round trip to the host.
//!
//! Each step is one pass: a token of every answer that is being written, and a part of the prompts that are being read.

use std::collections::VecDeque;
use std::time::Duration;

use kiln_abi::{Backend, MAX_TOP, Output};

use super::answer::{self, Answer, Compiler};
use super::slots::{Part, Slots};
use crate::failure::Failure;
use crate::job::{Event, JobId, Order};

/// The most prompt tokens in a step, until one has shown the host how fast the device is.
const FIRST_PART: usize = 512;
/// A GPU records a graph for each count of candidates, so these are all that it is asked for.
const TOPS: [u32; 4] = [1, 40, 104, MAX_TOP];
/// The most rows of logits that are held at once.
const LOGITS_PART: usize = 512;

pub struct Scheduler<B> {
    slots: Slots<B>,
    /// Oldest first, as are those that have a slot.
    waiting: VecDeque<Answer>,
    running: Vec<(usize, Answer)>,
    /// The most tokens in a step, which is also how long a new job or a cancellation waits.
    part: usize,
    largest_step: usize,
}

type Events = Vec<(JobId, Event)>;

impl<B: Backend> Scheduler<B> {
    pub fn new(backend: B, sequences: usize, rewind: u32, on_gpu: bool) -> Self {
        let part = match (on_gpu, sequences) {
            (true, _) => 4096,
            (false, 1) => 1024,
            (false, _) => 512,
        };
        let slots = Slots::new(backend, sequences, rewind);
        Self { slots, waiting: VecDeque::new(), running: Vec::new(), part, largest_step: 0 }
    }

    pub fn is_busy(&self) -> bool {
        !(self.waiting.is_empty() && self.running.is_empty())
    }

    pub fn obey(&mut self, order: Order, compiler: &Compiler) {
        match order {
            Order::Start(id, job) => self.waiting.push_back(Answer::new(id, *job, compiler)),
            Order::Cancel(id) => {
                self.waiting.retain(|answer| answer.id != id);
                self.retire(id);
            }
        }
    }

    /// A failure ends all jobs.
    pub fn step(&mut self) -> Result<Events, Failure> {
        let mut events = Events::new();
        let outcome = self.admit(&mut events).and_then(|()| self.pass(&mut events));
        if outcome.is_err() {
            self.waiting.clear();
            self.running.drain(..).for_each(|(slot, _)| self.slots.release(slot));
        }
        outcome.map(|()| events)
    }

    /// Feeds all of `tokens` while there are no jobs, and passes on the logits of those from `from` on.
    pub fn logits(
        &mut self,
        tokens: &[u32],
        from: usize,
        step: bool,
        mut rows: impl FnMut(&[f32]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let slot = self.slots.claim(&[])?.expect("no job holds a slot");
        self.slots.release(slot);
        for tokens in tokens.chunks(if step { 1 } else { LOGITS_PART }) {
            let outputs = (self.slots.held(slot) + tokens.len()).saturating_sub(from).min(tokens.len());
            let Output::Logits(logits) = self.slots.feed(&[Part { slot, tokens, outputs }], 0)? else {
                unreachable!("top is 0")
            };
            if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
                return Err(Failure::NotANumber);
            }
            rows(logits)?;
        }
        Ok(())
    }

    /// Gives the free slots to the oldest jobs that are ready.
    fn admit(&mut self, events: &mut Events) -> Result<(), Failure> {
        let mut next = 0;
        while let Some(answer) = self.waiting.get_mut(next) {
            match answer.is_ready() {
                Err(error) => {
                    events.push((answer.id, answer::refusal(error)));
                    self.waiting.remove(next);
                }
                Ok(false) => next += 1,
                Ok(true) => {
                    // The last token has to be fed, since it gives the first logits.
                    let reusable = answer.job.reusable.unwrap_or(usize::MAX).min(answer.text.len() - 1);
                    let Some(slot) = self.slots.claim(&answer.text[..reusable])? else { break };
                    events.push((answer.id, Event::Started { reused: self.slots.held(slot) }));
                    self.running.extend(self.waiting.remove(next).map(|answer| (slot, answer)));
                }
            }
        }
        Ok(())
    }

    fn pass(&mut self, events: &mut Events) -> Result<(), Failure> {
        if self.running.is_empty() {
            // Only grammars are being compiled.
            std::thread::sleep(Duration::from_millis(1));
            return Ok(());
        }
        let unread: Vec<_> = self.running.iter().map(|(slot, job)| job.text.len() - self.slots.held(*slot)).collect();
        let shares = share(&unread, self.part.min(FIRST_PART.max(8 * self.largest_step)));
        self.largest_step = self.largest_step.max(shares.iter().map(|&(_, count)| count).sum());

        let part = |&(index, count): &(usize, usize)| {
            let (slot, answer) = &self.running[index];
            let tokens = &answer.text[self.slots.held(*slot)..][..count];
            Part { slot: *slot, tokens, outputs: usize::from(count == unread[index]) }
        };
        let parts: Vec<_> = shares.iter().map(part).collect();
        let choosing: Vec<_> = shares.iter().filter(|&&(index, count)| count == unread[index]).collect();
        let most = choosing.iter().try_fold(1, |most, (index, _)| Some(self.running[*index].1.candidates()?.max(most)));
        let top = most.and_then(|most| TOPS.into_iter().find(|&top| top >= most)).unwrap_or(0);
        let output = self.slots.feed(&parts, top)?;

        let mut ended = Vec::new();
        for (row, &&(index, _)) in choosing.iter().enumerate() {
            let row = match output {
                Output::Logits(all) => Output::Logits(nth_row(all, row, choosing.len())),
                Output::Top(all) => Output::Top(nth_row(all, row, choosing.len())),
            };
            let answer = &mut self.running[index].1;
            let id = answer.id;
            if !answer.advance(row, |event| events.push((id, event)))? {
                ended.push(id);
            }
        }
        ended.into_iter().for_each(|id| self.retire(id));
        Ok(())
    }

    fn retire(&mut self, id: JobId) {
        self.running.extract_if(.., |(_, answer)| answer.id == id).for_each(|(slot, _)| self.slots.release(slot));
    }
}

/// Shares a step of about `part` tokens among jobs that have `unread` ones, oldest first. Returns each job's index and
/// its count, in the order for a batch.
///
/// Every answer gets its token, and then the step is half as long, so that they keep flowing. The oldest prompt gets at
/// least half of the rest, and the shortest ones what it leaves: neither a long prompt nor many short ones block others.
fn share(unread: &[usize], part: usize) -> Vec<(usize, usize)> {
    let (mut shares, mut prompts): (Vec<_>, Vec<_>) = unread.iter().copied().enumerate().partition(|job| job.1 == 1);
    let mut left = if shares.is_empty() { part } else { (part / 2).saturating_sub(shares.len()).max(part.div_ceil(8)) };
    if let [(_, oldest), others @ ..] = &mut prompts[..] {
        others.sort_by_key(|&(_, count)| count);
        *oldest = (*oldest).min(left - others.iter().map(|&(_, count)| count).sum::<usize>().min(left / 2));
    }
    for (index, count) in prompts {
        shares.extend((left > 0).then_some((index, count.min(left))));
        left = left.saturating_sub(count);
    }
    shares
}

fn nth_row<T>(all: &[T], row: usize, rows: usize) -> &[T] {
    &all[row * (all.len() / rows)..][..all.len() / rows]
}

#[cfg(test)]
mod tests;
