//! The blocks that work on each token alone, on the card.

use anyhow::Result;
use kiln_abi::Hold;
use kiln_model::plan::{self, Scoring};

use super::weights::Band;
use super::{Activation, Norm, Paging, Placer, Product, Table, Weights};
use crate::driver::Address;
use crate::upload::Destination;

pub struct FeedForward {
    pub norm: Norm,
    pub mlp: Mlp,
}

/// One network, or a stack of them.
pub struct Mlp {
    /// Gate and up: in the same tiles if they have one format, and else one after the other.
    pub inputs: Weights,
    pub down: Weights,
    pub activation: Activation,
}

pub struct Experts {
    pub norm: Norm,
    pub router: Router,
    /// With paging, of the slots.
    pub mlp: Mlp,
    pub paging: Option<Paging>,
    pub shared: Option<Shared>,
}

pub struct Router {
    pub norm: Norm,
    /// The experts' scores, and then the shared network's gate if it has one.
    pub weights: Weights,
    pub bias: Address,
    pub scales: Address,
    pub experts: usize,
    pub used: usize,
}

pub struct Shared {
    pub norm: Norm,
    pub mlp: Mlp,
    /// For the experts' sum, and for this network's result.
    pub post_norms: [Norm; 2],
}

pub struct LayerInputs {
    pub table: Table,
    pub table_scale: f32,
    pub identity: Norm,
    pub projection: Weights,
    pub norm: Norm,
}

pub struct LayerInput {
    pub gate: Weights,
    pub down: Weights,
    pub part: usize,
}

impl Mlp {
    pub(super) fn products(&self, used: usize) -> [Product<'_>; 2] {
        [(&self.inputs, true, 1), (&self.down, false, used)]
    }
}

impl Experts {
    pub(super) fn products(&self) -> Vec<Product<'_>> {
        let shared = self.shared.iter().flat_map(|shared| shared.mlp.products(1));
        shared.chain(self.mlp.products(self.router.used)).chain([(&self.router.weights, true, 1)]).collect()
    }
}

impl Placer<'_> {
    pub(super) fn feed_forward(&mut self, block: &plan::FeedForward, hold: Hold) -> Result<FeedForward> {
        Ok(FeedForward { norm: self.norm(&block.norm), mlp: self.held_mlp(&block.mlp, hold)? })
    }

    pub(super) fn experts(&mut self, block: &plan::Experts, hold: Hold) -> Result<Experts> {
        let plan::Experts { norm, router, mlp, shared } = block;
        let gate = shared.iter().flat_map(|shared| &shared.gate);
        let router = Router {
            norm: self.norm(&router.norm),
            weights: self.weights([&router.scores].into_iter().chain(gate))?,
            bias: match &router.scoring {
                Scoring::Softmax => 0,
                Scoring::Sigmoid { bias } => self.vector("choice_bias", bias.clone()),
            },
            scales: self.optional_vector("expert_scales", router.scales.as_ref()),
            experts: router.scores.rows(),
            used: router.used,
        };
        let shared = shared.as_ref().map(|shared| self.shared(shared)).transpose()?;
        let (mlp, paging) = match hold {
            Hold::Paged => self.paged(mlp, &router).map(|(slots, paging)| (slots, Some(paging)))?,
            _ => (self.held_mlp(mlp, hold)?, None),
        };
        Ok(Experts { norm: self.norm(norm), router, mlp, paging, shared })
    }

    fn shared(&mut self, shared: &plan::Shared) -> Result<Shared> {
        let post_norms = [0, 1].map(|which| self.optional_norm(shared.post_norms.as_ref().map(|norms| &norms[which])));
        Ok(Shared { norm: self.norm(&shared.norm), mlp: self.mlp(&shared.mlp)?, post_norms })
    }

    fn held_mlp(&mut self, mlp: &plan::Mlp, hold: Hold) -> Result<Mlp> {
        if hold != Hold::Streamed {
            return self.mlp(mlp);
        }
        let mut berth = self.overflow.next_berth();
        let (placed, jobs) = self.aside(&mut berth, |placer| placer.mlp(mlp))?;
        self.streamed.extend(jobs.into_iter().map(|job| job.bound_for(Destination::Used)));
        self.overflow.berth_bytes = self.overflow.berth_bytes.max(berth.bytes);
        Ok(placed)
    }

    pub(super) fn mlp(&mut self, mlp: &plan::Mlp) -> Result<Mlp> {
        let plan::Mlp { gate, up, down, activation } = mlp;
        let inputs =
            if gate.format() == up.format() { self.weights([Band::gated(gate, up)]) } else { self.weights([gate, up]) };
        Ok(Mlp { inputs: inputs?, down: self.weights([down])?, activation: *activation })
    }

    pub(super) fn layer_inputs(&mut self, inputs: &plan::LayerInputs) -> Result<LayerInputs> {
        Ok(LayerInputs {
            table: self.table(&inputs.table)?,
            table_scale: inputs.table_scale,
            identity: self.identity(inputs.projection.columns()),
            projection: self.weights([&inputs.projection])?,
            norm: self.norm(&inputs.norm),
        })
    }

    pub(super) fn layer_input(&mut self, block: &plan::LayerInput) -> Result<LayerInput> {
        Ok(LayerInput { gate: self.weights([&block.gate])?, down: self.weights([&block.down])?, part: block.part })
    }
}
