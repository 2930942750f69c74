//! The CUDA back end. It is compiled once, and the builder links it with each variant's cubins.
//!
//! Nothing here knows an architecture: launches are sized from the shapes that the cubins declare.

mod arena;
mod driver;
mod exchange;
mod kernels;
mod lookup;
mod model;
mod pass;
mod scratch;
mod upload;

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::{Context, Result};
use kiln_abi::{Error, ErrorKind, KernelUse, Options};
use kiln_gguf::Gguf;
use kiln_model::plan::Block;
use kiln_model::{Capacity, Chunk, Engine, Executor, Plan, Rows};

use arena::Arena;
use driver::{Device, DeviceMemory, Graph, Stream};
use exchange::Exchange;
use kernels::Kernels;
use lookup::Lookup;
use model::Model;
use pass::{Chain, Pass};
use scratch::Scratch;

kiln_abi::export!(Engine<Cuda>);

/// A chunk holds at most this many tokens, and twice as many where experts share them out.
const CHUNK_TOKENS: usize = 2048;
const LEAST_CHUNK_TOKENS: usize = 64;
const MAX_GRAPHS: usize = 128;
/// Left free for the driver's own needs: code, graphs and stacks.
const RESERVE_BYTES: usize = 96 << 20;

pub struct Cuda {
    /// Decode steps, by their tokens, their outputs and their candidates.
    graphs: HashMap<[usize; 3], Graph>,
    stream: Stream,
    chain: RefCell<Chain>,
    kernels: Kernels,
    model: Model,
    scratch: Scratch,
    exchange: Exchange,
    lookup: Option<Lookup>,
    logits: Vec<f32>,
    _memory: DeviceMemory,
    device: Device,
}

impl Executor for Cuda {
    fn load(gguf: Gguf, plan: Plan, options: &Options) -> Result<Self> {
        let device = Device::open(options.gpu.context("a CUDA variant needs a driver and a card")?)?;
        let kernels = Kernels::linked(&device)?;
        let place = |arena: &mut Arena, capacity: Capacity| -> Result<(Model, Scratch, Vec<upload::Job>)> {
            let (model, jobs) = Model::place(&plan, options, capacity.tokens, &kernels, arena)?;
            let scratch = Scratch::place(&model, capacity, &device, arena);
            Ok((model, scratch, jobs))
        };
        let bytes_for = |capacity| {
            let mut arena = Arena::measuring();
            place(&mut arena, capacity).map(|_| arena.bytes())
        };

        let (capacity, bytes) = fit(ideal_capacity(&plan, options), device.free_bytes()?, bytes_for)?;
        let memory = DeviceMemory::new(bytes)?;
        let stream = Stream::new()?;
        stream.zero(memory.address(), bytes)?;
        stream.synchronize()?;
        let (model, scratch, jobs) = place(&mut Arena::inside(&memory), capacity)?;
        upload::run(&jobs, &gguf, &device, &kernels)?;
        let exchange = Exchange::new(&model, capacity, &kernels)?;
        let lookup =
            model.layer_inputs.as_ref().map(|inputs| Lookup::new(gguf, &inputs.table, capacity.tokens)).transpose()?;
        let (graphs, chain, logits) = Default::default();
        Ok(Self { graphs, stream, chain, kernels, model, scratch, exchange, lookup, logits, _memory: memory, device })
    }

    fn capacity(&self) -> Capacity {
        self.scratch.capacity
    }

    fn run(&mut self, chunk: &Chunk, rows: &mut Rows) -> Result<()> {
        self.device.make_current()?;
        self.exchange.post(chunk);
        if let Some((lookup, inputs)) = self.lookup.as_mut().zip(self.model.layer_inputs.as_ref()) {
            lookup.bring(&inputs.table, chunk, &self.kernels, &self.stream)?;
        }
        self.chain.take(); // A failed pass may have left one.
        // A decode step's launches depend on nothing but these counts: positions are read on the card.
        if chunk.spans.len() == chunk.tokens.len() {
            let key = [chunk.tokens.len(), chunk.outputs.len(), rows.top()];
            if !self.graphs.contains_key(&key) {
                if self.graphs.len() == MAX_GRAPHS {
                    self.graphs.clear();
                }
                self.graphs.insert(key, self.stream.capture(|| Pass::new(self, chunk)?.launch(rows.top()))?);
            }
            self.stream.replay(&self.graphs[&key])?;
        } else {
            Pass::new(self, chunk)?.launch(rows.top())?;
        }
        self.collect(chunk.outputs.len(), rows)
    }

    fn kernels(&self) -> Vec<KernelUse> {
        self.kernels.uses()
    }
}

impl Cuda {
    /// Waits for the pass, and appends its rows.
    fn collect(&mut self, count: usize, rows: &mut Rows) -> Result<()> {
        self.stream.synchronize()?;
        if rows.top() > 0 {
            (0..count).for_each(|row| rows.push_candidates(self.exchange.candidates(row, rows.top())));
        } else if count > 0 {
            let stride = self.model.output.rows();
            self.logits.resize(count * stride, 0.0);
            self.stream.download(self.scratch.sums, bytemuck::cast_slice_mut(&mut self.logits))?;
            self.logits.chunks(stride).for_each(|row| rows.push_logits(&row[..self.model.vocabulary]));
        }
        Ok(())
    }
}

fn ideal_capacity(plan: &Plan, options: &Options) -> Capacity {
    let mixture = plan.blocks().any(|block| matches!(block, Block::Experts(_)));
    let sequences = options.sequences as usize;
    let tokens = (CHUNK_TOKENS << usize::from(mixture)).min(options.context as usize * sequences);
    Capacity { tokens, outputs: sequences.clamp(32, 128).min(tokens) }
}

/// The largest capacity up to `ideal` that fits the free memory, and the bytes that it takes.
fn fit(ideal: Capacity, free: usize, bytes_for: impl Fn(Capacity) -> Result<usize>) -> Result<(Capacity, usize)> {
    let mut capacity = ideal;
    loop {
        let bytes = bytes_for(capacity)?;
        if bytes + RESERVE_BYTES <= free {
            return Ok((capacity, bytes));
        }
        if capacity.tokens <= LEAST_CHUNK_TOKENS {
            let (needed, free) = ((bytes + RESERVE_BYTES).div_ceil(1 << 20), free >> 20);
            let message = format!("the model and its context need {needed} MiB, and the card has {free} MiB free");
            return Err(Error::new(ErrorKind::OutOfMemory, message).into());
        }
        capacity.tokens /= 2;
        capacity.outputs = capacity.outputs.min(capacity.tokens);
    }
}
