//! `kiln tokenize`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kiln_gguf::Gguf;
use kiln_text::{Conversation, Message, Prompter};

use crate::{console, model};

const INPUT_LIMIT_MIB: u64 = 256;

#[derive(clap::Args)]
pub struct Tokenize {
    #[arg(help = model::HELP)]
    model: PathBuf,
    /// Read a JSON array of {"role", "content"}, or {"messages", "tools"}, and print the prompt that the chat template makes of it
    #[arg(long)]
    chat: bool,
}

impl Tokenize {
    pub fn run(self) -> Result<()> {
        let path = model::path(&self.model)?;
        let tokenizer = model::tokenizer(&path, &Gguf::open(&path)?)?;
        let text = console::read_input(INPUT_LIMIT_MIB)?;
        let tokens = if self.chat {
            let conversation = conversation(text.trim_start_matches('\u{feff}'));
            Prompter::new(tokenizer)?
                .chat(&conversation.context("standard input is not a JSON array of messages")?, "")?
        } else {
            tokenizer.encode(&text)
        };
        console::print(&(serde_json::to_string(&tokens)? + "\n"))
    }
}

fn conversation(json: &str) -> serde_json::Result<Conversation> {
    let is_object = json.trim_start().starts_with('{');
    if is_object { serde_json::from_str(json) } else { serde_json::from_str::<Vec<Message>>(json).map(Into::into) }
}
