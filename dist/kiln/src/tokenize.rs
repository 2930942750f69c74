//! `kiln tokenize`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kiln_gguf::Gguf;
use kiln_text::{Message, Prompter};

use crate::{console, model};

const INPUT_LIMIT_MIB: u64 = 256;

#[derive(clap::Args)]
pub struct Tokenize {
    #[arg(help = model::HELP)]
    model: PathBuf,
    /// Read a JSON array of {"role", "content"} and print the prompt that the chat template makes of it
    #[arg(long)]
    chat: bool,
}

impl Tokenize {
    pub fn run(self) -> Result<()> {
        let path = model::path(&self.model)?;
        let tokenizer = model::tokenizer(&path, &Gguf::open(&path)?)?;
        let text = console::read_input(INPUT_LIMIT_MIB)?;
        let tokens = if self.chat {
            let messages = serde_json::from_str::<Vec<Message>>(text.trim_start_matches('\u{feff}'));
            Prompter::new(&tokenizer)?.chat(&messages.context("standard input is not a JSON array of messages")?)?
        } else {
            tokenizer.encode(&text)
        };
        console::print(&(serde_json::to_string(&tokens)? + "\n"))
    }
}
