//! A model's tokenizer, as its file describes it.

use anyhow::{Result, bail, ensure};
use hashbrown::HashSet;
use kiln_gguf::Gguf;

use crate::alphabet::{Alphabet, SPACE};
use crate::encoder::Encoder;
use crate::finder::Finder;
use crate::lexicon::Lexicon;
use crate::split::{self, Splitter};
use crate::vocabulary::{Kind, Vocabulary};

/// What decides which two symbols merge first.
pub(crate) enum Ranks {
    /// Byte-pair encoding: the position in a list of `"left right"`.
    Merges(Lexicon),
    /// SentencePiece: the score of the token that they would make, as a rank.
    Scores(Vec<u32>),
}

pub struct Tokenizer {
    pub(crate) vocabulary: Vocabulary,
    pub(crate) added: Finder,
    pub(crate) splitter: Splitter,
    pub(crate) alphabet: Alphabet,
    pub(crate) ranks: Ranks,
    /// Whether a word that is in the vocabulary is taken whole, whatever the merges would make of it.
    pub(crate) takes_whole: fn(&str) -> bool,
    /// Whether a space is put before each stretch of text.
    pub(crate) space_prefix: bool,
    /// The characters that some token has before a space. After any other, a word may be cut.
    pub(crate) before_space: HashSet<char>,
    /// The tokens for the bytes of a character that has no token.
    pub(crate) byte_tokens: [Option<u32>; 256],
    adds_bos: bool,
    chat_template: Option<String>,
}

impl Tokenizer {
    pub fn new(gguf: &Gguf) -> Result<Self> {
        let (is_bpe, pre) = match gguf.require::<&str>("tokenizer.ggml.model")? {
            "llama" => (false, ""),
            "gpt2" => {
                (true, gguf.get("tokenizer.ggml.pre")?.filter(|&pre: &&str| !pre.is_empty()).unwrap_or("default"))
            }
            "gemma4" => (true, "gemma4"),
            other => bail!("the model's tokenizer {other:?} is not supported: Kiln has llama, gpt2 and gemma4"),
        };
        let splitter = if is_bpe { Splitter::named(pre)? } else { Splitter::default() };
        let vocabulary = Vocabulary::read(gguf, if is_bpe { [None; 2] } else { [Some(1), Some(2)] })?;
        let ranks = match is_bpe {
            true => Ranks::Merges(Lexicon::new(gguf.require("tokenizer.ggml.merges")?)),
            false => Ranks::Scores(score_ranks(gguf, vocabulary.tokens().len())?),
        };
        let alphabet = if is_bpe && pre != "gemma4" { Alphabet::Bytes } else { Alphabet::Characters };
        let like_llama3 = split::is_llama3(pre) || pre == "tekken";
        let adds_bos = gguf.get("tokenizer.ggml.add_bos_token")?.unwrap_or(!is_bpe || like_llama3);

        Ok(Self {
            added: Finder::new(&vocabulary, vocabulary.tokens().filter(|&t| vocabulary.kind(t) == Kind::Added))?,
            takes_whole: match pre {
                _ if like_llama3 => |_| true,
                "glm4" => |_| true,
                "gemma4" => |word| word.starts_with('\n'),
                _ => |_| false,
            },
            space_prefix: !is_bpe && gguf.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
            before_space: if alphabet == Alphabet::Characters { before_space(&vocabulary) } else { HashSet::new() },
            byte_tokens: std::array::from_fn(|byte| vocabulary.find(&format!("<0x{byte:02X}>"))),
            // Early Gemma 4 files say no, but the model needs it.
            adds_bos: adds_bos || pre == "gemma4",
            chat_template: gguf.get::<&str>("tokenizer.chat_template")?.map(str::to_owned),
            vocabulary,
            splitter,
            alphabet,
            ranks,
        })
    }

    /// Encodes plain text: no BOS is added, and a control token that is spelt out stays text.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        let mut encoder = Encoder::new(self);
        encoder.text(text, &[]);
        encoder.finish()
    }

    /// The bytes that tokens stand for, which need not be whole characters. Control tokens are spelt out.
    pub fn decode(&self, tokens: &[u32]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for &token in tokens {
            match self.vocabulary.kind(token) {
                Kind::Normal => self.alphabet.read(self.vocabulary.bytes(token), &mut bytes),
                Kind::Control | Kind::Added => bytes.extend(self.vocabulary.bytes(token)),
                Kind::Byte => bytes.extend((0..=u8::MAX).find(|&byte| self.byte_tokens[byte as usize] == Some(token))),
                Kind::Unused => {}
            }
        }
        bytes
    }

    /// The tokens that end an answer.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.vocabulary.stops
    }

    /// The source of the model's Jinja chat template.
    pub fn chat_template(&self) -> Option<&str> {
        self.chat_template.as_deref()
    }

    /// The token that every prompt must begin with.
    pub fn leading_token(&self) -> Option<u32> {
        self.vocabulary.bos.filter(|_| self.adds_bos)
    }
}

/// Ranks that are lower for higher scores, and equal for equal ones.
fn score_ranks(gguf: &Gguf, tokens: usize) -> Result<Vec<u32>> {
    let Some(scores) = gguf.get::<&[f32]>("tokenizer.ggml.scores")? else { return Ok(vec![0; tokens]) };
    ensure!(scores.len() == tokens, "the model has {tokens} tokens, but {} token scores", scores.len());
    // Below zero, the bits of a float already grow as it falls.
    let rank = |&score: &f32| if score < 0.0 { score.to_bits() } else { i32::MAX as u32 - score.abs().to_bits() };
    Ok(scores.iter().map(rank).collect())
}

fn before_space(vocabulary: &Vocabulary) -> HashSet<char> {
    let space_starts_with = SPACE.encode_utf8(&mut [0; 4]).as_bytes()[0];
    let may_have_one = |&token: &u32| vocabulary.bytes(token).iter().skip(1).any(|&byte| byte == space_starts_with);
    let spellings = vocabulary.tokens().filter(may_have_one).map(|token| vocabulary.spelling(token));
    let pairs = spellings.flat_map(|spelling| spelling.chars().zip(spelling.chars().skip(1)));
    pairs.filter(|&(_, next)| next == SPACE).map(|(c, _)| c).collect()
}
