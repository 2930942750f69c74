//! The two long lists of `tokenizer.json`, read straight into [`Strings`], with no allocation for each token.

use std::fmt;

use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::Strings;

/// The tokens in the file's order, and the id of each.
#[derive(Default)]
pub struct Tokens {
    pub spellings: Strings,
    pub ids: Vec<u32>,
}

/// Each as `"left right"`, whether the file has it so or as a pair.
#[derive(Default)]
pub struct Merges(pub Strings);

/// Appends a string, or the strings of a pair with a space between them.
struct Append<'a>(&'a mut Strings);

impl<'de> Deserialize<'de> for Tokens {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Tokens {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the vocabulary of a BPE tokenizer, the only kind that Kiln reads")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while map.next_key_seed(Append(&mut self.spellings))?.is_some() {
            self.spellings.end();
            self.ids.push(map.next_value()?);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Merges {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Merges {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        const MAX_MERGES: usize = 1 << 22;
        while list.next_element_seed(Append(&mut self.0))?.is_some() {
            self.0.end();
            if self.0.len() > MAX_MERGES {
                return Err(Error::custom(format_args!("it passes the limit of {MAX_MERGES} merges")));
            }
        }
        Ok(self)
    }
}

impl<'de> DeserializeSeed<'de> for Append<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<(), D::Error> {
        source.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Append<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string or a pair of them")
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.0.append(text.as_bytes());
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<(), A::Error> {
        pair.next_element_seed(Append(self.0))?;
        self.0.append(b" ");
        pair.next_element_seed(Append(self.0))?.ok_or_else(|| Error::custom("a merge is not a pair"))
    }
}
