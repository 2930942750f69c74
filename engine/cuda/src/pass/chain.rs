//! Gathers consecutive matvecs into one launch, where the kernels can (see `kernels/cuda/weights/matvec.cuh`).

use anyhow::Result;
use kiln_gguf::Format;

use super::Pass;
use super::matvec::Phase;
use crate::driver::{Address, Stream};
use crate::kernels::Kernel;

const MAX_PHASES: usize = 12;
/// The formats that any chain takes beside its own, numbered from 1.
const COMPANIONS: [Format; 2] = [Format::Q6_K, Format::F16];

pub const LEAST_SLOTS: usize = 3;
/// More gain nothing, and would keep attention from starting beside the chain.
const MAX_SLOTS: usize = 11;

/// Matvecs that are yet to be launched.
#[derive(Default)]
pub struct Chain {
    phases: Vec<(Format, Phase)>,
    work_bytes: usize,
}

#[repr(C)]
struct Arguments {
    barrier: Address,
    phase_count: u32,
    last_to_wait: u32,
    slots: u32,
    phases: [Phase; MAX_PHASES],
}

impl Chain {
    /// The format whose kernel runs it.
    fn format(&self) -> Option<Format> {
        self.phases.iter().map(|phase| phase.0).min_by_key(|format| COMPANIONS.contains(format))
    }

    fn takes(&self, format: Format) -> bool {
        let fits = |own| own == format || COMPANIONS.contains(&own) || COMPANIONS.contains(&format);
        self.phases.len() < MAX_PHASES && self.format().is_none_or(fits)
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
        if !self.cuda.chain.borrow().takes(format) {
            self.launch_chain()?;
        }
        let chain = &mut *self.cuda.chain.borrow_mut();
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
        let chain = self.cuda.chain.take();
        let Some(own) = chain.format() else { return Ok(()) };
        let kernel = self.matvec_kernel(own)?;
        let room = (kernel.shape.shared_bytes as usize).saturating_sub(chain.work_bytes);
        let slots = (room / slot_bytes(kernel)).clamp(LEAST_SLOTS, MAX_SLOTS);
        let mut arguments = Arguments {
            barrier: self.scratch.grid_barrier,
            phase_count: chain.phases.len() as u32,
            last_to_wait: chain.phases.iter().rposition(|(_, phase)| phase.waits == 1).unwrap_or(0) as u32,
            slots: slots as u32,
            phases: [chain.phases[0].1; MAX_PHASES],
        };
        for (slot, &(format, phase)) in arguments.phases.iter_mut().zip(&chain.phases) {
            let number = [own].iter().chain(&COMPANIONS).position(|&taken| taken == format);
            *slot = Phase { format: number.expect("the chain took it") as u32, ..phase };
        }
        let bytes = slots * slot_bytes(kernel) + chain.work_bytes;
        kernel.launch_together(&self.cuda.stream, self.device, [self.device.multiprocessors, 1, 1], bytes, &arguments)
    }
}
