//! Finds tokens that are recognised by their spelling, before the text around them is encoded.

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use anyhow::Result;

use crate::vocabulary::Vocabulary;

pub struct Finder {
    spellings: AhoCorasick,
    tokens: Vec<u32>,
}

pub enum Fragment<'a> {
    Token(u32),
    Text(&'a str),
}

impl Finder {
    pub fn new(vocabulary: &Vocabulary, tokens: impl Iterator<Item = u32>) -> Result<Self> {
        let tokens: Vec<u32> = tokens.filter(|&token| !vocabulary.spelling(token).is_empty()).collect();
        let spellings = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::NoncontiguousNFA))
            .build(tokens.iter().map(|&token| vocabulary.spelling(token)))?;
        Ok(Self { spellings, tokens })
    }

    /// The tokens looked for, in the order given.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Cuts `text` at the tokens spelt in it, other than those in the sorted list `except`.
    pub fn split<'a>(&self, text: &'a str, except: &[u32], mut each: impl FnMut(Fragment<'a>)) {
        let mut start = 0;
        for found in self.spellings.find_iter(text) {
            let token = self.tokens[found.pattern()];
            if except.binary_search(&token).is_ok() {
                continue;
            }
            if start < found.start() {
                each(Fragment::Text(&text[start..found.start()]));
            }
            each(Fragment::Token(token));
            start = found.end();
        }
        if start < text.len() {
            each(Fragment::Text(&text[start..]));
        }
    }
}
