//! A loaded model at work on any number of jobs. The whole loop of forward pass and sampling runs here, so that a token
//! costs no round trip to the host.
//!
//! Each step is one pass: a token of every answer that is being written, and a part of the prompts that are being read.

use std::collections::VecDeque;
use std::time::Duration;

use kiln_abi::{Backend, MAX_TOP, Output};

use super::answer::{self, Answer, Compiler};
use super::slots::{self, Part, Slots};
use crate::failure::Failure;
use crate::job::{Event, JobId, Order};

/// The most prompt tokens in a step, until one has shown the host how fast the device is.
const FIRST_PART: usize = 128;
/// A GPU records a graph for each count of candidates, so these are all that it is asked for.
const TOPS: [u32; 4] = [1, 40, 104, MAX_TOP];
/// A job waits for a prompt that is being read, if they begin with this many of the same tokens.
const WORTH_WAITING: usize = 64;
/// A chat's next turn has the whole prompt of this one, but for the opening of the reply, which is shorter than this.
const OPENING: usize = 12;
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
    /// Whether the model cannot always go back, so that a prompt is worth a slot of its own.
    needs_bookmarks: bool,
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
        let needs_bookmarks = rewind != u32::MAX && sequences > 1;
        Self { slots, waiting: VecDeque::new(), running: Vec::new(), part, largest_step: 0, needs_bookmarks }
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
        let slot = self.slots.claim(&[])?;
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
        while next < self.waiting.len() && self.slots.has_free() {
            match self.waiting[next].is_ready() {
                Ok(true) if !self.should_wait(&self.waiting[next]) => {
                    let answer = self.waiting.remove(next).expect("it is there");
                    let slot = self.slots.claim(answer.reusable())?;
                    events.push((answer.id, Event::Started { reused: self.slots.held(slot) }));
                    if self.bookmark(&answer) == Some(self.slots.held(slot)) {
                        self.slots.bookmark(slot)?;
                    }
                    self.running.push((slot, answer));
                }
                Ok(_) => next += 1,
                Err(error) => events.extend(self.waiting.remove(next).map(|job| (job.id, answer::refusal(error)))),
            }
        }
        Ok(())
    }

    /// Whether another job is about to read much of this one's prompt, in a way that leaves it reusable.
    fn should_wait(&self, answer: &Answer) -> bool {
        let (text, cached) = (answer.reusable(), self.slots.reusable(answer.reusable()));
        self.running.iter().any(|(slot, other)| {
            let shared = slots::shared(text, &other.text);
            let ready_at =
                if self.needs_bookmarks { self.bookmark(other).filter(|&at| at <= shared) } else { Some(shared) };
            ready_at.is_some_and(|at| at >= WORTH_WAITING && at > cached.max(self.slots.held(*slot)))
        })
    }

    /// Where a copy of a job's slot is kept. Templates drop old reasoning, so the next turn branches off after there.
    fn bookmark(&self, answer: &Answer) -> Option<usize> {
        answer
            .job
            .prompt
            .len()
            .checked_sub(OPENING)
            .filter(|&at| at > 0 && self.needs_bookmarks && answer.job.may_go_on)
    }

    fn pass(&mut self, events: &mut Events) -> Result<(), Failure> {
        if self.running.is_empty() {
            // Only grammars are being compiled.
            std::thread::sleep(Duration::from_millis(1));
            return Ok(());
        }
        let unread: Vec<_> = self.running.iter().map(|(slot, job)| job.text.len() - self.slots.held(*slot)).collect();
        let mut shares = share(&unread, self.part.min(FIRST_PART.max(8 * self.largest_step)));
        let mut bookmarks = Vec::new();
        for (index, count) in &mut shares {
            let (slot, answer) = &self.running[*index];
            let ahead = self.bookmark(answer).and_then(|bookmark| bookmark.checked_sub(self.slots.held(*slot)));
            if let Some(ahead) = ahead.filter(|ahead| (1..=*count).contains(ahead)) {
                *count = ahead;
                bookmarks.push(*slot);
            }
        }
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
        bookmarks.into_iter().try_for_each(|slot| self.slots.bookmark(slot))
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
