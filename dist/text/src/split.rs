//! Pre-tokenizers: the patterns that cut text into words before byte-pair encoding.

use anyhow::{Result, bail};
use regex_automata::hybrid::regex::{Cache, Regex};
use regex_automata::{Anchored, Input};

/// One round of cutting. Matches become words, and so does the text between them.
enum Pass {
    Isolate(&'static str),
    /// As `Isolate`, with a last alternative `\s+(?!\S)|\s+`: a run of spaces leaves its last one to
    /// the word that follows. Look-ahead would need a backtracking engine, so [`cut`] does that part.
    Words(&'static str),
}
use Pass::{Isolate, Words};

const GPT2: Pass = Words(r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+");
const LLAMA3: Pass = Words(r"{'s}|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+");
const QWEN2: Pass = Words(r"{'s}|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+");
const QWEN35: Pass = Words(r"{'s}|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+");
const SEED: Pass = Words(r"{'s}|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+");
const GPT4O: Pass = Words(r"[^\r\n\p{L}\p{N}]?{Word}{'s}?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+");
const TEKKEN: Pass = Words(r"[^\r\n\p{L}\p{N}]?{Word}|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+");
const BLOOM: Pass = Isolate(r" ?[^(\s|.,!?…。，、।۔،)]+");
const DIGIT: Pass = Isolate(r"\p{N}");
const NUMBER: Pass = Isolate(r"\p{N}+");
const THREE_DIGITS: Pass = Isolate("[0-9]{3}");
const LINE_END: Pass = Isolate(r"[\r\n]");
const ASIAN: Pass = Isolate(r"[\u0800-\u9FA5\uAC00-\uD7FF--\s]+");

const DEEPSEEK_LLM: &[Pass] = &[
    LINE_END,
    Isolate(concat!(
        r"\s?[\p{LC}--[\u0560-\u0588\u10C7-\u10FF\u1C80-\u1C88\u2D00-\u2D2D\uA790-\uA7FA\uAB30-\uAB68",
        r"\x{10570}-\x{105BC}\x{16E40}-\x{1DFFF}]]+"
    )),
    Isolate(r"\s?[!-/:-~！-／：-～‘-‟、。]+"),
    Isolate(r"\s+$"),
    ASIAN,
    NUMBER,
];
const DEEPSEEK_V3: &[Pass] = &[
    Isolate(r"\p{N}{1,3}"),
    Isolate(r"[\u4E00-\u9FA5\u3040-\u30FF]+"),
    Words(r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+"),
];

/// Shorthands in the patterns. As in llama.cpp, only ASCII letters have a case.
const SHORTHANDS: [(&str, &str); 2] =
    [("{'s}", "(?:'(?i-u:[stmd]|re|ve|ll))"), ("{Word}", r"(?:[\p{L}--a-z]*[\p{L}--A-Z]+|[\p{L}--a-z]+[\p{L}--A-Z]*)")];

/// The passes of the pre-tokenizer that `tokenizer.ggml.pre` names.
fn passes(name: &str) -> Result<&'static [Pass]> {
    Ok(match name {
        "gpt-2" | "phi-2" | "mpt" | "olmo" | "jais" | "gigachat" | "mellum" | "exaone4" | "trillion" | "a.x-4.0" => {
            &[GPT2]
        }
        "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" | "minerva-7b" => &[DIGIT, GPT2],
        "dbrx" | "smaug-bpe" | "glm4" | "chatglm-bpe" => &[LLAMA3],
        name if is_llama3(name) => &[LLAMA3],
        "qwen2" | "deepseek-r1-qwen" | "stablelm2" | "megrez" | "kormo" | "hunyuan" | "grok-2" | "solar-open" => {
            &[QWEN2]
        }
        "qwen35" => &[QWEN35],
        "seed-coder" => &[SEED],
        "gpt-4o" | "llama4" | "kanana2" | "minimax-m2" => &[GPT4O],
        "tekken" => &[TEKKEN],
        "deepseek-llm" => DEEPSEEK_LLM,
        "deepseek-coder" => &[LINE_END, Isolate(r"\s?\p{L}+"), Isolate(r"\s?\p{P}+"), ASIAN, DIGIT],
        "deepseek-v3" | "hunyuan-dense" | "joyai-llm" => DEEPSEEK_V3,
        "bloom" | "poro-chat" | "gpt3-finnish" => &[BLOOM],
        "viking" => &[BLOOM, DIGIT],
        "falcon" => &[Isolate(r"[\p{P}$+<=>^~|`]+"), GPT2, THREE_DIGITS],
        "default" => &[Isolate(r"[\p{P}$+<=>^~|]+"), GPT2, NUMBER, THREE_DIGITS],
        "gemma4" => &[Isolate(r"[^\n]+|\n+")],
        _ => bail!("the model's pre-tokenizer {name:?} is not supported"),
    })
}

/// Whether a pre-tokenizer's name is one of those for Llama 3's.
pub fn is_llama3(name: &str) -> bool {
    matches!(name, "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "falcon-h1" | "pixtral" | "midm-2.0" | "lfm2")
}

impl Pass {
    fn compile(&self) -> Result<Regex> {
        let (Isolate(pattern) | Words(pattern)) = *self;
        let mut pattern = SHORTHANDS.iter().fold(pattern.to_owned(), |text, (short, long)| text.replace(short, long));
        // llama.cpp's tables are those of Unicode 15.1, where later characters belong to no category.
        for category in ["L", "LC", "M", "N", "P", "S"].map(|name| format!(r"\p{{{name}}}")) {
            pattern = pattern.replace(&category, &format!(r"[{category}&&\p{{Age=15.1}}]"));
        }
        Ok(match self {
            Isolate(_) => Regex::new(&pattern)?,
            Words(_) => Regex::new_many(&[&pattern, r"\s+"])?,
        })
    }
}

/// A compiled pre-tokenizer. The default one leaves text whole.
#[derive(Default)]
pub struct Splitter(Vec<Regex>);

/// A splitter with the memory in which it builds its automata as it reads.
pub struct Splitting<'a>(Vec<(&'a Regex, Cache)>);

impl Splitter {
    pub fn named(name: &str) -> Result<Self> {
        passes(name)?.iter().map(Pass::compile).collect::<Result<_>>().map(Self)
    }

    pub fn start(&self) -> Splitting<'_> {
        Splitting(self.0.iter().map(|regex| (regex, regex.create_cache())).collect())
    }
}

impl Splitting<'_> {
    /// Calls `word` with each word of `text`, in order.
    pub fn split(&mut self, text: &str, mut word: impl FnMut(&str)) {
        cut(&mut self.0, text, &mut word);
    }
}

fn cut(passes: &mut [(&Regex, Cache)], mut text: &str, word: &mut impl FnMut(&str)) {
    let Some(((regex, cache), later)) = passes.split_first_mut() else { return word(text) };
    while !text.is_empty() {
        // Most words start where the last one ended, and an anchored search needs no second, backward scan.
        let found = regex.find(cache, Input::new(text).anchored(Anchored::Yes)).or_else(|| regex.find(cache, text));
        let Some(found) = found else { return cut(later, text, word) };
        let (start, mut end) = (found.start(), found.end());
        let is_spaces = found.pattern().as_usize() == 1;
        if is_spaces && end < text.len() {
            end = Some(text.floor_char_boundary(end - 1)).filter(|&last| last > start).unwrap_or(end);
        }
        if start > 0 {
            cut(later, &text[..start], word);
        }
        cut(later, &text[start..end], word);
        text = &text[end..];
    }
}
