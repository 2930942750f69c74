//! The answers to one request, as they come. Dropping them cancels their jobs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use kiln_loader::{Event, Finish, JobId};
use kiln_sampling::Odds;
use kiln_text::{Decoder, Delta, Tokenizer};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use crate::Server;
use crate::ask::Ask;
use crate::error::{Error, Result, aside};
use crate::models::Lease;
use crate::runner::{Listener, Loaded};

pub struct Answers {
    pub usage: Usage,
    pub choices: Vec<Choice>,
    events: mpsc::UnboundedReceiver<(usize, Result<Event>)>,
    /// Came while the request could still be refused.
    first: Option<Piece>,
    /// Answers to each prompt.
    each: usize,
    model: Arc<Loaded>,
    lease: Lease,
    _places: OwnedSemaphorePermit,
}

pub struct Choice {
    /// The prompt, and then what has been answered.
    pub text: Vec<u32>,
    /// Until it has ended.
    job: Option<JobId>,
    decoder: Decoder,
    has_started: bool,
    has_reasoned: bool,
    has_called: bool,
}

/// Tokens, counting each prompt once; and times since the request came.
pub struct Usage {
    pub prompt: usize,
    pub reused: usize,
    pub answer: usize,
    pub reasoning: usize,
    pub arrival: Instant,
    pub loaded: Duration,
    pub first_token: Option<Duration>,
}

/// Something new in one answer.
#[derive(Default)]
pub struct Piece {
    pub choice: usize,
    pub delta: Delta,
    pub odds: Vec<(u32, Odds)>,
    pub ending: Option<Ending>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Stop,
    Calls,
    Length,
}

impl Answers {
    /// Returns once a job has begun, so that nearly every failure can still be the response's status.
    pub async fn start(server: &Arc<Server>, ask: Ask) -> Result<Self> {
        let (arrival, count, each) = (Instant::now(), ask.count(), ask.more + 1);
        if count > server.settings.places() as usize {
            return Err(Error::invalid(format_args!("{count} answers are more than the queue holds (see --queue)")));
        }
        let full = |_| Error::new(StatusCode::SERVICE_UNAVAILABLE, "the server is busy, and its queue is full");
        let places = Arc::clone(&server.places).try_acquire_many_owned(count as u32).map_err(full)?;
        let lease = server.lease(&ask.model, ask.keep_alive).await?;
        let model = lease.loaded().await?;
        let (loaded, shared) = (arrival.elapsed(), Arc::clone(&model));
        let jobs = aside(move || ask.into_jobs(&shared)).await?;

        let prompt = jobs.iter().step_by(each).map(|(job, _)| job.prompt.len()).sum();
        let usage = Usage { prompt, reused: 0, answer: 0, reasoning: 0, arrival, loaded, first_token: None };
        let (sender, events) = mpsc::unbounded_channel();
        let start = |(number, (job, decoder)): (usize, (kiln_loader::Job, Decoder))| {
            let (text, job) = (job.prompt.clone(), Some(lease.start_job(job, Listener(number, sender.clone()))));
            Choice { text, job, decoder, has_started: false, has_reasoned: false, has_called: false }
        };
        let choices = jobs.into_iter().enumerate().map(start).collect();
        drop(sender);
        let mut answers = Self { usage, choices, events, first: None, each, model, lease, _places: places };
        answers.first = answers.hear().await?;
        Ok(answers)
    }

    /// The next piece, until every answer has had its ending.
    pub async fn next(&mut self) -> Result<Option<Piece>> {
        while self.first.is_none() && self.choices.iter().any(|choice| choice.job.is_some()) {
            self.first = self.hear().await?;
        }
        Ok(self.first.take())
    }

    /// Each answer as one piece.
    pub async fn whole(&mut self) -> Result<Vec<Piece>> {
        let mut wholes: Vec<_> = (0..self.choices.len()).map(|choice| Piece { choice, ..Piece::default() }).collect();
        while let Some(Piece { choice, delta, odds, ending }) = self.next().await? {
            let whole = &mut wholes[choice];
            whole.delta += delta;
            whole.odds.extend(odds);
            whole.ending = ending;
        }
        Ok(wholes)
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        self.model.prompter.tokenizer()
    }

    /// A piece's log-probabilities, in the shape that both APIs give them in a chat.
    pub fn logprobs(&self, piece: &Piece) -> Value {
        let entry = |token: u32, logprob: f32| {
            let bytes = self.tokenizer().decode(&[token]);
            json!({"token": String::from_utf8_lossy(&bytes), "logprob": logprob, "bytes": bytes})
        };
        let with_best = |(token, odds): &(u32, Odds)| {
            let mut chosen = entry(*token, odds.logprob);
            chosen["top_logprobs"] = odds.best.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
            chosen
        };
        piece.odds.iter().map(with_best).collect()
    }

    /// Waits for an event, and returns what it adds, if anything.
    async fn hear(&mut self) -> Result<Option<Piece>> {
        let (number, event) = self.events.recv().await.ok_or_else(|| Error::internal("the model has failed"))?;
        let (choice, usage, metrics) = (&mut self.choices[number], &mut self.usage, &self.lease.server.metrics);
        let Some(job) = choice.job else { return Ok(None) };
        let mut piece = Piece { choice: number, ..Piece::default() };
        let finish = match event? {
            Event::Started { reused } => {
                if !std::mem::replace(&mut choice.has_started, true) {
                    usage.reused += if number % self.each == 0 { reused } else { 0 };
                    metrics.count_prompt(choice.text.len(), reused);
                }
                None
            }
            Event::Token(token, odds) => {
                usage.first_token.get_or_insert_with(|| metrics.time_first_token(usage.arrival.elapsed()));
                metrics.generated.fetch_add(1, Relaxed);
                let was_reasoning = choice.decoder.is_reasoning();
                (piece.delta, piece.odds) =
                    (choice.decoder.push(token), Vec::from_iter(odds.map(|odds| (token, odds))));
                choice.text.push(token);
                usage.answer += 1;
                usage.reasoning += usize::from(was_reasoning || choice.decoder.is_reasoning());
                choice.decoder.is_stopped().then(|| self.lease.cancel(job)).map(|()| Finish::Stop)
            }
            Event::Finished(finish) => Some(finish),
            Event::Refused(reason) => return Err(Error::invalid(reason)),
        };
        choice.complete(&mut piece, finish);
        Ok(Some(piece).filter(|piece| !piece.is_empty()))
    }
}

impl Piece {
    pub fn is_empty(&self) -> bool {
        self.delta == Delta::default() && self.odds.is_empty() && self.ending.is_none()
    }

    /// Clients look for no text where a stream gives its ending, so that becomes a piece of its own.
    pub fn split_off_ending(&mut self) -> Option<Self> {
        self.ending.take().map(|ending| Self { choice: self.choice, ending: Some(ending), ..Self::default() })
    }
}

impl Choice {
    fn complete(&mut self, piece: &mut Piece, finish: Option<Finish>) {
        if finish.is_some() {
            piece.delta += self.decoder.finish();
            self.job = None;
        }
        if !self.has_reasoned {
            piece.delta.reasoning = piece.delta.reasoning.trim_start().into();
        }
        self.has_reasoned |= !piece.delta.reasoning.is_empty();
        self.has_called |= !piece.delta.calls.is_empty();
        piece.ending = finish.map(|finish| match finish {
            Finish::Stop if self.has_called => Ending::Calls,
            Finish::Stop => Ending::Stop,
            _ => Ending::Length,
        });
    }
}

impl Drop for Answers {
    fn drop(&mut self) {
        for job in self.choices.iter().filter_map(|choice| choice.job) {
            self.lease.server.metrics.abandoned.fetch_add(1, Relaxed);
            self.lease.cancel(job);
        }
    }
}

/// An id for a response or a call.
pub fn random_id(prefix: &str) -> String {
    prefix.chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(24)).collect()
}
