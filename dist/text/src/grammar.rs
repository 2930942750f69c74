//! Writes the grammar, in `llguidance`'s dialect of Lark, of a reply that must follow a schema or call a tool.
//!
//! The grammar spans the whole reply, so that a model may reason first, in its own way.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use crate::calls::{self, Pairs, Syntax};
use crate::conversation::{Declaration, Tool};
use crate::finder::Fragment;
use crate::preamble::Preamble;
use crate::prompter::Prompter;

/// What a reply may consist of.
#[derive(Clone, Debug, Default)]
pub struct Form {
    /// The JSON schema of its answer.
    pub schema: Option<Value>,
    /// The tools that it may call.
    pub tools: Vec<Tool>,
    pub must_call: bool,
    pub calls_once: bool,
}

const ANY_TEXT: &str = "/(?s:.*)/";

impl Prompter {
    /// The grammar of the reply to `prompt`, if its form calls for one. A raw prompt's has nothing but the answer.
    pub fn grammar(&self, form: &Form, prompt: &[u32], is_raw: bool) -> Result<Option<String>> {
        let is_strict = form.tools.iter().any(|tool| tool.function.strict == Some(true));
        if form.schema.is_none() && !form.must_call && !is_strict {
            return Ok(None);
        }
        let mut lark = Lark { prompter: self, rules: Vec::new() };
        let (reasoning, header) = if is_raw { Default::default() } else { lark.preamble(prompt) };
        let space = if self.tokenizer.space_prefix { "\" \"?" } else { "" };
        let mut choices = Vec::new();
        let answer = match &form.schema {
            Some(schema) => lark.json(schema.clone(), true),
            None if self.syntax.is_some_and(|syntax| syntax.opens[0] == "{") => r"/(?s:[^{\s].*)/".into(),
            None => ANY_TEXT.into(),
        };
        choices.extend((!form.must_call).then(|| format!("{header} {space} {answer}")));
        if !form.tools.is_empty() {
            choices.push(lark.calls(form, self.syntax.context("the model cannot call tools")?)?);
        }
        Ok(Some(format!("start: {reasoning} ({})\n{}\n", choices.join(" | "), lark.rules.join("\n"))))
    }
}

/// A grammar under construction. Each method returns an expression.
struct Lark<'a> {
    prompter: &'a Prompter,
    rules: Vec<String>,
}

impl Lark<'_> {
    /// What may come before an answer or a call, and what must come before an answer.
    fn preamble(&mut self, prompt: &[u32]) -> (String, String) {
        const GAP: &str = r"/\n{1,2}/?";
        let tokenizer = &self.prompter.tokenizer;
        if let Some(opened) = Preamble::opened_by(prompt, tokenizer) {
            return (format!("{} {GAP}", self.until(opened.close)), String::new());
        }
        match self.prompter.reasoning.filter(|reasoning| !reasoning.is_closed_by(prompt, tokenizer)) {
            None => Default::default(),
            Some(Preamble { open: "<|channel|>analysis", .. }) => {
                let (open, rest) =
                    (self.markup("<|channel|>analysis<|message|>"), self.until("<|end|><|start|>assistant"));
                (format!("({open} {rest})?"), self.markup("<|channel|>final<|message|>"))
            }
            Some(Preamble { open, close, .. }) => {
                (format!("({} {} {GAP})?", self.markup(open), self.until(close)), String::new())
            }
        }
    }

    fn calls(&mut self, form: &Form, syntax: &Syntax) -> Result<String> {
        let each: Result<Vec<_>> = form.tools.iter().map(|tool| self.call(&tool.function, syntax)).collect();
        let (name, end) = (self.markup(syntax.name[0]), self.markup(&[syntax.end, syntax.close].concat()));
        let call = self.rule(format!("{name} ({}) {end}", each?.join(" | ")));
        let open = self.markup(syntax.opens[0]);
        let may_talk = syntax.mingles() && !form.must_call && form.schema.is_none();
        let first = if may_talk { self.until(syntax.opens[0]) } else { open.clone() };
        let more = format!("({} {open} {call})*", self.markup(syntax.between_calls));
        Ok(format!("{first} {call} {}", if syntax.mingles() && !form.calls_once { &more } else { "" }))
    }

    /// A function's name and its arguments.
    fn call(&mut self, function: &Declaration, syntax: &Syntax) -> Result<String> {
        let arguments = match syntax.pairs {
            Some(pairs) => self.pairs(function, pairs)?,
            None => {
                let mut schema = function.parameters.clone();
                schema.entry("type").or_insert("object".into());
                if indirection(function).is_none() {
                    schema.entry("additionalProperties").or_insert(false.into());
                }
                self.json(schema.into(), function.strict == Some(true))
            }
        };
        Ok(format!("{} {} {arguments}", quoted(&function.name), self.markup(syntax.name[1])))
    }

    fn pairs(&mut self, function: &Declaration, syntax: Pairs) -> Result<String> {
        if let Some(key) = indirection(function) {
            bail!("for this model, the parameters of {} cannot be given by {key}", function.name);
        }
        let mut properties: Vec<_> = function.properties().collect();
        if syntax.is_sorted {
            properties.sort_by_key(|(key, _)| key.to_lowercase());
        }
        let required = function.parameters.get("required").and_then(Value::as_array);
        let [before, after, between] = [syntax.key[0], syntax.key[1], syntax.between].map(|text| self.markup(text));
        // The pairs from one on: where none has come before them, and where one has.
        let (mut first, mut later) = (String::new(), String::new());
        for (key, schema) in properties.into_iter().rev() {
            let value = self.value(schema, function, syntax);
            let pair = self.rule(format!("{before} {} {after} {value}", quoted(key)));
            let is_required = required.is_some_and(|required| required.iter().any(|name| name == key));
            first =
                self.rule(format!("{pair} {later} {}", if is_required { String::new() } else { format!("| {first}") }));
            later = self.rule(format!("({between} {pair}){} {later}", if is_required { "" } else { "?" }));
        }
        Ok(first)
    }

    fn value(&mut self, schema: &Value, function: &Declaration, syntax: Pairs) -> String {
        if !calls::is_plain_text(schema) {
            let mut schema = schema.as_object().cloned().unwrap_or_default();
            let definitions = function.parameters.iter().filter(|(key, _)| ["$defs", "definitions"].contains(&&***key));
            schema.extend(definitions.map(|(key, value)| (key.clone(), value.clone())));
            return format!("{} {}", self.json(schema.into(), function.strict == Some(true)), self.markup(syntax.end));
        }
        let (quote, end) = (self.markup(syntax.quote), [syntax.quote, syntax.end].concat());
        let Some(texts) = schema["enum"].as_array() else {
            // A reader ends the text at the marker, whatever white space is around it.
            return format!("{quote} {} {}", self.until(end.trim()), self.markup(&end[end.trim_end().len()..]));
        };
        let texts: Vec<_> = texts.iter().filter_map(Value::as_str).map(quoted).collect();
        format!("{quote} ({}) {}", texts.join(" | "), self.markup(&end))
    }

    /// JSON with no white space to get lost in. Unless `is_strict`, keywords that cannot be enforced are passed over.
    fn json(&mut self, mut schema: Value, is_strict: bool) -> String {
        schema["x-guidance"] = json!({
            "whitespace_flexible": false,
            "item_separator": ", ",
            "key_separator": ": ",
            "lenient": !is_strict,
        });
        self.rule(format!("%json {schema}"))
    }

    /// Any text, and then a marker.
    fn until(&mut self, marker: &str) -> String {
        let pieces = self.pieces(marker);
        if pieces[0].starts_with('<') {
            return format!("{ANY_TEXT} {}", pieces.join(" "));
        }
        let name = format!("r{}", self.rules.len());
        self.rules.push(format!("{name}[suffix={}]: {ANY_TEXT}", pieces[0]));
        format!("{name} {}", pieces[1..].join(" "))
    }

    fn markup(&self, text: &str) -> String {
        self.pieces(text).join(" ")
    }

    /// The vocabulary's markup by number, and the text between in quotes.
    fn pieces(&self, text: &str) -> Vec<String> {
        let mut pieces = Vec::new();
        self.prompter.markup.split(text, &[], |fragment| match fragment {
            Fragment::Token(token) => pieces.push(format!("<[{token}]>")),
            Fragment::Text(text) => pieces.push(quoted(text)),
        });
        pieces
    }

    fn rule(&mut self, body: String) -> String {
        let name = format!("r{}", self.rules.len());
        self.rules.push(format!("{name}: {body}"));
        name
    }
}

/// The keyword by which a function's parameters are other than its listed properties.
fn indirection(function: &Declaration) -> Option<&'static str> {
    ["$ref", "allOf", "anyOf", "oneOf"].into_iter().find(|&key| function.parameters.contains_key(key))
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}
