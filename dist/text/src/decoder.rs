//! Turns generated tokens into text as they come: whole characters only, reasoning and calls of tools apart from the
//! answer, and nothing from a stop string on.

use std::ops::AddAssign;
use std::sync::Arc;

use crate::calls::Syntax;
use crate::conversation::{Function, Tool};
use crate::grammar::Form;
use crate::preamble::{PREAMBLES, Preamble};
use crate::prompter::Prompter;
use crate::tokenizer::Tokenizer;
use crate::vocabulary::Kind;

#[derive(Clone, Copy)]
enum State {
    /// A preamble, a call or the answer may begin.
    Undecided,
    Within(&'static Preamble),
    Answering,
    /// After this opening.
    Calling(&'static Syntax, &'static str),
    Stopped,
}

/// The text that has become certain. Its reasoning comes before its answer.
#[derive(Debug, Default, PartialEq)]
pub struct Delta {
    pub reasoning: String,
    pub answer: String,
    pub calls: Vec<Function>,
}

impl AddAssign for Delta {
    fn add_assign(&mut self, later: Self) {
        self.reasoning += &later.reasoning;
        self.answer += &later.answer;
        self.calls.extend(later.calls);
    }
}

pub struct Decoder {
    tokenizer: Arc<Tokenizer>,
    stops: Vec<String>,
    /// Absent if there are no tools.
    syntax: Option<&'static Syntax>,
    tools: Vec<Tool>,
    calls_once: bool,
    has_called: bool,
    state: State,
    /// The first bytes of a character.
    partial: Vec<u8>,
    /// Text that may yet turn out to be a marker or a stop string.
    held: String,
}

impl Decoder {
    /// Decodes the continuation of a raw prompt: all of it is the answer.
    pub fn raw(prompter: &Prompter, stops: &[String]) -> Self {
        let (tokenizer, stops, state) = (Arc::clone(&prompter.tokenizer), stops.to_vec(), State::Answering);
        let (syntax, tools, calls_once, has_called, partial, held) = Default::default();
        Self { tokenizer, stops, syntax, tools, calls_once, has_called, state, partial, held }
    }

    /// Decodes the reply to a chat prompt, whose template may have opened the reasoning already.
    pub fn chat(prompter: &Prompter, stops: &[String], prompt: &[u32], form: &Form) -> Self {
        Self {
            state: Preamble::opened_by(prompt, &prompter.tokenizer).map_or(State::Undecided, State::Within),
            syntax: prompter.syntax.filter(|_| !form.tools.is_empty()),
            tools: form.tools.clone(),
            calls_once: form.calls_once,
            ..Self::raw(prompter, stops)
        }
    }

    /// Whether the reply has reached a stop string, or the end of the only call that it may make.
    pub fn is_stopped(&self) -> bool {
        matches!(self.state, State::Stopped)
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Within(_))
    }

    pub fn push(&mut self, token: u32) -> Delta {
        if self.is_shown(token) {
            self.partial.extend(self.tokenizer.decode(&[token]));
            let unfinished = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
            let may_go_on = str::from_utf8(unfinished).is_err_and(|error| error.error_len().is_none());
            let whole = self.partial.len() - if may_go_on { unfinished.len() } else { 0 };
            self.held += &String::from_utf8_lossy(self.partial.drain(..whole).as_slice());
        } else if let (State::Undecided, Some(preamble)) = (self.state, Preamble::named(self.held.trim_start())) {
            // It could have gone on as the opening of a call.
            (self.state, self.held) = (State::Within(preamble), String::new());
        }
        let mut delta = Delta::default();
        while let Some(state) = self.advance(&mut delta) {
            self.state = state;
        }
        delta
    }

    /// Releases what was held back, but for a character that the last token left unfinished.
    pub fn finish(&mut self) -> Delta {
        let (mut delta, held) = (Delta::default(), std::mem::take(&mut self.held));
        match self.state {
            State::Within(Preamble { is_reasoning: true, .. }) => delta.reasoning = held,
            State::Within(_) | State::Stopped => {}
            State::Answering if self.has_called && held.trim().is_empty() => {}
            State::Undecided | State::Answering => delta.answer = held,
            State::Calling(syntax, open) => self.call(syntax, [open, &held, ""], &mut delta),
        }
        delta
    }

    /// Control tokens have no text, except where they may open or close a preamble, or be part of a call.
    fn is_shown(&self, token: u32) -> bool {
        let vocabulary = &self.tokenizer.vocabulary;
        let is_in = |marker: &str| marker.contains(vocabulary.spelling(token));
        vocabulary.kind(token) != Kind::Control
            || match self.state {
                State::Undecided => PREAMBLES.iter().map(|preamble| preamble.open).chain(self.opens(false)).any(is_in),
                State::Within(preamble) => preamble.close == vocabulary.spelling(token),
                State::Answering => self.opens(true).any(is_in),
                State::Calling(..) => true,
                State::Stopped => false,
            }
    }

    /// What may open a call.
    fn opens(&self, after_text: bool) -> impl Iterator<Item = &'static str> + Clone + use<> {
        let syntax = self.syntax.filter(|syntax| syntax.mingles() || !after_text);
        syntax.map_or(&[][..], |syntax| syntax.opens).iter().copied()
    }

    /// Moves what is certain from `held` to `delta`, and returns the next state if this one is over.
    fn advance(&mut self, delta: &mut Delta) -> Option<State> {
        match self.state {
            State::Undecided => self.decide(),
            State::Within(preamble) => {
                let (text, close) = take_until(&mut self.held, [preamble.close].into_iter());
                if preamble.is_reasoning {
                    delta.reasoning += &text;
                }
                close.map(|_| State::Undecided)
            }
            State::Answering => {
                let mut opens = self.opens(true);
                let markers = self.stops.iter().map(String::as_str).chain(opens.clone().map(|open| open as &str));
                let (mut text, marker) = take_until(&mut self.held, markers);
                let call = self.syntax.zip(opens.find(|&open| Some(open) == marker));
                // White space before a call is not part of the answer.
                if self.syntax.is_some() {
                    let blank = text.split_off(text.trim_end().len());
                    self.held.insert_str(0, if marker.is_none() { &blank } else { "" });
                }
                delta.answer += &text;
                marker.map(|_| call.map_or(State::Stopped, |(syntax, open)| State::Calling(syntax, open)))
            }
            State::Calling(syntax, open) => {
                let (call, rest) = self.held.split_once(syntax.close).filter(|_| syntax.mingles())?;
                let call = call.to_owned();
                self.held = rest.to_owned();
                self.call(syntax, [open, &call, syntax.close], delta);
                Some(if self.has_called && self.calls_once { State::Stopped } else { State::Answering })
            }
            State::Stopped => None,
        }
    }

    fn decide(&mut self) -> Option<State> {
        let text = self.held.trim_start();
        // A call comes first, since its opening may begin as a preamble's does.
        let calls = self.syntax.into_iter().flat_map(|syntax| syntax.opens.iter().map(move |&open| (syntax, open)));
        let calls = calls.map(|(syntax, open)| (open, State::Calling(syntax, open)));
        let mut openings = calls.chain(PREAMBLES.iter().map(|preamble| (preamble.open, State::Within(preamble))));
        if let Some((open, state)) = openings.find(|(open, _)| open.starts_with(text) || text.starts_with(open)) {
            self.held = text.strip_prefix(open)?.to_owned();
            return Some(state);
        }
        // Blank lines and the tokenizer's own leading space go. The first line's indentation stays.
        let text = self.held.strip_prefix(' ').filter(|_| self.tokenizer.space_prefix).unwrap_or(&self.held);
        self.held = text.trim_start_matches(['\r', '\n']).to_owned();
        Some(State::Answering)
    }

    /// What cannot be read as a call is part of the answer, with its markers.
    fn call(&mut self, syntax: &Syntax, [open, call, close]: [&str; 3], delta: &mut Delta) {
        match (syntax.read)(call, &self.tools) {
            Some(function) => delta.calls.push(function),
            None => delta.answer.extend([open, call, close]),
        }
        self.has_called |= !delta.calls.is_empty();
    }
}

/// Takes the text before the first marker, drops that marker, and returns both. If there is none, takes all but an
/// ending with which one could begin.
fn take_until<'a>(held: &mut String, markers: impl Iterator<Item = &'a str> + Clone) -> (String, Option<&'a str>) {
    if let Some((start, marker)) = markers.clone().filter_map(|marker| Some((held.find(marker)?, marker))).min() {
        let text = held[..start].to_owned();
        held.drain(..start + marker.len());
        return (text, Some(marker));
    }
    let mut starts = held.char_indices().map(|(start, _)| start);
    let certain = starts.find(|&start| markers.clone().any(|marker| marker.starts_with(&held[start..])));
    (held.drain(..certain.unwrap_or(held.len())).collect(), None)
}
