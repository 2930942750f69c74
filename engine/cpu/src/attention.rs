//! Attention steps: project, store the new keys and values, attend, and project back.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use kiln_abi::Span;
use kiln_model::Chunk;
use kiln_model::plan::{Attention, MAX_HEAD_SIZE, Norm};

use crate::cache::Cache;
use crate::kernels::attention::{self, Mix, PAGE};
use crate::kernels::{Floats, elementwise};
use crate::multiplier::{Outputs, Route};
use crate::rotation::Rotation;
use crate::{Threads, Workspace, first_of};

/// About how many queries a task takes through each page while it is in the cache.
const QUERIES_A_TASK: usize = 60;

/// The most tasks among which a short span's pages are divided, so that a few heads can keep many threads busy.
const MOST_PARTS: usize = 16;

/// An attention step on one chunk.
pub struct Attending<'a> {
    pub step: &'a Attention,
    pub chunk: &'a Chunk,
    pub rotation: &'a Rotation,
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

/// Where the results for one token and key head will be.
#[derive(Clone, Default)]
struct Place {
    tasks: Range<usize>,
    first_query: usize,
}

impl Attending<'_> {
    pub fn run(&self, cache: &mut Cache, mixes: &mut Vec<Mix>, workspace: &mut Workspace) {
        let Workspace { multiplier, residual, outputs: [queries, keys, values] } = workspace;
        let (step, routes) = (self.step, Route::direct(residual.tokens()));
        let input = |token, row: &mut [Floats]| residual.normalized(&step.norm, token, row);
        multiplier.multiply([&step.query, &step.key, &step.value], &routes, &input, [queries, keys, values]);
        self.store(keys, values, cache, &mut multiplier.threads);

        let (tasks, places) = self.divide();
        mixes.resize_with(mixes.len().max(tasks.len()), Mix::default);
        multiplier.threads.for_each(tasks.iter().zip(mixes.iter_mut()), |(task, mix), scratch| {
            self.attend(task, queries, cache, &mut scratch.queries, mix);
        });

        let merged = |token: usize, row: &mut [Floats]| {
            for (head, values) in cast_slice_mut(row).chunks_mut(step.head_size).take(step.heads).enumerate() {
                let place = &places[token * step.kv_heads + head / self.group()];
                Mix::merge(&mixes[place.tasks.clone()], place.first_query + head % self.group(), values);
            }
        };
        let change = queries;
        multiplier.multiply([&step.output], &routes, &merged, [change]);
        residual.add(change, |token| [(token, 1.0)], &mut multiplier.threads);
    }

    /// Stores the keys and values, and does no more.
    pub fn store_only(&self, cache: &mut Cache, workspace: &mut Workspace) {
        let Workspace { multiplier, residual, outputs: [_, keys, values] } = workspace;
        let input = |token, row: &mut [Floats]| residual.normalized(&self.step.norm, token, row);
        multiplier.multiply(
            [&self.step.key, &self.step.value],
            &Route::direct(residual.tokens()),
            &input,
            [keys, values],
        );
        self.store(keys, values, cache, &mut multiplier.threads);
    }

    /// The query heads that share a key head.
    fn group(&self) -> usize {
        self.step.heads / self.step.kv_heads
    }

    /// Each span's sequence, the index of its first token, and its positions.
    fn spans(&self) -> impl Iterator<Item = (u32, usize, Range<usize>)> {
        self.chunk.spans.iter().scan(0, |next, &Span { sequence, position, length, .. }| {
            let first = std::mem::replace(next, *next + length as usize);
            Some((sequence, first, position as usize..(position + length) as usize))
        })
    }

    /// Fills `values` with a head of a token's queries or keys, normalised and rotated.
    fn rotated(&self, outputs: &Outputs, norm: &Option<Norm>, token: usize, head: usize, values: &mut [f32]) {
        outputs.copy_part(token, head * values.len(), values);
        if let Some(norm) = norm {
            elementwise::normalize(values, &norm.weight, norm.epsilon);
        }
        self.rotation.apply(token, values);
    }

    fn store(&self, keys: &Outputs, values: &Outputs, cache: &mut Cache, threads: &mut Threads) {
        let Attention { kv_heads, head_size, ref key_norm, .. } = *self.step;
        let mut writes = Vec::new();
        for (sequence, first, Range { start, end }) in self.spans() {
            for page in start / PAGE..end.div_ceil(PAGE) {
                let positions = start.max(page * PAGE)..end.min((page + 1) * PAGE);
                let token = first + positions.start - start;
                let write = |head| (cache.index(sequence, page, head), head, token, positions.clone());
                writes.extend((0..kv_heads).map(write));
            }
        }
        writes.sort_unstable_by_key(|write| write.0);
        let pages = cache.pages_mut(writes.iter().map(|write| write.0));
        threads.for_each(pages.zip(&writes), |(page, (_, head, first, positions)), _| {
            let (key, value) = (&mut [0.0; MAX_HEAD_SIZE][..head_size], &mut [0.0; MAX_HEAD_SIZE][..head_size]);
            for (token, position) in (*first..).zip(positions.clone()) {
                self.rotated(keys, key_norm, token, *head, key);
                values.copy_part(token, head * head_size, value);
                attention::store(page, position % PAGE, key, value);
            }
        });
    }

    /// The tasks, and a place for each token and key head. Neither depends on the threads, so no result does.
    fn divide(&self) -> (Vec<Task>, Vec<Place>) {
        let (kv_heads, block) = (self.step.kv_heads, QUERIES_A_TASK.div_ceil(self.group()));
        let (mut tasks, mut places) = (Vec::new(), vec![Place::default(); self.chunk.tokens.len() * kv_heads]);
        for (sequence, first, positions) in self.spans() {
            let parts = if positions.len() <= block { MOST_PARTS } else { 1 };
            for kv_head in 0..kv_heads {
                for offset in (0..positions.len()).step_by(block) {
                    let tokens = first + offset..first + positions.len().min(offset + block);
                    let position = positions.start + offset;
                    let pages = (position + tokens.len()).div_ceil(PAGE);
                    let (first_task, part) = (tasks.len(), pages.div_ceil(parts));
                    for pages in (0..pages).step_by(part).map(|page| page..pages.min(page + part)) {
                        tasks.push(Task { sequence, kv_head, tokens: tokens.clone(), position, pages });
                    }
                    for (token, first_query) in tokens.zip((0..).step_by(self.group())) {
                        places[token * kv_heads + kv_head] = Place { tasks: first_task..tasks.len(), first_query };
                    }
                }
            }
        }
        (tasks, places)
    }

    fn attend(&self, task: &Task, outputs: &Outputs, cache: &Cache, queries: &mut Vec<f32>, mix: &mut Mix) {
        let (group, size) = (self.group(), self.step.head_size);
        let queries = first_of(queries, task.tokens.len() * group * size);
        for (index, query) in queries.chunks_mut(size).enumerate() {
            let (token, head) = (task.tokens.start + index / group, task.kv_head * group + index % group);
            self.rotated(outputs, &self.step.query_norm, token, head, query);
        }
        let scale = (size as f32).sqrt().recip();
        queries.iter_mut().for_each(|value| *value *= scale);
        let page = |page| (page * PAGE, cache.page(cache.index(task.sequence, page, task.kv_head)));
        mix.attend(queries, size, task.pages.clone().map(page), |query| task.position + query / group + 1);
    }
}
