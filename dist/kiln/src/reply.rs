//! Generates one reply and shows it as it comes: the answer on stdout, and reasoning on stderr.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};
use kiln_loader::{Engine, Finish, Generation};
use kiln_sampling::Sampling;
use kiln_text::{Decoder, Delta, Form, Message, Prompter};

use crate::console;

/// The context set aside for a reply.
const ROOM: usize = 2048;

/// What holds for every reply.
pub struct Rules<'a> {
    pub prompter: &'a Prompter,
    pub sampling: Sampling,
    pub limit: Option<usize>,
    pub stops: &'a [String],
    pub raw: bool,
    /// Set to stop the reply in progress.
    pub interrupted: Arc<AtomicBool>,
}

impl Rules<'_> {
    /// The tokens that ask for a reply to the last of `messages`.
    pub fn prompt(&self, messages: &[Message]) -> Result<Vec<u32>> {
        match messages.last() {
            Some(last) if self.raw => Ok(self.prompter.raw(&last.content)),
            _ => self.prompter.chat(&messages.to_vec().into(), ""),
        }
    }

    /// The context to ask for beyond the prompt.
    pub fn room(&self) -> usize {
        self.limit.unwrap_or(ROOM).min(ROOM)
    }
}

pub struct Reply<'a> {
    rules: &'a Rules<'a>,
    decoder: Decoder,
    tokens: Vec<u32>,
    display: Display,
}

impl<'a> Reply<'a> {
    pub fn new(rules: &'a Rules, prompt: &[u32]) -> Self {
        let Rules { prompter, stops, .. } = rules;
        let chat = || Decoder::chat(prompter, stops, prompt, &Form::default());
        let decoder = if rules.raw { Decoder::raw(prompter, stops) } else { chat() };
        Self { rules, decoder, tokens: Vec::new(), display: Display::default() }
    }

    /// How many tokens the reply has so far.
    pub fn length(&self) -> usize {
        self.tokens.len()
    }

    /// Goes on with the reply, as one to `prompt`.
    pub fn generate(&mut self, engine: &mut Engine, prompt: &[u32]) -> Result<Finish> {
        let generation = Generation {
            prompt: &[prompt, &self.tokens].concat(),
            limit: self.rules.limit.unwrap_or(usize::MAX) - self.tokens.len(),
            stop: self.rules.prompter.tokenizer().stop_tokens(),
            sampling: self.rules.sampling,
            cancel: &self.rules.interrupted,
        };
        let mut shown = Ok(());
        let finish = engine.generate(&generation, |token| {
            self.tokens.push(token);
            shown = self.display.show(self.decoder.push(token));
            if shown.is_err() || self.decoder.is_stopped() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        shown.and(finish)
    }

    /// Shows what was held back, ends the line, and returns the answer.
    pub fn close(mut self) -> Result<String> {
        self.display.show(self.decoder.finish())?;
        self.display.end_reasoning();
        if !self.display.answer.ends_with('\n') {
            console::print("\n")?;
        }
        Ok(self.display.answer)
    }
}

/// A prompt is never cut to fit.
pub fn check_length(prompt: &[u32], context: usize) -> Result<()> {
    let length = prompt.len();
    ensure!(length <= context, "the prompt has {length} tokens, but the context holds {context} (see --ctx)");
    Ok(())
}

/// Why a reply ended with [`Finish::Context`].
pub fn cut_short(engine: &Engine) -> String {
    format!("the answer was cut short: the context of {} tokens is full (see --ctx)", engine.context())
}

#[derive(Default)]
struct Display {
    answer: String,
    /// Whether reasoning is being shown.
    reasoning: bool,
}

impl Display {
    fn show(&mut self, delta: Delta) -> Result<()> {
        let reasoning = if self.reasoning { &delta.reasoning } else { delta.reasoning.trim_start() };
        if !reasoning.is_empty() {
            let (dim, plain) = if console::has_styles() { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
            console::aside(&format!("{dim}{reasoning}{plain}"));
            self.reasoning = true;
        }
        if !delta.answer.is_empty() {
            self.end_reasoning();
            console::print(&delta.answer)?;
            self.answer += &delta.answer;
        }
        Ok(())
    }

    fn end_reasoning(&mut self) {
        if std::mem::take(&mut self.reasoning) {
            console::aside("\n");
        }
    }
}
