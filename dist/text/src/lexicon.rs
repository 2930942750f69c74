//! A list of strings that can be searched by text, built without an allocation per string.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use kiln_gguf::Strings;

pub struct Lexicon {
    strings: Strings,
    index: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl Lexicon {
    /// Of equal strings, only the first can be found.
    pub fn new(strings: &Strings) -> Self {
        let (mut index, hasher) = (HashTable::with_capacity(strings.len()), DefaultHashBuilder::default());
        let at = |&position: &u32| &strings[position as usize];
        for (position, string) in (0..).zip(strings.iter()) {
            let entry = index.entry(hasher.hash_one(string), |i| at(i) == string, |i| hasher.hash_one(at(i)));
            entry.or_insert(position);
        }
        Self { strings: strings.clone(), index, hasher }
    }

    pub fn get(&self, position: u32) -> &[u8] {
        &self.strings[position as usize]
    }

    pub fn find(&self, string: &[u8]) -> Option<u32> {
        self.index.find(self.hasher.hash_one(string), |&position| self.get(position) == string).copied()
    }
}
