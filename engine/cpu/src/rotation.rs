//! Rotary position embedding, with the sines and cosines of a chunk worked out once for all layers.

use kiln_model::Chunk;
use kiln_model::plan::{Pairing, Rope};

/// For the few kinds of rope that a model has.
pub struct Rotations<'a> {
    chunk: &'a Chunk,
    known: Vec<Rotation>,
}

pub struct Rotation {
    rope: Rope,
    /// For each token, the cosine of each pair and then its sine.
    turns: Vec<f32>,
}

impl<'a> Rotations<'a> {
    pub fn new(chunk: &'a Chunk) -> Self {
        Self { chunk, known: Vec::new() }
    }

    pub fn of(&mut self, rope: &Rope) -> &Rotation {
        let index = self.known.iter().position(|rotation| rotation.rope == *rope).unwrap_or_else(|| {
            self.known.push(Rotation::new(rope, self.chunk));
            self.known.len() - 1
        });
        &self.known[index]
    }
}

impl Rotation {
    fn new(rope: &Rope, chunk: &Chunk) -> Self {
        let mut turns = Vec::with_capacity(2 * rope.frequencies.len() * chunk.tokens.len());
        for (_, position) in chunk.places() {
            let angles = rope.frequencies.iter().map(|frequency| position as f32 * frequency);
            turns.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|value| value * rope.magnitude));
        }
        Self { rope: rope.clone(), turns }
    }

    pub fn apply(&self, token: usize, head: &mut [f32]) {
        let pairs = self.rope.frequencies.len();
        let (cosines, sines) = self.turns[2 * pairs * token..][..2 * pairs].split_at(pairs);
        let turns = cosines.iter().zip(sines);
        let turn = |x: &mut f32, y: &mut f32, (cos, sin)| (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
        match self.rope.pairing {
            Pairing::Adjacent => head.as_chunks_mut().0.iter_mut().zip(turns).for_each(|([x, y], by)| turn(x, y, by)),
            Pairing::Halves => {
                let (xs, ys) = head.split_at_mut(pairs);
                xs.iter_mut().zip(ys).zip(turns).for_each(|((x, y), by)| turn(x, y, by));
            }
        }
    }
}
