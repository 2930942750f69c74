//! Calls of tools and answers in JSON, in each family's syntax: read from text, and written under a grammar.

use kiln_sampling::{Grammars, Sampling, Spellings};
use kiln_text::{Call, Conversation, Decoder, Delta, Form, Function, Message, Prompter, Role, Tool};
use serde_json::{Value, json};

use crate::with_markup;

/// The marks by which a template is known, and a call as that family writes it.
const FAMILIES: [(&str, &str); 6] = [
    (
        "<think></think><tool_call></tool_call>",
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"city\": \"7\", \"days\": [1], \"wet\": true}}\n</tool_call>",
    ),
    (
        "<think></think><tool_call>\\n<function=</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=city>\n7\n</parameter>\n<parameter=days>\n[1]\n</parameter>\n\
         <parameter=wet>\nTrue\n</parameter>\n</function>\n</tool_call>",
    ),
    (
        "<tool_call><arg_key></arg_key><arg_value></arg_value></tool_call>",
        "<tool_call>f\n<arg_key>city</arg_key>\n<arg_value>7</arg_value><arg_key>days</arg_key><arg_value>[1]</arg_value>\
         <arg_key>wet</arg_key><arg_value>true</arg_value></tool_call>",
    ),
    ("<|channel>thought<|tool_call>call:", "<|tool_call>call:f{city:<|\"|>7<|\"|>,days:[1],wet:true}<tool_call|>"),
    (
        "<|channel|>analysis<|channel|>commentary",
        "<|channel|>analysis<|message|><|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json\
         <|message|>{\"city\":\"7\",\"days\":[1],\"wet\":true}",
    ),
    (
        "<|start_header_id|>ipython",
        "<|python_tag|>{\"name\": \"f\", \"parameters\": {\"city\": \"7\", \"days\": [1], \"wet\": true}}",
    ),
];

fn prompter(template: &str) -> Prompter {
    let control = "<unk> <s> </s> <|start|> <|channel|> <|message|> <|end|> <|return|> <|call|> <|constrain|> <|im_end|> \
        <|python_tag|> <|eot_id|> <|observation|> <|tool_call> <tool_call|> <|tool_response> <|\"|> <|channel> <channel|>";
    let added = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>";
    let [control, added] = [control, added].map(|list| list.split_whitespace().collect::<Vec<_>>());
    Prompter::new(with_markup(&control, &added, template)).unwrap()
}

fn tools() -> Vec<Tool> {
    let days = json!({"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2});
    let parameters = json!({
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": days, "unit": {"type": "string", "enum": ["C", "F"]},
            "wet": {"type": "boolean"}},
        "required": ["city", "wet"],
        "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
    });
    let tools =
        json!([{"function": {"name": "f", "parameters": parameters, "strict": true}}, {"function": {"name": "g"}}]);
    serde_json::from_value(tools).unwrap()
}

fn function(arguments: Value) -> Function {
    serde_json::from_value(json!({"name": "f", "arguments": arguments})).unwrap()
}

fn decode(prompter: &Prompter, form: &Form, prompt: &[u32], reply: &[u32]) -> Delta {
    let mut decoder = Decoder::chat(prompter, &[], prompt, form);
    let mut whole = Delta::default();
    reply.iter().for_each(|&token| whole += decoder.push(token));
    whole += decoder.finish();
    whole
}

fn read(template: &str, reply: &str, calls_once: bool) -> Delta {
    let prompter = prompter(template);
    decode(&prompter, &Form { tools: tools(), calls_once, ..Form::default() }, &[], &prompter.raw(reply))
}

/// A reply of random tokens under the form's grammar. Tokens that close something are favoured, so that it ends.
fn write(prompter: &Prompter, form: &Form, prompt: &[u32], seed: u64) -> Delta {
    let spellings = Spellings { tokens: prompter.spellings(), stops: prompter.tokenizer().stop_tokens().into() };
    let lark = prompter.grammar(form, prompt, false).unwrap().unwrap();
    let mut parser = Grammars::new(&spellings).unwrap().start(lark.clone(), &[]).expect(&lark);
    let (sampling, mut reply) = (Sampling { top_k: 0, top_p: 1.0, min_p: 0.0, seed, ..Sampling::DEFAULT }, Vec::new());
    while !parser.is_complete() && reply.last().is_none_or(|token| !spellings.stops.contains(token)) {
        // Qwen 3.5 closes a value with plain text, which chance would not spell.
        let (text, close) = (prompter.tokenizer().decode(&reply), b"\n</parameter>\n");
        let spelt = (0..=close.len()).rfind(|&length| text.ends_with(&close[..length])).unwrap() % close.len();
        assert!(reply.len() < 5000, "{lark}{}", text.escape_ascii());
        let logit = |spelling: &Vec<u8>| match spelling[..] {
            [byte] if byte == close[spelt] => 2.0 + 20.0 * spelt.min(1) as f32,
            [] | [b'"'] => 3.0,
            _ => 0.0,
        };
        let mut logits: Vec<_> = spellings.tokens.iter().map(logit).collect();
        parser.mask(&mut logits).expect(&lark);
        reply.push(sampling.pick((0..).zip(logits), &reply).unwrap());
        parser.take(reply[reply.len() - 1]).unwrap();
    }
    reply.retain(|token| !spellings.stops.contains(token));
    decode(prompter, form, prompt, &reply)
}

#[test]
fn each_familys_call_is_read_with_the_types_of_its_schema() {
    let expected = function(json!({"city": "7", "days": [1], "wet": true}));
    for (template, call) in FAMILIES {
        assert_eq!(read(template, call, false), Delta { calls: vec![expected.clone()], ..Delta::default() });
    }
    let (template, call) = FAMILIES[1];
    let reply = format!("<think>hm</think>\n\nLet me see.\n\n{call}\n{call}\n");
    let (reasoning, answer) = ("hm".into(), "Let me see.".into());
    assert_eq!(read(template, &reply, false), Delta { reasoning, answer, calls: vec![expected; 2] });
    assert_eq!(read(template, &reply, true).calls.len(), 1);
}

#[test]
fn what_is_no_call_stays_text() {
    for (family, text) in [
        (0, "<tool_call>{\"name\": oops}</tool_call> Sorry. \n"),
        (0, "<tool_call>\n{\"name\": \"f\", \"argu"),
        (5, "{\"name\": \"Ada\"}"),
    ] {
        assert_eq!(read(FAMILIES[family].0, text, false), Delta { answer: text.into(), ..Delta::default() });
    }
}

#[test]
fn whatever_a_grammar_allows_is_read_back_as_its_form() {
    let schema = json!({"type": "array", "items": {"type": "boolean"}, "maxItems": 3});
    for ((template, _), seed) in FAMILIES.into_iter().flat_map(|family| (0..12).map(move |seed| (family, seed))) {
        let prompter = prompter(template);
        let prompt = prompter.raw(if seed % 2 == 0 && template.contains("<think>") { "<think>\n" } else { "" });
        let form = Form { tools: tools(), must_call: seed % 3 != 0, ..Form::default() };
        let reply = write(&prompter, &form, &prompt, seed);
        assert!(!form.must_call || (reply.answer.is_empty() && !reply.calls.is_empty()), "{template}: {reply:?}");
        for Function { arguments, .. } in reply.calls.iter().filter(|call| call.name != "g") {
            assert!(arguments["city"].is_string() && arguments["wet"].is_boolean(), "{template}: {reply:?}");
            assert!(arguments.get("days").is_none_or(Value::is_array), "{template}: {reply:?}");
            assert!(arguments.get("unit").is_none_or(|unit| unit == "C" || unit == "F"), "{template}: {reply:?}");
        }
        let reply = write(&prompter, &Form { schema: Some(schema.clone()), ..Form::default() }, &prompt, seed);
        assert!(serde_json::from_str::<Vec<bool>>(&reply.answer).is_ok(), "{template}: {reply:?}");
    }
}

#[test]
#[ignore = "needs ../shared"]
fn a_call_as_each_published_template_writes_it_is_read_back() {
    let called = function(json!({"city": "Å \"b\"\n<c>", "days": [1, 2], "unit": "C", "wet": false}));
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/vocab/templates")).unwrap();
    let paths: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
    assert!(paths.len() >= 8);
    for path in paths {
        let prompter = prompter(&std::fs::read_to_string(&path).unwrap());
        let render = |messages: &[Message]| {
            prompter.chat(&Conversation { tools: tools(), ..messages.to_vec().into() }, "").unwrap()
        };
        let tool_calls = vec![Call { id: "1".into(), function: called.clone() }];
        let reply = Message { tool_calls, ..Message::new(Role::Assistant, "") };
        let messages = [Message::new(Role::User, "Rain?"), reply, Message::new(Role::Tool, "no")];
        let (prompt, whole) = (render(&messages[..1]), render(&messages));

        let shared = prompt.iter().zip(&whole).take_while(|(a, b)| a == b).count();
        let reply = whole[shared..].split(|token| prompter.tokenizer().stop_tokens().contains(token)).next().unwrap();
        // GLM's prompt opens the reasoning, and its history has only the close.
        let prompt = if path.to_string_lossy().contains("GLM") { &prompt } else { &prompt[..shared] };
        let reply = decode(&prompter, &Form { tools: tools(), ..Form::default() }, prompt, reply);
        assert_eq!((reply.calls, &*reply.answer), (vec![called.clone()], ""), "{path:?}");
    }
}
