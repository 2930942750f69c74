//! A back end's sequences, and the text that the cache of each one holds.

use kiln_abi::{Backend, Batch, Fork, Output, Span};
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

    /// The most of `text` that can be had from any slot.
    pub fn reusable(&self, text: &[u32]) -> usize {
        self.slots.iter().map(|slot| slot.reusable(text)).max().unwrap_or(0)
    }

    pub fn has_free(&self) -> bool {
        self.stalest().is_some()
    }

    /// Takes a free slot, with as much of `text` in it as can be had.
    ///
    /// A slot is gone on with if that loses nothing. Otherwise its own text may yet go on, so it is copied.
    pub fn claim(&mut self, text: &[u32]) -> Result<usize, Failure> {
        let stalest = self.stalest().expect("there is a free slot");
        let merit = |(index, slot): (usize, &Slot)| {
            let kept = slot.reusable(text);
            // The last token of a prompt is fed again in any case.
            let is_whole = slot.free_since.is_some() && kept > 0 && kept + 1 >= slot.held.len();
            (kept, is_whole, index == stalest, index)
        };
        let (kept, is_whole, _, source) = self.slots.iter().enumerate().map(merit).max().expect("there are slots");
        let slot = if is_whole { source } else { stalest };
        if slot != source {
            self.fork(source, slot, kept)?;
        }
        self.slots[slot].held.truncate(kept);
        self.slots[slot].free_since = None;
        Ok(slot)
    }

    /// Keeps what a slot holds now in a free one, if there is one.
    pub fn bookmark(&mut self, slot: usize) -> Result<(), Failure> {
        let Some(spare) = self.stalest() else { return Ok(()) };
        self.release(spare);
        self.fork(slot, spare, self.held(slot))
    }

    /// The slot that has been free for longest.
    fn stalest(&self) -> Option<usize> {
        let free = self.slots.iter().enumerate().filter_map(|(index, slot)| Some((slot.free_since?, index)));
        free.min().map(|(_, index)| index)
    }

    fn fork(&mut self, from: usize, to: usize, length: usize) -> Result<(), Failure> {
        let (held, progress) = (self.slots[from].held[..length].into(), self.slots[from].progress.up_to(length as u32));
        self.slots[to] = Slot { held, progress, ..self.slots[to] };
        Ok(self.backend.fork(Fork { from: from as u32, to: to as u32, length: length as u32 })?)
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
