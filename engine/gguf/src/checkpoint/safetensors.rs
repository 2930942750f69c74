//! The safetensors format: the length of a JSON header, the header, and the tensors that it lists.

use std::fmt;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::{Format, Part, Tensor, header};

/// That of a model with 126 layers has 0.2 MB.
const MAX_HEADER_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    /// Outermost first.
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

/// The file's tensors, each of which is known to be there and to overlap no other.
pub fn tensors(part: &Part) -> Result<Vec<Tensor>> {
    let (file_bytes, mut start) = (part.metadata.len(), Vec::new());
    (&part.file).take(32).read_to_end(&mut start)?;
    let Some((&length, [b'{', ..])) = start.split_first_chunk() else {
        return Err(header::impostor(&start, "a safetensors file"));
    };
    let length = u64::from_le_bytes(length);
    ensure!(length <= MAX_HEADER_BYTES, "the header passes the limit of {} MiB", MAX_HEADER_BYTES >> 20);
    let data_start = 8 + length;
    ensure!(data_start <= file_bytes, "the file is cut short or damaged in its header; download it again");
    let mut text = vec![0; length as usize];
    part.read(8, &mut text)?;
    let text = str::from_utf8(&text).context("the header is damaged")?;
    let entries = serde_json::Deserializer::from_str(text).deserialize_map(Listing);
    let mut entries = entries.context("the header is damaged")?;

    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    let (mut tensors, mut end) = (Vec::new(), data_start);
    for (name, mut entry) in entries {
        let [first, last] = entry.data_offsets.map(|offset| offset.saturating_add(data_start));
        ensure!(first >= end, "the file is damaged: tensor {name:.80?} overlaps another");
        ensure!(
            last <= file_bytes,
            "the file is cut short: it has {file_bytes} of {last} bytes or more; download it again"
        );
        let format = match entry.dtype.as_str() {
            "F32" => Format::F32,
            "F16" => Format::F16,
            "BF16" => Format::BF16,
            other => {
                bail!("tensor {name:.80?} has the type {other:.20?}; Kiln reads F32, F16 and BF16 from safetensors")
            }
        };
        ensure!(entry.shape.len() <= 4, "tensor {name:.80?} has {} dimensions, and the limit is 4", entry.shape.len());
        entry.shape.reverse();
        let shape = header::shape(&name, &entry.shape)?;
        let tensor = Tensor { name, format, shape, part: None, offset: first, runs: None };
        end = first.saturating_add(tensor.bytes() as u64);
        ensure!(end == last, "the file is damaged: the size of tensor {:.80?} does not fit its shape", tensor.name);
        tensors.push(tensor);
    }
    Ok(tensors)
}

/// Reads the header, whose every key but one names a tensor.
struct Listing;

impl<'de> Visitor<'de> for Listing {
    type Value = Vec<(String, Entry)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(name) = map.next_key::<String>()? {
            match name.as_str() {
                "__metadata__" => _ = map.next_value::<IgnoredAny>()?,
                _ => entries.push((name, map.next_value()?)),
            }
        }
        Ok(entries)
    }
}
