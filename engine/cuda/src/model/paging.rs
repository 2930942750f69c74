//! Routed experts that lie in host memory, and the slots in which the card keeps some (see `kernels/cuda/paging.cu`).

use anyhow::{Result, ensure};
use kiln_model::plan::{self, MAX_EXPERTS};

use super::{Mlp, Placer, Router, TILE_ROWS};
use crate::driver::Address;
use crate::upload::Destination;

pub struct Paging {
    /// Chooses among the slots, as the step's own router does among the experts.
    pub router: Router,
    pub ledger: Address,
    pub planes: Vec<Plane>,
}

/// The tiles, or the biases, of one stack of matrices.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Plane {
    experts: Address,
    slots: Address,
    /// Of each matrix, in 16 bytes.
    length: u64,
}

impl Placer<'_> {
    pub(super) fn in_host_memory<T>(&mut self, place: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut pinned = self.overflow.pinned;
        let (placed, jobs) = self.aside(&mut pinned, place)?;
        self.overflow.pinned = pinned;
        self.jobs.extend(jobs.into_iter().map(|job| job.bound_for(Destination::Host)));
        Ok(placed)
    }

    /// The stacks of slots, which the products take for the experts'.
    pub(super) fn paged(&mut self, experts: &plan::Mlp, router: &Router) -> Result<(Mlp, Paging)> {
        let slots = (self.options.share.expert_slots as usize).min(router.experts);
        ensure!(slots >= router.used, "{slots} slots cannot hold the {} experts of a token", router.used);
        let mut mlp = self.in_host_memory(|placer| placer.mlp(experts))?;
        let mut planes = Vec::new();
        for segment in mlp.inputs.segments.iter_mut().chain(&mut mlp.down.segments) {
            let bias = (segment.bias != 0).then_some((&mut segment.bias, segment.row_tiles * TILE_ROWS * 4));
            for (start, bytes) in [(&mut segment.tiles, segment.bytes)].into_iter().chain(bias) {
                let experts = std::mem::replace(start, self.arena.reserve("slots", slots * bytes));
                planes.push(Plane { experts, slots: *start, length: bytes as u64 / 16 });
            }
        }
        let mut by_slot = |name, of_experts| if of_experts == 0 { 0 } else { self.arena.reserve(name, 4 * slots) };
        let (bias, scales) = (by_slot("slot_bias", router.bias), by_slot("slot_scales", router.scales));
        let router = Router { bias, scales, experts: slots, weights: router.weights.clone(), ..*router };
        Ok((mlp, Paging { router, ledger: self.arena.reserve("ledger", 3 * 4 * MAX_EXPERTS), planes }))
    }
}
