//! Lengths of time as Ollama's clients write them.

use std::time::Duration;

const UNITS: [(&str, f64); 7] =
    [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];

/// Seconds, or a sum such as `1h30m`. A negative one is for ever.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let size = text.strip_prefix('-').unwrap_or(text);
    let seconds = size.parse().ok().or_else(|| sum(size)).filter(|seconds: &f64| *seconds >= 0.0);
    let seconds = seconds.ok_or("must be a number of seconds, or a time such as 10m or 1h30m")?;
    let is_negative = size != text && seconds > 0.0;
    Ok(Duration::try_from_secs_f64(seconds).ok().filter(|_| !is_negative).unwrap_or(Duration::MAX))
}

fn sum(mut text: &str) -> Option<f64> {
    let mut seconds = None;
    while !text.is_empty() {
        let (number, rest) = text.split_at(text.find(char::is_alphabetic)?);
        let (rest, unit) = UNITS.iter().find_map(|(name, unit)| Some((rest.strip_prefix(name)?, unit)))?;
        *seconds.get_or_insert(0.0) += number.parse::<f64>().ok()? * unit;
        text = rest;
    }
    seconds
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_seconds_sums_and_for_ever() {
        for (text, seconds) in [("0", 0.0), ("-0", 0.0), ("2.5", 2.5), ("250ms", 0.25), ("1h30m", 5400.0)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs_f64(seconds)), "{text}");
        }
        assert!(["-1", "-5m", "1e30"].map(parse_duration) == [Ok(Duration::MAX); 3]);
        assert!(["", "m", "5 m", "1h30", "NaN", "--1"].map(parse_duration).iter().all(Result::is_err));
    }
}
