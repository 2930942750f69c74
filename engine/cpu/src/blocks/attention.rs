//! Attention, plain and latent: project, store the new keys and values, attend, and project back.

use bytemuck::cast_slice_mut;
use kiln_model::Chunk;
use kiln_model::plan::{Attention, LatentAttention, Norm, OwnKeys};

use super::{Pass, Workspace};
use crate::Threads;
use crate::cache::Cache;
use crate::kernels::{Floats, elementwise};
use crate::multiplier::{Outputs, Route};
use crate::residual::normalize;
use crate::rotation::Rotation;

impl Pass<'_> {
    pub(super) fn attention(self, block: &Attention, cache: &mut Cache, rotation: &Rotation) {
        let Workspace { multiplier, residual, mixed, outputs: [queries, keys, values, gates, result, _], .. } =
            self.workspace;
        let routes = &Route::direct(residual.tokens());
        let input = &|token, row: &mut [Floats]| residual.normalized(&block.norm, token, row);
        if let Some(own) = block.own_keys() {
            multiplier.multiply([&block.query, &own.key, &own.value], routes, input, [queries, keys, values]);
            store(own, [keys, values], rotation, self.chunk, cache, &mut multiplier.threads);
        } else {
            multiplier.multiply([&block.query], routes, input, [queries]);
        }
        if let Some(gate) = &block.gate {
            multiplier.multiply([gate], routes, input, [gates]);
        }
        cache.attend(self.chunk, (block.heads, block.scale), &mut multiplier.threads, mixed, |token, head, query| {
            normed_head(queries, block.query_norm.as_ref(), token, head, query);
            rotation.apply(token, query);
        });

        let heads = |token: usize, row: &mut [Floats]| {
            for (head, values) in cast_slice_mut(row).chunks_mut(block.head_size).take(block.heads).enumerate() {
                mixed.head(token, head, block.sinks.as_ref().map(|sinks| sinks[head]), values);
            }
            if block.gate.is_some() {
                row.iter_mut()
                    .zip(gates.row(token))
                    .for_each(|(value, gate)| *value = elementwise::gated(*value, gate));
            }
        };
        multiplier.multiply([&block.output], routes, &heads, [result]);
        residual.add(self.post, &mut multiplier.threads, |token, row| result.copy_row(token, row));
    }

    /// Stores the keys and values, and does no more.
    pub fn store_only(self, block: &Attention, cache: &mut Cache, rotation: &Rotation) {
        let Workspace { multiplier, residual, outputs: [keys, values, ..], .. } = self.workspace;
        let own = block.own_keys().expect("the block has a cache");
        let input = |token, row: &mut [Floats]| residual.normalized(&block.norm, token, row);
        multiplier.multiply([&own.key, &own.value], &Route::direct(residual.tokens()), &input, [keys, values]);
        store(own, [keys, values], rotation, self.chunk, cache, &mut multiplier.threads);
    }

    pub(super) fn latent_attention(self, block: &LatentAttention, cache: &mut Cache, rotation: &Rotation) {
        let Workspace { multiplier, residual, mixed, outputs, .. } = self.workspace;
        let [low_rank, latents, rotary_keys, queries, rotary_queries, by_head] = outputs;
        let (tokens, rank) = (residual.tokens(), block.latent.rows());
        let (routes, head_routes) = (&Route::direct(tokens), &Route::each(&block.key_up, tokens));

        let input = |token, row: &mut [Floats]| residual.normalized(&block.norm, token, row);
        let matrices = [&block.query_down, &block.latent, &block.rotary_key];
        multiplier.multiply(matrices, routes, &input, [low_rank, latents, rotary_keys]);
        cache.store(self.chunk, &mut multiplier.threads, |token, _, key, value| {
            normed_head(latents, Some(&block.latent_norm), token, 0, value);
            key[..rank].copy_from_slice(value);
            rotary_keys.copy_part(token, 0, &mut key[rank..]);
            rotation.apply(token, &mut key[rank..]);
        });

        let input = |token, row: &mut [Floats]| {
            low_rank.copy_row(token, row);
            normalize(&block.query_norm, row);
        };
        multiplier.multiply([&block.query, &block.rotary_query], routes, &input, [queries, rotary_queries]);
        let size = block.key_up.columns();
        let input = |index: usize, row: &mut [Floats]| {
            queries.copy_part(index % tokens, index / tokens * size, &mut cast_slice_mut(row)[..size]);
        };
        multiplier.multiply([&block.key_up], head_routes, &input, [by_head]);
        cache.attend(self.chunk, (block.heads, block.scale), &mut multiplier.threads, mixed, |token, head, query| {
            let (latent, rotary) = query.split_at_mut(rank);
            by_head.copy_part(head * tokens + token, 0, latent);
            rotary_queries.copy_part(token, head * rotary.len(), rotary);
            rotation.apply(token, rotary);
        });

        let input = |index: usize, row: &mut [Floats]| {
            mixed.head(index % tokens, index / tokens, None, &mut cast_slice_mut(row)[..rank]);
        };
        multiplier.multiply([&block.value_up], head_routes, &input, [by_head]);
        let heads = |token: usize, row: &mut [Floats]| {
            for (head, values) in cast_slice_mut(row).chunks_mut(block.value_up.rows()).take(block.heads).enumerate() {
                by_head.copy_part(head * tokens + token, 0, values);
            }
        };
        let result = low_rank;
        multiplier.multiply([&block.output], routes, &heads, [result]);
        residual.add(self.post, &mut multiplier.threads, |token, row| result.copy_row(token, row));
    }
}

fn store(
    own: &OwnKeys,
    [keys, values]: [&Outputs; 2],
    rotation: &Rotation,
    chunk: &Chunk,
    cache: &mut Cache,
    threads: &mut Threads,
) {
    cache.store(chunk, threads, |token, head, key, value| {
        normed_head(keys, own.key_norm.as_ref(), token, head, key);
        rotation.apply(token, key);
        normed_head(values, own.value_norm.as_ref(), token, head, value);
    });
}

/// Fills `values` with one head of a token's outputs.
fn normed_head(outputs: &Outputs, norm: Option<&Norm>, token: usize, head: usize, values: &mut [f32]) {
    outputs.copy_part(token, head * values.len(), values);
    if let Some(norm) = norm {
        elementwise::normalize(values, &norm.weight, norm.epsilon);
    }
}
