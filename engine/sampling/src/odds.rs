//! Log-probabilities, as the model gives them: before any penalty, mask or temperature.

use serde::{Deserialize, Serialize};

use crate::Candidate;

/// Stands for a probability of 0, whose logarithm JSON cannot hold.
const IMPOSSIBLE: f32 = -9999.0;

/// How likely a chosen token was, and what else was likely.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Odds {
    pub logprob: f32,
    /// The likeliest tokens with their log-probabilities, best first.
    pub best: Vec<(u32, f32)>,
}

impl Odds {
    /// `best` are the candidates to report, out of all `logits`.
    pub fn of(token: u32, best: impl Iterator<Item = Candidate>, logits: &[f32]) -> Self {
        let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum();
        let logprob = |logit: f32| (logit - peak - total.ln() as f32).max(IMPOSSIBLE);
        let best = best.map(|(token, logit)| (token, logprob(logit))).collect();
        Self { logprob: logprob(logits[token as usize]), best }
    }
}
