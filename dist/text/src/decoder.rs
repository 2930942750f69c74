//! Turns generated tokens into text as they come: whole characters only, reasoning apart from the
//! answer, and nothing from a stop string on.

use crate::tokenizer::Tokenizer;
use crate::vocabulary::Kind;

/// A stretch that may come before the answer.
struct Preamble {
    open: &'static str,
    close: &'static str,
    /// Otherwise it is only protocol, and is dropped.
    is_reasoning: bool,
}

const PREAMBLES: &[Preamble] = &[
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

/// How many of a prompt's last tokens can hold the opening of a preamble.
const PROMPT_TAIL: usize = 16;

#[derive(Clone, Copy)]
enum State {
    /// A preamble or the answer may begin.
    Undecided,
    Within(&'static Preamble),
    Answering,
    Stopped,
}

/// The text that has become certain. Its reasoning comes before its answer.
#[derive(Debug, Default, PartialEq)]
pub struct Delta {
    pub reasoning: String,
    pub answer: String,
}

pub struct Decoder<'a> {
    tokenizer: &'a Tokenizer,
    stops: &'a [String],
    state: State,
    /// The first bytes of a character.
    partial: Vec<u8>,
    /// Text that may yet turn out to be a marker or a stop string.
    held: String,
}

impl<'a> Decoder<'a> {
    /// Decodes the continuation of a raw prompt: all of it is the answer.
    pub fn raw(tokenizer: &'a Tokenizer, stops: &'a [String]) -> Self {
        Self { tokenizer, stops, state: State::Answering, partial: Vec::new(), held: String::new() }
    }

    /// Decodes the reply to a chat prompt, whose template may have opened the reasoning already.
    pub fn chat(tokenizer: &'a Tokenizer, stops: &'a [String], prompt: &[u32]) -> Self {
        let tail = tokenizer.decode(&prompt[prompt.len().saturating_sub(PROMPT_TAIL)..]);
        let opened = PREAMBLES.iter().find(|preamble| tail.trim_ascii_end().ends_with(preamble.open.as_bytes()));
        Self { state: opened.map_or(State::Undecided, State::Within), ..Self::raw(tokenizer, stops) }
    }

    /// Whether the answer has reached a stop string.
    pub fn is_stopped(&self) -> bool {
        matches!(self.state, State::Stopped)
    }

    pub fn push(&mut self, token: u32) -> Delta {
        if self.is_shown(token) {
            self.partial.extend(self.tokenizer.decode(&[token]));
            let unfinished = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
            let may_go_on = str::from_utf8(unfinished).is_err_and(|error| error.error_len().is_none());
            let whole = self.partial.len() - if may_go_on { unfinished.len() } else { 0 };
            self.held += &String::from_utf8_lossy(self.partial.drain(..whole).as_slice());
        }
        let mut delta = Delta::default();
        while let Some(state) = self.advance(&mut delta) {
            self.state = state;
        }
        delta
    }

    /// Releases what was held back, but for a character that the last token left unfinished.
    pub fn finish(self) -> Delta {
        match self.state {
            State::Within(Preamble { is_reasoning: true, .. }) => Delta { reasoning: self.held, ..Delta::default() },
            State::Within(_) | State::Stopped => Delta::default(),
            State::Undecided | State::Answering => Delta { answer: self.held, ..Delta::default() },
        }
    }

    /// Control tokens have no text, except where they may open or close a preamble.
    fn is_shown(&self, token: u32) -> bool {
        let vocabulary = &self.tokenizer.vocabulary;
        vocabulary.kind(token) != Kind::Control
            || match self.state {
                State::Undecided => PREAMBLES.iter().any(|preamble| preamble.open.contains(vocabulary.spelling(token))),
                State::Within(preamble) => preamble.close == vocabulary.spelling(token),
                State::Answering | State::Stopped => false,
            }
    }

    /// Moves what is certain from `held` to `delta`, and returns the next state if this one is over.
    fn advance(&mut self, delta: &mut Delta) -> Option<State> {
        match self.state {
            State::Undecided => {
                let text = self.held.trim_start();
                if let Some(preamble) = PREAMBLES.iter().find(|preamble| text.starts_with(preamble.open)) {
                    self.held = text[preamble.open.len()..].to_owned();
                    return Some(State::Within(preamble));
                }
                if PREAMBLES.iter().any(|preamble| preamble.open.starts_with(text)) {
                    return None;
                }
                // Blank lines and the tokenizer's own leading space go. The first line's indentation stays.
                let text = self.held.strip_prefix(' ').filter(|_| self.tokenizer.space_prefix).unwrap_or(&self.held);
                self.held = text.trim_start_matches(['\r', '\n']).to_owned();
                Some(State::Answering)
            }
            State::Within(preamble) => {
                let (text, closed) = take_until(&mut self.held, &[preamble.close]);
                if preamble.is_reasoning {
                    delta.reasoning += &text;
                }
                closed.then_some(State::Undecided)
            }
            State::Answering => {
                let (text, stopped) = take_until(&mut self.held, self.stops);
                delta.answer += &text;
                stopped.then_some(State::Stopped)
            }
            State::Stopped => None,
        }
    }
}

/// Takes the text before the first marker, drops that marker, and says that there was one. If there is
/// none, takes all but an ending with which one could begin.
fn take_until(held: &mut String, markers: &[impl AsRef<str>]) -> (String, bool) {
    let markers = || markers.iter().map(AsRef::as_ref);
    if let Some((start, length)) = markers().filter_map(|marker| Some((held.find(marker)?, marker.len()))).min() {
        let text = held[..start].to_owned();
        held.drain(..start + length);
        return (text, true);
    }
    let mut starts = held.char_indices().map(|(start, _)| start);
    let certain = starts.find(|&start| markers().any(|marker| marker.starts_with(&held[start..])));
    (held.drain(..certain.unwrap_or(held.len())).collect(), false)
}
