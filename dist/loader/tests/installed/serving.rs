//! The server on a simulated card: many answers at once, forks of a cache, and a fault in the middle.

use kiln_gguf::Format;
use kiln_http::Server;
use kiln_model::Family;
use kiln_model::seeded::Recipe;
use serde_json::{Value, json};

use crate::world::{BLACKWELL, World, assert_says};

/// Three sampled answers to one chat and then to its next turn, the tokens reused for that, and the server's notes.
fn converse(profile: &str, family: Family) -> (Value, u64, String) {
    let world = World::new(profile);
    world.write_model(&Recipe { width: 48, inner: 40, head_size: 32, ..Recipe::new(family, Format::F16) });
    let server = Server::start(&mut world.command("serve model.gguf --ctx 128 --parallel 4")).unwrap();
    let ask = |contents: &[&str]| {
        let messages = Value::from_iter(contents.iter().map(|content| json!({"role": "user", "content": content})));
        let body =
            json!({"model": "model", "messages": messages, "n": 3, "seed": 1, "max_tokens": 8, "ignore_eos": true});
        server.post("/v1/chat/completions", &body).unwrap().json(200).unwrap()
    };
    let [first, next] = [&["Hello"][..], &["Hello", "Yes"]].map(ask);
    let reused = next["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    (json!([first["choices"], next["choices"]]), reused, server.notes())
}

#[test]
#[ignore = "needs a dist"]
fn answers_on_a_card_are_those_of_the_cpu_even_across_a_fault() {
    let hopper = BLACKWELL.replace("12.0", "9.0");
    for family in [Family::Llama, Family::Qwen35] {
        let ((expected, ..), (answers, reused, notes)) = (converse("", family), converse(&hopper, family));
        assert!(reused > 0 && !notes.contains("using cpu"), "{family}: {notes}");
        assert_eq!(answers, expected, "{family}");
    }
    let faulty = format!("{hopper}fault = 'illegal-instruction'\nfault_after_launches = 80");
    let (answers, _, notes) = converse(&faulty, Family::Llama);
    assert_says(&notes, &["using cuda_v13/sm_90", "is rejected", "using "]);
    assert_eq!(answers, converse("", Family::Llama).0);
}
