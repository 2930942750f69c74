//! The pair merging that byte-pair encoding and SentencePiece share, in O(n log n).

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::iter;

const NO_PAIR: u32 = u32::MAX;

/// A stretch of a word, stored at the byte where it starts.
#[derive(Clone, Copy)]
struct Symbol {
    previous: u32,
    end: u32,
    /// Of the pair that it forms with the next symbol.
    rank: u32,
}

/// Working memory, kept from word to word.
#[derive(Default)]
pub struct Merger {
    symbols: Vec<Symbol>,
    /// Each pair's rank above its start. A pair whose symbol now has another rank is out of date.
    queue: BinaryHeap<Reverse<u64>>,
}

impl Merger {
    /// Starts from the characters of `word` and joins neighbours, the lowest rank first and among
    /// equals the leftmost, until no pair has a rank. Returns the symbols that are left.
    ///
    /// `rank` is given a pair's text and the length of its left half.
    pub fn merge<'a>(
        &'a mut self,
        word: &'a str,
        mut rank: impl FnMut(&str, usize) -> Option<u32>,
    ) -> impl Iterator<Item = &'a str> {
        assert!(u32::try_from(word.len()).is_ok(), "a word is over 4 GiB long");
        let Self { symbols, queue } = self;
        symbols.resize(word.len(), Symbol { previous: 0, end: 0, rank: NO_PAIR });
        let mut previous = 0;
        for (start, c) in word.char_indices() {
            symbols[start] = Symbol { previous, end: (start + c.len_utf8()) as u32, rank: NO_PAIR };
            previous = start as u32;
        }
        let mut pair_at = |start: usize, symbols: &mut [Symbol]| {
            let middle = symbols[start].end as usize;
            let rank = symbols.get(middle).and_then(|right| rank(&word[start..right.end as usize], middle - start));
            symbols[start].rank = rank.unwrap_or(NO_PAIR);
            rank.map(|rank| Reverse(u64::from(rank) << 32 | start as u64))
        };
        queue.extend(word.char_indices().filter_map(|(start, _)| pair_at(start, symbols)));

        while let Some(Reverse(pair)) = queue.pop() {
            let start = pair as u32 as usize;
            let left = symbols[start];
            if left.rank != (pair >> 32) as u32 {
                continue;
            }
            let right = &mut symbols[left.end as usize];
            let end = right.end;
            right.rank = NO_PAIR;
            symbols[start].end = end;
            if let Some(next) = symbols.get_mut(end as usize) {
                next.previous = start as u32;
            }
            queue.extend(pair_at(start, symbols));
            if start > 0 {
                queue.extend(pair_at(left.previous as usize, symbols));
            }
        }

        let mut start = 0;
        iter::from_fn(move || {
            let symbol = &word[start..symbols.get(start)?.end as usize];
            start += symbol.len();
            Some(symbol)
        })
    }
}
