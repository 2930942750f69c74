//! Holds an answer to a grammar, with `llguidance`.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde::{Deserialize, Serialize};

/// What a grammar has to know of a vocabulary.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spellings {
    /// The text of each token. One with none can only be named by its number, as in `<[7]>`.
    pub tokens: Vec<Vec<u8>>,
    /// The tokens that end an answer.
    pub stops: Vec<u32>,
}

/// Compiles grammars for one vocabulary.
pub struct Grammars(ParserFactory);

/// A grammar, and how far an answer has come in it.
pub struct Parser(Matcher);

impl Grammars {
    pub fn new(spellings: &Spellings) -> Result<Self> {
        let word = |(token, text): (usize, &Vec<u8>)| match text.first() {
            None | Some(&TokTrie::SPECIAL_TOKEN_MARKER) => [b"\xff", format!("<{token}>").as_bytes()].concat(),
            Some(_) => text.clone(),
        };
        let words: Vec<_> = spellings.tokens.iter().enumerate().map(word).collect();
        let stop = *spellings.stops.first().context("the model has no token that ends an answer")?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, stop), &words).with_eos_tokens(&spellings.stops);
        let mut factory = ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// Compiles a grammar in `llguidance`'s dialect of Lark, and reads what has been answered so far.
    pub fn start(&self, lark: String, answer: &[u32]) -> Result<Parser> {
        let parser = self.0.create_parser(TopLevelGrammar::from_lark(lark)).map_err(cause)?;
        let mut parser = Parser(Matcher::new(Ok(parser)));
        answer.iter().try_for_each(|&token| parser.take(token))?;
        Ok(parser)
    }
}

impl Parser {
    /// Makes every token impossible that cannot come next.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let allowed = self.0.compute_mask_or_eos().map_err(cause)?;
        let words = allowed.as_slice().iter().chain(std::iter::repeat(&0));
        for (logits, word) in logits.chunks_mut(u32::BITS as usize).zip(words) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    pub fn take(&mut self, token: u32) -> Result<()> {
        self.0.consume_token(token).map_err(cause)
    }

    /// Whether nothing can follow.
    pub fn is_complete(&self) -> bool {
        self.0.is_stopped()
    }
}

/// The lines after the first quote the grammar.
fn cause(error: anyhow::Error) -> anyhow::Error {
    anyhow!("{}", format!("{error:#}").lines().next().unwrap_or_default())
}
