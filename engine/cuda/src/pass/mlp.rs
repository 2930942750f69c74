//! Feed-forward networks, alone or as a mixture of experts.

use anyhow::Result;

use super::matmul::{self, Groups, Tokens};
use super::matvec::{self, Input};
use super::{Lane, Parts, Pass};
use crate::driver::Address;
use crate::model::{Activation, Mlp, Router};
use crate::scratch::Scratch;

#[repr(C)]
struct SwigluArguments {
    input: Address,
    output: Address,
    activation: Activation,
    columns: u32,
    output_stride: u32,
}

#[repr(C)]
#[derive(Default)]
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
    pub(super) fn mlp(&self, mlp: &Mlp, lane: Lane) -> Result<Lane> {
        match lane {
            Lane::Single => self.single_mlp(mlp).map(|()| Lane::Single),
            Lane::Batch(pending) => self.batch_mlp(mlp, pending).map(Lane::Batch),
        }
    }

    fn single_mlp(&self, mlp: &Mlp) -> Result<()> {
        let Scratch { sums, inner, scores, .. } = *self.scratch;
        let (input, router) = (Input::Normed(self.scratch.residual, mlp.norm), mlp.router.as_ref());
        if let Some(router) = router {
            self.matvec(&router.weights, input, matvec::Output::Store(scores), None)?;
        }
        let gated = matvec::Output::Gated(inner, mlp.down.stride(), Activation::SILU);
        self.matvec(&mlp.inputs, input, if mlp.inputs.gated { gated } else { matvec::Output::Store(sums) }, router)?;
        self.gate_if_apart(mlp)?;
        self.matvec(&mlp.down, Input::Ready(inner), matvec::Output::Add, router)
    }

    fn batch_mlp(&self, mlp: &Mlp, pending: Parts) -> Result<Parts> {
        let Scratch { normed, sums, inner, shares, .. } = *self.scratch;
        self.normalize(mlp.norm, pending, false)?;
        let groups = mlp.router.as_ref().map(|router| self.route(mlp, router)).transpose()?;
        let tokens =
            |per_input| groups.map_or(Tokens::Dense(self.tokens()), |groups| Tokens::Routed { groups, per_input });
        let gated = matmul::Output::Gated(inner, mlp.down.stride(), Activation::SILU);
        self.matmul(
            &mlp.inputs,
            normed,
            tokens(mlp.used()),
            if mlp.inputs.gated { gated } else { matmul::Output::Store(sums) },
        )?;
        self.gate_if_apart(mlp)?;
        let parts = self.matmul(&mlp.down, inner, tokens(1), matmul::Output::Parts)?;
        let (count, rows) = (mlp.used(), mlp.down.rows());
        Ok(if groups.is_some() {
            Parts { count, part_stride: rows, token_stride: count * rows, shares }
        } else {
            parts
        })
    }

    /// Picks each token's experts, and sorts the picks into blocks.
    fn route(&self, mlp: &Mlp, router: &Router) -> Result<Groups> {
        let Scratch { normed, scores, picks, shares, block_experts, block_rows, .. } = *self.scratch;
        let experts = router.experts as u32;
        self.matmul(&router.weights, normed, Tokens::Dense(self.tokens()), matmul::Output::Store(scores))?;
        let arguments =
            PickArguments { routing: self.routing(router), picks, shares, score_stride: router.weights.rows() as u32 };
        self.kernels.get("pick_experts")?.launch(self.stream, [self.tokens(), 1, 1], &arguments)?;

        let groups = self.groups(&mlp.inputs, self.tokens() * router.used, router.experts)?;
        let [pick_count, blocks, block_size] =
            [groups.picks, groups.blocks, groups.block_size].map(|count| count as u32);
        let arguments = GroupArguments { picks, block_experts, block_rows, pick_count, experts, blocks, block_size };
        self.kernels.get("group_picks")?.launch(self.stream, [1; 3], &arguments)?;
        Ok(groups)
    }

    pub(super) fn routing(&self, router: &Router) -> Routing {
        let (experts, used) = (router.experts as u32, router.used as u32);
        Routing { scores: self.scratch.scores, bias: 0, scales: 0, experts, used }
    }

    fn gate_if_apart(&self, mlp: &Mlp) -> Result<()> {
        if mlp.inputs.gated {
            return Ok(());
        }
        let arguments = SwigluArguments {
            input: self.scratch.sums,
            output: self.scratch.inner,
            activation: Activation::SILU,
            columns: mlp.inputs.rows() as u32 / 2,
            output_stride: mlp.down.stride() as u32,
        };
        self.kernels.get("swiglu_apart")?.launch(self.stream, [self.tokens() * mlp.used(), 1, 1], &arguments)
    }
}
