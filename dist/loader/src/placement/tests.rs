//! The planner on made-up machines, with a back end whose sums are simple.

use kiln_abi::{Footprint, Hold};
use kiln_gguf::{Format, Gguf};
use kiln_model::seeded::Recipe;
use kiln_model::{Family, Plan};

use super::*;

const CPU: usize = 9;
/// Bytes of an attention step and of a network. A cache takes one for every 64 tokens.
const ATTENTION: u64 = 100;
const NETWORK: u64 = 1600;

fn anatomy(family: Family, experts: usize) -> Anatomy {
    let small = Recipe { layers: 8, width: 8, inner: 8, head_size: 8, experts, ..Recipe::new(family, Format::F16) };
    Anatomy::of(&Plan::read(&Gguf::from_bytes(small.generate()).unwrap()).unwrap())
}

fn footprint(anatomy: &Anatomy, assignment: &Assignment) -> Footprint {
    let berths = 2 * NETWORK * u64::from(assignment.sites.contains(&Site::Streamed));
    let mut total = Footprint { scratch: u64::from(assignment.chunk_tokens) / 16 + berths, ..Footprint::default() };
    for (step, site) in assignment.sites.iter().enumerate() {
        match site.hold() {
            Hold::Absent | Hold::Streamed => {}
            Hold::Paged => {
                total.weights += NETWORK * u64::from(assignment.expert_slots) / u64::from(anatomy.experts);
                total.pinned += NETWORK;
            }
            Hold::Whole if anatomy.networks.contains(&step) => total.weights += NETWORK,
            Hold::Whole => {
                total.weights += ATTENTION;
                total.caches += u64::from(assignment.context * assignment.sequences) / 64;
            }
        }
    }
    total
}

fn machine(cards: &[u64], host_bytes: u64) -> Budgets {
    let cards = cards.iter().enumerate().map(|(device, &bytes)| Budget { device, bytes }).collect();
    Budgets { cards, cpu: Some(CPU), host_bytes, pinned_bytes: host_bytes, shared_bytes: 0 }
}

fn with_planner<T>(anatomy: &Anatomy, budgets: &Budgets, plan: impl FnOnce(&mut Planner) -> T) -> T {
    plan(&mut Planner::new(anatomy, budgets, 1, &mut |_, assignment| Ok(footprint(anatomy, assignment))))
}

/// The line that a user would see.
fn line(anatomy: &Anatomy, budgets: &Budgets) -> String {
    let placement = with_planner(anatomy, budgets, |planner| planner.best(Contexts::for_at_least(0, 1 << 17)));
    let names = |device| (if device == CPU { "CPU".into() } else { format!("GPU {device}") }, String::new());
    let summary = |placement| Summary::of(&placement, anatomy, Some((CPU, 0)), names).line().replace(" on ", "");
    placement.unwrap().map_or("nowhere".into(), summary)
}

#[test]
fn a_dense_model_takes_one_card_then_several_then_the_cpu() {
    let llama = anatomy(Family::Llama, 0);
    let line = |cards, host| line(&llama, &machine(cards, host));
    assert_eq!(line(&[20_000, 90_000], 0), "GPU 0 for all layers and the output, context 32768");
    assert_eq!(line(&[14_500, 9000], 0), "GPU 0 for all layers and the output, context 4096");
    assert_eq!(line(&[9000, 90_000], 0), "GPU 1 for all layers and the output, context 32768");
    assert_eq!(
        line(&[10_000, 2000, 6000], 0),
        "GPU 2 for layers 0 to 2; GPU 0 for layers 3 to 7 and the output, context 8192"
    );
    assert_eq!(
        line(&[10_000], 90_000),
        "GPU 0 for all layers and the output; CPU for the feed-forward networks of 6 layers, which prefill streams to \
         the GPU, context 8192"
    );
    assert_eq!(line(&[2200], 90_000), "GPU 0 for layer 7 and the output; CPU for layers 0 to 6, context 4096");
    assert_eq!(line(&[50], 90_000), "CPU for all layers and the output, context 32768");
    assert_eq!(line(&[10_000], 1000), "nowhere");
}

#[test]
fn routed_experts_leave_the_card_first() {
    let mixture = anatomy(Family::Qwen3Moe, 32);
    let paged = |cards| line(&mixture, &machine(cards, 90_000));
    let says = |layers, slots, context| {
        format!(
            "GPU 0 for all layers and the output, with the routed experts of {layers} layers in host memory \
             ({slots} of each cached), context {context}"
        )
    };
    assert_eq!(paged(&[13_000]), says(3, 16, 8192));
    assert_eq!(paged(&[5000]), says(8, 8, 4096));
    let unpinned = line(&mixture, &Budgets { pinned_bytes: 0, ..machine(&[10_000], 90_000) });
    assert!(unpinned.contains("GPU 0 for all layers and the output; CPU for the experts of 6 layers"), "{unpinned}");
}

#[test]
fn a_refusal_says_what_would_fit() {
    let llama = anatomy(Family::Llama, 0);
    let problem = |host, context| {
        let shortfall =
            with_planner(&llama, &machine(&[], host), |planner| planner.shortfall(Contexts::exactly(context)));
        shortfall.unwrap().unwrap().explain("little")
    };
    assert_eq!(problem(15_000, 65_536).fix, "pass --ctx 8192, with which it fits");
    assert!(problem(9000, 512).fix.starts_with("use a model or a quantisation of up to"));
}

#[test]
fn every_plan_holds_each_step_once_and_keeps_within_its_budgets() {
    let models = [(Family::Llama, 0), (Family::Qwen3Moe, 8), (Family::Gemma4, 0), (Family::DeepSeek2, 8)];
    let mut rng = fastrand::Rng::with_seed(1);
    for anatomy in models.map(|(family, experts)| anatomy(family, experts)) {
        for _ in 0..300 {
            let cards: Vec<_> = (0..rng.usize(..4)).map(|_| rng.u64(..20_000) >> rng.u32(..5)).collect();
            let budgets = Budgets { pinned_bytes: rng.u64(..20_000), ..machine(&cards, 20_000) };
            let needed = rng.usize(..9000);
            let placement =
                with_planner(&anatomy, &budgets, |planner| planner.best(Contexts::for_at_least(needed, 8192)));
            let placement = placement.unwrap().expect("the host alone has room");
            assert!((needed.min(8192)..=8192).contains(&placement.context()));
            assert!(placement.host_bytes() <= budgets.host_bytes);
            let mut next = 0;
            for Part { budget, assignment, .. } in &placement.0 {
                assert!(footprint(&anatomy, assignment).on_device() <= budget.bytes);
                let held: Vec<_> =
                    (0..anatomy.steps()).filter(|&step| assignment.sites[step] != Site::Elsewhere).collect();
                assert!(
                    anatomy.cuts.contains(&next) && held.iter().copied().eq(next..next + held.len()),
                    "{placement:?}"
                );
                next += held.len();
            }
            assert_eq!(next, anatomy.steps());
        }
    }
}

#[test]
fn no_cut_parts_a_cache_from_its_readers() {
    let gemma = anatomy(Family::Gemma4, 0);
    assert_eq!(gemma.cuts, [0, gemma.steps() - 1]);
    assert_eq!(anatomy(Family::Gemma3, 0).cuts.len(), 9);
}
