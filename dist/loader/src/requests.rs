//! What can be asked of a loaded model: an answer, logits, or its speed.

use std::ops::ControlFlow;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Result, ensure};
use kiln_sampling::Sampling;

use crate::engine::{Attempt, Engine};
use crate::failure::Failure;
use crate::probe::NEVER;
use crate::protocol::{Reply, Request};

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

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// At a stop token, which is not passed on.
    Stop,
    Limit,
    /// The context is full.
    Context,
    /// By the flag, or by the callback.
    Cancelled,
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
    /// Passes each token of the answer to `token`. After a fault the answer goes on, from the same token, on the next
    /// variant.
    pub fn generate(&mut self, request: &Generation, mut token: impl FnMut(u32) -> ControlFlow<()>) -> Result<Finish> {
        let Generation { prompt, limit, stop, sampling, cancel } = *request;
        self.admit(prompt)?;
        sampling_is_finite(sampling)?;
        let mut text = prompt.to_vec();
        self.persist(|mut attempt| {
            // The last token is never fed, so it needs no room.
            let (wanted, room) = (limit - (text.len() - prompt.len()), attempt.context + 1 - text.len());
            let mut finish = if wanted <= room { Finish::Limit } else { Finish::Context };
            if wanted.min(room) == 0 {
                return Ok(finish);
            }
            let prompts = vec![text.clone()];
            let request = Request::Generate { prompts, limit: wanted.min(room), stop: stop.to_vec(), sampling };
            let streamed = attempt.stream(&request, cancel, |reply| match reply {
                Reply::Tokens(next) if stop.contains(&next[0]) => {
                    finish = Finish::Stop;
                    ControlFlow::Break(())
                }
                Reply::Tokens(next) => {
                    text.push(next[0]);
                    token(next[0]).map_break(|()| finish = Finish::Cancelled)
                }
                _ => ControlFlow::Continue(()),
            });
            match streamed {
                Err(Failure::Interrupted) => Ok(Finish::Cancelled),
                streamed => streamed.map(|()| finish),
            }
        })
    }

    /// Passes the logits of every token to `rows`, in order and some whole rows at a time. With `step`, the tokens go
    /// one by one through the decode path.
    pub fn logits(&mut self, tokens: &[u32], step: bool, mut rows: impl FnMut(&[f32]) -> Result<()>) -> Result<()> {
        self.admit(tokens)?;
        let (vocabulary, mut from, mut taken) = (self.vocabulary(), 0, Ok(()));
        self.persist(|mut attempt| {
            attempt.stream(&Request::Logits { tokens: tokens.to_vec(), from, step }, &NEVER, |reply| {
                if let Reply::Logits(1.., logits) = reply {
                    from += logits.len() / vocabulary;
                    taken = rows(&logits);
                }
                if taken.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })
        })?;
        taken
    }

    /// Times one repetition, on the path of [`generate`](Self::generate). A fault is an error here, since a figure
    /// must belong to one variant.
    pub fn measure(&mut self, workload: &Workload, sampling: Sampling) -> Result<Speed> {
        let Workload { prompt, generate, depth } = *workload;
        let (needed, context) = (workload.context(), self.context());
        ensure!(needed <= context, "the benchmark needs a context of {needed}, and it is {context}");
        sampling_is_finite(sampling)?;
        let (sequences, vocabulary) = (self.probe.options.sequences, self.vocabulary());
        // Each sequence has its own made-up text. `branch` changes it from `depth` on, so that only that much is reused.
        let mut times = |length: usize, branch: usize, limit: usize| -> Result<Vec<Instant>> {
            let token = |sequence: usize, at: usize| {
                ((sequence * 7919 + at * 104_729 + if at < depth { 0 } else { branch }) % vocabulary) as u32
            };
            let prompts = (0..sequences).map(|sequence| (0..length).map(|at| token(sequence, at)).collect()).collect();
            let request = Request::Generate { prompts, limit, stop: Vec::new(), sampling };
            let mut times = vec![Instant::now()];
            self.attempt(|mut attempt| {
                attempt.stream(&request, &NEVER, |reply| {
                    times.extend(matches!(reply, Reply::Tokens(_)).then(Instant::now));
                    ControlFlow::Continue(())
                })
            })?;
            Ok(times)
        };
        let rate = |tokens: usize, from: Instant, to: Instant| (tokens * sequences) as f64 / (to - from).as_secs_f64();

        // The first token of the decode run brings the context to its depth, and is not timed.
        let decode = times(depth + 1, 0, generate + 1)?;
        let mut speed = Speed::default();
        if generate > 0 {
            speed.decode_tokens_per_s = rate(generate, decode[1], decode[generate + 1]);
        }
        if prompt > 0 {
            if depth > 0 {
                // Not every model can go back from the decode run's end.
                times(depth, 0, 1)?;
            }
            let prefill = times(depth + prompt, 1, 1)?;
            speed.prefill_tokens_per_s = rate(prompt, prefill[0], prefill[1]);
        }
        Ok(speed)
    }

    fn admit(&mut self, tokens: &[u32]) -> Result<()> {
        let (count, vocabulary) = (tokens.len(), self.vocabulary());
        ensure!(count > 0, "there are no tokens to start from");
        for &token in tokens {
            ensure!((token as usize) < vocabulary, "token {token} is outside the vocabulary of {vocabulary}");
        }
        if count <= self.model.trained_context {
            self.reserve(count)?;
        }
        ensure!(count <= self.context(), "{count} tokens do not fit the context of {}", self.context());
        Ok(())
    }
}

/// JSON has no form for other numbers, so they could not reach the worker.
fn sampling_is_finite(sampling: Sampling) -> Result<()> {
    let survives = serde_json::from_value::<Sampling>(serde_json::to_value(sampling)?).is_ok();
    ensure!(survives, "the sampling settings must be finite numbers");
    Ok(())
}

impl Attempt<'_> {
    /// Passes on the replies to a request until it ends, or `each` breaks.
    fn stream(
        &mut self,
        request: &Request,
        cancel: &AtomicBool,
        mut each: impl FnMut(Reply) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        let what = format!("an answer from {}", self.device.name());
        let prompt = self.device.long_wait(self.probe, what.clone(), cancel);
        let step = self.device.short_wait(self.probe, what, cancel);
        self.link.send(request, &prompt)?;
        let mut reply = self.link.receive(&prompt)?;
        while !reply.ends_request() {
            let wait = if matches!(reply, Reply::Tokens(_)) { &step } else { &prompt };
            if each(reply).is_break() {
                break;
            }
            reply = self.link.receive(wait)?;
        }
        Ok(())
    }
}
