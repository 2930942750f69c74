//! Checks each stage by the distribution that it leaves.

use super::*;

const PLAIN: Sampling = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, ..Sampling::DEFAULT };

fn pick(sampling: Sampling, logits: &[f32], history: &[u32]) -> Option<u32> {
    sampling.pick((0..).zip(logits.iter().copied()), history)
}

/// Samples from probabilities of 0.1, 0.4, 0.2 and 0.3, and expects shares in proportion to `weights`.
#[track_caller]
fn assert_shares(sampling: Sampling, weights: [f32; 4]) {
    let (logits, history) = ([0.1f32, 0.4, 0.2, 0.3].map(f32::ln), [0; 200]);
    let mut shares = [0.0; 4];
    for seed in 0..200 {
        for position in 0..200 {
            let token = pick(Sampling { seed, ..sampling }, &logits, &history[..position]).unwrap();
            shares[token as usize] += 1.0 / 40_000.0;
        }
    }
    for (share, weight) in shares.into_iter().zip(weights) {
        let expected = weight / weights.iter().sum::<f32>();
        assert!((share - expected).abs() <= 0.04 * expected + 0.002 * weight.min(1.0), "{shares:?}");
    }
}

#[test]
fn each_stage_leaves_the_right_distribution() {
    assert_shares(PLAIN, [1.0, 4.0, 2.0, 3.0]);
    assert_shares(Sampling::GREEDY, [0.0, 1.0, 0.0, 0.0]);
    assert_shares(Sampling { temperature: 0.5, ..PLAIN }, [1.0, 16.0, 4.0, 9.0]);
    assert_shares(Sampling { top_k: 2, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
    assert_shares(Sampling { top_p: 0.75, ..PLAIN }, [0.0, 4.0, 2.0, 3.0]);
    assert_shares(Sampling { top_p: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
    assert_shares(Sampling { min_p: 0.6, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
    assert_shares(Sampling { top_k: 3, top_p: 0.75, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
}

#[test]
fn penalties_demote_recent_tokens() {
    let greedy = Sampling { penalty_window: 2, ..Sampling::GREEDY };
    let repeat = Sampling { repeat_penalty: 2.0, ..greedy };
    assert_eq!(pick(repeat, &[3.0, 2.0], &[0]), Some(1));
    assert_eq!(pick(repeat, &[-2.0, -3.0], &[0]), Some(1));
    assert_eq!(pick(repeat, &[3.0, 2.0], &[0, 7, 7]), Some(0));
    assert_eq!(pick(Sampling { presence_penalty: 0.7, ..greedy }, &[3.0, 2.0], &[0, 0]), Some(0));
    assert_eq!(pick(Sampling { presence_penalty: 1.1, ..greedy }, &[3.0, 2.0], &[0]), Some(1));
    assert_eq!(pick(Sampling { frequency_penalty: 0.7, ..greedy }, &[3.0, 2.0], &[0, 0]), Some(1));
}

#[test]
fn the_candidates_asked_for_stand_in_for_the_vocabulary() {
    let penalised = Sampling { presence_penalty: 9.0, ..Sampling::DEFAULT };
    for seed in 0..100 {
        let logits: Vec<f32> = (0..1000).map(|token| gumbel(mix(seed << 32 | token))).collect();
        let mut ranked: Vec<Candidate> = (0..).zip(logits.iter().copied()).collect();
        ranked.sort_by(best_first);
        let history: Vec<u32> = ranked[..64].iter().map(|&(token, _)| token).collect();
        for sampling in [Sampling::DEFAULT, Sampling::GREEDY, penalised] {
            let sampling = Sampling { seed, ..sampling };
            let best = ranked[..sampling.candidates().unwrap()].iter().copied();
            assert_eq!(sampling.pick(best, &history), pick(sampling, &logits, &history));
        }
    }
    assert_eq!(PLAIN.candidates(), None);
    assert_eq!(Sampling { presence_penalty: -1.0, ..Sampling::DEFAULT }.candidates(), None);
}

#[test]
fn unusable_logits_are_refused() {
    for logits in [&[1.0, f32::NAN][..], &[1.0, f32::INFINITY], &[f32::NEG_INFINITY], &[]] {
        assert_eq!(pick(PLAIN, logits, &[]), None);
    }
    assert_eq!(pick(PLAIN, &[f32::NEG_INFINITY, -80.0], &[]), Some(1));
}

#[test]
fn odds_are_the_logarithms_of_the_softmax() {
    let logits = [0.1f32, 0.4, 0.0, 0.5].map(|share| share.ln() + 70.0);
    let odds = Odds::of(1, [3, 2].into_iter().map(|token| (token, logits[token as usize])), &logits);
    assert!((odds.logprob.exp() - 0.4).abs() < 1e-5 && (odds.best[0].1.exp() - 0.5).abs() < 1e-5, "{odds:?}");
    assert_eq!(odds.best[1], (2, -9999.0));
}

#[test]
fn a_grammar_masks_what_cannot_follow_and_resumes_anywhere() {
    let tokens = ["", "", "a", "b", "ab", "c"].map(|text| text.as_bytes().to_vec()).into();
    let grammars = Grammars::new(&Spellings { tokens, stops: vec![0] }).unwrap();
    let allowed = |answer: &[u32]| {
        // A model's output may be longer than its vocabulary.
        let mut logits = [0.0; 40];
        grammars.start(r#"start: "ab" (<[1]> "c")?"#.into(), answer).unwrap().mask(&mut logits).unwrap();
        (0..40).filter(|&token| logits[token] == 0.0).collect::<Vec<_>>()
    };
    assert_eq!(allowed(&[]), [2, 4]);
    assert_eq!(allowed(&[2, 3]), [0, 1]);
    assert_eq!(allowed(&[4, 1]), [5]);
    assert!(grammars.start("start: missing".into(), &[]).is_err());
}
