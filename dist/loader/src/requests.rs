//! What can be asked of a loaded model: answers, logits, or its speed.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Result, anyhow, bail, ensure};
use kiln_sampling::Sampling;

use crate::engine::{Attempt, Engine};
use crate::flight::Flight;
use crate::job::{self, Client, Event, Finish, Job, JobId, Order};
use crate::probe::NEVER;
use crate::protocol::{Floats, Reply, Request};

/// A request for an answer.
#[derive(Clone, Copy, Debug)]
pub struct Generation<'a> {
    /// The whole text so far. What it shares with the last request's text is not computed again.
    pub prompt: &'a [u32],
    /// The most tokens to generate.
    pub limit: usize,
    /// The tokens that end the answer.
    pub stop: &'a [u32],
    pub sampling: Sampling,
    /// Set this, from any thread or a signal handler, to end the answer.
    pub cancel: &'a AtomicBool,
}

/// What to time, for each sequence. A part with no tokens is left out, and has a speed of 0.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// Tokens to prefill.
    pub prompt: usize,
    /// Tokens to decode.
    pub generate: usize,
    /// Tokens already in the context before either.
    pub depth: usize,
}

impl Workload {
    /// The context that it needs.
    pub fn context(&self) -> usize {
        self.depth.saturating_add(self.prompt.max(self.generate.saturating_add(1)))
    }
}

/// Over all sequences together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Speed {
    pub prefill_tokens_per_s: f64,
    pub decode_tokens_per_s: f64,
}

impl Engine {
    /// Works on all of a client's jobs together, and returns when none is left. After a fault they go on, each from the
    /// same token, on the next variant. An error ends them all.
    pub fn answer(&mut self, client: &mut impl Client) -> Result<()> {
        let mut flight = Flight::new(client, self.vocabulary());
        while self.persist(|attempt| flight.carry(attempt))?.is_continue() {
            // If this fails, the next round tries again, with less if need be.
            _ = self.load();
        }
        Ok(())
    }

    /// Passes each token of one [answer](Self::answer) to `token`.
    pub fn generate(&mut self, request: &Generation, token: impl FnMut(u32) -> ControlFlow<()>) -> Result<Finish> {
        let Generation { prompt, limit, stop, sampling, cancel } = *request;
        self.admit(prompt)?;
        let job = Job { prompt: prompt.to_vec(), limit, stop: stop.to_vec(), sampling, ..Job::default() };
        let mut client = Single { id: JobId::unique(), job: Some(job), cancel, token, end: None, is_over: false };
        self.answer(&mut client)?;
        client.end.unwrap_or(Ok(Finish::Cancelled))
    }

    /// Passes the logits of every token to `rows`, in order and some whole rows at a time. With `step`, the tokens go
    /// one by one through the decode path.
    pub fn logits(&mut self, tokens: &[u32], step: bool, mut rows: impl FnMut(&[f32]) -> Result<()>) -> Result<()> {
        self.admit(tokens)?;
        let (vocabulary, mut from, mut taken) = (self.vocabulary(), 0, Ok(()));
        self.persist(|Attempt { link, device, probe, .. }| {
            let wait = device.long_wait(probe, format!("logits from {}", device.name()), &NEVER);
            link.send(Request::Logits { tokens: tokens.to_vec(), from, step }, &wait)?;
            while taken.is_ok() {
                match link.receive(&wait)? {
                    Reply::Logits(Floats(logits)) if !logits.is_empty() => {
                        (from, taken) = (from + logits.len() / vocabulary, rows(&logits))
                    }
                    reply if reply.ends_request() => break,
                    _ => {}
                }
            }
            Ok(())
        })?;
        taken
    }

    /// Times one repetition, on the path of [`answer`](Self::answer). A fault is an error here, since a figure must
    /// belong to one variant.
    pub fn measure(&mut self, workload: &Workload, sampling: Sampling) -> Result<Speed> {
        let Workload { prompt, generate, depth } = *workload;
        let (needed, context) = (workload.context(), self.context());
        ensure!(needed <= context, "the benchmark needs a context of {needed}, and it is {context}");
        let (sequences, vocabulary) = (self.probe.options.sequences, self.vocabulary());
        // Each sequence has its own made-up text, of which only the first `depth` tokens are reused.
        let mut times = |length: usize, limit: usize| -> Result<Stopwatch> {
            let job = |sequence: usize| {
                let prompt = (0..length).map(|at| ((sequence * 7919 + at * 104_729) % vocabulary) as u32).collect();
                Job { prompt, limit, sampling, reusable: Some(depth), ..Job::default() }
            };
            let jobs = (0..sequences).map(job).collect();
            let mut watch = Stopwatch { jobs, start: Instant::now(), tokens: Vec::new(), refusal: None };
            self.attempt(|attempt| {
                Flight::new(&mut watch, vocabulary).carry(Attempt { shapes: None, ..attempt }).map(drop)
            })?;
            if let Some(refusal) = watch.refusal { bail!(refusal) } else { Ok(watch) }
        };
        let rate = |tokens: usize, from: Instant, to: Instant| (tokens * sequences) as f64 / (to - from).as_secs_f64();

        let mut speed = Speed::default();
        if generate > 0 {
            // With the context at its depth, all sequences get their first token in one step. That is not timed.
            (depth > 0).then(|| times(depth, 1)).transpose()?;
            let tokens = times(depth + 1, generate + 1)?.tokens;
            speed.decode_tokens_per_s = rate(generate, tokens[sequences - 1], tokens[tokens.len() - 1]);
        }
        if prompt > 0 {
            (depth > 0).then(|| times(depth, 1)).transpose()?;
            let Stopwatch { start, tokens, .. } = times(depth + prompt, 1)?;
            speed.prefill_tokens_per_s = rate(prompt, start, tokens[sequences - 1]);
        }
        Ok(speed)
    }

    fn admit(&mut self, tokens: &[u32]) -> Result<()> {
        let count = tokens.len();
        job::check_tokens(tokens, self.vocabulary())?;
        if count <= self.model.trained_context {
            self.reserve(count)?;
        }
        ensure!(count <= self.context(), "{count} tokens do not fit the context of {}", self.context());
        Ok(())
    }
}

/// The client of [`Engine::generate`].
struct Single<'a, F> {
    id: JobId,
    job: Option<Job>,
    cancel: &'a AtomicBool,
    token: F,
    end: Option<Result<Finish>>,
    is_over: bool,
}

impl<F: FnMut(u32) -> ControlFlow<()>> Client for Single<'_, F> {
    fn order(&mut self) -> Option<Order> {
        if let Some(job) = self.job.take() {
            return Some(Order::Start(self.id, job.into()));
        }
        let is_due = self.end.is_some() || self.cancel.load(Ordering::Relaxed);
        (is_due && !std::mem::replace(&mut self.is_over, true)).then_some(Order::Cancel(self.id))
    }

    fn hear(&mut self, _: JobId, event: Event) {
        self.end = self.end.take().or_else(|| match event {
            Event::Started { .. } => None,
            Event::Token(token, _) => (self.token)(token).is_break().then_some(Ok(Finish::Cancelled)),
            Event::Finished(finish) => Some(Ok(finish)),
            Event::Refused(reason) => Some(Err(anyhow!(reason))),
        });
    }
}

/// The client of [`Engine::measure`].
struct Stopwatch {
    jobs: Vec<Job>,
    start: Instant,
    /// When each token came.
    tokens: Vec<Instant>,
    refusal: Option<String>,
}

impl Client for Stopwatch {
    fn order(&mut self) -> Option<Order> {
        self.jobs.pop().map(|job| Order::Start(JobId::unique(), job.into()))
    }

    fn hear(&mut self, _: JobId, event: Event) {
        match event {
            Event::Token(..) => self.tokens.push(Instant::now()),
            Event::Refused(reason) => self.refusal = Some(reason),
            Event::Started { .. } | Event::Finished(_) => {}
        }
    }
}
