//! One job in the worker: its text so far, and the choice of its next token.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use kiln_abi::{Candidate, MAX_TOP, Output};
use kiln_model::select_top;
use kiln_sampling::{Grammars, Odds, Parser, Sampling, Spellings};

use crate::failure::Failure;
use crate::job::{Event, Finish, Job, JobId};

type Lazy<T> = LazyLock<T, Box<dyn FnOnce() -> T + Send>>;

/// Compiles grammars on threads of their own, so that a large one holds up no other job.
#[derive(Default)]
pub struct Compiler(Option<Arc<Lazy<Result<Grammars>>>>);

impl Compiler {
    pub fn new(spellings: Spellings) -> Self {
        Self(Some(Arc::new(LazyLock::new(Box::new(move || Grammars::new(&spellings))))))
    }

    fn start(&self, lark: String, answer: Vec<u32>) -> JoinHandle<Result<Parser>> {
        let grammars = self.0.clone().expect("spellings come before any grammar");
        thread::spawn(move || grammars.as_ref().as_ref().map_err(|error| anyhow!("{error}"))?.start(lark, &answer))
    }
}

pub struct Answer {
    pub id: JobId,
    /// The prompt, and then what has been answered.
    pub text: Vec<u32>,
    pub job: Job,
    compiling: Option<JoinHandle<Result<Parser>>>,
    parser: Option<Parser>,
}

impl Answer {
    pub fn new(id: JobId, mut job: Job, compiler: &Compiler) -> Self {
        let compiling = job.grammar.take().map(|grammar| compiler.start(grammar.lark, job.answer.clone()));
        Self { id, text: [&job.prompt[..], &job.answer].concat(), job, compiling, parser: None }
    }

    /// Whether the grammar, if there is one, has been compiled.
    pub fn is_ready(&mut self) -> Result<bool> {
        if let Some(thread) = self.compiling.take_if(|thread| thread.is_finished()) {
            self.parser = Some(thread.join().map_err(|_| anyhow!("its compiler failed"))??);
        }
        Ok(self.compiling.is_none())
    }

    /// What may come from a cache. The last token has to be fed, since it gives the first logits.
    pub fn reusable(&self) -> &[u32] {
        &self.text[..self.job.reusable.unwrap_or(usize::MAX).min(self.text.len() - 1)]
    }

    /// How many of the best candidates the next choice needs, if a back end can select them.
    pub fn candidates(&self) -> Option<u32> {
        let needs_all = self.parser.is_some() || self.job.odds.is_some() || !self.job.bias.is_empty();
        self.sampling().candidates().filter(|&count| !needs_all && count <= MAX_TOP as usize).map(|count| count as u32)
    }

    /// Chooses the next token from one row, tells of it, and returns whether the answer goes on.
    pub fn advance(&mut self, row: Output, mut tell: impl FnMut(Event)) -> Result<bool, Failure> {
        let end = match self.extend(row, &mut tell) {
            Ok(finish) => finish.map(Event::Finished),
            Err(error) => match error.downcast() {
                Ok(failure) => return Err(failure),
                Err(error) => Some(refusal(error)),
            },
        };
        Ok(end.map(tell).is_none())
    }

    fn extend(&mut self, row: Output, mut tell: impl FnMut(Event)) -> Result<Option<Finish>> {
        let (token, odds) = match row {
            Output::Top(best) => (self.sampling().pick(pairs(best), &self.text).ok_or(Failure::NotANumber)?, None),
            Output::Logits(logits) => {
                let token = self.pick_from_all(logits)?;
                let odds = |count: usize| Odds::of(token, pairs(&best(logits, count.max(1))).take(count), logits);
                (token, self.job.odds.map(odds))
            }
        };
        if self.job.stop.contains(&token) {
            return Ok(Some(Finish::Stop));
        }
        self.text.push(token);
        tell(Event::Token(token, odds));
        if let Some(parser) = &mut self.parser {
            parser.take(token)?;
            if parser.is_complete() {
                return Ok(Some(Finish::Stop));
            }
        }
        Ok((self.answered() >= self.job.limit).then_some(Finish::Limit))
    }

    fn pick_from_all(&mut self, logits: &[f32]) -> Result<u32> {
        // A mask could hide a fault.
        if !logits.iter().fold(true, |usable, &logit| usable & (logit < f32::INFINITY)) {
            return Err(Failure::NotANumber.into());
        }
        let mut logits = Cow::from(logits);
        for &(token, bias) in &self.job.bias {
            logits.to_mut()[token as usize] += bias;
        }
        if let Some(parser) = &mut self.parser {
            parser.mask(logits.to_mut())?;
        }
        let sampling = self.sampling();
        let token = match sampling.candidates().filter(|&count| count < logits.len()) {
            Some(count) => sampling.pick(pairs(&best(&logits, count)), &self.text),
            None => sampling.pick((0..).zip(logits.iter().copied()), &self.text),
        };
        token.ok_or_else(|| if self.parser.is_some() { anyhow!("no token fits") } else { Failure::NotANumber.into() })
    }

    fn sampling(&self) -> Sampling {
        let penalised = if self.job.spare_prompt { self.answered() } else { self.text.len() };
        Sampling { penalty_window: self.job.sampling.penalty_window.min(penalised), ..self.job.sampling }
    }

    fn answered(&self) -> usize {
        self.text.len() - self.job.prompt.len()
    }
}

/// The end of a job whose grammar has failed.
pub fn refusal(error: anyhow::Error) -> Event {
    Event::Refused(format!("the answer cannot be held to its schema: {error}"))
}

fn best(logits: &[f32], count: usize) -> Vec<Candidate> {
    let possible = (0..).zip(logits).filter(|&(_, &logit)| logit > f32::NEG_INFINITY);
    select_top(possible.map(|(token, &logit)| Candidate { token, logit }), count)
}

fn pairs(candidates: &[Candidate]) -> impl Iterator<Item = (u32, f32)> {
    candidates.iter().map(|candidate| (candidate.token, candidate.logit))
}
