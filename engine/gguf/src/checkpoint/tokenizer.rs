//! A checkpoint's tokenizer, special tokens and chat template as GGUF metadata.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::config::Config;
use super::pipeline::{self, Stage};
use super::tokens::{Merges, Tokens};
use super::{CONFIG, GENERATION_CONFIG, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, json};
use crate::header::Header;
use crate::{Strings, Value};

const MAX_TOKENS: u32 = 1 << 20;

/// GGUF's codes for the kinds of tokens.
#[derive(Clone, Copy)]
enum Kind {
    Normal = 1,
    Control = 3,
    Added = 4,
    Unused = 5,
    Byte = 6,
}

#[derive(Deserialize)]
struct Tokenizer {
    #[serde(default)]
    added_tokens: Vec<Added>,
    normalizer: Option<Stage>,
    pre_tokenizer: Option<Stage>,
    post_processor: Option<Stage>,
    model: Model,
}

#[derive(Deserialize)]
struct Model {
    vocab: Tokens,
    merges: Merges,
    /// Marks a tokenizer that was converted from SentencePiece.
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
struct Added {
    #[serde(default)]
    id: u32,
    content: String,
    #[serde(default)]
    special: bool,
}

/// `tokenizer_config.json`.
#[derive(Default, Deserialize)]
struct Settings {
    bos_token: Option<Spelling>,
    eos_token: Option<Spelling>,
    add_bos_token: Option<bool>,
    add_prefix_space: Option<bool>,
    chat_template: Option<Templates>,
    #[serde(default)]
    added_tokens_decoder: HashMap<u32, Added>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token is neither text nor an object with content")]
enum Spelling {
    Plain(String),
    Described { content: String },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "chat_template is neither text nor a list of named templates")]
enum Templates {
    One(String),
    Named(Vec<Named>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

/// What `config.json` and `generation_config.json` say of special tokens.
#[derive(Default, Deserialize)]
struct Roles {
    bos_token_id: Option<i64>,
    eos_token_id: Option<Ids>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id is neither a number nor a list of them")]
enum Ids {
    One(i64),
    Several(Vec<i64>),
}

pub fn describe(folder: &Path, config: &Config, header: &mut Header) -> Result<()> {
    let tokenizer: Tokenizer = json::required(folder, TOKENIZER)?;
    let settings: Settings = json::optional(folder, TOKENIZER_CONFIG)?.unwrap_or_default();
    let roles: Roles = json::required(folder, CONFIG)?;
    let generation: Roles = json::optional(folder, GENERATION_CONFIG)?.unwrap_or_default();
    let mut set = |key: &str, value: Value| header.set(&format!("tokenizer.ggml.{key}"), value);

    let in_tokenizer = || format!("in {TOKENIZER}");
    let (tokens, kinds) = tokenizer.vocabulary(&settings, config.vocab_size).with_context(in_tokenizer)?;
    let leading = pipeline::leading_token(&pipeline::flatten(tokenizer.post_processor.as_ref()));
    let id = |spelling: &str| Some(tokens.iter().position(|token| token == spelling.as_bytes())? as i64);
    let [bos, eos] = [&settings.bos_token, &settings.eos_token].map(|token| token.as_ref().map(Spelling::text));
    let [own_stops, more_stops] = [roles.eos_token_id, generation.eos_token_id].map(Ids::list);
    let bos = leading.or(bos).and_then(id).or(roles.bos_token_id);
    for (key, token) in [("bos_token_id", bos), ("eos_token_id", eos.and_then(id).or(own_stops.first().copied()))] {
        token.into_iter().filter(|&token| token >= 0).for_each(|token| set(key, Value::Integer(token)));
    }
    set("eos_token_ids", Value::Integers([own_stops, more_stops].concat()));
    let adds_bos = if leading.is_some() { Some(true) } else { settings.add_bos_token };
    set("add_bos_token", Value::Bool(adds_bos.unwrap_or(tokenizer.model.byte_fallback)));
    set("add_space_prefix", Value::Bool(settings.add_prefix_space.unwrap_or(true)));
    tokenizer.describe_model(&tokens, &mut set).with_context(in_tokenizer)?;
    set("tokens", Value::Strings(tokens));
    set("token_type", Value::Integers(kinds));

    let template = match settings.chat_template {
        Some(Templates::One(template)) => Some(template),
        Some(Templates::Named(all)) => all.into_iter().find(|one| one.name == "default").map(|one| one.template),
        None => json::text(folder, TEMPLATE)?.map(|template| template.replace("\r\n", "\n")),
    };
    template.into_iter().for_each(|template| header.set("tokenizer.chat_template", Value::Text(template)));
    Ok(())
}

impl Tokenizer {
    /// The spelling and the kind of each of the model's `size` tokens.
    fn vocabulary(&self, settings: &Settings, size: u32) -> Result<(Strings, Vec<i64>)> {
        ensure!(size <= MAX_TOKENS, "{CONFIG} claims {size} tokens, and the limit is {MAX_TOKENS}");
        let mut tokens = vec![(&b""[..], Kind::Unused); size as usize];
        for (spelling, &id) in self.model.vocab.spellings.iter().zip(&self.model.vocab.ids) {
            ensure!(id < size, "it has the token {id}, but the model has only {size}");
            let is_byte = self.model.byte_fallback && matches!(spelling, [b'<', b'0', b'x', _, _, b'>']);
            tokens[id as usize] = (spelling, if is_byte { Kind::Byte } else { Kind::Normal });
        }
        let added = self.added_tokens.iter().map(|token| (&token.id, token)).chain(&settings.added_tokens_decoder);
        // A padding token is often added without a row in the embedding.
        for (&id, token) in added.filter(|&(&id, _)| id < size) {
            tokens[id as usize] = (token.content.as_bytes(), token.kind());
        }
        Ok((tokens.iter().map(|token| token.0).collect(), tokens.iter().map(|token| token.1 as i64).collect()))
    }

    fn describe_model(self, tokens: &Strings, mut set: impl FnMut(&str, Value)) -> Result<()> {
        let Model { merges: Merges(merges), byte_fallback: is_sentencepiece, ignore_merges, .. } = self.model;
        let cutting = pipeline::flatten(self.pre_tokenizer.as_ref());
        pipeline::ensure_plain(&pipeline::flatten(self.normalizer.as_ref()), is_sentencepiece)?;
        if is_sentencepiece {
            pipeline::ensure_plain(&cutting, is_sentencepiece)?;
            set("model", Value::Text("llama".into()));
            set("scores", Value::Floats(scores(tokens, &merges)));
        } else {
            set("model", Value::Text("gpt2".into()));
            set("pre", Value::Text(pipeline::pre_tokenizer(&cutting, ignore_merges)?.into()));
            set("merges", Value::Strings(merges));
        }
        Ok(())
    }
}

/// SentencePiece's scores, from the order of the merges that were made of them. Llama's and Mistral's lists end with
/// runs of spaces, which all had the lowest score.
fn scores(tokens: &Strings, merges: &Strings) -> Vec<f32> {
    let merged = |rank: usize| Vec::from_iter(merges[rank].iter().copied().filter(|&byte| byte != b' '));
    let is_spaces = |&rank: &usize| merged(rank).chunks(3).all(|character| character == "▁".as_bytes());
    let ids: HashMap<_, _> = tokens.iter().zip(0..).collect();
    let mut scores = vec![f32::MIN; tokens.len()];
    for rank in (0..merges.len()).rev().skip_while(is_spaces) {
        if let Some(&id) = ids.get(merged(rank).as_slice()) {
            scores[id] = -(rank as f32);
        }
    }
    scores
}

impl Added {
    /// Publishers often forget to mark a control token as special.
    fn kind(&self) -> Kind {
        let shapes = [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">"), ("<pad>", ""), ("<mask>", "")];
        let has_shape = |(start, end): (&str, &str)| self.content.starts_with(start) && self.content.ends_with(end);
        if self.special || shapes.into_iter().any(has_shape) { Kind::Control } else { Kind::Added }
    }
}

impl Spelling {
    fn text(&self) -> &str {
        let (Self::Plain(text) | Self::Described { content: text }) = self;
        text
    }
}

impl Ids {
    fn list(ids: Option<Self>) -> Vec<i64> {
        match ids {
            Some(Self::One(id)) => vec![id],
            Some(Self::Several(ids)) => ids,
            None => Vec::new(),
        }
    }
}
