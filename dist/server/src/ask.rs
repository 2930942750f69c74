//! A request for text, in neither API's terms, and the jobs that it comes to.

use std::time::Duration;

use kiln_loader::{Grammar, Job};
use kiln_sampling::Sampling;
use kiln_text::{Conversation, Decoder, Form, Prompter, Role};

use crate::error::{Error, Result};
use crate::runner::Loaded;

/// The most tokens in an answer that was given no limit, since a model may ramble without end.
const DEFAULT_LIMIT: usize = 16384;

#[derive(Default)]
pub struct Ask {
    pub model: String,
    pub prompts: Vec<Prompt>,
    /// Answers to each prompt, beyond the first.
    pub more: usize,
    /// The sampling settings, the bias and the odds of every job.
    pub job: Job,
    pub limit: Option<usize>,
    /// The most tokens in the prompt and the answer together.
    pub window: Option<usize>,
    pub stops: Vec<String>,
    pub ignore_eos: bool,
    pub form: Form,
    pub keep_alive: Option<Duration>,
}

pub enum Prompt {
    /// With its markup written out.
    Text(String),
    Tokens(Vec<u32>),
    Chat(Chat),
}

#[derive(Default)]
pub struct Chat {
    pub conversation: Conversation,
    /// What the reply is to begin with.
    pub beginning: String,
    pub thinking: Thinking,
    /// Whether the oldest turns are dropped from a conversation that is too long.
    pub may_forget: bool,
    /// Tokens that come before it.
    pub past: Vec<u32>,
}

#[derive(Default)]
pub enum Thinking {
    /// As the template has it.
    #[default]
    Unsaid,
    Off,
    IfAble,
    /// Asked for by this field, perhaps with an effort.
    On(&'static str, Option<String>),
}

impl Ask {
    /// How many answers it comes to.
    pub fn count(&self) -> usize {
        self.prompts.len() * (self.more + 1)
    }

    pub fn into_jobs(self, model: &Loaded) -> Result<Vec<(Job, Decoder)>> {
        let (prompter, mut jobs) = (&model.prompter, Vec::new());
        let window = self.window.unwrap_or(usize::MAX).min(model.longest_context);
        for prompt in self.prompts {
            let is_raw = !matches!(prompt, Prompt::Chat(_));
            let (field, prompt) = match prompt {
                Prompt::Text(text) => ("prompt", prompter.raw(&text)),
                Prompt::Tokens(tokens) => ("prompt", tokens),
                Prompt::Chat(chat) => ("messages", chat.into_tokens(prompter, window)?),
            };
            if prompt.len() >= window {
                let message =
                    format!("the prompt has {} tokens, and the maximum context length is {window}", prompt.len());
                return Err(Error::invalid(message).about(field).coded("context_length_exceeded"));
            }
            let lark = prompter.grammar(&self.form, &prompt, is_raw).map_err(Error::invalid)?;
            let job = Job {
                limit: self.limit.unwrap_or(DEFAULT_LIMIT).min(window - prompt.len()),
                stop: if self.ignore_eos && lark.is_none() {
                    Vec::new()
                } else {
                    prompter.tokenizer().stop_tokens().into()
                },
                grammar: lark.map(|lark| Grammar { lark, spellings: model.spellings() }),
                prompt,
                may_go_on: !is_raw,
                ..self.job.clone()
            };
            for choice in 0..=self.more as u64 {
                let chat = || Decoder::chat(prompter, &self.stops, &job.prompt, &self.form);
                let decoder = if is_raw { Decoder::raw(prompter, &self.stops) } else { chat() };
                let sampling = Sampling { seed: job.sampling.seed.wrapping_add(choice), ..job.sampling };
                jobs.push((Job { sampling, ..job.clone() }, decoder));
            }
        }
        Ok(jobs)
    }
}

impl Chat {
    fn into_tokens(mut self, prompter: &Prompter, window: usize) -> Result<Vec<u32>> {
        let abilities = prompter.abilities();
        if !self.conversation.tools.is_empty() && !abilities.tools {
            return Err(Error::invalid("this model does not support tools")
                .about("tools")
                .coded("unsupported_parameter"));
        }
        let mut set = |name: &str, value| _ = self.conversation.variables.entry(name).or_insert(value);
        match &self.thinking {
            Thinking::Unsaid => {}
            Thinking::Off => set("enable_thinking", false.into()),
            Thinking::IfAble => set("enable_thinking", abilities.reasoning.into()),
            Thinking::On(field, _) if !abilities.reasoning => {
                return Err(Error::in_field(field, "is set, but this model does not support thinking"));
            }
            Thinking::On(_, effort) => {
                set("enable_thinking", true.into());
                effort.iter().for_each(|effort| set("reasoning_effort", effort.as_str().into()));
            }
        }

        let tokens = self.tokens_from(0, prompter)?;
        if tokens.len() < window || !self.may_forget {
            return Ok(tokens);
        }
        // As few turns go as leave a quarter of the window free, and never the last.
        let messages = self.conversation.messages.iter().enumerate();
        let turns: Vec<_> = messages.filter(|(_, message)| message.role == Role::User).map(|(at, _)| at).collect();
        let is_long =
            |&turn: &usize| self.tokens_from(turn, prompter).is_ok_and(|tokens| tokens.len() > window / 4 * 3);
        let first = turns.get(turns.partition_point(is_long)).or(turns.last());
        self.tokens_from(first.copied().unwrap_or(0), prompter)
    }

    /// The prompt with the system's messages, and the others from `first` on.
    fn tokens_from(&self, first: usize, prompter: &Prompter) -> Result<Vec<u32>> {
        let (mut conversation, mut places) = (self.conversation.clone(), 0..);
        conversation.messages.retain(|message| places.next() >= Some(first) || message.role == Role::System);
        let tokens =
            prompter.chat(&conversation, &self.beginning).map_err(|error| Error::invalid(error).about("messages"))?;
        let repeats_bos = !self.past.is_empty() && prompter.tokenizer().leading_token().is_some();
        Ok([&self.past, &tokens[repeats_bos.into()..]].concat())
    }
}
