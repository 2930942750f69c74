//! Parses a GGUF header. Nothing in it is trusted: each count is checked before memory is spent on it.

use std::collections::HashMap;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};

use crate::{Format, Strings, Tensor, Value};

pub const MAGIC: [u8; 4] = *b"GGUF";
pub const DEFAULT_ALIGNMENT: u64 = 32;

// Each is far above real use: the largest vocabularies make headers of about 16 MB.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 16;
const MAX_LIST: u64 = 1 << 22;
const MAX_NESTING: u32 = 8;

/// The format's codes for the types of values.
pub mod code {
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const F64: u32 = 12;
}

pub fn read(source: impl Read, file_bytes: u64) -> Result<(HashMap<String, Value>, HashMap<String, Tensor>)> {
    let mut reader = Reader { source, position: 0, file_bytes };
    reader.signature()?;
    let tensor_count = reader.count("tensors", MAX_TENSORS)?;
    let key_count = reader.count("metadata keys", MAX_KEYS)?;

    let mut metadata = HashMap::new();
    for _ in 0..key_count {
        let key = reader.text()?;
        let value = reader.u32().and_then(|code| reader.value(code)).with_context(|| format!("in {key:.80?}"))?;
        ensure!(!metadata.contains_key(&key), "the metadata has {key:.80?} twice");
        metadata.insert(key, value);
    }
    let listed = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>>>()?;

    let alignment = match metadata.get("general.alignment") {
        None => DEFAULT_ALIGNMENT,
        Some(&Value::Integer(bytes @ 1..=0x4000_0000)) if bytes.count_ones() == 1 => bytes as u64,
        Some(_) => bail!("general.alignment is not a power of two"),
    };
    let data_start = reader.position.next_multiple_of(alignment);
    let mut tensors = HashMap::new();
    for mut tensor in listed {
        tensor.offset = tensor.offset.saturating_add(data_start);
        ensure!(!tensors.contains_key(&tensor.name), "the file has tensor {:.80?} twice", tensor.name);
        tensors.insert(tensor.name.clone(), tensor);
    }
    let needed = tensors.values().map(|tensor| tensor.offset.saturating_add(tensor.bytes() as u64)).max().unwrap_or(0);
    ensure!(needed <= file_bytes, "the file is cut short: it has {file_bytes} of {needed} bytes; download it again");
    // Tensors that share bytes could make a small file ask for any amount of memory.
    let total: u128 = tensors.values().map(|tensor| tensor.bytes() as u128).sum();
    ensure!(total <= file_bytes.into(), "the file is damaged: its tensors overlap");
    Ok((metadata, tensors))
}

struct Reader<R> {
    source: R,
    position: u64,
    file_bytes: u64,
}

impl<R: Read> Reader<R> {
    fn signature(&mut self) -> Result<()> {
        ensure!(self.file_bytes > 0, "the file is empty");
        let mut start = Vec::new();
        self.position = self.source.by_ref().take(8).read_to_end(&mut start)? as u64;
        match start.strip_prefix(&MAGIC) {
            Some([2 | 3, 0, 0, 0]) => Ok(()),
            Some([0, 0, 0, _]) => bail!("it is a big-endian GGUF; get the usual little-endian one"),
            Some(&[a, b, c, d]) => bail!("it is GGUF version {}; Kiln reads 2 and 3", u32::from_le_bytes([a, b, c, d])),
            Some(_) => self.claim(8),
            None if String::from_utf8_lossy(&start)
                .trim_start_matches(['\u{feff}', ' ', '\r', '\n'])
                .starts_with('<') =>
            {
                bail!("it is a web page, not a GGUF model; download it again from the file's direct link")
            }
            None if start == b"version " => bail!("it is a Git LFS pointer, not a GGUF model; run `git lfs pull`"),
            None => bail!("it is not a GGUF model: it starts with \"{}\"", start.escape_ascii()),
        }
    }

    /// Accounts for `bytes` that are about to be read.
    fn claim(&mut self, bytes: u64) -> Result<()> {
        self.position = self.position.saturating_add(bytes);
        ensure!(self.position <= self.file_bytes, "the file is cut short or damaged in its header; download it again");
        ensure!(self.position <= MAX_HEADER_BYTES, "the header passes the limit of {} MiB", MAX_HEADER_BYTES >> 20);
        Ok(())
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.claim(N as u64)?;
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, limit: u64) -> Result<u64> {
        let count = self.u64()?;
        ensure!(count <= limit, "the file is damaged: it claims {count} {what}, and the limit is {limit}");
        Ok(count)
    }

    fn string_length(&mut self) -> Result<usize> {
        let length = self.u64()?;
        self.claim(length)?;
        Ok(length as usize)
    }

    fn text(&mut self) -> Result<String> {
        let mut bytes = vec![0; self.string_length()?];
        self.source.read_exact(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn integer(&mut self, code: u32) -> Result<i64> {
        Ok(match code {
            0 | code::BOOL => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            code::U32 => self.u32()?.into(),
            code::I32 => i32::from_le_bytes(self.bytes()?).into(),
            10 => self.u64()?.try_into().unwrap_or(i64::MAX),
            11 => i64::from_le_bytes(self.bytes()?),
            _ => bail!("the file is damaged: {code} is not a type of value"),
        })
    }

    fn float(&mut self, code: u32) -> Result<f32> {
        Ok(if code == code::F32 { f32::from_le_bytes(self.bytes()?) } else { f64::from_le_bytes(self.bytes()?) as f32 })
    }

    fn value(&mut self, code: u32) -> Result<Value> {
        Ok(match code {
            code::F32 | code::F64 => Value::Float(self.float(code)?),
            code::BOOL => Value::Bool(self.integer(code)? != 0),
            code::STRING => Value::Text(self.text()?),
            code::ARRAY => self.list(1)?,
            _ => Value::Integer(self.integer(code)?),
        })
    }

    fn list(&mut self, depth: u32) -> Result<Value> {
        ensure!(depth <= MAX_NESTING, "lists are nested more than {MAX_NESTING} deep");
        let code = self.u32()?;
        let mut items = 0..self.count("items in a list", MAX_LIST)?;
        Ok(match code {
            code::F32 | code::F64 => Value::Floats(items.map(|_| self.float(code)).collect::<Result<_>>()?),
            code::STRING => {
                let mut strings = Strings::default();
                for _ in items {
                    let length = self.string_length()?;
                    self.source.read_exact(strings.grow(length))?;
                }
                Value::Strings(strings)
            }
            code::ARRAY => items.try_for_each(|_| self.list(depth + 1).map(drop)).map(|()| Value::Nested)?,
            _ => Value::Integers(items.map(|_| self.integer(code)).collect::<Result<_>>()?),
        })
    }

    fn tensor(&mut self) -> Result<Tensor> {
        let name = self.text()?;
        let rank = self.u32()? as usize;
        ensure!(rank <= 4, "tensor {name:.80?} has {rank} dimensions, and the limit is 4");
        let mut shape = [1; 4];
        for extent in &mut shape[..rank] {
            *extent = self.u64()? as usize;
        }
        let values = shape.iter().try_fold(1usize, |product, &extent| product.checked_mul(extent));
        ensure!(matches!(values, Some(1..0x1_0000_0000_0000)), "tensor {name:.80?} has the absurd shape {shape:?}");
        let format = Format::from_code(self.u32()?).with_context(|| format!("in tensor {name:.80?}"))?;
        let (columns, block) = (shape[0], format.block_values());
        ensure!(columns % block == 0, "tensor {name:.80?} has rows of {columns}, but {format} has blocks of {block}");
        Ok(Tensor { name, format, shape, offset: self.u64()?, runs: None })
    }
}
