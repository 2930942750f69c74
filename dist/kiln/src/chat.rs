//! The interactive chat of `kiln run`.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use kiln_loader::{Engine, Finish};
use kiln_text::{Message, Role};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::console;
use crate::reply::{self, Reply, Rules};

pub struct Chat<'a> {
    pub engine: Engine,
    pub rules: Rules<'a>,
    /// The system message, if any, and then turns of a user's message and its answer.
    pub messages: Vec<Message>,
}

impl Chat<'_> {
    pub fn run(mut self) -> Result<()> {
        console::catch_ctrl_c(Arc::clone(&self.rules.interrupted))?;
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
        let mut editor = DefaultEditor::with_config(config)?;
        console::note("Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D or /exit leaves");
        loop {
            let line = match editor.readline(">>> ") {
                Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => return Ok(()),
                line => line?,
            };
            match line.trim() {
                "" => {}
                "/exit" | "/quit" | "/bye" => return Ok(()),
                "/clear" => self.messages.retain(|message| message.role == Role::System),
                _ => self.turn(line)?,
            }
        }
    }

    /// Answers a message. One that is refused leaves the conversation as it was.
    fn turn(&mut self, text: String) -> Result<()> {
        self.rules.interrupted.store(false, Ordering::Relaxed);
        if self.rules.raw {
            self.messages.clear();
        }
        let mut messages = self.messages.clone();
        messages.push(Message::new(Role::User, text));
        let mut prompt = self.rules.prompt(&messages)?;
        let mut dropped = 0;
        if prompt.len() >= self.engine.context() {
            (prompt, dropped) = self.make_room(&mut messages, 0)?;
        }
        if prompt.len() >= self.engine.context() {
            self.engine.reserve(prompt.len() + self.rules.room())?;
        }
        let context = self.engine.context();
        if let Err(refusal) = reply::check_length(&prompt, context) {
            console::note(refusal);
            return Ok(());
        }

        let mut reply = Reply::new(&self.rules, &prompt);
        let mut finish = reply.generate(&mut self.engine, &prompt)?;
        while finish == Finish::Context && oldest_turn(&messages).is_some() {
            let (shorter, more) = self.make_room(&mut messages, reply.length())?;
            dropped += more;
            finish = reply.generate(&mut self.engine, &shorter)?;
        }
        messages.push(Message::new(Role::Assistant, reply.close()?));
        self.messages = messages;

        if dropped > 0 {
            let turns = if dropped == 1 { "turn".to_owned() } else { format!("{dropped} turns") };
            console::note(format_args!("the context of {context} tokens was full: dropped the oldest {turns}"));
        }
        if finish == Finish::Context {
            console::note(reply::cut_short(&self.engine));
        }
        Ok(())
    }

    /// Drops old turns until the prompt and the `answered` tokens leave a quarter of the context free,
    /// so that the conversation is not read again at every turn. Returns the prompt and their number.
    fn make_room(&self, messages: &mut Vec<Message>, answered: usize) -> Result<(Vec<u32>, usize)> {
        let mut dropped = 0;
        loop {
            let prompt = self.rules.prompt(messages)?;
            match oldest_turn(messages) {
                Some(turn) if prompt.len() + answered > self.engine.context() / 4 * 3 => messages.drain(turn..turn + 2),
                _ => return Ok((prompt, dropped)),
            };
            dropped += 1;
        }
    }
}

/// Where the first answered message of the user is.
fn oldest_turn(messages: &[Message]) -> Option<usize> {
    messages.iter().position(|message| message.role == Role::Assistant).map(|answer| answer - 1)
}
