//! What the two APIs answer, and what they refuse.

use super::*;

fn stream(server: &Server, path: &str, body: Value) -> Vec<Value> {
    server.post(path, &body).unwrap().events().map(Result::unwrap).collect()
}

#[test]
fn both_apis_give_the_answer_of_kiln_run_whole_or_streamed() {
    let install = Install::new();
    let expected = install.run(&["run", MODEL, "Hi", "-n", "24", "--seed", "7", "--top-p", "0.9", "--min-p", "0"], "");
    let (server, expected) = (serve(&install, ""), expected.stdout.strip_suffix('\n').unwrap());

    let mut openai = chat(json!({"max_tokens": 24, "seed": 7, "temperature": 0.8, "top_p": 0.9}));
    let whole = post(&server, CHAT, openai.clone());
    assert_eq!(whole["choices"][0]["message"]["content"], expected);
    assert_eq!(
        (&whole["choices"][0]["finish_reason"], &whole["usage"]["completion_tokens"]),
        (&"length".into(), &24.into())
    );
    (openai["stream"], openai["stream_options"]) = (true.into(), json!({"include_usage": true}));
    let events = stream(&server, CHAT, openai);
    assert_eq!(joined(&events, "/choices/0/delta/content"), expected);
    assert_eq!(events[events.len() - 1]["usage"]["total_tokens"], whole["usage"]["total_tokens"]);

    let options = json!({"num_predict": 24, "seed": 7});
    assert_eq!(joined(&stream(&server, "/api/chat", chat(json!({"options": options}))), "/message/content"), expected);
    let generated =
        post(&server, "/api/generate", request(json!({"prompt": "Hi", "options": options, "stream": false})));
    assert_eq!((&generated["response"], &generated["done_reason"]), (&expected.into(), &"length".into()));
    assert_eq!(generated["context"].as_array().unwrap().len(), whole["usage"]["total_tokens"]);
}

#[test]
fn completions_take_several_prompts_a_stop_a_bias_and_give_the_logits_odds() {
    let install = Install::new();
    let server = serve(&install, "");
    let several = post(&server, COMPLETE, request(json!({"prompt": ["a", "bc"], "n": 2, "seed": 1, "echo": true})));
    let texts: Vec<_> = (0..4).map(|index| several["choices"][index]["text"].as_str().unwrap()).collect();
    assert!(texts[1].starts_with("a") && texts[2].starts_with("bc") && texts[0] != texts[1], "{texts:?}");

    let biased = |stop| request(json!({"prompt": "a", "max_tokens": 3, "logit_bias": {"260": 100}, "stop": stop}));
    assert_eq!(post(&server, COMPLETE, biased("x"))["choices"][0]["text"], " w1 w1 w1");
    let stopped = post(&server, COMPLETE, biased("1 w"))["choices"][0].take();
    assert_eq!((&stopped["text"], &stopped["finish_reason"]), (&" w".into(), &"stop".into()));

    install.run(&["logits", MODEL, "--tokens", "1", "--out", "logits"], "");
    let logits: Vec<f32> = bytemuck::pod_collect_to_vec(&std::fs::read(install.path("logits")).unwrap());
    let expected = logits[260] - logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
    let body = request(json!({"prompt": [1], "max_tokens": 1, "logit_bias": {"260": 100}, "logprobs": 0}));
    let odds = post(&server, COMPLETE, body)["choices"][0]["logprobs"].take();
    assert!((odds["top_logprobs"][0][" w1"].as_f64().unwrap() - f64::from(expected)).abs() < 1e-4, "{odds}");
}

#[test]
fn reasoning_and_calls_come_apart_from_the_content() {
    let install = Install::new();
    let template = "{# <tool_call> #}{{ messages | tojson }}{{ '<think>' if enable_thinking else '</think>' }}";
    install.write(MODEL, model(Family::Llama, template));
    let server = serve(&install, "");

    let thought =
        post(&server, CHAT, chat(json!({"max_tokens": 9, "ignore_eos": true, "seed": 1, "reasoning_effort": "low"})));
    let message = &thought["choices"][0]["message"];
    assert!(message["content"] == "" && message["reasoning_content"].is_string(), "{thought}");
    assert_eq!(thought["usage"]["completion_tokens_details"]["reasoning_tokens"], 9);
    let ollama = |think| chat(json!({"think": think, "stream": false, "options": {"num_predict": 9, "seed": 1}}));
    assert!(post(&server, "/api/chat", ollama(None))["message"]["thinking"].is_string());
    assert!(post(&server, "/api/chat", ollama(Some(false)))["message"]["thinking"].is_null());

    let parameters = json!({"type": "object", "properties": {"n": {"const": 5}}, "required": ["n"]});
    let tools =
        ["f", "g"].map(|name| json!({"type": "function", "function": {"name": name, "parameters": parameters}}));
    let choice = json!({"type": "function", "function": {"name": "g"}});
    let mut body = chat(json!({"tools": tools, "tool_choice": choice, "parallel_tool_calls": false}));
    let (called, function) =
        (post(&server, CHAT, body.clone())["choices"][0].take(), json!({"name": "g", "arguments": "{\"n\":5}"}));
    assert_eq!(
        (&called["message"]["tool_calls"][0]["function"], &called["message"]["content"]),
        (&function, &Value::Null)
    );
    assert_eq!(called["finish_reason"], "tool_calls");

    let result = json!({"role": "tool", "content": "ok", "tool_call_id": called["message"]["tool_calls"][0]["id"]});
    body["messages"].as_array_mut().unwrap().extend([called["message"].clone(), result]);
    body["stream"] = true.into();
    assert_eq!(stream(&server, CHAT, body)[0]["choices"][0]["delta"]["tool_calls"][0]["function"], function);
}

#[test]
fn what_is_wrong_or_unsupported_is_refused_by_name() {
    let install = Install::new();
    let server = serve(&install, "--ctx 64");
    let said = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let schema = |schema: Value| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    for (path, fields, named) in [
        (CHAT, json!({"temperature": 3}), "'temperature' must be from 0 to 2"),
        (CHAT, json!({"max_tokens": -1}), "max_tokens"),
        (CHAT, json!({"top_logprobs": 2}), "top_logprobs"),
        (CHAT, json!({"web_search_options": {}}), "'web_search_options' is not supported"),
        (CHAT, json!({"modalities": ["audio"]}), "modalities"),
        (CHAT, json!({"messages": []}), "messages"),
        (CHAT, json!({"messages": [{"role": "wizard", "content": ""}]}), "messages[0].role"),
        (CHAT, said(json!([{"type": "image_url"}])), "image_url"),
        (CHAT, said("x".repeat(99).into()), "maximum context length is 64"),
        (CHAT, json!({"tools": tools}), "does not support tools"),
        (CHAT, json!({"tool_choice": "required"}), "tool_choice"),
        (CHAT, json!({"reasoning_effort": "high"}), "reasoning_effort"),
        (CHAT, json!({"logit_bias": {"999": 1}, "stream": true}), "token 999"),
        (CHAT, schema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        ("/api/chat", json!({"options": {"mirostat": 2}}), "options.mirostat"),
        ("/api/chat", json!({"options": {"novel": 1}}), "options.novel"),
        ("/api/chat", json!({"think": true}), "does not support thinking"),
        ("/api/chat", json!({"keep_alive": "soon"}), "keep_alive"),
        ("/api/generate", json!({"prompt": "a", "images": ["AA=="]}), "images"),
        ("/api/generate", json!({"prompt": "a", "suffix": "b"}), "suffix"),
    ] {
        let error = server.post(path, &chat(fields)).unwrap().json(400).unwrap()["error"].take();
        let message = if path == CHAT { &error["message"] } else { &error };
        assert!(message.as_str().unwrap().contains(named), "{error}");
    }
    let neutral = json!({"options": {"mirostat": 0, "typical_p": 1.0, "num_gpu": 9}, "novel": 1, "stream": false});
    assert_eq!(post(&server, "/api/chat", chat(neutral))["done"], true);
}

#[test]
fn ollamas_chat_forgets_the_oldest_turns_that_do_not_fit() {
    let install = Install::new();
    let server = serve(&install, "");
    let turn = ["user", "assistant"].map(|role| json!({"role": role, "content": "0123456789"}));
    let body = |turns: usize, truncate: bool| {
        let messages = Value::from_iter(turn.iter().cycle().take(2 * turns - 1).cloned());
        request(json!({"messages": messages, "truncate": truncate, "stream": false, "options": {"num_ctx": 128}}))
    };
    let read = |turns| post(&server, "/api/chat", body(turns, true))["prompt_eval_count"].take();
    assert!(read(9) == read(2) && read(2) != read(1));
    assert_eq!(server.post("/api/chat", &body(9, false)).unwrap().status(), 400);
}
