//! What Ollama's API tells of the models that there are, and of those that are loaded.

use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use kiln_gguf::{Gguf, Value as Metadata};
use kiln_store::{Details, Local};
use kiln_text::Abilities;
use serde_json::{Value, json};

use super::timestamp;
use crate::error::{Error, Result, aside};
use crate::models::{Resident, bytes_on};
use crate::{Shared, body};

/// Stands for never, in a date that clients can read.
const CENTURY: Duration = Duration::from_hours(100 * 365 * 24);

pub async fn tags(State(server): Shared) -> Result<Response> {
    let list = move || server.settings.catalog.list().iter().filter_map(|model| summary(model).ok()).collect::<Value>();
    aside(move || Ok(body::json(json!({"models": list()})))).await
}

pub async fn ps(State(server): Shared) -> Result<Response> {
    let describe = |resident: Resident| {
        let (mut summary, place) = (summary(&resident.model).ok()?, &resident.place);
        let on_gpus = place.devices.iter().filter(|duty| !duty.variant.starts_with("cpu/"));
        summary["size"] = place.devices.iter().map(|duty| bytes_on(duty) + duty.pinned_bytes).sum::<u64>().into();
        summary["size_vram"] = on_gpus.map(bytes_on).sum::<u64>().into();
        summary["expires_at"] = timestamp(SystemTime::now() + resident.remaining.min(CENTURY)).into();
        summary["context_length"] = place.context.into();
        summary["slots"] = place.sequences.into();
        summary["variant"] = resident.variant().into();
        Some(summary)
    };
    let loaded = server.models.loaded();
    aside(move || Ok(body::json(json!({"models": Value::from_iter(loaded.into_iter().filter_map(describe))})))).await
}

pub async fn show(State(server): Shared, body: Body) -> Result<Response> {
    let (name, is_verbose): (String, bool) = body::read(&server, body, |mut fields| {
        let key = if fields.peek("name").is_string() && fields.peek("model").is_null() { "name" } else { "model" };
        Ok((fields.require(key)?, fields.or_default("verbose")?))
    })
    .await?;
    let model = server.find(&name).await?;
    aside(move || describe(&model, is_verbose).map(body::json).map_err(Error::internal)).await
}

fn summary(model: &Local) -> anyhow::Result<Value> {
    Ok(json!({
        "name": model.name,
        "model": model.name,
        "modified_at": timestamp(model.modified),
        "size": model.bytes,
        "digest": model.digest,
        "details": details(&model.details()?),
    }))
}

fn details(details: &Details) -> Value {
    json!({
        "parent_model": "",
        "format": details.format,
        "family": details.family,
        "families": [details.family],
        "parameter_size": details.parameter_size(),
        "quantization_level": details.tensor_type,
    })
}

fn describe(model: &Local, is_verbose: bool) -> anyhow::Result<Value> {
    const TEMPLATE: &str = "tokenizer.chat_template";
    let (gguf, known) = (Gguf::open(&model.path)?, model.details()?);
    let template = gguf.get::<&str>(TEMPLATE)?.unwrap_or_default();
    let Abilities { tools, reasoning } = Abilities::of(template);
    let capabilities = [("completion", true), ("tools", tools), ("thinking", reasoning)];
    let value = |key: &str, value: &Metadata| match value {
        Metadata::Integer(number) => json!(number),
        Metadata::Float(number) => json!(number),
        Metadata::Bool(flag) => json!(flag),
        Metadata::Text(text) => json!(text),
        _ if key.starts_with("tokenizer.") && !is_verbose => Value::Null,
        Metadata::Integers(numbers) => json!(numbers),
        Metadata::Floats(numbers) => json!(numbers),
        Metadata::Strings(texts) => texts.iter().map(String::from_utf8_lossy).collect(),
        Metadata::Skipped => Value::Null,
    };
    let mut info: Value =
        gguf.metadata().filter(|&(key, _)| key != TEMPLATE).map(|(key, it)| (key, value(key, it))).collect();
    info["general.parameter_count"] = known.parameters.into();
    Ok(json!({
        "modelfile": "",
        "parameters": "",
        "template": template,
        "details": details(&known),
        "model_info": info,
        "capabilities": Value::from_iter(capabilities.into_iter().filter_map(|(name, has)| has.then_some(name))),
        "modified_at": timestamp(model.modified),
    }))
}
