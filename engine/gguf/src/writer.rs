//! Writes a GGUF in memory, for generated models.

use crate::header::{ALIGNMENT_KEY, DEFAULT_ALIGNMENT, MAGIC, code};
use crate::{Format, Value};

#[derive(Default)]
pub struct Writer {
    alignment: Option<usize>,
    keys: u64,
    tensors: u64,
    metadata: Vec<u8>,
    listing: Vec<u8>,
    data: Vec<u8>,
}

impl Writer {
    /// Integers are stored in 32 bits, as models do: alone without a sign, in lists with one.
    pub fn set(&mut self, key: &str, value: Value) {
        if let (ALIGNMENT_KEY, Value::Integer(bytes)) = (key, &value) {
            assert_eq!(self.tensors, 0, "the alignment comes before the tensors");
            self.alignment = Some(*bytes as usize);
        }
        self.keys += 1;
        let out = &mut self.metadata;
        put_string(out, key.as_bytes());
        match value {
            Value::Integer(number) => out.extend([code::U32, number as u32].map(u32::to_le_bytes).as_flattened()),
            Value::Float(number) => out.extend([code::F32, number.to_bits()].map(u32::to_le_bytes).as_flattened()),
            Value::Bool(flag) => out.extend(code::BOOL.to_le_bytes().into_iter().chain([flag.into()])),
            Value::Text(text) => {
                out.extend(code::STRING.to_le_bytes());
                put_string(out, text.as_bytes());
            }
            Value::Integers(numbers) => {
                start_list(out, code::I32, numbers.len());
                out.extend(numbers.iter().flat_map(|&number| (number as i32).to_le_bytes()));
            }
            Value::Floats(numbers) => {
                start_list(out, code::F32, numbers.len());
                out.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
            }
            Value::Strings(strings) => {
                start_list(out, code::STRING, strings.len());
                strings.iter().for_each(|string| put_string(out, string));
            }
            Value::Skipped => start_list(out, code::ARRAY, 0),
        }
    }

    /// `shape` is innermost first, and `bytes` are the tensor as stored.
    pub fn tensor(&mut self, name: &str, format: Format, shape: &[usize], bytes: &[u8]) {
        assert_eq!(bytes.len(), format.bytes_for(shape.iter().product()), "the size of {name}");
        self.tensors += 1;
        put_string(&mut self.listing, name.as_bytes());
        self.listing.extend((shape.len() as u32).to_le_bytes());
        self.listing.extend(shape.iter().flat_map(|&extent| (extent as u64).to_le_bytes()));
        self.listing.extend(format.code().to_le_bytes());
        self.listing.extend((self.data.len() as u64).to_le_bytes());
        self.data.extend(bytes);
        align(&mut self.data, self.alignment);
    }

    pub fn finish(self) -> Vec<u8> {
        let (version, tensors, keys) = (3u32.to_le_bytes(), self.tensors.to_le_bytes(), self.keys.to_le_bytes());
        let mut file = [&MAGIC[..], &version, &tensors, &keys, &self.metadata, &self.listing].concat();
        align(&mut file, self.alignment);
        file.extend(self.data);
        file
    }
}

fn put_string(out: &mut Vec<u8>, string: &[u8]) {
    out.extend((string.len() as u64).to_le_bytes());
    out.extend(string);
}

fn start_list(out: &mut Vec<u8>, item_code: u32, length: usize) {
    out.extend([code::ARRAY, item_code].map(u32::to_le_bytes).as_flattened());
    out.extend((length as u64).to_le_bytes());
}

fn align(bytes: &mut Vec<u8>, alignment: Option<usize>) {
    bytes.resize(bytes.len().next_multiple_of(alignment.unwrap_or(DEFAULT_ALIGNMENT as usize)), 0);
}
