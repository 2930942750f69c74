//! Renders a Jinja chat template in the environment that Hugging Face's `transformers` gives it.

use std::fmt::Write;
use std::io;

use anyhow::{Result, anyhow};
use minijinja::filters::length;
use minijinja::value::{Kwargs, Value};
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::Serializer;
use serde_json::ser::{Formatter, PrettyFormatter};

/// The most instructions that one rendering may take, so that a broken template cannot hang.
const FUEL: u64 = 50_000_000;
const NAME: &str = "template";

pub struct Template(Environment<'static>);

impl Template {
    /// `bos` and `eos` are the spellings of the tokens that begin and end a sequence.
    pub fn new(source: &str, bos: &str, eos: &str) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_global("bos_token", bos);
        environment.add_global("eos_token", eos);
        environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
        environment.add_function("strftime_now", strftime_now);
        environment.add_filter("tojson", to_json);
        // Where minijinja departs from Jinja2.
        environment.add_filter("length", |value: &Value| if value.is_undefined() { Ok(0) } else { length(value) });
        environment.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());

        // Jinja2 reads any line ending as "\n". `generation` blocks only mark text for training.
        let source = source.replace("\r\n", "\n");
        let source = ["{% ", "{%- "].iter().fold(source, |source, open| {
            let source = source.replace(&format!("{open}generation "), &format!("{open}if true "));
            source.replace(&format!("{open}endgeneration "), &format!("{open}endif "))
        });
        environment.add_template_owned(NAME, source).map_err(explain)?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: &serde_json::Value) -> Result<String> {
        self.0.get_template(NAME)?.render(variables).map_err(explain)
    }
}

/// As Python's `json.dumps`, which is what models were trained on.
fn to_json(value: Value, options: Kwargs) -> Result<String, Error> {
    let mut json = Vec::new();
    let written = match options.get::<Option<u8>>("indent")?.map(|width| vec![b' '; width.into()]) {
        Some(indent) => {
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(&indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    };
    written.map_err(invalid)?;
    String::from_utf8(json).map_err(invalid)
}

/// JSON on one line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, to: &mut W, is_first: bool) -> io::Result<()> {
        to.write_all(if is_first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, to: &mut W, is_first: bool) -> io::Result<()> {
        self.begin_array_value(to, is_first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, to: &mut W) -> io::Result<()> {
        to.write_all(b": ")
    }
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format)).map_err(|_| invalid(format!("bad format {format:?}")))?;
    Ok(text)
}

fn invalid(detail: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail.to_string())
}

fn explain(error: Error) -> anyhow::Error {
    let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    anyhow!("the model's chat template fails at its line {}: {cause}", error.line().unwrap_or(1))
}
