//! The arguments that say how tokens are chosen.

use std::ops::RangeInclusive;

use kiln_sampling::Sampling;

const DEFAULT: Sampling = Sampling::DEFAULT;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingArgs {
    /// Temperature; 0 always takes the likeliest token
    #[arg(long, alias = "temperature", value_name = "T", default_value_t = DEFAULT.temperature)]
    #[arg(value_parser = within(0.0..=100.0))]
    temp: f32,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = DEFAULT.top_k)]
    top_k: usize,
    /// Keep the fewest tokens that hold this share of the probability
    #[arg(long, value_name = "P", default_value_t = DEFAULT.top_p, value_parser = within(0.0..=1.0))]
    top_p: f32,
    /// Keep tokens at least this likely, relative to the likeliest
    #[arg(long, value_name = "P", default_value_t = DEFAULT.min_p, value_parser = within(0.0..=1.0))]
    min_p: f32,
    /// Scale down the logits of recent tokens; 1 does nothing
    #[arg(long, value_name = "X", default_value_t = DEFAULT.repeat_penalty, value_parser = within(0.01..=100.0))]
    repeat_penalty: f32,
    /// Subtract this from the logit of each recent token
    #[arg(long, value_name = "X", default_value_t = DEFAULT.presence_penalty, value_parser = within(-100.0..=100.0))]
    presence_penalty: f32,
    /// Subtract this for each recent use of a token
    #[arg(long, value_name = "X", default_value_t = DEFAULT.frequency_penalty, value_parser = within(-100.0..=100.0))]
    frequency_penalty: f32,
    /// How many of the last tokens count as recent
    #[arg(long, value_name = "N", default_value_t = DEFAULT.penalty_window)]
    repeat_last_n: usize,
    /// The same seed gives the same answer [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl SamplingArgs {
    pub fn resolve(&self) -> Sampling {
        Sampling {
            temperature: self.temp,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repeat_penalty: self.repeat_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            penalty_window: self.repeat_last_n,
            seed: self.seed.unwrap_or_else(|| fastrand::u64(..)),
        }
    }
}

fn within(range: RangeInclusive<f32>) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}
