//! Ollama's API: chat, generate, and what it tells of models.

mod models;
mod request;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use axum::routing::{get, post};
use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::{Value, json};

use crate::answers::{Answers, Ending, Piece, random_id};
use crate::error::Result;
use crate::fields::Fields;
use crate::{Server, Shared, body};
use request::{Kind, Request};

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/api/chat", post(|server, body| answer(server, body, Request::chat)))
        .route("/api/generate", post(|server, body| answer(server, body, Request::generate)))
        .route("/api/tags", get(models::tags))
        .route("/api/show", post(models::show))
        .route("/api/ps", get(models::ps))
        .route("/api/version", get(async || body::json(json!({"version": env!("CARGO_PKG_VERSION")}))))
}

async fn answer(State(server): Shared, body: Body, read: fn(Fields) -> Result<Request>) -> Result<Response> {
    let Request { ask, kind, is_stream } = body::read(&server, body, read).await?;
    let mut writer = Writer { model: ask.model.clone(), kind, calls: 0 };
    if ask.prompts.is_empty() {
        let mut response = writer.line(&Piece::default());
        response["done"] = true.into();
        response["done_reason"] = load_or_unload(&server, &ask.model, ask.keep_alive).await?.into();
        return Ok(body::json(response));
    }
    let mut answers = Answers::start(&server, ask).await?;
    if !is_stream {
        let whole = &answers.whole().await?[0];
        return Ok(body::json(writer.report(whole, &answers)));
    }
    Ok(body::stream(answers, "application/x-ndjson", move |next, answers| match next {
        Ok(Some(piece)) => writer.lines(piece, answers),
        Ok(None) => String::new(),
        Err(error) => format!("{}\n", error.for_ollama()),
    }))
}

/// What a request with no prompt is for.
async fn load_or_unload(server: &Arc<Server>, name: &str, keep_alive: Option<Duration>) -> Result<&'static str> {
    if keep_alive == Some(Duration::ZERO) {
        server.models.unload(&server.find(name).await?);
        return Ok("unload");
    }
    server.lease(name, keep_alive).await?.loaded().await.map(|_| "load")
}

struct Writer {
    model: String,
    kind: Kind,
    /// Written so far.
    calls: usize,
}

impl Writer {
    fn lines(&mut self, mut piece: Piece, answers: &Answers) -> String {
        let last = piece.split_off_ending();
        let piece = Some(piece).filter(|piece| !piece.is_empty());
        piece.iter().chain(&last).map(|piece| format!("{}\n", self.report(piece, answers))).collect()
    }

    fn report(&mut self, piece: &Piece, answers: &Answers) -> Value {
        let mut line = self.line(piece);
        if !piece.odds.is_empty() {
            line["logprobs"] = answers.logprobs(piece);
        }
        let Some(ending) = piece.ending else { return line };
        let usage = &answers.usage;
        let total = usage.arrival.elapsed();
        let first_token = usage.first_token.unwrap_or(total);
        line["done"] = true.into();
        line["done_reason"] = if ending == Ending::Length { "length" } else { "stop" }.into();
        if self.kind == Kind::Generate {
            line["context"] = answers.choices[0].text.as_slice().into();
        }
        line["prompt_eval_count"] = usage.prompt.into();
        line["eval_count"] = usage.answer.into();
        for (key, time) in [
            ("total_duration", total),
            ("load_duration", usage.loaded),
            ("prompt_eval_duration", first_token - usage.loaded),
            ("eval_duration", total - first_token),
        ] {
            line[key] = (time.as_nanos() as u64).into();
        }
        line
    }

    fn line(&mut self, Piece { delta, .. }: &Piece) -> Value {
        let mut line = json!({"model": self.model, "created_at": timestamp(SystemTime::now())});
        let holder = if self.kind == Kind::Chat {
            line["message"] = json!({"role": "assistant", "content": delta.answer});
            &mut line["message"]
        } else {
            line["response"] = delta.answer.as_str().into();
            &mut line
        };
        if !delta.reasoning.is_empty() {
            holder["thinking"] = delta.reasoning.as_str().into();
        }
        if !delta.calls.is_empty() {
            let calls = delta.calls.iter().zip(self.calls..).map(|(call, index)| {
                json!({"id": random_id("call_"), "function": {"index": index, "name": call.name, "arguments": call.arguments}})
            });
            holder["tool_calls"] = calls.collect();
            self.calls += delta.calls.len();
        }
        line["done"] = false.into();
        line
    }
}

fn timestamp(time: SystemTime) -> String {
    DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Micros, true)
}
