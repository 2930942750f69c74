//! The stretches that may come before an answer: reasoning, and the protocol around it.

use crate::tokenizer::Tokenizer;

pub struct Preamble {
    pub open: &'static str,
    pub close: &'static str,
    /// Otherwise it is only protocol, and is dropped.
    pub is_reasoning: bool,
}

pub const PREAMBLES: &[Preamble] = &[
    // Qwen, DeepSeek, GLM
    Preamble { open: "<think>", close: "</think>", is_reasoning: true },
    // Mistral
    Preamble { open: "[THINK]", close: "[/THINK]", is_reasoning: true },
    // Gemma 4
    Preamble { open: "<|channel>thought", close: "<channel|>", is_reasoning: true },
    // gpt-oss, where a tool's name may come between a channel and its message
    Preamble { open: "<|channel|>analysis", close: "<|end|>", is_reasoning: true },
    Preamble { open: "<|channel|>commentary", close: "<|end|>", is_reasoning: true },
    Preamble { open: "<|start|>", close: "assistant", is_reasoning: false },
    Preamble { open: "<|channel|>final", close: "<|message|>", is_reasoning: false },
];

/// How many of a prompt's last tokens can hold one of these markers.
const PROMPT_TAIL: usize = 16;

impl Preamble {
    /// The reasoning that a chat template knows of.
    pub fn of(template: &str) -> Option<&'static Self> {
        PREAMBLES.iter().find(|preamble| preamble.is_reasoning && template.contains(preamble.open))
    }

    pub fn named(open: &str) -> Option<&'static Self> {
        PREAMBLES.iter().find(|preamble| preamble.open == open)
    }

    /// The one that a prompt leaves open.
    pub fn opened_by(prompt: &[u32], tokenizer: &Tokenizer) -> Option<&'static Self> {
        PREAMBLES.iter().find(|preamble| ends_with(prompt, preamble.open, tokenizer))
    }

    pub fn is_closed_by(&self, prompt: &[u32], tokenizer: &Tokenizer) -> bool {
        ends_with(prompt, self.close, tokenizer)
    }
}

fn ends_with(prompt: &[u32], marker: &str, tokenizer: &Tokenizer) -> bool {
    let tail = tokenizer.decode(&prompt[prompt.len().saturating_sub(PROMPT_TAIL)..]);
    tail.trim_ascii_end().ends_with(marker.as_bytes())
}
