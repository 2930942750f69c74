//! The keys and values of one step, and attention to them.
//!
//! The pages of all heads for the same positions lie together, so that a sequence takes up memory from one end. With a
//! window, the pages are a ring.

use std::ops::Range;

use anyhow::Result;
use kiln_abi::{Fork, Options};
use kiln_model::Chunk;
use kiln_model::plan::{Attention, Block, Keys, WINDOW_REWIND};

use crate::kernels::attention::{self, Column, Mix, PAGE, page_columns};
use crate::pages::Pages;
use crate::{Threads, first_of, picked, spans};

/// About how many queries a task takes through each page while it is in the cache.
const QUERIES_A_TASK: usize = 60;

/// The most tasks among which a short span's pages are divided, so that a few heads can keep many threads busy.
const MOST_PARTS: usize = 16;

#[derive(Clone, Copy)]
pub struct Shape {
    pub heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub window: Option<usize>,
}

pub struct Cache {
    /// By sequence, then by page, then by head.
    columns: Pages<Column>,
    pages: usize,
    shape: Shape,
}

/// What the query heads of a chunk's tokens have mixed.
#[derive(Default)]
pub struct Mixed {
    /// One for each task.
    mixes: Vec<Mix>,
    /// By token, then by query head: its tasks, and its place among their queries.
    places: Vec<(Range<usize>, usize)>,
    heads: usize,
}

/// The queries of some tokens of a span that share a key head, against some of the pages that they see.
struct Task {
    sequence: u32,
    kv_head: usize,
    tokens: Range<usize>,
    /// Of the first token.
    position: usize,
    pages: Range<usize>,
}

impl Mixed {
    pub fn head(&self, token: usize, head: usize, sink: Option<f32>, values: &mut [f32]) {
        let (tasks, query) = self.places[token * self.heads + head].clone();
        Mix::merge(&self.mixes[tasks], query, sink.unwrap_or(f32::NEG_INFINITY), values);
    }
}

impl Shape {
    /// Of the cache that a block fills, if it does.
    pub fn of(block: &Block) -> Option<Self> {
        match *block {
            Block::Attention(Attention { keys: Keys::Own(_), kv_heads, head_size, window, .. }) => {
                Some(Self { heads: kv_heads, key_size: head_size, value_size: head_size, window })
            }
            Block::LatentAttention(ref block) => {
                let value_size = block.latent.rows();
                Some(Self { heads: 1, key_size: value_size + block.rotary_key.rows(), value_size, window: None })
            }
            _ => None,
        }
    }

    /// The pages of each head of each sequence, and the columns of them all.
    fn size(self, chunk_tokens: usize, options: &Options) -> (usize, usize) {
        // A chunk is stored before it attends. The extra page keeps the two ends of the ring apart.
        let ring = self.window.map_or(usize::MAX, |window| window + chunk_tokens.max(WINDOW_REWIND as usize) + PAGE);
        let pages = ring.min(options.context as usize).div_ceil(PAGE);
        (pages, options.sequences as usize * pages * self.heads * page_columns(self.key_size, self.value_size))
    }
}

impl Cache {
    pub fn new(shape: Shape, chunk_tokens: usize, options: &Options) -> Result<Self> {
        let (pages, columns) = shape.size(chunk_tokens, options);
        Ok(Self { columns: Pages::new(columns, "one layer's cache")?, pages, shape })
    }

    pub fn bytes(shape: Shape, chunk_tokens: usize, options: &Options) -> usize {
        shape.size(chunk_tokens, options).1 * size_of::<Column>()
    }

    pub fn fork(&mut self, Fork { from, to, length }: Fork) {
        let size = page_columns(self.shape.key_size, self.shape.value_size);
        let [from, to] = [from, to].map(|sequence| self.index(sequence, 0, 0) * size);
        let count = (length as usize).div_ceil(PAGE).min(self.pages) * self.shape.heads * size;
        self.columns.copy_within(from..from + count, to);
    }

    /// `entry` writes the key and the value of a token's head.
    pub fn store(
        &mut self,
        chunk: &Chunk,
        threads: &mut Threads,
        entry: impl Fn(usize, usize, &mut [f32], &mut [f32]) + Sync,
    ) {
        let Shape { heads, key_size, value_size, .. } = self.shape;
        let mut writes = Vec::new();
        for (span, tokens) in spans(chunk) {
            let (start, end) = (span.position as usize, span.position as usize + tokens.len());
            for page in start / PAGE..end.div_ceil(PAGE) {
                let positions = start.max(page * PAGE)..end.min((page + 1) * PAGE);
                let token = tokens.start + positions.start - start;
                let write = |head| (self.index(span.sequence, page, head), head, token, positions.clone());
                writes.extend((0..heads).map(write));
            }
        }
        writes.sort_unstable_by_key(|write| write.0);
        let pages = self.columns.chunks_exact_mut(page_columns(key_size, value_size));
        let tasks = picked(pages, writes.iter().map(|write| write.0)).zip(&writes);
        threads.for_each(tasks, |(page, (_, head, first, positions)), scratch| {
            let (key, value) = first_of(&mut scratch.values, key_size + value_size).split_at_mut(key_size);
            for (token, position) in (*first..).zip(positions.clone()) {
                entry(token, *head, key, value);
                attention::store(page, position % PAGE, key, value);
            }
        });
    }

    /// `query` writes one of a token's `heads` queries, which `scale` then multiplies.
    pub fn attend(
        &self,
        chunk: &Chunk,
        (heads, scale): (usize, f32),
        threads: &mut Threads,
        mixed: &mut Mixed,
        query: impl Fn(usize, usize, &mut [f32]) + Sync,
    ) {
        let Shape { key_size, value_size, .. } = self.shape;
        let (group, length) = (heads / self.shape.heads, page_columns(key_size, value_size));
        let tasks = self.divide(chunk, heads, mixed);
        threads.for_each(tasks.iter().zip(&mut mixed.mixes), |(task, mix), scratch| {
            let queries = first_of(&mut scratch.values, task.tokens.len() * group * key_size);
            for (index, values) in queries.chunks_mut(key_size).enumerate() {
                query(task.tokens.start + index / group, task.kv_head * group + index % group, values);
            }
            queries.iter_mut().for_each(|value| *value *= scale);
            let page = |page| &self.columns[self.index(task.sequence, page, task.kv_head) * length..][..length];
            let pages = task.pages.clone().map(|index| (index * PAGE, page(index)));
            mix.attend(queries, [key_size, value_size], pages, |query| self.seen(task.position + query / group));
        });
    }

    /// The place of a head's page among all pages.
    fn index(&self, sequence: u32, page: usize, head: usize) -> usize {
        (sequence as usize * self.pages + page % self.pages) * self.shape.heads + head
    }

    /// The positions that a query at `position` sees.
    fn seen(&self, position: usize) -> Range<usize> {
        self.shape.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }

    /// Makes the tasks, and room for their results. Neither depends on the threads, so no result does.
    fn divide(&self, chunk: &Chunk, heads: usize, mixed: &mut Mixed) -> Vec<Task> {
        let group = heads / self.shape.heads;
        let (mut tasks, block) = (Vec::new(), QUERIES_A_TASK.div_ceil(group));
        mixed.heads = heads;
        mixed.places.resize(chunk.tokens.len() * heads, (0..0, 0));
        for (span, all) in spans(chunk) {
            let parts = if all.len() <= block { MOST_PARTS } else { 1 };
            for kv_head in 0..self.shape.heads {
                for first in all.clone().step_by(block) {
                    let (tokens, position) =
                        (first..all.end.min(first + block), span.position as usize + first - all.start);
                    let seen = self.seen(position).start / PAGE..(position + tokens.len()).div_ceil(PAGE);
                    let (first_task, part) = (tasks.len(), seen.len().div_ceil(parts));
                    for pages in seen.clone().step_by(part).map(|page| page..seen.end.min(page + part)) {
                        tasks.push(Task { sequence: span.sequence, kv_head, tokens: tokens.clone(), position, pages });
                    }
                    for query in 0..tokens.len() * group {
                        let (token, head) = (first + query / group, kv_head * group + query % group);
                        mixed.places[token * heads + head] = (first_task..tasks.len(), query);
                    }
                }
            }
        }
        mixed.mixes.resize_with(mixed.mixes.len().max(tasks.len()), Mix::default);
        tasks
    }
}
