//! Reads OpenAI's requests. As OpenAI does, it refuses a field that it does not know.

use std::collections::BTreeMap;

use kiln_loader::Job;
use kiln_sampling::Sampling;
use kiln_text::{Call, Conversation, Form, Function, Message, Role, Tool};
use serde::Deserialize;
use serde_json::{Value, json};

use super::response::Style;
use crate::ask::{Ask, Chat, Prompt, Thinking};
use crate::error::{Error, Result};
use crate::fields::Fields;

/// OpenAI's defaults, but for top-k, without which every token would cost a pass over the whole vocabulary.
const SAMPLING: Sampling =
    Sampling { temperature: 1.0, top_p: 1.0, min_p: 0.0, penalty_window: usize::MAX, ..Sampling::DEFAULT };

/// Fields that change no answer.
const IGNORED: &str = "metadata prediction prompt_cache_key prompt_cache_options prompt_cache_retention \
    safety_identifier service_tier store user";

pub struct Request {
    pub ask: Ask,
    pub style: Style,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text or a list of tokens, or a list of either")]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

impl Request {
    pub fn chat(mut fields: Fields) -> Result<Self> {
        let Self { mut ask, style } = Self::common(&mut fields)?;
        ask.limit = fields.take("max_completion_tokens")?.or(ask.limit);
        ask.job.odds = fields.odds()?;
        let messages = fields.each("messages", message)?;
        if messages.is_empty() {
            return Err(fields.error("messages", "must have at least one message"));
        }
        let mut tools = fields.tools()?;
        choose_tools(&mut fields, &tools, &mut ask.form)?;
        tools.retain(|_| !ask.form.tools.is_empty());
        let thinking = match fields.take::<String>("reasoning_effort")?.as_deref() {
            None => Thinking::Unsaid,
            Some("none") => Thinking::Off,
            Some("minimal" | "low") => Thinking::On("reasoning_effort", Some("low".into())),
            Some("medium") => Thinking::On("reasoning_effort", Some("medium".into())),
            Some("high" | "xhigh" | "max") => Thinking::On("reasoning_effort", Some("high".into())),
            Some(_) => return Err(fields.error("reasoning_effort", "must be none, low, medium or high")),
        };
        let conversation = Conversation { messages, tools, variables: fields.or_default("chat_template_kwargs")? };
        ask.prompts = vec![Prompt::Chat(Chat { conversation, thinking, ..Chat::default() })];
        fields.refuse_unless("modalities", ["text"])?;
        fields.refuse_unless("verbosity", "medium")?;
        fields.refuse_rest()?;
        let style = Style { is_chat: true, has_odds: ask.job.odds.is_some(), ..style };
        Ok(Self { ask, style })
    }

    pub fn completion(mut fields: Fields) -> Result<Self> {
        let Self { mut ask, style } = Self::common(&mut fields)?;
        ask.limit = ask.limit.or(Some(16));
        ask.job.odds = fields.within("logprobs", 0..=20)?;
        ask.prompts = match fields.require("prompt")? {
            Prompts::Text(text) => vec![Prompt::Text(text)],
            Prompts::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
            Prompts::Tokens(tokens) => vec![Prompt::Tokens(tokens)],
            Prompts::TokenLists(lists) => lists.into_iter().map(Prompt::Tokens).collect(),
        };
        if ask.prompts.is_empty() {
            return Err(fields.error("prompt", "is empty"));
        }
        let text = |prompt: &Prompt| if let Prompt::Text(text) = prompt { Some(text.clone()) } else { None };
        let (echoes, texts) = (fields.or_default("echo")?, ask.prompts.iter().map(text).collect());
        let style = Style { echoes, texts, has_odds: ask.job.odds.is_some(), ..style };
        if style.echoes && style.has_odds {
            return Err(fields.error("echo", "is not supported with 'logprobs'").coded("unsupported_parameter"));
        }
        fields.refuse_unless("best_of", ask.more + 1)?;
        fields.refuse_unless("suffix", "")?;
        fields.refuse_rest()?;
        Ok(Self { ask, style })
    }

    fn common(fields: &mut Fields) -> Result<Self> {
        fields.ignore(IGNORED);
        let ask = Ask {
            model: fields.require("model")?,
            more: fields.within("n", 1..=128)?.unwrap_or(1) - 1,
            job: Job {
                sampling: fields.sampling(SAMPLING, 2.0, 2.0)?,
                spare_prompt: true,
                bias: bias(fields)?,
                ..Job::default()
            },
            limit: fields.take("max_tokens")?,
            stops: fields.stops()?,
            ignore_eos: fields.or_default("ignore_eos")?,
            form: Form { schema: schema(fields.object("response_format")?)?, ..Form::default() },
            ..Ask::default()
        };
        let has_usage = fields.object("stream_options")?.or_default("include_usage")?;
        Ok(Self { ask, style: Style { is_stream: fields.or_default("stream")?, has_usage, ..Style::default() } })
    }
}

fn bias(fields: &mut Fields) -> Result<Vec<(u32, f32)>> {
    let bias: BTreeMap<u32, f32> = fields.or_default("logit_bias")?;
    if bias.values().any(|bias| bias.abs() > 100.0) {
        return Err(fields.error("logit_bias", "must have values from -100 to 100"));
    }
    Ok(bias.into_iter().collect())
}

fn schema(mut format: Fields) -> Result<Option<Value>> {
    let schema = match format.take::<String>("type")?.as_deref() {
        None | Some("text") => None,
        Some("json_object") => Some(json!({"type": "object"})),
        Some("json_schema") => Some(Value::Object(format.object("json_schema")?.require("schema")?)),
        Some(_) => return Err(format.error("type", "must be text, json_object or json_schema")),
    };
    format.refuse_rest().map(|()| schema)
}

fn choose_tools(fields: &mut Fields, tools: &[Tool], form: &mut Form) -> Result<()> {
    let name = |mut choice: Fields| choice.object("function")?.require::<String>("name");
    let (mode, names) = if fields.peek("tool_choice").is_object() {
        let mut choice = fields.object("tool_choice")?;
        if choice.peek("type") == "allowed_tools" {
            let mut allowed = choice.object("allowed_tools")?;
            (allowed.require("mode")?, Some(allowed.each("tools", name)?))
        } else {
            ("required".to_owned(), Some(vec![name(choice)?]))
        }
    } else {
        (fields.take("tool_choice")?.unwrap_or_else(|| "auto".to_owned()), None)
    };
    let is_chosen =
        |tool: &&Tool| mode != "none" && names.as_ref().is_none_or(|names| names.contains(&tool.function.name));
    form.tools = tools.iter().filter(is_chosen).cloned().collect();
    (form.must_call, form.calls_once) = (mode == "required", fields.take("parallel_tool_calls")? == Some(false));
    match &*mode {
        "required" if form.tools.is_empty() => {
            Err(fields.error("tool_choice", "asks for a tool that is not in 'tools'"))
        }
        "none" | "auto" | "required" => Ok(()),
        _ => Err(fields.error("tool_choice", "must be none, auto, required or a function")),
    }
}

/// Clients send back whatever a response's message had, so unknown fields pass here.
fn message(mut fields: Fields) -> Result<Message> {
    let role = fields.require("role")?;
    let content = match fields.peek("content") {
        Value::Array(_) => fields.each("content", part)?.join("\n"),
        _ if role == Role::Assistant => fields.or_default("content")?,
        _ => fields.require("content")?,
    };
    fields.refuse_unless("audio", ())?;
    fields.refuse_unless("function_call", ())?;
    Ok(Message {
        role,
        content,
        reasoning_content: fields.take("reasoning_content")?.or(fields.take("reasoning")?),
        tool_calls: fields.each("tool_calls", call)?,
        tool_call_id: fields.take("tool_call_id")?,
        name: fields.take("name")?,
    })
}

fn part(mut fields: Fields) -> Result<String> {
    match &*fields.require::<String>("type")? {
        kind @ ("text" | "refusal") => fields.require(kind),
        kind => Err(Error::unsupported(kind).about("messages")),
    }
}

fn call(mut fields: Fields) -> Result<Call> {
    let mut function = fields.object("function")?;
    let text = Some(function.or_default::<String>("arguments")?).filter(|text| !text.trim().is_empty());
    let arguments = serde_json::from_str(text.as_deref().unwrap_or("{}"));
    let arguments =
        arguments.map_err(|error| function.error("arguments", format_args!("is not a JSON object: {error}")))?;
    Ok(Call { id: fields.or_default("id")?, function: Function { name: function.require("name")?, arguments } })
}
