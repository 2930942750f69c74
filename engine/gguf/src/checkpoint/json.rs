//! Reads a checkpoint's small files, within limits that bound the memory that parsing them takes.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use super::TOKENIZER;
use crate::{Part, header};

// The largest published tokenizers have 33 MB and half a million pairs; other files reach 1 MB.
pub const MAX_SETTINGS_BYTES: u64 = 64 << 20;
const MAX_BYTES_BUT_TOKENIZER: u64 = 4 << 20;
const MAX_CONTAINERS: usize = 1 << 20;

pub fn required<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<T> {
    optional(folder, name)?.with_context(|| format!("a safetensors checkpoint needs {name}, and there is none"))
}

pub fn optional<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<T>> {
    text(folder, name)?.map(|text| parse(&text).with_context(|| format!("in {name}"))).transpose()
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    if !text.trim_start().starts_with('{') {
        return Err(header::impostor(text.as_bytes(), "a JSON object"));
    }
    let containers = text.bytes().filter(|byte| b"[{".contains(byte)).count();
    ensure!(containers <= MAX_CONTAINERS, "it passes the limit of {MAX_CONTAINERS} lists and objects");
    Ok(serde_json::from_str(text)?)
}

/// A file's text without its byte-order mark, if there is such a file.
pub fn text(folder: &Path, name: &str) -> Result<Option<String>> {
    let (path, limit) =
        (folder.join(name), if name == TOKENIZER { MAX_SETTINGS_BYTES } else { MAX_BYTES_BUT_TOKENIZER });
    let read = || {
        let (part, mut text) = (Part::open(&path)?, String::new());
        ensure!(part.metadata.len() <= limit, "it passes the limit of {} MiB", limit >> 20);
        (&part.file).read_to_string(&mut text)?;
        if text.starts_with('\u{feff}') {
            text.remove(0);
        }
        Ok(text)
    };
    // A link whose file has gone is an error, and not a setting that was left out.
    path.symlink_metadata().is_ok().then(read).transpose().with_context(|| format!("in {name}"))
}
