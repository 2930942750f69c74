//! `kiln serve` on seeded models. ci/clients has the official clients talk to a trained one.

mod access;
mod answers;
mod life;

use std::time::{Duration, Instant};

use kiln_gguf::{Format, Gguf, Writer};
use kiln_http::Server;
use kiln_model::Family;
use kiln_model::seeded::Recipe;
use serde_json::{Value, json};

use crate::install::{Install, MODEL};

const CHAT: &str = "/v1/chat/completions";
const COMPLETE: &str = "/v1/completions";
const NAME: &str = "modèle 小";

fn serve(install: &Install, options: &str) -> Server {
    let mut command = install.kiln(&["serve", MODEL, "--threads", "1"]);
    command.env("OLLAMA_MODELS", install.path("ollama")).env("HF_HOME", install.path("hub"));
    Server::start(command.args(options.split_whitespace())).unwrap()
}

fn model(family: Family, template: &str) -> Vec<u8> {
    let (gguf, mut writer) =
        (Gguf::from_bytes(Recipe::new(family, Format::F32).generate()).unwrap(), Writer::default());
    for (key, value) in gguf.metadata() {
        let is_template = key == "tokenizer.chat_template";
        writer.set(key, if is_template { kiln_gguf::Value::Text(template.into()) } else { value.clone() });
    }
    for tensor in gguf.tensors() {
        writer.tensor(&tensor.name, Format::F32, &tensor.shape, bytemuck::cast_slice(&gguf.decode(tensor).unwrap()));
    }
    writer.finish()
}

/// A request for the model, with these fields.
fn request(mut fields: Value) -> Value {
    fields.as_object_mut().unwrap().entry("model").or_insert(NAME.into());
    fields
}

fn chat(mut fields: Value) -> Value {
    fields.as_object_mut().unwrap().entry("messages").or_insert(json!([{"role": "user", "content": "Hi"}]));
    request(fields)
}

#[track_caller]
fn post(server: &Server, path: &str, body: Value) -> Value {
    server.post(path, &body).unwrap().json(200).unwrap()
}

#[track_caller]
fn get(server: &Server, path: &str) -> Value {
    server.get(path).unwrap().json(200).unwrap()
}

/// The texts at `pointer` in a stream's events, joined.
fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came to hold");
        std::thread::sleep(Duration::from_millis(10));
    }
}
