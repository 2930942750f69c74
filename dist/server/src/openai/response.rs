//! Writes OpenAI's responses, whole or as server-sent events.

use serde_json::{Map, Value, json};

use crate::answers::{Answers, Ending, Piece, Usage, random_id};
use crate::error::Result;

/// What a request says of its response.
#[derive(Default)]
pub struct Style {
    pub is_chat: bool,
    pub is_stream: bool,
    /// Whether a stream ends with the usage.
    pub has_usage: bool,
    pub has_odds: bool,
    pub echoes: bool,
    /// Each of a completion's prompts, if it came as text.
    pub texts: Vec<Option<String>>,
}

pub struct Writer {
    style: Style,
    /// The fields of every object, up to its choices.
    head: String,
    choices: Vec<Progress>,
}

/// What has been written of one choice.
#[derive(Default)]
struct Progress {
    has_begun: bool,
    /// The prompt, until it has been echoed.
    echo: String,
    /// The characters of the prompt and of the tokens so far.
    offset: usize,
    calls: usize,
}

impl Writer {
    pub fn new(model: String, style: Style, answers: &Answers) -> Self {
        let (prefix, object) = match style {
            Style { is_chat: true, is_stream: true, .. } => ("chatcmpl-", "chat.completion.chunk"),
            Style { is_chat: true, .. } => ("chatcmpl-", "chat.completion"),
            _ => ("cmpl-", "text_completion"),
        };
        let (id, created, model) = (random_id(prefix), chrono::Utc::now().timestamp(), Value::from(model));
        let head = format!(r#""id":"{id}","object":"{object}","created":{created},"model":{model}"#);
        let mut choices: Vec<_> = answers.choices.iter().map(|_| Progress::default()).collect();
        let each = choices.len() / style.texts.len().max(1);
        let texts = style.texts.iter().flat_map(|text| std::iter::repeat_n(text, each));
        for ((progress, text), choice) in choices.iter_mut().zip(texts).zip(&answers.choices) {
            let decoded = || String::from_utf8_lossy(&answers.tokenizer().decode(&choice.text)).into();
            let prompt = text.clone().unwrap_or_else(decoded);
            progress.offset = prompt.chars().count();
            progress.echo.extend(style.echoes.then_some(&*prompt));
        }
        Self { style, head, choices }
    }

    pub fn whole(&mut self, wholes: &[Piece], answers: &Answers) -> String {
        let choices = Value::from_iter(wholes.iter().map(|whole| self.choice(whole, answers)));
        format!(r#"{{{},"choices":{choices},"usage":{}}}"#, self.head, usage(&answers.usage))
    }

    pub fn events(&mut self, next: Result<Option<Piece>>, answers: &Answers) -> String {
        const DONE: &str = "data: [DONE]\n\n";
        let mut piece = match next {
            Ok(Some(piece)) => piece,
            Ok(None) if self.style.has_usage => return self.event("", &usage(&answers.usage)) + DONE,
            Ok(None) => return DONE.into(),
            Err(error) => return format!("data: {}\n\n", error.for_openai()),
        };
        let last = piece.split_off_ending();
        let piece = Some(piece).filter(|piece| !piece.is_empty() || !self.choices[piece.choice].has_begun);
        let pieces = piece.into_iter().chain(last);
        let event = |piece| {
            let choice = self.choice(&piece, answers);
            self.event(choice, &Value::Null)
        };
        pieces.map(event).collect()
    }

    fn event(&self, choice: impl std::fmt::Display, usage: &Value) -> String {
        let usage = if self.style.has_usage { format!(r#","usage":{usage}"#) } else { String::new() };
        format!("data: {{{},\"choices\":[{choice}]{usage}}}\n\n", self.head)
    }

    fn choice(&mut self, piece: &Piece, answers: &Answers) -> Value {
        let (Style { is_chat, is_stream, has_odds, .. }, progress) = (&self.style, &mut self.choices[piece.choice]);
        let (key, content) = match (is_chat, is_stream) {
            (true, true) => ("delta", progress.message(piece, true)),
            (true, false) => ("message", progress.message(piece, false)),
            (false, _) => ("text", (std::mem::take(&mut progress.echo) + &piece.delta.answer).into()),
        };
        progress.has_begun = true;
        let logprobs = (*has_odds && !(*is_stream && piece.odds.is_empty())).then(|| match is_chat {
            true => json!({"content": answers.logprobs(piece), "refusal": null}),
            false => progress.logprobs(piece, answers),
        });
        let reason = piece.ending.map(|ending| match ending {
            Ending::Stop => "stop",
            Ending::Calls => "tool_calls",
            Ending::Length => "length",
        });
        let fields = [
            ("index", piece.choice.into()),
            (key, content),
            ("logprobs", logprobs.into()),
            ("finish_reason", reason.into()),
        ];
        Value::from_iter::<[(&str, Value); 4]>(fields)
    }
}

impl Progress {
    fn message(&mut self, Piece { delta, .. }: &Piece, is_stream: bool) -> Value {
        let mut message = Value::Object(Map::new());
        if !self.has_begun {
            let content = (is_stream || delta.calls.is_empty()).then_some("");
            message = json!({"role": "assistant", "content": content, "refusal": null});
        }
        // Clients know reasoning by one name or the other.
        for (key, text) in
            [("content", &delta.answer), ("reasoning_content", &delta.reasoning), ("reasoning", &delta.reasoning)]
        {
            if !text.is_empty() {
                message[key] = text.as_str().into();
            }
        }
        if !delta.calls.is_empty() {
            let calls = delta.calls.iter().zip(self.calls..).map(|(function, index)| {
                let function = json!({"name": function.name, "arguments": json!(function.arguments).to_string()});
                json!({"index": index, "id": random_id("call_"), "type": "function", "function": function})
            });
            message["tool_calls"] = calls.collect();
            self.calls += delta.calls.len();
        }
        message
    }

    /// In the older shape of completions, where the chosen token is always among the best.
    fn logprobs(&mut self, piece: &Piece, answers: &Answers) -> Value {
        let text = |token: u32| String::from_utf8_lossy(&answers.tokenizer().decode(&[token])).into_owned();
        let (mut tokens, mut logprobs, mut bests, mut offsets) = (vec![], vec![], vec![], vec![]);
        for (token, odds) in &piece.odds {
            let best = odds.best.iter().copied().chain([(*token, odds.logprob)]);
            bests.push(Value::from_iter(best.map(|(token, logprob)| (text(token), logprob))));
            logprobs.push(odds.logprob);
            offsets.push(self.offset);
            self.offset += tokens.push_mut(text(*token)).chars().count();
        }
        json!({"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": bests, "text_offset": offsets})
    }
}

fn usage(usage: &Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.answer,
        "total_tokens": usage.prompt + usage.answer,
        "prompt_tokens_details": {"cached_tokens": usage.reused},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    })
}
