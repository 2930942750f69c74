//! Reads a call in each syntax. Models stray from their templates in white space, so that is passed over.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::conversation::{Function, Tool};

pub const GEMMA_QUOTE: &str = "<|\"|>";

pub fn json(call: &str, _: &[Tool]) -> Option<Function> {
    #[derive(Deserialize)]
    struct Written {
        name: String,
        #[serde(default, alias = "parameters")]
        arguments: Map<String, Value>,
    }
    serde_json::from_str(call).ok().map(|Written { name, arguments }| Function { name, arguments })
}

/// Nothing but its name tells a call from an answer in JSON.
pub fn llama(call: &str, tools: &[Tool]) -> Option<Function> {
    json(&format!("{{{call}"), tools).filter(|call| tools.iter().any(|tool| tool.function.name == call.name))
}

pub fn harmony(call: &str, _: &[Tool]) -> Option<Function> {
    let (header, arguments) = call.split_once("<|message|>")?;
    Some(Function { name: header.split([' ', '<']).next()?.into(), arguments: serde_json::from_str(arguments).ok()? })
}

pub fn qwen(call: &str, tools: &[Tool]) -> Option<Function> {
    let (name, rest) = call.trim().strip_prefix("<function=")?.strip_suffix("</function>")?.split_once('>')?;
    pairs(name, rest, tools, |text| {
        let (key, rest) = text.strip_prefix("<parameter=")?.split_once('>')?;
        let (value, rest) = rest.split_once("</parameter>")?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        Some([key, value.strip_suffix('\n').unwrap_or(value), rest])
    })
}

pub fn glm(call: &str, tools: &[Tool]) -> Option<Function> {
    let (name, rest) = call.split_at(call.find("<arg_key>").unwrap_or(call.len()));
    pairs(name.trim(), rest, tools, |text| {
        let (key, rest) = text.strip_prefix("<arg_key>")?.split_once("</arg_key>")?;
        let (value, rest) = rest.trim_start().strip_prefix("<arg_value>")?.split_once("</arg_value>")?;
        Some([key, value, rest])
    })
}

/// Gemma's arguments are JSON, but for their quotes and their bare keys.
pub fn gemma(call: &str, _: &[Tool]) -> Option<Function> {
    let call = call.trim().strip_prefix("call:")?;
    let (name, mut rest) = call.split_at(call.find('{')?);
    let mut json = String::new();
    while !rest.is_empty() {
        let (piece, after) = if let Some(quoted) = rest.strip_prefix(GEMMA_QUOTE) {
            quoted.split_once(GEMMA_QUOTE).map(|(text, after)| (Value::from(text).to_string(), after))?
        } else if rest.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
            (strings.next()?.ok()?.to_string(), &rest[strings.byte_offset()..])
        } else if rest.starts_with(['{', '}', '[', ']', ',', ':']) {
            (rest[..1].to_owned(), &rest[1..])
        } else {
            let (word, after) = rest.split_at(rest.find([':', ',', ']', '}'])?);
            let value = if after.starts_with(':') { word.trim().into() } else { literal(word)? };
            (value.to_string(), after)
        };
        json += &piece;
        rest = after.trim_start();
    }
    Some(Function { name: name.into(), arguments: serde_json::from_str(&json).ok()? })
}

/// Whether a schema admits any text, or a list of them, and nothing else.
pub fn is_plain_text(schema: &Value) -> bool {
    let is_idle = |key: &String| ["type", "enum", "description", "title", "default", "examples"].contains(&&**key);
    schema["type"] == "string" && schema.as_object().is_some_and(|schema| schema.keys().all(is_idle))
}

/// Reads arguments whose values are all written as text. `next` splits off a key and its value.
fn pairs(name: &str, mut rest: &str, tools: &[Tool], next: fn(&str) -> Option<[&str; 3]>) -> Option<Function> {
    let declared =
        || tools.iter().filter(|tool| tool.function.name == name).flat_map(|tool| tool.function.properties());
    let mut arguments = Map::new();
    while !rest.trim_start().is_empty() {
        let [key, text, after] = next(rest.trim_start())?;
        let schema = declared().find(|&(name, _)| name == key).map_or(&Value::Null, |(_, schema)| schema);
        let fits = |value: &Value| !is_plain_text(schema) && (admits(schema, value) || !admits(schema, &text.into()));
        arguments.insert(key.into(), literal(text).filter(fits).unwrap_or_else(|| text.into()));
        rest = after;
    }
    (!name.is_empty()).then(|| Function { name: name.into(), arguments })
}

/// JSON, or one of Python's constants, which is how templates print them.
fn literal(text: &str) -> Option<Value> {
    match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        json => serde_json::from_str(json).ok(),
    }
}

/// Whether a schema admits values of this one's type.
fn admits(schema: &Value, value: &Value) -> bool {
    let is_its_type = |name: &Value| match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(_) => name == "number" || name == "integer",
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    };
    match (&schema["type"], schema["anyOf"].as_array().or(schema["oneOf"].as_array())) {
        (Value::Null, None) => true,
        (Value::Null, Some(choices)) => choices.iter().any(|choice| admits(choice, value)),
        (Value::Array(names), _) => names.iter().any(is_its_type),
        (name, _) => is_its_type(name),
    }
}
