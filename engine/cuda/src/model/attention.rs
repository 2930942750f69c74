//! Attention blocks on the card, and their caches (see `kernels/cuda/attention/cache.cuh`).

use anyhow::{Result, bail, ensure};
use kiln_model::plan::{self, Keys, MAX_EXPERTS, MAX_HEAD_SIZE, Pairing, WINDOW_REWIND};

use super::weights::Band;
use super::{Block, Norm, Placer, Product, Step, TILE_ROWS, Weights};
use crate::driver::Address;

const PAGE_POSITIONS: usize = 16;
/// Attention reads at most this many positions at a time.
const STAGE_POSITIONS: usize = 64;
const LATENT_SIZE: usize = MAX_HEAD_SIZE + plan::LatentAttention::MAX_ROTARY;
const NO_WINDOW: usize = 1 << 30;

pub struct Attention {
    pub norm: Norm,
    /// Queries first. The fields below say where its other outputs start.
    pub inputs: Weights,
    /// Absent where the cache is another step's.
    pub own_keys: Option<OwnKeys>,
    pub gates_at: Option<usize>,
    pub output: Weights,
    pub cache: Cache,
    pub heads: usize,
    pub head_size: usize,
    pub query_norm: Norm,
    pub rope: Rope,
    pub scale: f32,
    pub sinks: Address,
}

pub struct OwnKeys {
    pub keys_at: usize,
    pub values_at: usize,
    pub key_norm: Norm,
    pub value_norm: Norm,
}

pub struct LatentAttention {
    pub norm: Norm,
    /// What the queries are made from, the latent, and the key's tail.
    pub inputs: Weights,
    pub query_norm: Norm,
    pub latent_norm: Norm,
    /// Each head's input for `key_up`, and then all the queries' tails.
    pub queries: Weights,
    pub key_up: Weights,
    pub value_up: Weights,
    pub output: Weights,
    /// For the inputs of `key_up` and of `output`.
    pub identities: [Norm; 2],
    pub cache: Cache,
    pub tail_size: usize,
    pub rope: Rope,
    pub scale: f32,
}

#[derive(Clone, Copy)]
pub struct Cache {
    pub start: Address,
    pub kv_heads: usize,
    /// Of each head of each sequence.
    pub pages: usize,
    /// The head size of the kernels that serve it.
    pub padded_size: usize,
    pub window: usize,
}

#[derive(Clone, Copy)]
pub struct Rope {
    pub frequencies: Address,
    pub rotated_pairs: usize,
    pub pair_gap: usize,
    pub magnitude: f32,
}

impl Cache {
    /// Of the pages of one head that its first `positions` take.
    pub fn head_bytes(&self, positions: usize) -> usize {
        let halves = if self.padded_size == LATENT_SIZE { LATENT_SIZE } else { 2 * self.padded_size };
        positions.div_ceil(PAGE_POSITIONS).min(self.pages) * PAGE_POSITIONS * halves * size_of::<u16>()
    }
}

impl LatentAttention {
    pub fn heads(&self) -> usize {
        self.key_up.heads
    }

    pub(super) fn products(&self) -> Vec<Product<'_>> {
        let of_floats = [&self.inputs, &self.queries, &self.key_up, &self.output].map(|weights| (weights, true, 1));
        [&of_floats[..], &[(&self.value_up, false, 1)]].concat()
    }
}

impl Placer<'_> {
    pub(super) fn attention(&mut self, block: &plan::Attention, earlier: &[Step]) -> Result<Attention> {
        let plan::Attention { heads, kv_heads, head_size, scale, window, .. } = *block;
        let mut matrices = vec![&block.query];
        matrices.extend(&block.gate);
        let keys = matrices.len();
        if let Some(own) = block.own_keys() {
            matrices.push(&own.key);
            matrices.extend((own.value.tensor != own.key.tensor).then_some(&own.value));
        }
        let inputs = self.weights(matrices)?;
        let cache = match block.keys {
            Keys::Own(_) => self.cache(kv_heads, head_size.next_power_of_two().max(64), window),
            Keys::Of(index) => match earlier.get(index).map(|step| &step.block) {
                Some(Block::Attention(owner)) => owner.cache,
                _ => bail!("step {index} has no cache to share"),
            },
        };
        Ok(Attention {
            norm: self.norm(&block.norm),
            own_keys: block.own_keys().map(|own| OwnKeys {
                keys_at: inputs.starts[keys],
                values_at: inputs.starts[inputs.starts.len() - 1],
                key_norm: self.optional_norm(own.key_norm.as_ref()),
                value_norm: self.optional_norm(own.value_norm.as_ref()),
            }),
            gates_at: block.gate.as_ref().map(|_| inputs.starts[1]),
            output: self.weights([&block.output])?,
            query_norm: self.optional_norm(block.query_norm.as_ref()),
            rope: self.rope(&block.rope),
            sinks: self.optional_vector("sinks", block.sinks.as_ref()),
            inputs,
            cache,
            heads,
            head_size,
            scale,
        })
    }

    pub(super) fn latent_attention(&mut self, block: &plan::LatentAttention) -> Result<LatentAttention> {
        let (heads, size, value_size) = (block.heads, block.key_up.columns(), block.value_up.rows());
        ensure!(
            value_size.is_multiple_of(TILE_ROWS) && heads <= MAX_EXPERTS,
            "on a GPU, latent attention needs at most {MAX_EXPERTS} heads with values in multiples of {TILE_ROWS}, \
             and this model has {heads} with {value_size}"
        );
        let query_down = Band::feeding(&block.query_down, 0..block.query_down.rows());
        let by_head = (0..heads).map(|head| Band::feeding(&block.query, head * size..(head + 1) * size));
        let key_up = Weights { heads, ..self.weights([&block.key_up])? };
        Ok(LatentAttention {
            norm: self.norm(&block.norm),
            inputs: self.weights([query_down, (&block.latent).into(), (&block.rotary_key).into()])?,
            query_norm: self.norm(&block.query_norm),
            latent_norm: self.norm(&block.latent_norm),
            queries: self.weights(by_head.chain([(&block.rotary_query).into()]))?,
            identities: [self.identity(heads * key_up.stride()), self.identity(heads * value_size)],
            key_up,
            value_up: Weights { heads, ..self.weights([&block.value_up])? },
            output: self.weights([&block.output])?,
            cache: self.cache(1, LATENT_SIZE, None),
            tail_size: block.rotary_key.rows(),
            rope: self.rope(&block.rope),
            scale: block.scale,
        })
    }

    fn cache(&mut self, kv_heads: usize, padded_size: usize, window: Option<usize>) -> Cache {
        let window = window.unwrap_or(NO_WINDOW).min(NO_WINDOW);
        // A chunk is cached whole before any of it attends, and its first stage may start before the window.
        let ring = window + self.chunk_tokens.max(WINDOW_REWIND as usize) + STAGE_POSITIONS;
        let pages = ring.min(self.options.context as usize).next_multiple_of(STAGE_POSITIONS) / PAGE_POSITIONS;
        let cache = Cache { start: 0, kv_heads, pages, padded_size, window };
        let bytes = self.options.sequences as usize * kv_heads * cache.head_bytes(usize::MAX);
        Cache { start: self.arena.reserve_cache("cache", bytes), ..cache }
    }

    fn rope(&mut self, rope: &plan::Rope) -> Rope {
        Rope {
            frequencies: self.vector("frequencies", rope.frequencies.clone()),
            rotated_pairs: rope.frequencies.len(),
            pair_gap: if rope.pairing == Pairing::Adjacent { 1 } else { rope.frequencies.len() },
            magnitude: rope.magnitude,
        }
    }
}
