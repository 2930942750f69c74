//! Reads Ollama's requests. As Ollama does, it passes over a field that it does not know, but never over an option.

use kiln_loader::Job;
use kiln_sampling::Sampling;
use kiln_text::{Call, Conversation, Form, Function, Message, Role};
use serde_json::{Value, json};

use crate::ask::{Ask, Chat, Prompt, Thinking};
use crate::duration::parse_duration;
use crate::error::Result;
use crate::fields::Fields;

const SAMPLING: Sampling = Sampling { top_p: 0.9, min_p: 0.0, ..Sampling::DEFAULT };

/// Options that say how Ollama is to load a model, or that tune something which is off.
const IGNORED_OPTIONS: &str = "draft_num_predict f16_kv logits_all low_vram main_gpu mirostat_eta mirostat_tau num_batch \
    num_gpu num_keep num_thread numa use_mlock use_mmap";

pub struct Request {
    /// With no prompt, it only loads or unloads the model.
    pub ask: Ask,
    pub kind: Kind,
    pub is_stream: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Chat,
    Generate,
    Raw,
}

impl Request {
    pub fn chat(mut fields: Fields) -> Result<Self> {
        let mut request = Self::common(&mut fields, Kind::Chat)?;
        let (mut messages, tools) = (fields.each("messages", message)?, fields.tools()?);
        if messages.is_empty() {
            return Ok(request);
        }
        // A last message of the assistant's is to be continued.
        let begun = messages.pop_if(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
        let beginning = begun.map(|message| message.content).unwrap_or_default();
        let thinking = if beginning.is_empty() { thinking(&mut fields)? } else { Thinking::Off };
        let may_forget = fields.take("truncate")?.unwrap_or(true);
        request.ask.form.tools = tools.clone();
        let conversation = Conversation { tools, ..messages.into() };
        request.ask.prompts = vec![Prompt::Chat(Chat { conversation, beginning, thinking, may_forget, past: vec![] })];
        Ok(request)
    }

    pub fn generate(mut fields: Fields) -> Result<Self> {
        let kind = if fields.or_default("raw")? { Kind::Raw } else { Kind::Generate };
        let mut request = Self::common(&mut fields, kind)?;
        fields.refuse_unless("suffix", "")?;
        fields.refuse_unless("template", "")?;
        fields.refuse_unless("images", json!([]))?;
        let [prompt, system] = [fields.or_default::<String>("prompt")?, fields.or_default("system")?];
        let past: Vec<u32> = fields.or_default("context")?;
        if kind == Kind::Raw && !(system.is_empty() && past.is_empty()) {
            return Err(fields.error("raw", "does not go with 'system' or 'context'"));
        }
        request.ask.prompts = match kind {
            _ if prompt.is_empty() => Vec::new(),
            Kind::Raw => vec![Prompt::Text(prompt)],
            _ => {
                let mut messages = vec![Message::new(Role::System, system), Message::new(Role::User, prompt)];
                messages.retain(|message| !message.content.is_empty());
                let (conversation, thinking) = (messages.into(), thinking(&mut fields)?);
                vec![Prompt::Chat(Chat { conversation, thinking, past, ..Chat::default() })]
            }
        };
        Ok(request)
    }

    fn common(fields: &mut Fields, kind: Kind) -> Result<Self> {
        let mut options = fields.object("options")?;
        let keep_alive =
            fields.take::<Value>("keep_alive")?.map(|time| parse_duration(time.to_string().trim_matches('"')));
        let ask = Ask {
            model: fields.require("model")?,
            job: Job { sampling: options.sampling(SAMPLING, 100.0, 100.0)?, odds: fields.odds()?, ..Job::default() },
            limit: positive(&mut options, "num_predict")?,
            window: positive(&mut options, "num_ctx")?,
            stops: options.stops()?,
            form: Form { schema: schema(fields)?, ..Form::default() },
            keep_alive: keep_alive.transpose().map_err(|why| fields.error("keep_alive", why))?,
            ..Ask::default()
        };
        options.ignore(IGNORED_OPTIONS);
        for (name, neutral) in [("mirostat", 0), ("tfs_z", 1), ("typical_p", 1)] {
            options.refuse_unless(name, neutral)?;
        }
        for (name, neutral) in [("penalize_newline", true), ("vocab_only", false), ("embedding_only", false)] {
            options.refuse_unless(name, neutral)?;
        }
        options.refuse_rest()?;
        Ok(Self { ask, kind, is_stream: fields.take("stream")?.unwrap_or(true) })
    }
}

/// Any other number sets no limit.
fn positive(options: &mut Fields, name: &str) -> Result<Option<usize>> {
    Ok(options.take::<i64>(name)?.filter(|&count| count > 0).map(|count| count as usize))
}

fn schema(fields: &mut Fields) -> Result<Option<Value>> {
    match fields.take::<Value>("format")?.filter(|format| format != "") {
        Some(format) if format == "json" => Ok(Some(json!({"type": "object"}))),
        Some(format) if !format.is_object() => Err(fields.error("format", "must be \"json\" or a JSON schema")),
        schema => Ok(schema),
    }
}

fn thinking(fields: &mut Fields) -> Result<Thinking> {
    Ok(match fields.or_default("think")? {
        Value::Null => Thinking::IfAble,
        Value::Bool(false) => Thinking::Off,
        Value::Bool(true) => Thinking::On("think", None),
        Value::String(effort) if ["low", "medium", "high", "max"].contains(&&*effort) => {
            Thinking::On("think", Some(effort.replace("max", "high")))
        }
        _ => return Err(fields.error("think", "must be true, false, low, medium, high or max")),
    })
}

fn message(mut fields: Fields) -> Result<Message> {
    fields.refuse_unless("images", json!([]))?;
    let call = |mut call: Fields| {
        let mut function = call.object("function")?;
        let function = Function { name: function.require("name")?, arguments: function.or_default("arguments")? };
        Ok(Call { id: call.or_default("id")?, function })
    };
    Ok(Message {
        role: fields.require("role")?,
        content: fields.or_default("content")?,
        reasoning_content: fields.take("thinking")?,
        tool_calls: fields.each("tool_calls", call)?,
        tool_call_id: fields.take("tool_call_id")?,
        name: fields.take("tool_name")?,
    })
}
