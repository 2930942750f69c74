//! OpenAI's API: chat completions, completions and models.

mod request;
mod response;

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::Response;
use axum::routing::{get, post};
use chrono::{DateTime, Utc};
use kiln_store::Local;
use serde_json::{Value, json};

use crate::answers::Answers;
use crate::error::{Result, aside};
use crate::fields::Fields;
use crate::{Server, Shared, body};
use request::Request;
use response::Writer;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/v1/chat/completions", post(|server, body| complete(server, body, Request::chat)))
        .route("/v1/completions", post(|server, body| complete(server, body, Request::completion)))
        .route("/v1/models", get(models))
        .route("/v1/models/{*model}", get(model))
}

async fn complete(State(server): Shared, body: Body, read: fn(Fields) -> Result<Request>) -> Result<Response> {
    let Request { ask, style } = body::read(&server, body, read).await?;
    let (model, is_stream) = (ask.model.clone(), style.is_stream);
    let mut answers = Answers::start(&server, ask).await?;
    let mut writer = Writer::new(model, style, &answers);
    if is_stream {
        return Ok(body::stream(answers, "text/event-stream", move |next, answers| writer.events(next, answers)));
    }
    let wholes = answers.whole().await?;
    aside(move || Ok(body::json(writer.whole(&wholes, &answers)))).await
}

async fn models(State(server): Shared) -> Result<Response> {
    let models = aside(move || Ok(server.settings.catalog.list())).await?;
    Ok(body::json(json!({"object": "list", "data": Value::from_iter(models.iter().map(describe))})))
}

async fn model(State(server): Shared, name: std::result::Result<Path<String>, PathRejection>) -> Result<Response> {
    let Path(name) = name.map_err(crate::error::Error::invalid)?;
    Ok(body::json(describe(&server.find(&name).await?)))
}

fn describe(model: &Local) -> Value {
    let created = DateTime::<Utc>::from(model.modified).timestamp();
    let owner = model.name.split_once('/').map_or("library", |(owner, _)| owner);
    json!({"id": model.name, "object": "model", "created": created, "owned_by": owner})
}
