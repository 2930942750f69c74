//! Encodes text: added tokens are cut out, the rest is split into words, and each word is merged.

use std::ops::Range;

use hashbrown::HashMap;

use crate::alphabet::{Alphabet, SPACE};
use crate::finder::Fragment;
use crate::merge::Merger;
use crate::split::Splitting;
use crate::tokenizer::{Ranks, Tokenizer};

/// Bounds on the memory of words that were seen before.
const REMEMBERED_WORDS: usize = 1 << 18;
const REMEMBERED_BYTES: usize = 256;

/// One sequence of tokens under construction.
pub struct Encoder<'a> {
    splitting: Splitting<'a>,
    words: Words<'a>,
}

/// Encodes words, each distinct one once.
struct Words<'a> {
    tokenizer: &'a Tokenizer,
    tokens: Vec<u32>,
    /// Where in `tokens` a word first occurred.
    seen: HashMap<Box<str>, Range<usize>>,
    merger: Merger,
    spelling: String,
    pair: Vec<u8>,
}

impl<'a> Encoder<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        let (tokens, seen, merger, spelling, pair) = Default::default();
        Self { splitting: tokenizer.splitter.start(), words: Words { tokenizer, tokens, seen, merger, spelling, pair } }
    }

    pub fn token(&mut self, token: u32) {
        self.words.tokens.push(token);
    }

    /// Appends `text`, without looking for the added tokens in the sorted list `except`.
    pub fn text(&mut self, text: &str, except: &[u32]) {
        let tokenizer = self.words.tokenizer;
        tokenizer.added.split(text, except, |fragment| match fragment {
            Fragment::Token(token) => self.token(token),
            Fragment::Text(text) if tokenizer.space_prefix => self.stretch(&format!(" {text}")),
            Fragment::Text(text) => self.stretch(text),
        });
    }

    pub fn finish(self) -> Vec<u32> {
        self.words.tokens
    }

    fn stretch(&mut self, text: &str) {
        match self.words.tokenizer.alphabet {
            Alphabet::Bytes => self.splitting.split(text, |word| self.words.word(word)),
            Alphabet::Characters => self.splitting.split(text, |phrase| self.words.phrase(phrase)),
        }
    }
}

impl Words<'_> {
    /// SentencePiece merges across spaces. Cutting at those that no token spans changes nothing, and
    /// gives words that are short and that recur.
    fn phrase(&mut self, text: &str) {
        let mut start = 0;
        for (space, _) in text.match_indices(' ') {
            let Some(before) = text[..space].chars().next_back() else { continue };
            if !self.tokenizer.before_space.contains(if before == ' ' { &SPACE } else { &before }) {
                self.word(&text[start..space]);
                start = space;
            }
        }
        self.word(&text[start..]);
    }

    fn word(&mut self, word: &str) {
        if let Some(earlier) = self.seen.get(word) {
            return self.tokens.extend_from_within(earlier.clone());
        }
        let start = self.tokens.len();
        self.new_word(word);
        if word.len() <= REMEMBERED_BYTES && self.seen.len() < REMEMBERED_WORDS {
            self.seen.insert(word.into(), start..self.tokens.len());
        }
    }

    fn new_word(&mut self, word: &str) {
        let Tokenizer { vocabulary, alphabet, ranks, takes_whole, byte_tokens, .. } = self.tokenizer;
        self.spelling.clear();
        alphabet.spell(word, &mut self.spelling);
        if takes_whole(word)
            && let Some(token) = vocabulary.find(&self.spelling)
        {
            return self.tokens.push(token);
        }
        let rank = |text: &str, middle: usize| match ranks {
            Ranks::Scores(ranks) => vocabulary.find(text).map(|token| ranks[token as usize]),
            Ranks::Merges(merges) => {
                text.as_bytes().clone_into(&mut self.pair);
                self.pair.insert(middle, b' ');
                merges.find(&self.pair)
            }
        };
        for symbol in self.merger.merge(&self.spelling, rank) {
            match (vocabulary.find(symbol), alphabet) {
                (Some(token), _) => self.tokens.push(token),
                (None, Alphabet::Characters) => {
                    self.tokens.extend(symbol.bytes().filter_map(|byte| byte_tokens[usize::from(byte)]));
                }
                (None, Alphabet::Bytes) => {
                    self.tokens.extend(symbol.matches(|_| true).filter_map(|byte| vocabulary.find(byte)));
                }
            }
        }
    }
}
