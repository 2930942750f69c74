//! The buffers on the card that a pass works in.

use kiln_abi::{Hold, MAX_TOP};
use kiln_model::Capacity;
use kiln_model::plan::MAX_EXPERTS;

use crate::arena::Arena;
use crate::driver::{Address, Device};
use crate::model::{Block, DeltaNet, Mlp, Model};

/// The most tokens in a matmul's block, and the most queries in a decode attention's.
const MAX_BLOCK_TOKENS: usize = 256;
const MAX_BLOCK_QUERIES: usize = 8;
/// Room for splits of a matmul, in tokens.
const SPLIT_TOKENS: usize = 1024;
/// A token's sequence and position.
pub const PLACE_BYTES: usize = 2 * size_of::<u32>();

/// Rows of activations are f16, and rows of sums f32. Each buffer has room for the step that needs the most, and only
/// ever holds one of the two, since padding is read and must be finite.
pub struct Scratch {
    pub capacity: Capacity,
    pub places: Address,
    pub residual: Address,
    pub normed: Address,
    /// What the latest matrix gave, and how many values fit.
    pub sums: Address,
    pub sums_room: usize,
    /// For floats that a block keeps past its next matrix.
    pub spare: [Address; 2],
    /// What the projection gave, and the rows of the table.
    pub layer_inputs: [Address; 2],
    pub queries: Address,
    pub attended: Address,
    /// For decode attention that is split, with at most one block for each SM.
    pub partials: Address,
    pub arrivals: Address,
    pub grid_barrier: Address,
    /// What a gate and an up matrix of unlike formats gave.
    pub apart: Address,
    pub inner: Address,
    pub shared_inner: Address,
    pub scores: Address,
    pub picks: Address,
    pub shares: Address,
    pub block_experts: Address,
    pub block_rows: Address,
    /// For paged experts: the scores and the blocks' experts by slot, and what a round has to bring.
    pub slot_scores: Address,
    pub block_slots: Address,
    pub moves: Address,
    /// What each round of finding the best candidates leaves for the next.
    pub contenders: Address,
}

/// How many values a block needs in each buffer, for each token.
#[derive(Default)]
struct Needs {
    normed: usize,
    /// In `sums`: for a matmul that may be split, and for one that may not.
    splittable: usize,
    unsplit: usize,
    spare: [usize; 2],
    queries: usize,
    attended: usize,
    apart: usize,
    inner: usize,
    shared_inner: usize,
    scores: usize,
    picks: usize,
    /// These two are not for each token.
    head_size: usize,
    experts: usize,
}

impl Needs {
    fn of(block: &Block) -> Self {
        let apart = |mlp: &Mlp| if mlp.inputs.gated { 0 } else { mlp.inputs.rows() };
        let none = Self::default();
        match block {
            Block::Attention(block) => Self {
                splittable: block.inputs.rows(),
                queries: block.heads * block.cache.padded_size,
                attended: block.output.stride(),
                head_size: block.cache.padded_size,
                ..none
            },
            Block::LatentAttention(block) => Self {
                normed: (block.heads() * block.key_up.stride()).max(block.queries.stride()).max(block.output.stride()),
                unsplit: block.queries.rows(),
                spare: [block.inputs.rows(), (block.heads() * block.key_up.rows()).max(block.output.stride())],
                queries: block.heads() * block.cache.padded_size,
                attended: block.heads() * block.value_up.stride(),
                head_size: block.cache.padded_size,
                ..none
            },
            Block::DeltaNet(block) => Self {
                unsplit: block.inputs.rows(),
                spare: [block.slots() + block.value_heads, block.value_heads].map(|heads| heads * DeltaNet::HEAD_SIZE),
                attended: block.output.stride(),
                ..none
            },
            Block::FeedForward(block) => Self { apart: apart(&block.mlp), inner: block.mlp.down.stride(), ..none },
            Block::Experts(block) => {
                let (router, shared) = (&block.router, block.shared.as_ref().map(|shared| &shared.mlp));
                Self {
                    unsplit: router.used * block.mlp.down.rows(),
                    apart: (router.used * apart(&block.mlp)).max(shared.map_or(0, apart)),
                    spare: [shared.map_or(0, |mlp| mlp.down.rows()), 0],
                    inner: router.used * block.mlp.down.stride(),
                    shared_inner: shared.map_or(0, |mlp| mlp.down.stride()),
                    scores: router.weights.rows(),
                    picks: router.used,
                    experts: router.experts,
                    ..none
                }
            }
            Block::LayerInput(block) => Self { splittable: block.gate.rows(), inner: block.down.stride(), ..none },
        }
    }
}

impl Scratch {
    pub fn place(model: &Model, capacity: Capacity, device: &Device, arena: &mut Arena) -> Self {
        let held = model.steps.iter().filter(|step| step.hold != Hold::Absent);
        let needs: Vec<_> = held.map(|step| Needs::of(&step.block)).collect();
        let most = |need: fn(&Needs) -> usize| needs.iter().map(need).max().unwrap_or(0);
        let (tokens, stride) = (capacity.tokens, model.output.stride());
        let picks = tokens * most(|needs| needs.picks);
        let split_blocks = device.multiprocessors;
        let partial = most(|needs| needs.head_size) + 4;
        let spare = [most(|needs| needs.spare[0]), most(|needs| needs.spare[1])];
        let layer_input = model.layer_inputs.as_ref().map_or(0, |inputs| inputs.table.rows.stride());
        let sums_room = (tokens.max(SPLIT_TOKENS.min(16 * tokens)) * most(|needs| needs.splittable).max(stride))
            .max(tokens * most(|needs| needs.unsplit))
            .max(capacity.outputs * model.output.rows());
        Self {
            places: arena.reserve("places", PLACE_BYTES * tokens),
            residual: arena.reserve("residual", 4 * tokens * stride),
            normed: arena.reserve("normed", 2 * tokens * most(|needs| needs.normed).max(stride)),
            sums: arena.reserve("sums", 4 * sums_room),
            spare: spare.map(|floats| arena.reserve("spare", 4 * tokens * floats)),
            layer_inputs: ["projected", "looked_up"].map(|name| arena.reserve(name, 4 * tokens * layer_input)),
            queries: arena.reserve("queries", 2 * tokens * most(|needs| needs.queries)),
            attended: arena.reserve("attended", 2 * tokens * most(|needs| needs.attended)),
            partials: arena.reserve("partials", 4 * split_blocks * MAX_BLOCK_QUERIES * partial),
            arrivals: arena.reserve("arrivals", 4 * split_blocks),
            grid_barrier: arena.reserve("grid_barrier", 4),
            apart: arena.reserve("apart", 4 * tokens * most(|needs| needs.apart)),
            inner: arena.reserve("inner", 2 * tokens * most(|needs| needs.inner)),
            shared_inner: arena.reserve("shared_inner", 2 * tokens * most(|needs| needs.shared_inner)),
            scores: arena.reserve("scores", 4 * tokens * most(|needs| needs.scores)),
            picks: arena.reserve("picks", 4 * picks),
            shares: arena.reserve("shares", 4 * picks),
            block_experts: arena.reserve("block_experts", 4 * picks),
            block_rows: arena.reserve("block_rows", 4 * (picks + most(|needs| needs.experts) * MAX_BLOCK_TOKENS)),
            slot_scores: arena.reserve("slot_scores", 4 * most(|needs| needs.experts)),
            block_slots: arena.reserve("block_slots", 4 * picks),
            moves: arena.reserve("moves", 4 * (1 + 2 * MAX_EXPERTS)),
            // A round keeps a sixteenth at most, and a whole share for its last stretch.
            contenders: arena
                .reserve("contenders", 8 * capacity.outputs * (model.vocabulary / 15 + 4 * MAX_TOP as usize)),
            capacity,
            sums_room,
        }
    }
}
