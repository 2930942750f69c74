//! The CUDA back end. It is compiled once, and the builder links it with each variant's cubins.
//!
//! Nothing here knows an architecture: launches are sized from the shapes that the cubins declare.

mod arena;
mod driver;
mod driver_file;
mod exchange;
mod fork;
mod kernels;
mod layout;
mod lookup;
mod model;
mod pass;
mod scratch;
mod upload;

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result};
use kiln_abi::{Footprint, Fork, KernelUse, Options};
use kiln_gguf::Gguf;
use kiln_model::{Capacity, Chunk, Engine, Executor, Load, Plan, Rows};

use arena::Memory;
use driver::{Device, Graph, Stream};
use exchange::Exchange;
use kernels::Kernels;
use layout::Layout;
use lookup::Lookup;
use model::Model;
use pass::{Chain, Pass};
use scratch::Scratch;
use upload::Uploader;

kiln_abi::export!(Engine<Cuda>);

const MAX_GRAPHS: usize = 128;

pub struct Cuda {
    /// Decode steps, by their tokens, their outputs and their candidates, and by the steps of the model that they run.
    graphs: HashMap<([usize; 3], Range<usize>), Graph>,
    stream: Stream,
    chain: Option<Chain>,
    kernels: Kernels,
    model: Model,
    scratch: Scratch,
    exchange: Exchange,
    lookup: Option<Lookup>,
    gguf: Gguf,
    /// Kept only for streamed steps.
    uploader: Option<Uploader>,
    logits: Vec<f32>,
    _memory: Memory,
    device: Device,
}

impl Load for Cuda {
    fn footprint(plan: &Plan, options: &Options) -> Result<Footprint> {
        let (device, kernels) = attach(options)?;
        Ok(Layout::new(plan, options, (&device, &kernels), &mut Default::default())?.footprint)
    }

    fn load(gguf: Gguf, plan: Plan, options: &Options) -> Result<Self> {
        let (device, kernels) = attach(options)?;
        let (stream, mut measured) = (Stream::new()?, Default::default());
        Layout::new(&plan, options, (&device, &kernels), &mut measured)?;
        let _memory = Memory::new(&measured.0, &measured.1, &stream)?;
        let Layout { model, jobs, scratch, staging, .. } =
            Layout::new(&plan, options, (&device, &kernels), &mut _memory.arenas())?;
        let uploader = Uploader::new(staging);
        uploader.run(&jobs, &gguf, &device, &kernels)?;
        let uploader = model.steps.iter().any(|step| !step.streamed.is_empty()).then_some(uploader);
        let exchange = Exchange::new(scratch.capacity)?;
        let table = model.layer_inputs.as_ref().map(|inputs| &inputs.table);
        let lookup = table.map(|table| Lookup::new(table, scratch.capacity.tokens)).transpose()?;
        let (chain, (graphs, logits)) = (Chain::new(&kernels)?, Default::default());
        Ok(Self {
            graphs,
            stream,
            chain,
            kernels,
            model,
            scratch,
            exchange,
            lookup,
            gguf,
            uploader,
            logits,
            _memory,
            device,
        })
    }
}

impl Executor for Cuda {
    fn capacity(&self) -> Capacity {
        self.scratch.capacity
    }

    fn run(&mut self, chunk: &Chunk, rows: &mut Rows) -> Result<()> {
        self.device.make_current()?;
        if let Err(error) = self.launch(chunk, rows.top()) {
            // Nothing of this pass may reach the next, which reuses its buffers.
            self.chain.iter().for_each(Chain::clear);
            self.stream.synchronize().ok();
            return Err(error);
        }
        if chunk.steps.end <= self.model.steps.len() {
            return Pass::new(self, chunk)?.give_stream(rows);
        }
        self.collect(chunk.outputs.len(), rows)
    }

    fn fork(&mut self, fork: Fork) -> Result<()> {
        self.device.make_current()?;
        fork::copy(&self.model, fork, &self.stream)
    }

    fn kernels(&self) -> Vec<KernelUse> {
        self.kernels.uses()
    }
}

impl Cuda {
    fn launch(&mut self, chunk: &Chunk, top: usize) -> Result<()> {
        self.exchange.post(chunk);
        if let Some((lookup, inputs)) = self.lookup.as_mut().zip(self.model.layer_inputs_in(&chunk.steps)) {
            lookup.bring(&self.gguf, &inputs.table, chunk, &self.kernels, &self.stream)?;
        }
        if chunk.steps.start > 0 {
            Pass::new(self, chunk)?.take_stream()?;
        }
        let streams = self.model.steps_in(&chunk.steps).iter().any(|step| !step.streamed.is_empty());
        // A decode step's launches depend on nothing but these counts: positions are read on the card.
        if chunk.spans.len() == chunk.tokens.len() && !streams {
            let key = ([chunk.tokens.len(), chunk.outputs.len(), top], chunk.steps.clone());
            if !self.graphs.contains_key(&key) {
                if self.graphs.len() == MAX_GRAPHS {
                    self.graphs.clear();
                }
                self.graphs.insert(key.clone(), self.stream.capture(|| Pass::new(self, chunk)?.launch(top))?);
            }
            self.stream.replay(&self.graphs[&key])?;
        } else {
            Pass::new(self, chunk)?.launch(top)?;
        }
        Ok(())
    }

    /// Waits for the pass, and appends its rows.
    fn collect(&mut self, count: usize, rows: &mut Rows) -> Result<()> {
        self.stream.synchronize()?;
        if rows.top() > 0 {
            self.exchange.candidates(count, rows.top()).for_each(|row| rows.push_candidates(row));
        } else if count > 0 {
            let stride = self.model.output.rows();
            self.logits.resize(count * stride, 0.0);
            self.stream.download(self.scratch.sums, bytemuck::cast_slice_mut(&mut self.logits))?;
            self.logits.chunks(stride).for_each(|row| rows.push_logits(&row[..self.model.vocabulary]));
        }
        Ok(())
    }
}

fn attach(options: &Options) -> Result<(Device, Kernels)> {
    let device = Device::open(options.gpu.context("a CUDA variant needs a driver and a card")?)?;
    let kernels = Kernels::linked(&device)?;
    Ok((device, kernels))
}
