//! The best few of many candidates, in one pass.

use kiln_abi::Candidate;

/// The best `count` candidates (at least one), ordered by [`Candidate::rank`].
pub fn select_top(candidates: impl Iterator<Item = Candidate>, count: usize) -> Vec<Candidate> {
    let room = 2 * count + 32;
    let mut kept = Vec::with_capacity(room);
    let mut floor = f32::NEG_INFINITY;
    for candidate in candidates {
        // Nearly all stop here. NaN does not.
        if candidate.logit < floor {
            continue;
        }
        kept.push(candidate);
        if kept.len() == room {
            floor = kept.select_nth_unstable_by(count - 1, Candidate::rank).1.logit;
            kept.truncate(count);
        }
    }
    kept.sort_unstable_by(Candidate::rank);
    kept.truncate(count);
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_full_sort_on_ties_and_nan() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let logit = |rng: &mut fastrand::Rng| if rng.u32(..300) == 0 { f32::NAN } else { rng.i8(..).into() };
            let mut all: Vec<_> =
                (0..rng.u32(1..900)).map(|token| Candidate { token, logit: logit(&mut rng) }).collect();
            rng.shuffle(&mut all);
            let count = rng.usize(1..60);
            let top = select_top(all.iter().copied(), count);
            all.sort_by(Candidate::rank);
            assert!(top.iter().map(|c| c.token).eq(all.iter().take(count).map(|c| c.token)));
            assert_eq!(top[0].logit.is_nan(), all.iter().any(|c| c.logit.is_nan()));
        }
    }
}
