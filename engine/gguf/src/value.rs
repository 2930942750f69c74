//! Metadata values, and their conversion to the types that callers ask for.

/// A metadata value. Integers of every width are one case, and so are floats.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Integer(i64),
    Float(f32),
    Bool(bool),
    Text(String),
    Integers(Vec<i64>),
    Floats(Vec<f32>),
    Strings(Strings),
    /// A list that was not kept: a vocabulary that was not wanted, or a list of lists, which no model needs.
    Skipped,
}

/// Byte strings in one buffer: a vocabulary has hundreds of thousands, and some are not UTF-8.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Strings {
    bytes: Vec<u8>,
    ends: Vec<u32>,
}

impl Strings {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|index| &self[index])
    }

    /// With room for `count` strings of a token's usual length.
    pub(crate) fn with_capacity(count: usize) -> Self {
        Self { bytes: Vec::with_capacity(16 * count), ends: Vec::with_capacity(count) }
    }

    /// Adds to the string that [`Strings::end`] will complete.
    pub(crate) fn append(&mut self, piece: &[u8]) {
        self.bytes.extend_from_slice(piece);
    }

    pub(crate) fn end(&mut self) {
        self.ends.push(self.bytes.len() as u32);
    }
}

impl std::ops::Index<usize> for Strings {
    type Output = [u8];

    fn index(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.bytes[start as usize..self.ends[index] as usize]
    }
}

impl<S: AsRef<[u8]>> FromIterator<S> for Strings {
    fn from_iter<I: IntoIterator<Item = S>>(items: I) -> Self {
        let mut strings = Self::default();
        for item in items {
            strings.append(item.as_ref());
            strings.end();
        }
        strings
    }
}

/// A type that [`Gguf::get`](crate::Gguf::get) can return.
pub trait FromValue<'a>: Sized {
    const EXPECTED: &'static str;

    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! conversions {
    ($($type:ty, $expected:literal, $pattern:pat => $result:expr;)*) => {$(
        impl<'a> FromValue<'a> for $type {
            const EXPECTED: &'static str = $expected;

            fn from_value(value: &'a Value) -> Option<Self> {
                let $pattern = value else { return None };
                $result
            }
        }
    )*};
}

conversions! {
    u32, "a whole number below 2^32", Value::Integer(number) => (*number).try_into().ok();
    f32, "a finite decimal number", Value::Float(number) => number.is_finite().then_some(*number);
    bool, "true or false", Value::Bool(flag) => Some(*flag);
    &'a str, "text", Value::Text(text) => Some(text);
    &'a [i64], "a list of whole numbers", Value::Integers(numbers) => Some(numbers);
    &'a [f32], "a list of decimal numbers", Value::Floats(numbers) => Some(numbers);
    &'a Strings, "a list of strings", Value::Strings(strings) => Some(strings);
}
