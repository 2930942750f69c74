//! Builds prompts in which only the chat template can write markup.
//!
//! Markup is every control token, and every other tag of the vocabulary that the template uses, such
//! as `<think>`. Before rendering, each character of a conversation at which markup could begin gets a
//! [`GUARD`] after it. Whatever the template then does to the message, no markup can be found in it.
//! The guards come off before the text is encoded.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use hashbrown::HashSet;
use serde_json::Value;

use crate::calls::Syntax;
use crate::conversation::Conversation;
use crate::encoder::Encoder;
use crate::finder::{Finder, Fragment};
use crate::preamble::Preamble;
use crate::template::Template;
use crate::tokenizer::Tokenizer;
use crate::vocabulary::Kind;

/// A Unicode noncharacter. It is guarded like any other, so a message may contain it.
const GUARD: char = '\u{fdd0}';

/// Stands in for the template of a model that has none: the messages, a line each.
const PLAIN: &str = r#"{{ messages | map(attribute="content") | join("\n") }}"#;

pub struct Prompter {
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// A broken template stops chat, but not raw prompts.
    template: Result<Template>,
    pub(crate) markup: Finder,
    guarded: HashSet<char>,
    pub(crate) syntax: Option<&'static Syntax>,
    pub(crate) reasoning: Option<&'static Preamble>,
}

/// What a chat template provides for, in a form that Kiln knows.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub tools: bool,
    pub reasoning: bool,
}

impl Abilities {
    pub fn of(template: &str) -> Self {
        Self { tools: Syntax::of(template).is_some(), reasoning: Preamble::of(template).is_some() }
    }
}

impl Prompter {
    pub fn new(tokenizer: Tokenizer) -> Result<Self> {
        let vocabulary = &tokenizer.vocabulary;
        let source = tokenizer.chat_template().unwrap_or(PLAIN);
        let [bos, eos] = [vocabulary.bos, vocabulary.eos].map(|token| token.map_or("", |t| vocabulary.spelling(t)));
        let is_tag = |spelling: &str| spelling.starts_with(['<', '[']) && source.contains(spelling);
        let is_markup = |&token: &u32| match vocabulary.kind(token) {
            Kind::Control => true,
            Kind::Added => is_tag(vocabulary.spelling(token)),
            _ => false,
        };
        let markup = Finder::new(vocabulary, vocabulary.tokens().filter(is_markup))?;
        let openers = markup.tokens().iter().filter_map(|&token| vocabulary.spelling(token).chars().next());
        let guarded = openers.chain([GUARD]).collect();
        let (template, syntax, reasoning) = (Template::new(source, bos, eos), Syntax::of(source), Preamble::of(source));
        Ok(Self { tokenizer: Arc::new(tokenizer), template, markup, guarded, syntax, reasoning })
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub fn abilities(&self) -> Abilities {
        Abilities { tools: self.syntax.is_some(), reasoning: self.reasoning.is_some() }
    }

    /// The text of each token, as a [grammar](Self::grammar) sees it: markup and stop tokens have none.
    pub fn spellings(&self) -> Vec<Vec<u8>> {
        let mut spellings: Vec<_> = self.tokenizer.vocabulary.tokens().map(|t| self.tokenizer.decode(&[t])).collect();
        let textless = self.markup.tokens().iter().chain(self.tokenizer.stop_tokens());
        textless.for_each(|&token| spellings[token as usize].clear());
        spellings
    }

    /// The prompt that asks for the assistant's next message, which is to begin with `beginning`.
    pub fn chat(&self, conversation: &Conversation, beginning: &str) -> Result<Vec<u32>> {
        let template = self.template.as_ref().map_err(|error| anyhow!("{error}"))?;
        let text = template.render(&self.guard_all(conversation.context()))? + &self.guard(beginning);
        Ok(self.encode(&text, |encoder, text| encoder.text(&self.unguard(text), self.markup.tokens())))
    }

    /// The prompt of someone who writes the markup themselves.
    pub fn raw(&self, text: &str) -> Vec<u32> {
        self.encode(text, |encoder, text| encoder.text(text, &[]))
    }

    fn encode(&self, text: &str, between_markup: impl Fn(&mut Encoder, &str)) -> Vec<u32> {
        let mut encoder = Encoder::new(&self.tokenizer);
        self.markup.split(text, &[], |fragment| match fragment {
            Fragment::Token(token) => encoder.token(token),
            Fragment::Text(text) => between_markup(&mut encoder, text),
        });
        let mut tokens = encoder.finish();
        if let Some(bos) = self.tokenizer.leading_token().filter(|bos| tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokens
    }

    fn guard_all(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.guard(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.guard_all(item)).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(key, item)| (self.guard(&key), self.guard_all(item))).collect()
            }
            plain => plain,
        }
    }

    fn guard(&self, text: &str) -> String {
        text.chars().flat_map(|c| [Some(c), self.guarded.contains(&c).then_some(GUARD)]).flatten().collect()
    }

    fn unguard(&self, text: &str) -> String {
        let (mut plain, mut chars) = (String::with_capacity(text.len()), text.chars().peekable());
        while let Some(c) = chars.next() {
            plain.push(c);
            chars.next_if(|&next| next == GUARD && self.guarded.contains(&c));
        }
        plain
    }
}
