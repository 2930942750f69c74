//! Builds prompts in which only the chat template can write markup.
//!
//! Markup is every control token, and every other tag of the vocabulary that the template uses, such
//! as `<think>`. Before rendering, each character of a message at which markup could begin gets a
//! [`GUARD`] after it. Whatever the template then does to the message, no markup can be found in it.
//! The guards come off before the text is encoded.

use anyhow::{Result, anyhow};
use hashbrown::HashSet;

use crate::encoder::Encoder;
use crate::finder::{Finder, Fragment};
use crate::template::{Message, Template};
use crate::tokenizer::Tokenizer;
use crate::vocabulary::Kind;

/// A Unicode noncharacter. It is guarded like any other, so a message may contain it.
const GUARD: char = '\u{fdd0}';

/// Stands in for the template of a model that has none: the messages, a line each.
const PLAIN: &str = r#"{{ messages | map(attribute="content") | join("\n") }}"#;

pub struct Prompter<'a> {
    tokenizer: &'a Tokenizer,
    /// A broken template stops chat, but not raw prompts.
    template: Result<Template>,
    markup: Finder,
    guarded: HashSet<char>,
}

impl<'a> Prompter<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Result<Self> {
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
        Ok(Self { tokenizer, template: Template::new(source, bos, eos), markup, guarded })
    }

    /// The prompt that asks for the assistant's next message.
    pub fn chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let template = self.template.as_ref().map_err(|error| anyhow!("{error}"))?;
        let guarded: Vec<_> = messages.iter().map(|m| Message::new(m.role, self.guard(&m.content))).collect();
        let text = template.render(&guarded)?;
        Ok(self.encode(&text, |encoder, text| encoder.text(&self.unguard(text), self.markup.tokens())))
    }

    /// The prompt of someone who writes the markup themselves.
    pub fn raw(&self, text: &str) -> Vec<u32> {
        self.encode(text, |encoder, text| encoder.text(text, &[]))
    }

    fn encode(&self, text: &str, between_markup: impl Fn(&mut Encoder, &str)) -> Vec<u32> {
        let mut encoder = Encoder::new(self.tokenizer);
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
