//! A request for one answer, and what is heard of it. These types also cross to the worker.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use kiln_sampling::{Odds, Sampling, Spellings};
use serde::{Deserialize, Serialize};

use crate::placement::Summary;

/// Whoever gives an [`Engine`](crate::Engine) its jobs.
pub trait Client {
    /// The next order, if one is waiting. The engine asks after each step, and at least 20 times a second.
    fn order(&mut self) -> Option<Order>;

    /// Events may still come for a job whose cancellation has yet to be asked for.
    fn hear(&mut self, job: JobId, event: Event);

    /// Tells where the model is, before any work and after each move.
    fn placed(&mut self, _: &Summary) {}
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Start(JobId, Box<Job>),
    Cancel(JobId),
}

/// Ordered by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(u64);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Job {
    pub prompt: Vec<u32>,
    /// What has been answered so far.
    pub answer: Vec<u32>,
    /// The most tokens in the answer.
    pub limit: usize,
    /// The tokens that end the answer.
    pub stop: Vec<u32>,
    pub sampling: Sampling,
    /// Whether penalties count only the tokens of the answer.
    pub spare_prompt: bool,
    /// Added to the logits of these tokens.
    pub bias: Vec<(u32, f32)>,
    pub grammar: Option<Grammar>,
    /// Asks for each token's [`Odds`], with this many of the best tokens.
    pub odds: Option<usize>,
    /// Whether the prompt is a chat's, whose next turn is to be made cheap.
    pub may_go_on: bool,
    /// The most tokens of the prompt that may come from a cache, if there is a limit.
    pub reusable: Option<usize>,
}

/// What an answer must follow.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grammar {
    /// In `llguidance`'s dialect of Lark.
    pub lark: String,
    /// The same for all jobs of an engine. A worker gets them once.
    #[serde(skip)]
    pub spellings: Arc<Spellings>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The job has a slot, whose cache holds this many tokens of its prompt already. It comes again after a fault.
    Started {
        reused: usize,
    },
    Token(u32, Option<Odds>),
    Finished(Finish),
    /// The job ends here, through a fault of its own.
    Refused(String),
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finish {
    /// At a stop token, which is not passed on, or at the end of the grammar.
    Stop,
    Limit,
    /// The context is full.
    Context,
    /// By the flag, or by the callback.
    Cancelled,
}

impl JobId {
    /// One that no other job of this process has.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl Job {
    /// Refuses what would fail the worker, and with it the other jobs.
    pub(crate) fn check(&self, vocabulary: usize) -> Result<()> {
        check_tokens(&self.prompt, vocabulary)?;
        let mut others = self.answer.iter().chain(self.bias.iter().map(|(token, _)| token));
        others.try_for_each(|&token| check_tokens(&[token], vocabulary))?;
        // JSON has no form for other numbers.
        let is_finite = self.sampling.is_finite() && self.bias.iter().all(|(_, bias)| bias.is_finite());
        ensure!(is_finite, "the sampling settings must be finite numbers");
        Ok(())
    }
}

pub(crate) fn check_tokens(tokens: &[u32], vocabulary: usize) -> Result<()> {
    ensure!(!tokens.is_empty(), "there are no tokens to start from");
    for &token in tokens {
        ensure!((token as usize) < vocabulary, "token {token} is outside the vocabulary of {vocabulary}");
    }
    Ok(())
}
