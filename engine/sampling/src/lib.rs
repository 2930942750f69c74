//! Chooses the next token from logits.
//!
//! The stages run in llama.cpp's order: penalties, top-k, top-p, min-p, temperature. There is no
//! state: a choice depends only on the settings, the logits and the tokens so far, so an answer that
//! is resumed in another process goes on as it would have.

mod grammar;
mod odds;

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

pub use grammar::{Grammars, Parser, Spellings};
pub use odds::Odds;

/// A token and its logit.
pub type Candidate = (u32, f32);

/// How tokens are chosen.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampling {
    /// Divides the logits. 0 always takes the best token.
    pub temperature: f32,
    /// Keeps this many of the best tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest best tokens that hold this share of the probability. 1 keeps all.
    pub top_p: f32,
    /// Keeps tokens at least this likely, relative to the best one. 0 keeps all.
    pub min_p: f32,
    /// Divides a recent token's positive logit, or multiplies its negative one. 1 does nothing.
    pub repeat_penalty: f32,
    /// Subtracted once from a recent token's logit.
    pub presence_penalty: f32,
    /// Subtracted from a recent token's logit for each time that it occurs.
    pub frequency_penalty: f32,
    /// How many of the last tokens count as recent.
    pub penalty_window: usize,
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl Sampling {
    pub const DEFAULT: Self = Self {
        temperature: 0.8,
        top_k: 40,
        top_p: 0.95,
        min_p: 0.05,
        repeat_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        penalty_window: 64,
        seed: 0,
    };

    /// Always takes the best token.
    pub const GREEDY: Self = Self { temperature: 0.0, ..Self::DEFAULT };

    /// How many of the best tokens give [`pick`](Self::pick) the same result as the whole vocabulary
    /// would, or `None` if it needs all logits.
    pub fn candidates(&self) -> Option<usize> {
        let promotes = self.repeat_penalty < 1.0 || self.presence_penalty.min(self.frequency_penalty) < 0.0;
        let count = self.kept()?.saturating_add(self.window());
        (!promotes).then_some(count)
    }

    /// Whether every setting is a finite number.
    pub fn is_finite(&self) -> bool {
        let Self { temperature, top_p, min_p, repeat_penalty, presence_penalty, frequency_penalty, .. } = *self;
        [temperature, top_p, min_p, repeat_penalty, presence_penalty, frequency_penalty].into_iter().all(f32::is_finite)
    }

    /// Chooses the token that follows `history`, the whole sequence so far, from candidates in any
    /// order. For all logits, pass `(0..).zip(logits.iter().copied())`.
    ///
    /// Returns `None` if the logits are unusable: one is NaN or +∞, or none is finite.
    pub fn pick(&self, candidates: impl IntoIterator<Item = Candidate>, history: &[u32]) -> Option<u32> {
        let mut pool: Vec<Candidate> = candidates.into_iter().collect();
        if pool.iter().any(|&(_, logit)| logit.is_nan() || logit == f32::INFINITY) {
            return None;
        }
        pool.retain(|&(_, logit)| logit.is_finite());
        self.penalise(&mut pool, history);
        let (best_token, best_logit) = pool.iter().copied().min_by(best_first)?;
        if self.kept() == Some(1) {
            return Some(best_token);
        }
        self.truncate(&mut pool, best_logit);

        // The best token after Gumbel noise is a draw from the softmax. Unlike a walk along the
        // cumulative distribution, it rarely changes when another back end rounds the logits its own way.
        let stream = mix(mix(self.seed) ^ history.len() as u64);
        let noisy = pool.iter().map(|&(token, logit)| {
            (token, (logit - best_logit) / self.temperature + gumbel(mix(stream ^ u64::from(token))))
        });
        Some(noisy.min_by(best_first).map_or(best_token, |(token, _)| token))
    }

    /// How many tokens survive top-k, if it is on.
    fn kept(&self) -> Option<usize> {
        if self.temperature <= 0.0 { Some(1) } else { (self.top_k > 0).then_some(self.top_k) }
    }

    /// How many of the last tokens are penalised.
    fn window(&self) -> usize {
        let neutral = (self.repeat_penalty, self.presence_penalty, self.frequency_penalty) == (1.0, 0.0, 0.0);
        if neutral { 0 } else { self.penalty_window }
    }

    fn penalise(&self, pool: &mut [Candidate], history: &[u32]) {
        let mut recent = history[history.len().saturating_sub(self.window())..].to_vec();
        if recent.is_empty() {
            return;
        }
        recent.sort_unstable();
        for (token, logit) in pool {
            let from_token = &recent[recent.partition_point(|other| other < token)..];
            let count = from_token.iter().take_while(|&other| other == token).count();
            if count > 0 {
                *logit *= if *logit > 0.0 { self.repeat_penalty.recip() } else { self.repeat_penalty };
                *logit -= self.presence_penalty + self.frequency_penalty * count as f32;
            }
        }
    }

    /// Applies top-k, top-p and min-p.
    fn truncate(&self, pool: &mut Vec<Candidate>, best_logit: f32) {
        if let Some(kept) = self.kept().filter(|&kept| kept < pool.len()) {
            pool.select_nth_unstable_by(kept, best_first);
            pool.truncate(kept);
        }
        let floor = best_logit + self.min_p.ln();
        if self.top_p >= 1.0 {
            return pool.retain(|&(_, logit)| logit >= floor);
        }

        let weight = |&(_, logit): &Candidate| f64::from((logit - best_logit).exp());
        let total: f64 = pool.iter().map(weight).sum();
        let mut wanted = total * f64::from(self.top_p);
        // Tokens below this weight cannot fill the tail even all together, so they need no sorting.
        let negligible = (total - wanted) / pool.len() as f64;
        let floor = floor.max(best_logit + negligible.ln() as f32);
        pool.retain(|&(_, logit)| logit >= floor);
        pool.sort_unstable_by(best_first);
        let last = pool.iter().position(|candidate| {
            wanted -= weight(candidate);
            wanted <= 0.0
        });
        pool.truncate(last.map_or(pool.len(), |last| last + 1));
    }
}

/// Higher logits first, and among equals the lower token.
fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// One step of SplitMix64.
fn mix(bits: u64) -> u64 {
    let bits = bits.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// Turns random bits into standard Gumbel noise.
fn gumbel(bits: u64) -> f32 {
    let uniform = ((bits >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
    -(-uniform.ln() as f32).ln()
}

#[cfg(test)]
mod tests;
