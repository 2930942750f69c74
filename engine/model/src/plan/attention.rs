//! Blocks that attend to a cache of earlier positions.

use super::{Matrix, Norm};

/// Causal attention with grouped queries.
#[derive(Clone, Debug)]
pub struct Attention {
    pub norm: Norm,
    pub query: Matrix,
    pub keys: Keys,
    /// As tall as `query`. Its sigmoid multiplies what the heads have mixed, before `output`.
    pub gate: Option<Matrix>,
    pub output: Matrix,
    pub heads: usize,
    /// Divides `heads`. Query head `h` reads key and value head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    /// Even.
    pub head_size: usize,
    /// Applied to each head, before the rotation.
    pub query_norm: Option<Norm>,
    pub rope: Rope,
    /// Multiplies the scores.
    pub scale: f32,
    /// A query sees only this many positions, its own being the last.
    pub window: Option<usize>,
    /// For each head, one more score (not scaled) in the softmax, whose value is zero.
    pub sinks: Option<Vec<f32>>,
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "nearly all are the large one")]
pub enum Keys {
    Own(OwnKeys),
    /// The cache of the earlier step with this index, whose heads and window are the same.
    Of(usize),
}

/// Makes the keys and values that a block caches.
#[derive(Clone, Debug)]
pub struct OwnKeys {
    pub key: Matrix,
    /// May be the same tensor as `key`.
    pub value: Matrix,
    /// Applied to each head. Keys are then rotated.
    pub key_norm: Option<Norm>,
    pub value_norm: Option<Norm>,
}

/// Causal attention in which all heads share one key, whose first part is also the value.
///
/// With `x = norm(stream)` and `q = query_norm(query_down(x))`:
/// - the cached key is `latent_norm(latent(x))` and then `rope(rotary_key(x))`;
/// - head `h`'s query is `key_up[h](its part of query(q))` and then `rope(its part of rotary_query(q))`;
/// - `output` takes `value_up[h](what head h has mixed)`, one head after another.
#[derive(Clone, Debug)]
pub struct LatentAttention {
    pub norm: Norm,
    pub query_down: Matrix,
    /// At most [`MAX_HEAD_SIZE`](super::MAX_HEAD_SIZE) rows.
    pub latent: Matrix,
    /// At most [`LatentAttention::MAX_ROTARY`] rows, all of which `rope` turns.
    pub rotary_key: Matrix,
    pub query_norm: Norm,
    pub latent_norm: Norm,
    pub query: Matrix,
    pub rotary_query: Matrix,
    /// Stacks of one matrix for each head.
    pub key_up: Matrix,
    pub value_up: Matrix,
    pub output: Matrix,
    pub heads: usize,
    pub rope: Rope,
    /// Multiplies the scores.
    pub scale: f32,
}

/// Turns pair `i` of a head by `position * frequencies[i]` and scales it by `magnitude`. The rest of the head stays.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub frequencies: Vec<f32>,
    pub magnitude: f32,
    pub pairing: Pairing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    Adjacent,
    Halves,
}

impl Attention {
    pub fn own_keys(&self) -> Option<&OwnKeys> {
        if let Keys::Own(own) = &self.keys { Some(own) } else { None }
    }

    pub(super) fn matrices(&self) -> Vec<&Matrix> {
        let keys = self.own_keys().into_iter().flat_map(|own| [&own.key, &own.value]);
        [&self.query].into_iter().chain(keys).chain(&self.gate).chain([&self.output]).collect()
    }
}

impl LatentAttention {
    pub const MAX_ROTARY: usize = 64;

    pub(super) fn matrices(&self) -> Vec<&Matrix> {
        let Self { query_down, latent, rotary_key, query, rotary_query, key_up, value_up, output, .. } = self;
        vec![query_down, latent, rotary_key, query, rotary_query, key_up, value_up, output]
    }
}

impl Rope {
    /// Where the two members of pair `i` lie in a head.
    pub fn pair(&self, i: usize) -> (usize, usize) {
        match self.pairing {
            Pairing::Adjacent => (2 * i, 2 * i + 1),
            Pairing::Halves => (i, i + self.frequencies.len()),
        }
    }
}
