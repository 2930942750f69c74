//! A model's tokens: their spellings, their kinds, and those with a role.

use std::ops::Range;

use anyhow::{Result, ensure};
use kiln_gguf::{Gguf, Strings};

use crate::lexicon::Lexicon;

/// Spellings of tokens that end a turn. Files often name only one of those that their model uses.
const STOPS: &[&str] = &[
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|return|>",
    "<|call|>",
    "<|observation|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
];

/// How control tokens begin that some files list as added ones.
const MISLABELLED: &[&str] = &["</s>", "<|fim_", "<fim_", "<｜fim▁", "<|repo_name|>", "<|file_sep|>"];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Normal,
    /// Structures a prompt, and is never made from text.
    Control,
    /// Added after training: stands for its spelling, wherever that occurs in a text.
    Added,
    /// One byte, spelt `<0x0A>`.
    Byte,
    Unused,
}

pub struct Vocabulary {
    spellings: Lexicon,
    kinds: Vec<Kind>,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub stops: Vec<u32>,
}

impl Vocabulary {
    /// `defaults` are the BOS and EOS tokens of a file that does not name them.
    pub fn read(gguf: &Gguf, defaults: [Option<u32>; 2]) -> Result<Self> {
        let strings: &Strings = gguf.require("tokenizer.ggml.tokens")?;
        let mut kinds = match gguf.get::<&[i64]>("tokenizer.ggml.token_type")? {
            Some(codes) => codes.iter().map(kind_of_code).collect(),
            None => vec![Kind::Normal; strings.len()],
        };
        ensure!(
            kinds.len() == strings.len(),
            "the model has {} tokens, but {} token types",
            strings.len(),
            kinds.len()
        );
        for (kind, spelling) in kinds.iter_mut().zip(strings.iter()) {
            if *kind == Kind::Added && MISLABELLED.iter().any(|start| spelling.starts_with(start.as_bytes())) {
                *kind = Kind::Control;
            }
        }
        let spellings = Lexicon::new(strings);

        let role = |name: &str, default: Option<u32>| -> Result<Option<u32>> {
            let token = gguf.get(&format!("tokenizer.ggml.{name}_token_id"))?;
            Ok(token.into_iter().chain(default).find(|&token| (token as usize) < strings.len()))
        };
        let (bos, eos) = (role("bos", defaults[0])?, role("eos", defaults[1])?);
        let find = |spelling: &str| spellings.find(spelling.as_bytes());
        let mut stops: Vec<u32> = STOPS.iter().filter_map(|spelling| find(spelling)).collect();
        // Where there is a token to return with, as in gpt-oss, this one only ends the reasoning.
        stops.extend(find("<|end|>").filter(|_| find("<|return|>").is_none()));
        for &stop in &stops {
            kinds[stop as usize] = Kind::Control;
        }
        stops.extend([eos, role("eot", None)?, role("eom", None)?].into_iter().flatten());
        let listed = gguf.get::<&[i64]>("tokenizer.ggml.eos_token_ids")?.unwrap_or_default();
        stops
            .extend(listed.iter().filter(|token| (0..strings.len() as i64).contains(token)).map(|&token| token as u32));
        stops.sort_unstable();
        stops.dedup();
        Ok(Self { spellings, kinds, bos, eos, stops })
    }

    pub fn tokens(&self) -> Range<u32> {
        0..self.kinds.len() as u32
    }

    /// A model's output may be padded beyond its vocabulary, with tokens that count as unused.
    pub fn kind(&self, token: u32) -> Kind {
        self.kinds.get(token as usize).copied().unwrap_or(Kind::Unused)
    }

    pub fn bytes(&self, token: u32) -> &[u8] {
        self.spellings.get(token)
    }

    /// Empty for the rare token that is not UTF-8, and so cannot be spelt in a text.
    pub fn spelling(&self, token: u32) -> &str {
        str::from_utf8(self.bytes(token)).unwrap_or_default()
    }

    /// The token that text spelt this way may become.
    pub fn find(&self, spelling: &str) -> Option<u32> {
        self.spellings.find(spelling.as_bytes()).filter(|&token| self.kind(token) != Kind::Control)
    }
}

fn kind_of_code(code: &i64) -> Kind {
    match code {
        1 => Kind::Normal,
        2 | 3 => Kind::Control,
        4 => Kind::Added,
        6 => Kind::Byte,
        _ => Kind::Unused,
    }
}
