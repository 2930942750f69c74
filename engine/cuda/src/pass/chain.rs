//! Gathers consecutive steps of decoding into one launch, where the variant can (see `kernels/cuda/chain/`).

use std::cell::RefCell;
use std::mem::MaybeUninit;

use anyhow::Result;
use kiln_gguf::Format;

use super::Pass;
use crate::driver::{Address, Stream};
use crate::kernels::Kernels;

/// A step must leave the ring this many slots.
const LEAST_SLOTS: usize = 4;

/// Arguments have padding.
type Word = MaybeUninit<u64>;

/// What the variant's chain takes, and the steps that are yet to be launched.
pub struct Chain {
    pub max_tokens: usize,
    /// The most shared memory that a step may work in.
    pub max_work_bytes: usize,
    least_work_bytes: usize,
    slot_bytes: usize,
    max_words: usize,
    pending: RefCell<Pending>,
}

#[derive(Default)]
struct Pending {
    words: Vec<Word>,
    work_bytes: usize,
    has_choice: bool,
    /// Where its tokens' places are, and how many.
    places: (Address, u32),
}

/// How a step is spread over the blocks.
#[derive(Clone, Copy)]
pub struct Jobs {
    pub grid: [usize; 3],
    /// Which takes the first job.
    pub first_block: usize,
    /// Whether the blocks wait for each other before it.
    pub waits: bool,
    pub work_bytes: usize,
}

#[repr(C)]
struct Header {
    barrier: Address,
    places: Address,
    tokens: u32,
    slots: u32,
    used_words: u32,
}

#[repr(C)]
struct Step<A> {
    kind: u32,
    words: u32,
    waits: u32,
    first_block: u32,
    grid: [u32; 3],
    jobs: u32,
    arguments: A,
}

impl Chain {
    pub fn new(kernels: &Kernels) -> Result<Option<Self>> {
        let Ok(kernel) = kernels.get("chain") else { return Ok(None) };
        let slot_bytes = kernels.constant("chain_slot_bytes")?;
        Ok(Some(Self {
            max_tokens: kernels.constant("chain_tokens")?,
            max_work_bytes: kernel.shape.shared_bytes as usize - LEAST_SLOTS * slot_bytes,
            least_work_bytes: kernels.constant("chain_least_work_bytes")?,
            slot_bytes,
            max_words: kernels.constant("chain_words")?,
            pending: RefCell::default(),
        }))
    }

    pub fn clear(&self) {
        self.pending.take();
    }

    /// Whether a step with these arguments, added next, would follow a choice of experts in its launch.
    pub fn follows_choice<A>(&self) -> bool {
        self.has_room::<A>() && self.pending.borrow().has_choice
    }

    pub fn note_choice(&self) {
        self.pending.borrow_mut().has_choice = true;
    }

    fn has_room<A>(&self) -> bool {
        self.pending.borrow().words.len() + words_of::<Step<A>>() <= self.max_words
    }
}

impl Pass<'_> {
    /// The chain, if it takes this pass's tokens.
    pub(super) fn chain(&self) -> Option<&Chain> {
        self.cuda.chain.as_ref().filter(|chain| self.tokens() <= chain.max_tokens)
    }

    /// The stream, for a launch that follows all steps so far.
    pub(super) fn stream(&self) -> Result<&Stream> {
        self.launch_chain()?;
        Ok(&self.cuda.stream)
    }

    /// Has the work of a kernel done: by the chain if it can, and else by a launch.
    pub(super) fn run<A>(&self, name: &str, grid: [usize; 3], arguments: A) -> Result<()> {
        match self.chain_for(name) {
            Some(chain) => {
                self.add_step(chain, name, Jobs { grid, first_block: 0, waits: true, work_bytes: 0 }, arguments)
            }
            None => self.kernels.get(name)?.launch(self.stream()?, grid, &arguments),
        }
    }

    pub(super) fn chain_for(&self, name: &str) -> Option<&Chain> {
        self.chain().filter(|_| self.kernels.find_constant(&format!("step_{name}")).is_some())
    }

    pub(super) fn items_of(&self, format: Format) -> Result<Items> {
        let per_tile = self.kernels.constant(&format!("tile_items_{format}"))?;
        let bytes = self.kernels.constant(&format!("tile_bytes_{format}"))? / per_tile;
        let number = if self.cuda.chain.is_some() { self.kernels.constant(&format!("format_{format}"))? } else { 0 };
        Ok(Items { format: number as u32, bytes: bytes as u32, per_tile })
    }

    pub(super) fn add_step<A>(&self, chain: &Chain, name: &str, jobs: Jobs, arguments: A) -> Result<()> {
        if !chain.has_room::<A>() {
            self.launch_chain()?;
        }
        let pending = &mut *chain.pending.borrow_mut();
        let step = Step {
            kind: self.kernels.constant(&format!("step_{name}"))? as u32,
            words: words_of::<Step<A>>() as u32,
            // A launch begins by waiting for the one before.
            waits: (jobs.waits && !pending.words.is_empty()).into(),
            first_block: jobs.first_block as u32,
            grid: jobs.grid.map(|count| count as u32),
            jobs: jobs.grid.iter().product::<usize>() as u32,
            arguments,
        };
        append(&mut pending.words, step);
        pending.places = (self.scratch.places, self.tokens().min(chain.max_tokens) as u32);
        pending.work_bytes = pending.work_bytes.max(jobs.work_bytes);
        Ok(())
    }

    pub(super) fn launch_chain(&self) -> Result<()> {
        let Some(chain) = &self.cuda.chain else { return Ok(()) };
        let Pending { words, work_bytes, places: (places, tokens), .. } = chain.pending.take();
        if words.is_empty() {
            return Ok(());
        }
        let (kernel, work_bytes) = (self.kernels.get("chain")?, work_bytes.max(chain.least_work_bytes));
        let slots = (kernel.shape.shared_bytes as usize - work_bytes) / chain.slot_bytes;
        let mut arguments = Vec::new();
        append(
            &mut arguments,
            Header {
                barrier: self.scratch.grid_barrier,
                places,
                tokens,
                slots: slots as u32,
                used_words: words.len() as u32,
            },
        );
        let length = arguments.len() + chain.max_words;
        arguments.extend(words);
        arguments.resize(length, Word::zeroed());
        let (grid, bytes) = ([self.device.multiprocessors, 1, 1], slots * chain.slot_bytes + work_bytes);
        kernel.launch_together(&self.cuda.stream, self.device, grid, bytes, arguments.as_slice())
    }
}

/// What a warp takes of a matrix at a time.
#[derive(Clone, Copy)]
pub struct Items {
    /// Its number in the chain.
    pub format: u32,
    pub bytes: u32,
    pub per_tile: usize,
}

fn words_of<T>() -> usize {
    size_of::<T>().div_ceil(size_of::<Word>())
}

fn append<T>(words: &mut Vec<Word>, value: T) {
    let start = words.len();
    words.resize(start + words_of::<T>(), Word::zeroed());
    // SAFETY: the new words hold a `T`, and may have any bytes.
    unsafe { words[start..].as_mut_ptr().cast::<T>().write_unaligned(value) }
}
