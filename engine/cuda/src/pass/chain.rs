//! Gathers consecutive matvecs into one launch, where the kernels can (see `kernels/cuda/weights/matvec.cuh`).

use anyhow::Result;
use kiln_gguf::Format;

use super::Pass;
use super::matvec::Phase;
use crate::driver::{Address, Stream};
use crate::kernels::Kernel;
use crate::model::TILE_COLUMNS;

const MAX_PHASES: usize = 12;
/// The formats that any chain takes beside its own, numbered from 1.
const COMPANIONS: [Format; 2] = [Format::Q6_K, Format::F16];

pub const LEAST_SLOTS: usize = 3;
const MAX_SLOTS: usize = 11;
const CHUNKS_IN_FLIGHT: usize = 2;
/// Shared memory that a ring leaves to the next kernel, so that attention can start beside it.
const SUCCESSOR_BYTES: usize = 36 << 10;
/// How much of the next chain's weights each block brings into L2.
const FORESEEN_BYTES: usize = 128 << 10;

/// Matvecs that are yet to be launched.
#[derive(Default)]
struct Chain {
    phases: Vec<(Format, Phase)>,
    work_bytes: usize,
}

/// The chain in the making, and what a rehearsal of the same pass showed of those to come.
#[derive(Default)]
pub struct Chains {
    pending: Chain,
    /// How each launched chain of this pass starts, and of the rehearsal.
    launched: Vec<[Foresight; 2]>,
    rehearsed: Vec<[Foresight; 2]>,
}

impl Chains {
    /// For a pass that repeats the latest one.
    pub fn after_rehearsal(self) -> Self {
        Self { rehearsed: self.launched, ..Self::default() }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Foresight {
    tiles: Address,
    row_tiles: u32,
    row_bytes: u32,
    units: u32,
    /// For each unit.
    bytes: u32,
}

impl Foresight {
    const NONE: Self = Self { tiles: 0, row_tiles: 0, row_bytes: 0, units: 1, bytes: 0 };
}

#[repr(C)]
struct Arguments {
    barrier: Address,
    phase_count: u32,
    last_to_wait: u32,
    slots: u32,
    in_flight: u32,
    pause: u32,
    stop: u32,
    phases: [Phase; MAX_PHASES],
    next: [Foresight; 2],
}

impl Chain {
    /// The format whose kernel runs it.
    fn format(&self) -> Option<Format> {
        self.phases.iter().map(|phase| phase.0).min_by_key(|format| COMPANIONS.contains(format))
    }

    fn takes(&self, format: Format) -> bool {
        let fits = |own| own == format || COMPANIONS.contains(&own) || COMPANIONS.contains(&format);
        self.phases.len() < crate::knob("PHASES", MAX_PHASES) && self.format().is_none_or(fits)
    }
}

/// The bytes of a slot in the kernel's ring, or 0 where it has none and runs one phase.
pub fn slot_bytes(kernel: &Kernel) -> usize {
    kernel.shape.rows as usize
}

impl Pass<'_> {
    /// The stream, for a launch that follows all matvecs so far.
    pub(super) fn stream(&self) -> Result<&Stream> {
        self.launch_chain()?;
        Ok(&self.cuda.stream)
    }

    /// Adds a matvec that needs `work_bytes` of shared memory.
    pub(super) fn chain(&self, format: Format, mut phase: Phase, work_bytes: usize) -> Result<()> {
        let kernel = self.matvec_kernel(format)?;
        if slot_bytes(kernel) == 0 {
            return kernel.launch_with_shared(self.stream()?, [phase.units as usize, 1, 1], work_bytes, &phase);
        }
        if !self.cuda.chains.borrow().pending.takes(format) {
            self.launch_chain()?;
        }
        let chain = &mut self.cuda.chains.borrow_mut().pending;
        // The experts' later matrices, and later segments, can use the choice that their first made.
        if (phase.sums_experts() || phase.waits == 0) && chain.phases.iter().any(|(_, earlier)| earlier.chooses == 1) {
            phase.chooses = 0;
        }
        // The chain before may have made this one's input, so a sibling that starts a chain has to wait.
        phase.waits |= u32::from(chain.phases.is_empty());
        chain.phases.push((format, phase));
        chain.work_bytes = chain.work_bytes.max(work_bytes);
        Ok(())
    }

    pub(super) fn launch_chain(&self) -> Result<()> {
        let chains = &mut *self.cuda.chains.borrow_mut();
        let chain = std::mem::take(&mut chains.pending);
        let Some(own) = chain.format() else { return Ok(()) };
        let kernel = self.matvec_kernel(own)?;
        let room = (kernel.shape.shared_bytes as usize)
            .saturating_sub(chain.work_bytes + (crate::knob("SUCC", SUCCESSOR_BYTES >> 10) << 10));
        let slots = (room / slot_bytes(kernel)).clamp(LEAST_SLOTS, MAX_SLOTS);
        chains.launched.push(self.start_of(&chain)?);
        let mut arguments = Arguments {
            barrier: self.scratch.grid_barrier,
            phase_count: chain.phases.len() as u32,
            last_to_wait: chain.phases.iter().rposition(|(_, phase)| phase.waits == 1).unwrap_or(0) as u32,
            slots: slots as u32,
            in_flight: crate::knob("FLIGHT", CHUNKS_IN_FLIGHT) as u32,
            phases: [chain.phases[0].1; MAX_PHASES],
            pause: crate::knob("PAUSE", 400) as u32,
            stop: crate::knob("STOP", 1) as u32,
            next: chains.rehearsed.get(chains.launched.len()).copied().unwrap_or([Foresight::NONE; 2]),
        };
        for (slot, &(format, phase)) in arguments.phases.iter_mut().zip(&chain.phases) {
            let number = [own].iter().chain(&COMPANIONS).position(|&taken| taken == format);
            *slot = Phase { format: number.expect("the chain took it") as u32, ..phase };
        }
        let bytes = slots * slot_bytes(kernel) + chain.work_bytes;
        kernel.launch_together(&self.cuda.stream, self.device.multiprocessors, bytes, &arguments)
    }

    /// The first weights that a chain's blocks will want, as far as no router has a say.
    fn start_of(&self, chain: &Chain) -> Result<[Foresight; 2]> {
        let (mut start, mut left) = ([Foresight::NONE; 2], (crate::knob("SEE", FORESEEN_BYTES >> 10) << 10) as u32);
        let known = chain.phases.iter().take_while(|(_, phase)| phase.chooses == 0);
        for (foresight, &(format, phase)) in start.iter_mut().zip(known) {
            let tile_bytes = self.kernels.get(&format!("pack_{format}"))?.shape.rows;
            let row_bytes = phase.columns / TILE_COLUMNS as u32 * tile_bytes;
            let row_tiles = phase.row_tiles * (phase.units / phase.units_per_matrix);
            let bytes = left.min(row_tiles.div_ceil(phase.units) * row_bytes);
            *foresight = Foresight { tiles: phase.tiles, row_tiles, row_bytes, units: phase.units, bytes };
            left -= bytes;
        }
        Ok(start)
    }
}
