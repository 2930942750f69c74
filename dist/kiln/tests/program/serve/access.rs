//! Who may ask, for which models, and how much.

use super::*;

fn status(server: &Server, headers: &[(&str, &str)]) -> u16 {
    server.send("GET", "/v1/models", headers, &[]).unwrap().status()
}

#[test]
fn a_foreign_host_or_origin_is_refused() {
    let install = Install::new();
    let server = serve(&install, "--allow-host proxy.test --allow-origin app://*");
    for (header, value, expected) in [
        ("Host", "LOCALHOST:1", 200),
        ("Host", "[::1]:1", 200),
        ("Host", "proxy.test", 200),
        ("Host", "other.test", 403),
        ("Host", "localhost.other.test", 403),
        ("Host", "other.test@localhost", 403),
        ("Origin", "http://127.0.0.1:3000", 200),
        ("Origin", "app://notes", 200),
        ("Origin", "https://127.0.0.1.other.test", 403),
        ("Origin", "null", 403),
    ] {
        assert_eq!(status(&server, &[(header, value)]), expected, "{header}: {value}");
    }
    let headers = [("Origin", "app://notes"), ("Access-Control-Request-Headers", "authorization")];
    let preflight = server.send("OPTIONS", CHAT, &headers, &[]).unwrap().0;
    assert_eq!(preflight.headers()["access-control-allow-origin"], "app://notes");
    assert_eq!(preflight.headers()["access-control-allow-headers"], "authorization");
}

#[test]
fn another_address_needs_a_key_and_a_key_is_checked() {
    let install = Install::new();
    let outcome = install.run(&["serve", "--host", "0.0.0.0", "--port", "0"], "");
    assert!(outcome.status == 1 && outcome.stderr.contains("--no-api-key"), "{outcome:?}");

    let server = serve(&install, "--api-key sesame");
    let statuses =
        ["Bearer sesame", "Bearer sesam", "sesame"].map(|value| status(&server, &[("Authorization", value)]));
    assert_eq!(statuses, [200, 401, 401]);
    assert!(server.get("/metrics").unwrap().json(401).unwrap()["error"].is_string());
    assert_eq!(get(&server, "/health")["variant"], crate::install::CPU);
}

#[test]
fn a_name_reaches_no_file_outside_the_stores() {
    let install = Install::new();
    std::fs::copy(install.path(MODEL), install.path("private.gguf")).unwrap();
    let server = serve(&install, "");
    for name in ["private.gguf", "../private.gguf", install.path("private.gguf").to_str().unwrap(), "owner/repo", ""] {
        let error = server.post(CHAT, &chat(json!({"model": name}))).unwrap().json(404).unwrap();
        assert_eq!(error["error"]["code"], "model_not_found");
        assert_eq!(server.post("/api/show", &json!({"model": name})).unwrap().status(), 404);
    }
    for name in [NAME, MODEL, &format!("{NAME}:latest")] {
        assert_eq!(post(&server, "/api/show", json!({"model": name}))["details"]["family"], "llama");
    }
}

#[test]
fn a_body_is_held_to_its_limit_and_may_have_a_byte_order_mark() {
    let install = Install::new();
    let server = serve(&install, "--max-body 1");
    let padded = |length: usize| {
        let mut body = format!("\u{feff}{}\r\n", chat(json!({"max_tokens": 1}))).into_bytes();
        body.resize(length, b' ');
        server.send("POST", CHAT, &[], &body).unwrap().status()
    };
    assert_eq!([1 << 20, (1 << 20) + 1, 30 << 20].map(padded), [200, 413, 413]);
    assert_eq!(server.send("POST", CHAT, &[], &[b'['; 100_000]).unwrap().status(), 400);
}
