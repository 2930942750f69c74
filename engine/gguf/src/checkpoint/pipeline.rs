//! The stages that `tokenizer.json` puts around its model, and the name that a GGUF has for each known arrangement.

use anyhow::{Context, Result, bail};
use serde::Deserialize;

/// Pre-tokenizers by their stages. A split is given by its pattern, in which the [`SHORTHANDS`] stand for long parts.
const PRE_TOKENIZERS: [(&str, &[&str]); 9] = [
    ("gpt-2", &[WORDS_AND_BYTES]),
    ("smollm", &[DIGITS, WORDS_AND_BYTES]),
    ("llama-bpe", &[r"{'s}|{lead}\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|{spaces}", BYTES]),
    ("qwen2", &[r"{'s}|{lead}\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|{spaces}", BYTES]),
    ("qwen35", &[r"{'s}|{lead}[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|{spaces}", BYTES]),
    ("seed-coder", &[r"{'s}|{lead}\p{L}+|\p{N}{1}| ?[^\s\p{L}\p{N}\r\n]+|{spaces}", BYTES]),
    ("tekken", &[r"{lead}{A}*{a}+|{lead}{A}+{a}*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|{spaces}", BYTES]),
    ("gpt-4o", &[r"{lead}{A}*{a}+{'s}?|{lead}{A}+{a}*{'s}?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|{spaces}", BYTES]),
    ("deepseek-coder", &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", DIGITS, BYTES]),
];
const SHORTHANDS: [(&str, &str); 7] = [
    (r"\r", "\r"),
    (r"\n", "\n"),
    ("{'s}", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"),
    ("{lead}", r"[^\r\n\p{L}\p{N}]?"),
    ("{spaces}", r"\s*[\r\n]+|\s+(?!\S)|\s+"),
    ("{A}", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"),
    ("{a}", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"),
];
const DIGITS: &str = r"\p{N}";
const BYTES: &str = "{bytes}";
const WORDS_AND_BYTES: &str = "{words and bytes}";

/// A normalizer, a pre-tokenizer or a post-processor.
#[derive(Deserialize)]
pub struct Stage {
    r#type: String,
    #[serde(default, alias = "normalizers", alias = "pretokenizers", alias = "processors")]
    sequence: Vec<Stage>,
    pattern: Option<Pattern>,
    behavior: Option<String>,
    invert: Option<bool>,
    use_regex: Option<bool>,
    add_prefix_space: Option<bool>,
    individual_digits: Option<bool>,
    /// The template for one text.
    #[serde(default)]
    single: Vec<Piece>,
}

#[derive(Deserialize)]
enum Pattern {
    Regex(String),
    String(String),
}

#[derive(Deserialize)]
enum Piece {
    SpecialToken { id: String },
    Sequence {},
}

/// The stages in order, out of their sequences.
pub fn flatten(stage: Option<&Stage>) -> Vec<&Stage> {
    match stage {
        Some(stage) if stage.r#type == "Sequence" => stage.sequence.iter().flat_map(|one| flatten(Some(one))).collect(),
        one_or_none => Vec::from_iter(one_or_none),
    }
}

/// The GGUF's name for the way that a byte-level tokenizer cuts text into words.
pub fn pre_tokenizer(stages: &[&Stage], takes_whole_words: bool) -> Result<&'static str> {
    let spelt = Vec::from_iter(stages.iter().map(|stage| stage.spelling()));
    let known = PRE_TOKENIZERS.iter().find(|(_, stages)| stages.iter().eq(&spelt)).map(|&(name, _)| name);
    let name = known.context("its pre-tokenizer is not one that Kiln knows; use a GGUF of this model")?;
    Ok(if name == "llama-bpe" && !takes_whole_words { "smaug-bpe" } else { name })
}

/// Refuses the stages that would change a text in a way that a GGUF cannot state. As in llama.cpp, NFC is left out.
pub fn ensure_plain(stages: &[&Stage], is_sentencepiece: bool) -> Result<()> {
    for stage in stages {
        match (stage.r#type.as_str(), &stage.pattern) {
            ("NFC", _) => {}
            ("Prepend" | "Metaspace", _) if is_sentencepiece => {}
            ("Replace", Some(Pattern::String(from))) if is_sentencepiece && from == " " => {}
            (other, _) => bail!("its stage {other:.80?} is not supported; use a GGUF of this model"),
        }
    }
    Ok(())
}

/// The token that the post-processor puts before a text.
pub fn leading_token<'a>(stages: &[&'a Stage]) -> Option<&'a str> {
    stages.iter().find_map(|stage| match stage.single.first()? {
        Piece::SpecialToken { id } => Some(id.as_str()),
        Piece::Sequence {} => None,
    })
}

impl Stage {
    /// As [`PRE_TOKENIZERS`] has it.
    fn spelling(&self) -> String {
        // Removing what does not match is the same as isolating what does, where every character matches.
        let how = (self.behavior.as_deref(), self.invert.unwrap_or(false));
        let isolates = matches!(how, (Some("Isolated"), false) | (Some("Removed"), true));
        match (self.r#type.as_str(), &self.pattern) {
            ("Split", Some(Pattern::Regex(pattern))) if isolates => {
                SHORTHANDS.iter().fold(pattern.clone(), |text, (short, long)| text.replace(long, short))
            }
            ("Digits", _) if self.individual_digits == Some(true) => DIGITS.into(),
            ("ByteLevel", _) if self.add_prefix_space != Some(true) => {
                if self.use_regex == Some(false) { BYTES } else { WORDS_AND_BYTES }.into()
            }
            _ => String::new(),
        }
    }
}
