//! `kiln run`: answers one prompt, or starts a chat.

use std::io::{self, IsTerminal};
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use kiln_gguf::Gguf;
use kiln_loader::Finish;
use kiln_text::{Message, Prompter, Role};

use crate::chat::Chat;
use crate::console;
use crate::model::{self, Model};
use crate::reply::{self, Reply, Rules};
use crate::sampling::SamplingArgs;

const PROMPT_LIMIT_MIB: u64 = 32;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Run {
    #[command(flatten)]
    model: Model,
    /// What to answer [default: standard input, or a chat if that is a terminal]
    prompt: Option<String>,
    /// The most tokens in an answer [default: no limit]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// A system message
    #[arg(long, value_name = "S", allow_hyphen_values = true, conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    #[command(flatten)]
    sampling: SamplingArgs,
}

impl Run {
    pub fn run(self) -> Result<()> {
        let path = model::path(&self.model.name)?;
        let loader = model::loader(self.model.engine.options())?;
        let gguf = Gguf::open(&path)?;
        let longest = self.model.longest_context(&gguf)?;
        let tokenizer = model::tokenizer(&path, &gguf)?;
        drop(gguf);
        let prompter = Prompter::new(tokenizer)?;
        if !self.raw && prompter.tokenizer().chat_template().is_none() {
            console::note("the model has no chat template, so it will just continue the text");
        }
        let rules = Rules {
            prompter: &prompter,
            sampling: self.sampling.resolve(),
            limit: self.max_tokens,
            stops: &self.stop,
            raw: self.raw,
            interrupted: Arc::default(),
        };
        let mut messages = Vec::from_iter(self.system.map(|text| Message::new(Role::System, text)));
        let text = match self.prompt {
            Some(text) => text,
            None if io::stdin().is_terminal() => {
                return Chat { engine: loader.open(&path, 0)?, rules, messages }.run();
            }
            None => piped_prompt(self.raw)?,
        };
        ensure!(!text.is_empty(), "the prompt is empty");
        messages.push(Message::new(Role::User, text));
        let prompt = rules.prompt(&messages)?;
        reply::check_length(&prompt, longest)?;

        let mut engine = loader.open(&path, prompt.len() + rules.room())?;
        let mut reply = Reply::new(&rules, &prompt);
        let mut finish = reply.generate(&mut engine, &prompt)?;
        // Only a length that was asked for makes the context grow: a model may ramble without end.
        while finish == Finish::Context && rules.limit.is_some() && engine.context() < longest {
            if let Err(error) = engine.reserve(engine.context() + 1) {
                reply.close()?;
                return Err(error);
            }
            finish = reply.generate(&mut engine, &prompt)?;
        }
        reply.close()?;
        if finish == Finish::Context {
            console::note(reply::cut_short(&engine));
        }
        Ok(())
    }
}

/// Standard input, less what an editor or `echo` adds to a text. A raw prompt keeps its last line end.
fn piped_prompt(raw: bool) -> Result<String> {
    let text = console::read_input(PROMPT_LIMIT_MIB)?.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    Ok(if raw { text } else { text.trim_end_matches('\n').to_owned() })
}
