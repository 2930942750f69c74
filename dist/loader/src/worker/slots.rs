//! A back end's sequences, and the text that the cache of each one holds.

use kiln_abi::{Backend, Batch, Output, Span};
use kiln_model::Progress;

use crate::failure::Failure;

pub struct Slots<B> {
    pub backend: B,
    slots: Vec<Slot>,
    /// Counts releases.
    clock: u64,
}

#[derive(Clone)]
struct Slot {
    held: Vec<u32>,
    progress: Progress,
    /// When it was released, unless it is in use.
    free_since: Option<u64>,
}

/// Tokens to append to a slot.
pub struct Part<'a> {
    pub slot: usize,
    pub tokens: &'a [u32],
    /// How many of the last want a row of output.
    pub outputs: usize,
}

impl<B: Backend> Slots<B> {
    pub fn new(backend: B, count: usize, rewind: u32) -> Self {
        let empty = Slot { held: Vec::new(), progress: Progress::new(rewind), free_since: Some(0) };
        Self { backend, slots: vec![empty; count], clock: 0 }
    }

    /// How many tokens a slot holds.
    pub fn held(&self, slot: usize) -> usize {
        self.slots[slot].held.len()
    }

    /// Takes a free slot, if there is one, with as much of `text` in it as can be had.
    pub fn claim(&mut self, text: &[u32]) -> Result<Option<usize>, Failure> {
        let free = self.slots.iter().enumerate().filter(|(_, slot)| slot.free_since.is_some());
        let best = free.max_by_key(|(_, slot)| (slot.reusable(text), std::cmp::Reverse(slot.free_since)));
        let Some((index, slot)) = best else { return Ok(None) };
        let kept = slot.reusable(text);
        self.slots[index].held.truncate(kept);
        self.slots[index].free_since = None;
        Ok(Some(index))
    }

    /// Frees a slot. Its text stays until the slot is needed.
    pub fn release(&mut self, slot: usize) {
        self.clock += 1;
        self.slots[slot].free_since = Some(self.clock);
    }

    pub fn feed(&mut self, parts: &[Part], top: u32) -> Result<Output<'_>, Failure> {
        let span = |part: &Part| Span {
            sequence: part.slot as u32,
            position: self.held(part.slot) as u32,
            length: part.tokens.len() as u32,
            outputs: part.outputs as u32,
        };
        let spans: Vec<_> = parts.iter().map(span).collect();
        let tokens: Vec<_> = parts.iter().flat_map(|part| part.tokens).copied().collect();
        let output = self.backend.forward(&Batch { tokens: &tokens, spans: &spans, top })?;
        for (part, span) in parts.iter().zip(&spans) {
            self.slots[part.slot].held.extend(part.tokens);
            self.slots[part.slot].progress.advance(span);
        }
        Ok(output)
    }
}

impl Slot {
    /// What it shares with `text`, if the model can go back there.
    fn reusable(&self, text: &[u32]) -> usize {
        self.progress.resume_at(shared(&self.held, text) as u32) as usize
    }
}

/// The length of what two texts begin with.
pub fn shared(one: &[u32], other: &[u32]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other).count()
}
