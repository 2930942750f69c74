//! Slots, the queue, loading and unloading, faults, and the end.

use std::io::Write;
use std::net::TcpStream;
use std::thread;

use sha2::{Digest, Sha256};

use super::*;

fn signal(process: u32, signal: i32) {
    // SAFETY: the process is one that this test started.
    assert_eq!(unsafe { libc::kill(process as i32, signal) }, 0);
}

fn long(seed: u64) -> Value {
    request(json!({"prompt": "a", "max_tokens": 1000, "ignore_eos": true, "seed": seed}))
}

fn in_flight(server: &Server) -> u64 {
    server.metric("answers_running").unwrap() + server.metric("answers_waiting").unwrap()
}

fn loaded(server: &Server) -> Vec<Value> {
    get(server, "/api/ps")["models"].as_array().unwrap().iter().map(|model| model["name"].clone()).collect()
}

#[test]
fn a_full_queue_is_refused_until_a_client_leaves_and_sigterm_drains_it() {
    let install = Install::new();
    let mut server = serve(&install, "--parallel 1 --queue 1");
    let worker = server.workers().unwrap()[0];
    signal(worker, libc::SIGSTOP);
    let (mut leaver, body) = (TcpStream::connect(&server.address).unwrap(), long(1).to_string());
    write!(leaver, "POST {COMPLETE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len())
        .unwrap();
    thread::scope(|scope| {
        let ask = || scope.spawn(|| post(&server, COMPLETE, long(2))["usage"]["completion_tokens"].take());
        let first = ask();
        eventually(|| in_flight(&server) == 2);
        let refused = server.post(COMPLETE, &long(3)).unwrap();
        assert!(refused.status() == 503 && refused.0.headers().contains_key("retry-after"));
        drop(leaver);
        eventually(|| in_flight(&server) == 1);
        let second = ask();
        eventually(|| in_flight(&server) == 2);

        signal(server.process.id(), libc::SIGTERM);
        eventually(|| TcpStream::connect(&server.address).is_err());
        signal(worker, libc::SIGCONT);
        assert_eq!([first.join().unwrap(), second.join().unwrap()], [1000, 1000]);
    });
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_client_that_leaves_frees_its_slot() {
    let install = Install::new();
    let server = serve(&install, "--parallel 1 --ctx 1000000");
    let endless = request(json!({"prompt": "a", "max_tokens": 999_000, "ignore_eos": true, "stream": true}));
    assert!(server.post(COMPLETE, &endless).unwrap().events().next().is_some());
    assert_eq!(post(&server, COMPLETE, long(1))["usage"]["completion_tokens"], 1000);
    assert_eq!(server.metric("abandoned_answers_total").unwrap(), 1);
}

#[test]
fn answers_in_flight_lose_nothing_with_their_worker() {
    let install = Install::new();
    let server = serve(&install, "--ctx 8192");
    // The schema gives the whole answer, so any token that is lost or repeated shows.
    let texts = ["a", "b", "c"].map(|letter| json!(String::from_iter((0..800).map(|at| format!("{letter}{at}")))));
    let start = |text: &Value| {
        let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": text}}});
        server.post(CHAT, &chat(json!({"response_format": format, "stream": true}))).unwrap()
    };
    let streams = texts.each_ref().map(start);
    eventually(|| server.metric("generated_tokens_total").unwrap() > 10);
    signal(server.workers().unwrap()[0], libc::SIGKILL);
    for (stream, text) in streams.into_iter().zip(texts) {
        let events: Vec<_> = stream.events().map(Result::unwrap).collect();
        assert_eq!(joined(&events, "/choices/0/delta/content"), text.to_string());
    }
    assert!(server.notes().contains("SIGKILL"), "{}", server.notes());
}

#[test]
fn the_caches_take_the_shape_that_requests_call_for() {
    let install = Install::new();
    // A quarter of this holds 32,768 tokens of the model.
    let server = serve(&install, "--ctx 16384 --cpu-memory 64MiB");
    let shape = || ["context_length", "slots"].map(|key| get(&server, "/api/ps")["models"][0][key].as_u64().unwrap());
    assert_eq!(shape(), [16_384, 2]);
    let crowd = post(&server, COMPLETE, request(json!({"prompt": "a", "n": 8, "ignore_eos": true})));
    assert_eq!((&crowd["usage"]["completion_tokens"], shape()), (&(8 * 16).into(), [1024, 32]));

    // The answer outgrows the context that it starts in.
    let body = request(json!({"prompt": [1], "max_tokens": 1100, "ignore_eos": true, "logit_bias": {"260": 100}}));
    assert_eq!(post(&server, COMPLETE, body)["choices"][0]["text"], " w1".repeat(1100));
    assert_eq!((shape(), server.metric("model_loads_total").unwrap()), ([16_384, 2], 3));
}

#[test]
fn models_load_on_demand_make_room_and_unload_when_idle() {
    let install = Install::new();
    let weights = Recipe::new(Family::Qwen2, Format::F32).generate();
    let digest = format!("{:x}", Sha256::digest(&weights));
    let layer = json!({"mediaType": "application/vnd.ollama.image.model", "digest": format!("sha256:{digest}")});
    install.write(&format!("ollama/blobs/sha256-{digest}"), weights);
    install.write("ollama/manifests/registry.ollama.ai/library/other/latest", json!({"layers": [layer]}).to_string());
    let server = serve(&install, "--max-models 1");
    assert_eq!(joined(get(&server, "/v1/models")["data"].as_array().unwrap(), "/id"), format!("{NAME}other:latest"));
    assert_eq!(loaded(&server), [NAME]);

    post(&server, CHAT, chat(json!({"model": "other", "max_tokens": 1})));
    assert_eq!((loaded(&server), server.workers().unwrap().len()), (vec!["other:latest".into()], 1));
    assert_eq!(post(&server, "/api/generate", request(json!({"keep_alive": "300ms"})))["done_reason"], "load");
    eventually(|| server.workers().unwrap().is_empty());
    assert!(loaded(&server).is_empty());

    let family = |server| post(server, "/api/show", request(json!({})))["details"]["family"].take();
    let text = |server| post(server, COMPLETE, request(json!({"prompt": "a", "seed": 1})))["choices"][0]["text"].take();
    let before = text(&server);
    install.write(MODEL, Recipe::new(Family::Qwen3, Format::F32).generate());
    assert!(text(&server) != before && family(&server) == "qwen3", "a file that was replaced is loaded anew");
    assert_eq!(post(&server, "/api/chat", request(json!({"keep_alive": 0})))["done_reason"], "unload");
    assert!(loaded(&server).is_empty());
}

#[test]
fn sixty_four_clients_lose_and_cross_no_answer() {
    let install = Install::new();
    let outcome = kiln_http::soak::run(&serve(&install, ""), NAME, Duration::from_secs(4)).unwrap();
    assert!(outcome.checked > 0 && outcome.left > 0 && outcome.refused > 0);
}
