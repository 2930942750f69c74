//! Brings the experts that a chunk has picked into a step's slots (see `kernels/cuda/paging.cu`).

use anyhow::Result;

use super::lane::Picks;
use super::{Pass, Routing};
use crate::driver::Address;
use crate::model::{Paging, Plane, Router};
use crate::scratch::Scratch;

const MAX_PLANES: usize = 6;

#[repr(C)]
struct SeatArguments {
    ledger: Address,
    moves: Address,
    picks: Address,
    routing: Routing,
    by_slot: [Address; 3],
    block_experts: Address,
    block_slots: Address,
    pick_count: u32,
    blocks: u32,
    slots: u32,
    is_first: u32,
}

#[repr(C)]
struct FetchArguments {
    moves: Address,
    planes: [Plane; MAX_PLANES],
}

impl Scratch {
    /// With the routing in slots.
    pub(super) fn seated(&self) -> Self {
        Self { scores: self.slot_scores, block_experts: self.block_slots, ..*self }
    }
}

impl Pass<'_> {
    /// Seats the picked experts, a round of them at a time. `serve` takes each round but the last through its products.
    pub(super) fn page(
        &self,
        paging: &Paging,
        router: &Router,
        picks: Picks,
        mut serve: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let rounds = (self.tokens() * router.used).min(router.experts).div_ceil(paging.router.experts);
        self.seat(paging, router, picks, true)?;
        (1..rounds).try_for_each(|_| serve().and_then(|()| self.seat(paging, router, picks, false)))
    }

    fn seat(&self, paging: &Paging, router: &Router, picks: Picks, is_first: bool) -> Result<()> {
        let Scratch { moves, slot_scores, block_experts, block_slots, .. } = *self.scratch;
        let (by_slot, blocks) = match picks {
            Picks::Scored(_) => ([slot_scores, paging.router.bias, paging.router.scales], 0),
            Picks::Sorted(groups, _) => ([0; 3], groups.blocks),
        };
        let arguments = SeatArguments {
            ledger: paging.ledger,
            moves,
            picks: self.scratch.picks,
            routing: self.routing(router),
            by_slot,
            block_experts,
            block_slots,
            pick_count: (self.tokens() * router.used) as u32,
            blocks: blocks as u32,
            slots: paging.router.experts as u32,
            is_first: is_first.into(),
        };
        self.kernels.get("seat_experts")?.launch(self.stream()?, [1; 3], &arguments)?;

        let mut arguments = FetchArguments { moves, planes: Default::default() };
        arguments.planes[..paging.planes.len()].copy_from_slice(&paging.planes);
        let grid = [self.device.multiprocessors, paging.planes.len(), 1];
        self.kernels.get("fetch_experts")?.launch(self.stream()?, grid, &arguments)
    }
}
