//! Feed-forward networks, alone or as a mixture of experts.

use anyhow::Result;

use super::lane::{Lane, Output, Picks};
use super::matvec::Input;
use super::stream::{Floats, Side};
use super::{Parts, Pass, float_at};
use crate::driver::Address;
use crate::model::{Activation, Experts, FeedForward, Mlp, Norm, Post, Router};
use crate::scratch::Scratch;

#[repr(C)]
struct GateArguments {
    input: Address,
    output: Address,
    activation: Activation,
    columns: u32,
    output_stride: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Routing {
    scores: Address,
    bias: Address,
    scales: Address,
    experts: u32,
    used: u32,
}

#[repr(C)]
struct PickArguments {
    routing: Routing,
    picks: Address,
    shares: Address,
    score_stride: u32,
}

#[repr(C)]
struct GroupArguments {
    picks: Address,
    block_experts: Address,
    block_rows: Address,
    pick_count: u32,
    experts: u32,
    blocks: u32,
    block_size: u32,
}

impl Pass<'_> {
    pub(super) fn feed_forward(&self, block: &FeedForward, pending: Parts, post: Option<Post>) -> Result<Parts> {
        let inner = self.widen(&block.mlp, self.stream_input(block.norm, pending)?, None, self.scratch.inner)?;
        self.conclude(&block.mlp.down, inner, None, post)
    }

    pub(super) fn experts(&self, block: &Experts, pending: Parts, post: Option<Post>) -> Result<Parts> {
        let Scratch { scores, inner, shared_inner, spare: [shared_result, _], .. } = *self.scratch;
        let Experts { router, mlp, paging, .. } = block;
        let mut latest = (router.norm, self.stream_input(router.norm, pending)?);
        self.multiply(&router.weights, latest.1, Output::Store(scores))?;
        let chosen = self.pick(block)?;
        let mut input = |norm: Norm| -> Result<Input> {
            if norm != latest.0 {
                latest = (norm, self.stream_input(norm, Parts::NONE)?);
            }
            Ok(latest.1)
        };
        let seated = self.scratch.seated();
        let routed = if paging.is_some() { Pass { scratch: &seated, ..*self } } else { *self };
        let picks = Some(chosen);
        if let Some(paging) = paging {
            self.page(paging, router, chosen, || {
                let inner = routed.widen(mlp, input(block.norm)?, picks, inner)?;
                routed.multiply_picks(&mlp.down, inner, Output::Parts, picks).map(drop)
            })?;
        }
        let Some(shared) = &block.shared else {
            return routed.conclude(&mlp.down, routed.widen(mlp, input(block.norm)?, picks, inner)?, picks, post);
        };

        // The shared network needs no scores, so each of its halves runs beside a kernel of the experts'.
        let beside = Self { beside: true, ..*self };
        let shared_inner = beside.widen(&shared.mlp, input(shared.norm)?, None, shared_inner)?;
        let inner = routed.widen(mlp, input(block.norm)?, picks, inner)?;
        beside.multiply(&shared.mlp.down, shared_inner, Output::Store(shared_result))?;
        let parts = routed.multiply_picks(&mlp.down, inner, Output::Parts, picks)?;
        let gates = router.weights.starts.get(1).map_or(0, |&row| float_at(scores, row));
        let side = Side {
            rows: Floats { start: shared_result, width: self.model.width(), stride: shared.mlp.down.rows() },
            gates: Floats { start: gates, width: 1, stride: router.weights.rows() },
            norms: shared.post_norms,
        };
        self.settle(parts, Some(side), post)
    }

    /// The first half of a network, which leaves the input of its second in `inner`.
    fn widen(&self, mlp: &Mlp, input: Input, picks: Option<Picks>, inner: Address) -> Result<Input> {
        let (Mlp { inputs, activation, .. }, stride) = (mlp, mlp.down.stride());
        if inputs.gated {
            self.multiply_picks(inputs, input, Output::Gated(inner, stride, *activation), picks)?;
        } else {
            self.multiply_picks(inputs, input, Output::Store(self.scratch.apart), picks)?;
            let arguments = GateArguments {
                input: self.scratch.apart,
                output: inner,
                activation: *activation,
                columns: inputs.rows() as u32 / 2,
                output_stride: stride as u32,
            };
            let rows = self.tokens() * picks.map_or(1, Picks::used);
            self.run("gate_apart", [rows, 1, 1], arguments)?;
        }
        Ok(Input::Ready(inner))
    }

    pub(super) fn routing(&self, router: &Router) -> Routing {
        let Router { bias, scales, experts, used, .. } = *router;
        Routing { scores: self.scratch.scores, bias, scales, experts: experts as u32, used: used as u32 }
    }

    /// Picks each token's experts, and sorts the picks into blocks. A matvec picks for itself, among what
    /// the card has.
    fn pick<'r>(&self, Experts { router, mlp, paging, .. }: &'r Experts) -> Result<Picks<'r>> {
        if self.lane == Lane::Single && paging.is_none() {
            return Ok(Picks::Scored(router));
        }
        let Scratch { picks, shares, block_experts, block_rows, .. } = *self.scratch;
        let arguments =
            PickArguments { routing: self.routing(router), picks, shares, score_stride: router.weights.rows() as u32 };
        self.kernels.get("pick_experts")?.launch(self.stream()?, [self.tokens(), 1, 1], &arguments)?;
        if let (Lane::Single, Some(paging)) = (self.lane, paging) {
            return Ok(Picks::Scored(&paging.router));
        }

        let groups = self.groups(&mlp.inputs, self.tokens() * router.used, router.experts)?;
        let [pick_count, experts, blocks, block_size] =
            [groups.picks, router.experts, groups.blocks, groups.block_size].map(|count| count as u32);
        let arguments = GroupArguments { picks, block_experts, block_rows, pick_count, experts, blocks, block_size };
        self.kernels.get("group_picks")?.launch(self.stream()?, [1; 3], &arguments)?;
        Ok(Picks::Sorted(groups, router.used))
    }
}
