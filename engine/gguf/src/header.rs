//! Parses a GGUF header. Nothing in it is trusted: each count is checked before memory is spent on it.

use std::collections::HashMap;
use std::io::BufRead;

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::{Format, FromValue, Strings, Tensor, Value};

pub const MAGIC: [u8; 4] = *b"GGUF";
pub const ALIGNMENT_KEY: &str = "general.alignment";
pub const DEFAULT_ALIGNMENT: u64 = 32;

// Each is far above real use: the largest vocabularies make headers of about 16 MB.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_KEYS: u64 = 1 << 16;
pub const MAX_TENSORS: u64 = 1 << 16;
const MAX_LIST: u64 = 1 << 22;
const MAX_NESTING: u32 = 8;
const MAX_NAME_BYTES: u64 = 512;

/// The format's codes for the types of values.
pub mod code {
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const F64: u32 = 12;

    /// The least that a value of a type takes in a file.
    pub fn least_bytes(code: u32) -> anyhow::Result<u64> {
        let bytes = [1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8].get(code as usize).copied();
        bytes.ok_or_else(|| unknown(code))
    }

    pub fn unknown(code: u32) -> anyhow::Error {
        anyhow::anyhow!("the file is damaged: {code} is not a type of value")
    }
}

/// What to do with the tokenizer's lists, which are nearly all of a header.
#[derive(Clone, Copy, PartialEq)]
pub enum Vocabulary {
    Keep,
    Skip,
}

#[derive(Default)]
pub struct Header {
    pub metadata: HashMap<String, Value>,
    pub tensors: HashMap<String, Tensor>,
}

impl Header {
    pub fn read(source: impl BufRead, file_bytes: u64, vocabulary: Vocabulary) -> Result<Self> {
        let mut reader =
            Reader { source, position: 0, limit: file_bytes.min(MAX_HEADER_BYTES), file_bytes, numbers: 0 };
        reader.signature()?;
        let tensor_count = reader.count("tensors", MAX_TENSORS)?;
        let key_count = reader.count("metadata keys", MAX_KEYS)?;

        let mut header = Self::default();
        for _ in 0..key_count {
            let key = reader.name()?;
            let skips = vocabulary == Vocabulary::Skip && key.starts_with("tokenizer.");
            let value = reader.value(skips).with_context(|| format!("in {key:.80?}"))?;
            ensure!(!header.metadata.contains_key(&key), "the metadata has {key:.80?} twice");
            header.metadata.insert(key, value);
        }
        let mut listed = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>>>()?;

        let alignment = header.get::<u32>(ALIGNMENT_KEY)?.map_or(DEFAULT_ALIGNMENT, u64::from);
        ensure!(alignment.is_power_of_two(), "the model's {ALIGNMENT_KEY} is {alignment}, not a power of two");
        let (data_start, mut end) = (reader.position.next_multiple_of(alignment), 0);
        listed.sort_by_key(|tensor| tensor.offset);
        for mut tensor in listed {
            let name = &tensor.name;
            ensure!(tensor.offset % alignment == 0, "the file is damaged: tensor {name:.80?} is not aligned");
            tensor.offset = tensor.offset.saturating_add(data_start);
            // Tensors that share bytes could make a small file ask for any amount of memory.
            ensure!(tensor.offset >= end, "the file is damaged: tensor {name:.80?} overlaps another");
            end = tensor.offset.saturating_add(tensor.bytes() as u64);
            header.add(tensor)?;
        }
        ensure!(end <= file_bytes, "the file is cut short: it has {file_bytes} of {end} bytes; download it again");
        Ok(header)
    }

    pub fn add(&mut self, tensor: Tensor) -> Result<()> {
        match self.tensors.insert(tensor.name.clone(), tensor) {
            Some(earlier) => bail!("the model has tensor {:.80?} twice", earlier.name),
            None => Ok(()),
        }
    }

    pub fn set(&mut self, key: &str, value: Value) {
        self.metadata.insert(key.into(), value);
    }

    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let convert = |value| T::from_value(value).with_context(|| format!("the model's {key} is not {}", T::EXPECTED));
        self.metadata.get(key).map(convert).transpose()
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| format!("the model's metadata lacks {key}"))
    }
}

/// Says what a file is that begins with `start`, and is not what was `expected`.
pub fn impostor(start: &[u8], expected: &str) -> anyhow::Error {
    match start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start() {
        _ if start.is_empty() => anyhow!("the file is empty"),
        [b'<', ..] => anyhow!("it is a web page, not {expected}; download it from the file's direct link"),
        text if text.starts_with(b"version https:") => {
            anyhow!("it is a Git LFS pointer, not {expected}; run `git lfs pull`")
        }
        _ => anyhow!("it is not {expected}: it starts with \"{}\"", start[..start.len().min(32)].escape_ascii()),
    }
}

/// Up to four extents, innermost first, padded with ones.
pub fn shape(name: &str, extents: &[usize]) -> Result<[usize; 4]> {
    let shape = std::array::from_fn(|axis| extents.get(axis).copied().unwrap_or(1));
    let values = shape.iter().try_fold(1usize, |product, &extent| product.checked_mul(extent));
    ensure!(matches!(values, Some(1..0x1_0000_0000_0000)), "tensor {name:.80?} has the absurd shape {shape:?}");
    Ok(shape)
}

struct Reader<R> {
    source: R,
    position: u64,
    /// How far the header may reach.
    limit: u64,
    file_bytes: u64,
    /// In all lists so far. Each takes eight bytes of memory, however few it has in the file.
    numbers: u64,
}

impl<R: BufRead> Reader<R> {
    fn signature(&mut self) -> Result<()> {
        let start = self.source.fill_buf()?;
        if start.is_empty() || !MAGIC.iter().zip(start).all(|(wanted, found)| wanted == found) {
            return Err(impostor(start, "a GGUF model"));
        }
        self.skip(MAGIC.len() as u64)?;
        match self.u32()? {
            2 | 3 => Ok(()),
            version if version.swap_bytes() <= 3 && version > 0 => {
                bail!("it is a big-endian GGUF; get the usual little-endian one")
            }
            version => bail!("it is GGUF version {version}; Kiln reads 2 and 3"),
        }
    }

    /// Makes sure that so many more bytes are there.
    #[inline]
    fn expect(&self, bytes: u64) -> Result<()> {
        if bytes <= self.limit - self.position { Ok(()) } else { self.refuse(bytes) }
    }

    #[cold]
    fn refuse(&self, bytes: u64) -> Result<()> {
        let fits_file = bytes <= self.file_bytes - self.position;
        ensure!(fits_file, "the file is cut short or damaged in its header; download it again");
        bail!("the header passes the limit of {} MiB", MAX_HEADER_BYTES >> 20)
    }

    /// Passes the next `bytes` to `take`, in one piece or more.
    #[inline]
    fn pieces(&mut self, mut bytes: u64, mut take: impl FnMut(&[u8])) -> Result<()> {
        self.expect(bytes)?;
        self.position += bytes;
        while bytes > 0 {
            let buffered = self.source.fill_buf()?;
            let length = buffered.len().min(bytes as usize);
            ensure!(length > 0, "the file was cut short while in use");
            take(&buffered[..length]);
            self.source.consume(length);
            bytes -= length as u64;
        }
        Ok(())
    }

    #[inline]
    fn skip(&mut self, bytes: u64) -> Result<()> {
        self.pieces(bytes, |_| ())
    }

    #[inline]
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.expect(N as u64)?;
        self.position += N as u64;
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    #[inline]
    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, limit: u64) -> Result<u64> {
        let count = self.u64()?;
        ensure!(count <= limit, "the file is damaged: it claims {count} {what}, and the limit is {limit}");
        Ok(count)
    }

    fn text(&mut self, length: u64) -> Result<String> {
        let mut bytes = Vec::new();
        self.pieces(length, |piece| bytes.extend(piece))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn name(&mut self) -> Result<String> {
        let length = self.count("bytes in a name", MAX_NAME_BYTES)?;
        self.text(length)
    }

    #[inline]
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
            _ => return Err(code::unknown(code)),
        })
    }

    fn float(&mut self, code: u32) -> Result<f32> {
        Ok(if code == code::F32 { f32::from_le_bytes(self.bytes()?) } else { f64::from_le_bytes(self.bytes()?) as f32 })
    }

    fn value(&mut self, skips_list: bool) -> Result<Value> {
        Ok(match self.u32()? {
            code @ (code::F32 | code::F64) => Value::Float(self.float(code)?),
            code::BOOL => Value::Bool(self.integer(code::BOOL)? != 0),
            code::STRING => Value::Text(self.u64().and_then(|length| self.text(length))?),
            code::ARRAY => self.list(1, skips_list)?,
            code => Value::Integer(self.integer(code)?),
        })
    }

    fn list(&mut self, depth: u32, skips: bool) -> Result<Value> {
        ensure!(depth <= MAX_NESTING, "lists are nested more than {MAX_NESTING} deep");
        let (code, count) = (self.u32()?, self.count("items in a list", MAX_LIST)?);
        let least_bytes = count * code::least_bytes(code)?;
        self.expect(least_bytes)?;
        match code {
            code::ARRAY => (0..count).try_for_each(|_| self.list(depth + 1, true).map(drop))?,
            code::STRING if skips => (0..count).try_for_each(|_| self.u64().and_then(|length| self.skip(length)))?,
            _ if skips => self.skip(least_bytes)?,
            code::STRING => return self.strings(count).map(Value::Strings),
            code::F32 | code::F64 => return self.numbers(count, |reader| reader.float(code)).map(Value::Floats),
            _ => return self.numbers(count, |reader| reader.integer(code)).map(Value::Integers),
        }
        Ok(Value::Skipped)
    }

    fn strings(&mut self, count: u64) -> Result<Strings> {
        let mut strings = Strings::with_capacity(count as usize);
        for _ in 0..count {
            let length = self.u64()?;
            self.pieces(length, |piece| strings.append(piece))?;
            strings.end();
        }
        Ok(strings)
    }

    fn numbers<T>(&mut self, count: u64, next: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.numbers += count;
        ensure!(self.numbers <= 2 * MAX_LIST, "the header's lists pass the limit of {} numbers", 2 * MAX_LIST);
        let mut numbers = Vec::with_capacity(count as usize);
        (0..count).try_for_each(|_| next(self).map(|number| numbers.push(number)))?;
        Ok(numbers)
    }

    fn tensor(&mut self) -> Result<Tensor> {
        let name = self.name()?;
        let rank = self.u32()? as usize;
        ensure!(rank <= 4, "tensor {name:.80?} has {rank} dimensions, and the limit is 4");
        let extents = (0..rank).map(|_| Ok(self.u64()? as usize)).collect::<Result<Vec<_>>>()?;
        let shape = shape(&name, &extents)?;
        let format = Format::from_code(self.u32()?).with_context(|| format!("in tensor {name:.80?}"))?;
        let (columns, block) = (shape[0], format.block_values());
        ensure!(columns % block == 0, "tensor {name:.80?} has rows of {columns}, but {format} has blocks of {block}");
        Ok(Tensor { name, format, shape, part: None, offset: self.u64()?, runs: None })
    }
}
