//! What a chat template is given, in the shapes that templates expect.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Conversation {
    pub messages: Vec<Message>,
    #[serde(default)]
    pub tools: Vec<Tool>,
    /// The template's own settings, such as `enable_thinking`.
    #[serde(default)]
    pub variables: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Call>,
    /// The call that a tool's message answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    /// Of the tool, or of the speaker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename = "function")]
pub struct Call {
    #[serde(default)]
    pub id: String,
    pub function: Function,
}

/// A function's name, and what to call it with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Function {
    pub name: String,
    #[serde(default)]
    pub arguments: Map<String, Value>,
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename = "function")]
pub struct Tool {
    pub function: Declaration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Declaration {
    pub name: String,
    /// Some templates fail without one.
    #[serde(default)]
    pub description: String,
    /// A JSON schema.
    #[serde(default)]
    pub parameters: Map<String, Value>,
    /// Whether arguments are always held to the schema.
    #[serde(skip_serializing)]
    pub strict: Option<bool>,
}

impl From<Vec<Message>> for Conversation {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }
}

impl Conversation {
    /// The variables of a rendering that ends with the opening of the assistant's next turn.
    pub(crate) fn context<'a>(&'a self) -> Value {
        let mut unanswered: &[Call] = &[];
        let message = |message: &'a Message| {
            let mut value = serde_json::json!(message);
            // Gemma needs to know whose result it is. Without a name or an id, results come in the order of the calls.
            if message.role != Role::Tool {
                unanswered = &message.tool_calls;
            } else if let Some(call) = unanswered.split_off_first().filter(|_| message.name.is_none()) {
                value["name"] = call.function.name.as_str().into();
            }
            // gpt-oss has its own name for reasoning, and refuses it beside both text and a call.
            if let Some(reasoning) = message.reasoning_content.as_deref().filter(|_| message.content.is_empty()) {
                value["thinking"] = reasoning.into();
            }
            value
        };
        let mut context = Value::Object(self.variables.clone());
        context["messages"] = self.messages.iter().map(message).collect();
        context["add_generation_prompt"] = true.into();
        if !self.tools.is_empty() {
            context["tools"] = serde_json::json!(self.tools);
        }
        context
    }
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        let (reasoning_content, tool_calls, tool_call_id, name) = Default::default();
        Self { role, content: content.into(), reasoning_content, tool_calls, tool_call_id, name }
    }
}

impl Declaration {
    /// The name and the schema of each parameter.
    pub(crate) fn properties(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.parameters.get("properties").and_then(Value::as_object).into_iter().flatten()
    }
}
