//! What each command prints, and how it ends.

use std::fs;

use crate::install::{CPU, Install, MODEL};

/// The answer of `kiln run` with at most 30 tokens.
#[track_caller]
fn answer(install: &Install, arguments: &[&str], stdin: &str) -> String {
    let outcome = install.run(&[&["run", MODEL, "-n", "30"], arguments].concat(), stdin);
    assert!(outcome.status == 0 && outcome.stderr.contains(CPU), "{outcome:?}");
    outcome.stdout
}

#[test]
fn a_piped_prompt_is_answered_like_a_typed_one() {
    let install = Install::new();
    let typed = answer(&install, &["one\ntwo", "--temp", "0"], "");
    assert_eq!(answer(&install, &["--temp", "0"], "\u{feff}one\r\ntwo\r\n"), typed);
    for other in [&["--system", "Be brief."][..], &["--raw"]] {
        assert_ne!(answer(&install, &[&["one\ntwo", "--temp", "0"], other].concat(), ""), typed);
    }
}

#[test]
fn a_seed_repeats_an_answer_and_a_stop_string_ends_it() {
    let install = Install::new();
    let whole = answer(&install, &["Hi", "--seed", "1"], "");
    assert_ne!(answer(&install, &["Hi", "--seed", "2"], ""), whole);
    let (before, _) = whole.split_once(" w").unwrap();
    assert_eq!(answer(&install, &["Hi", "--seed", "1", "--stop", " w"], ""), format!("{before}\n"));
}

#[test]
fn reasoning_goes_to_stderr() {
    let install = Install::new();
    let mut model = fs::read(install.path(MODEL)).unwrap();
    let opening = model.windows(10).position(|bytes| bytes == b"assistant:").unwrap();
    model[opening..][..10].copy_from_slice(b"   <think>");
    install.write(MODEL, model);
    let outcome = install.run(&["run", MODEL, "Hi", "-n", "30", "--seed", "1"], "");
    assert!(outcome.stdout == "\n" && outcome.stderr.split_once("context").unwrap().1.contains(" w"), "{outcome:?}");
}

#[test]
fn a_full_context_is_reported() {
    let outcome = Install::new().run(&["run", MODEL, "--raw", "Hi", "--ctx", "8", "--temp", "0"], "");
    assert!(outcome.status == 0 && outcome.stderr.contains("context of 8 tokens is full"), "{outcome:?}");
}

#[test]
fn a_closed_stdout_ends_the_program_quietly() {
    let install = Install::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = install.kiln(&["run", MODEL, "Hi", "--variant", CPU]).stdout(writer).output().unwrap();
    assert!(output.status.success());
    assert_eq!(String::from_utf8(output.stderr).unwrap().lines().count(), 1);
}

#[test]
fn bad_requests_get_one_message_and_lose_nothing() {
    let install = Install::new();
    install.write("page.gguf", "<!DOCTYPE html>");
    install.write("out", "earlier");
    let long = "x".repeat(9000);
    let cases: [(&[&str], &[u8], i32, &str); 13] = [
        (&["run", MODEL, "--raw", &long], b"", 1, "9004 tokens, but the context holds 8192"),
        (&["run", MODEL, "--raw", "Hello", "--ctx", "4"], b"", 1, "9 tokens, but the context holds 4"),
        (&["run", MODEL], b"\n", 1, "the prompt is empty"),
        (&["run", MODEL], b"\xff\xfeH\0", 1, "not UTF-8"),
        (&["run", "page.gguf", "Hi"], b"", 1, "web page"),
        (&["run", MODEL, "Hi", "--require-gpu"], b"", 1, "--require-gpu"),
        (&["run", MODEL, "Hi", "--temp", "nan"], b"", 2, "expected a number"),
        (&["run", MODEL, "Hi", "--raw", "--system", "S"], b"", 2, "cannot be used with"),
        (&["logits", MODEL, "--tokens", "1,320", "--out", "out"], b"", 1, "token 320"),
        (&["logits", MODEL, "--tokens", "1,,2", "--out", "out"], b"", 2, "token ids"),
        (&["logits", MODEL, "--tokens", "1", "--out", MODEL], b"", 1, "overwrite the model"),
        (&["bench", MODEL, "--ctx", "16"], b"", 1, "context"),
        (&["tokenize", MODEL, "--chat"], b"Hi", 1, "JSON array of messages"),
    ];
    for (arguments, stdin, status, cause) in cases {
        let outcome = install.run(arguments, stdin);
        let errors: Vec<_> = outcome.stderr.lines().filter(|line| line.contains("error:")).collect();
        assert!(matches!(errors[..], [only] if only.contains(cause)), "{cause}: {outcome:?}");
        assert_eq!((outcome.status, outcome.stdout.as_str()), (status, ""), "{cause}");
    }
    assert_eq!(fs::read(install.path("out")).unwrap(), b"earlier");
}

#[test]
fn logits_are_a_row_for_each_token_batched_or_stepped() {
    let install = Install::new();
    let [batched, stepped] = [&[][..], &["--step"]].map(|mode| {
        assert_eq!(
            install.run(&[&["logits", MODEL, "--tokens", "1,5,9", "--out", "out"], mode].concat(), "").status,
            0
        );
        bytemuck::pod_collect_to_vec::<u8, f32>(&fs::read(install.path("out")).unwrap())
    });
    assert_eq!([batched.len(), stepped.len()], [3 * 320; 2]);
    assert!(batched.iter().zip(&stepped).all(|(a, b)| (a - b).abs() < 1e-2));
    assert_ne!(batched[..320], batched[320..640]);
}

#[test]
fn bench_reports_the_halves_that_it_was_asked_for() {
    let install = Install::new();
    for (prompt, tokens) in [("8", "4"), ("0", "4"), ("8", "0")] {
        let arguments = ["bench", MODEL, "-p", prompt, "-n", tokens, "--depth", "20", "--sequences", "2", "--json"];
        let report: serde_json::Value = serde_json::from_str(&install.run(&arguments, "").stdout).unwrap();
        assert_eq!(report["variant"], CPU);
        assert_eq!(report["prefill_tokens_per_s"].as_f64().unwrap() > 0.0, prompt != "0");
        assert_eq!(report["decode_tokens_per_s"].as_f64().unwrap() > 0.0, tokens != "0");
    }
}

#[test]
fn tokenize_adds_no_bos_and_finds_no_control_token() {
    let install = Install::new();
    assert_eq!(install.run(&["tokenize", MODEL], "<s>").stdout, "[229,153,132,63,118,65]\n");
    assert_eq!(install.run(&["tokenize", MODEL], "").stdout, "[]\n");
}
