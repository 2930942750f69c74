//! Takes the fields of a request one by one, so that every error, and every field that is left over, has a name.

use std::fmt::Display;
use std::ops::RangeInclusive;

use kiln_sampling::Sampling;
use kiln_text::Tool;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result};

const MAX_STOPS: usize = 64;

/// A JSON object, in which `null` is as good as absent.
#[derive(Default)]
pub struct Fields {
    /// Where it is in the request, such as `messages[2].`.
    path: String,
    rest: Map<String, Value>,
}

impl Fields {
    pub fn new(rest: Map<String, Value>) -> Self {
        Self { path: String::new(), rest }
    }

    pub fn error(&self, name: &str, why: impl Display) -> Error {
        Error::in_field(&format!("{}{name}", self.path), why)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.rest.swap_remove(name).unwrap_or_default();
        // Some clients write every number as a float.
        let whole = value.as_f64().filter(|number| value.is_f64() && number.fract() == 0.0 && number.abs() < 9e15);
        serde_json::from_value(whole.map_or(value, |number| Value::from(number as i64)))
            .map_err(|error| self.error(name, format!("is wrong: {:.200}", error.to_string())))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.error(name, "is required").coded("missing_required_parameter"))
    }

    pub fn or_default<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T> {
        self.take(name).map(Option::unwrap_or_default)
    }

    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.take(name)? {
            Some(number) if !range.contains(&number) => {
                Err(self.error(name, format_args!("must be from {} to {}", range.start(), range.end())))
            }
            number => Ok(number),
        }
    }

    /// An absent object is empty.
    pub fn object(&mut self, name: &str) -> Result<Self> {
        Ok(Self { rest: self.or_default(name)?, path: format!("{}{name}.", self.path) })
    }

    /// Reads each object of a list. An absent list is empty.
    pub fn each<T>(&mut self, name: &str, mut read: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        let objects = self.or_default::<Vec<_>>(name)?.into_iter().enumerate();
        objects.map(|(index, rest)| read(Self { rest, path: format!("{}{name}[{index}].", self.path) })).collect()
    }

    /// A field that may be of several types, left in place.
    pub fn peek(&self, name: &str) -> &Value {
        self.rest.get(name).unwrap_or(&Value::Null)
    }

    /// Drops fields that change no result, named with spaces between them.
    pub fn ignore(&mut self, names: &str) {
        names.split_whitespace().for_each(|name| _ = self.rest.swap_remove(name));
    }

    /// Refuses a field, unless it has a value at which it changes nothing.
    pub fn refuse_unless(&mut self, name: &str, neutral: impl Into<Value>) -> Result<()> {
        let (value, neutral) = (self.or_default::<Value>(name)?, neutral.into());
        let is_neutral = value.is_null() || value == neutral || value.as_f64().is_some_and(|number| neutral == number);
        if is_neutral { Ok(()) } else { Err(Error::unsupported(&format!("{}{name}", self.path))) }
    }

    /// Refuses any field that has not been taken.
    pub fn refuse_rest(self) -> Result<()> {
        let left = self.rest.iter().find(|(_, value)| !value.is_null());
        left.map_or(Ok(()), |(name, _)| Err(Error::unsupported(&format!("{}{name}", self.path))))
    }
}

/// The fields that both APIs spell alike.
impl Fields {
    pub fn sampling(&mut self, default: Sampling, max_temperature: f32, max_penalty: f32) -> Result<Sampling> {
        let penalties = -max_penalty..=max_penalty;
        let seed = self.take::<i128>("seed")?.filter(|&seed| seed != -1);
        Ok(Sampling {
            temperature: self.within("temperature", 0.0..=max_temperature)?.unwrap_or(default.temperature),
            top_k: self.take::<i64>("top_k")?.map_or(default.top_k, |count| count.max(0) as usize),
            top_p: self.within("top_p", 0.0..=1.0)?.unwrap_or(default.top_p),
            min_p: self.within("min_p", 0.0..=1.0)?.unwrap_or(default.min_p),
            repeat_penalty: self.within("repeat_penalty", 0.01..=100.0)?.unwrap_or(default.repeat_penalty),
            presence_penalty: self.within("presence_penalty", penalties.clone())?.unwrap_or_default(),
            frequency_penalty: self.within("frequency_penalty", penalties)?.unwrap_or_default(),
            // A negative window is all of the text.
            penalty_window: self.take::<i64>("repeat_last_n")?.map_or(default.penalty_window, |count| count as usize),
            seed: seed.map_or_else(|| fastrand::u64(..), |seed| seed as u64),
        })
    }

    pub fn stops(&mut self) -> Result<Vec<String>> {
        let mut stops =
            if self.peek("stop").is_string() { vec![self.require("stop")?] } else { self.or_default("stop")? };
        stops.retain(|stop: &String| !stop.is_empty());
        if stops.len() > MAX_STOPS {
            return Err(self.error("stop", format_args!("may have at most {MAX_STOPS} texts")));
        }
        Ok(stops)
    }

    /// How many of the best tokens to give with each one's log-probability, if that is wanted.
    pub fn odds(&mut self) -> Result<Option<usize>> {
        match (self.or_default("logprobs")?, self.within("top_logprobs", 0..=20)?.unwrap_or(0)) {
            (false, 1..) => Err(self.error("top_logprobs", "needs 'logprobs' to be true")),
            (wanted, count) => Ok(wanted.then_some(count)),
        }
    }

    pub fn tools(&mut self) -> Result<Vec<Tool>> {
        self.each("tools", |mut tool| {
            tool.refuse_unless("type", "function")?;
            let mut function = tool.object("function")?;
            let name: String = function.require("name")?;
            if name.is_empty() || name.contains(|c: char| !c.is_alphanumeric() && !"_-.:/".contains(c)) {
                return Err(function.error("name", "may have only letters, digits and _-.:/"));
            }
            let (description, parameters) = (function.or_default("description")?, function.or_default("parameters")?);
            Ok(Tool {
                function: kiln_text::Declaration { name, description, parameters, strict: function.take("strict")? },
            })
        })
    }
}
