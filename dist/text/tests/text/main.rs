//! Tests on small vocabularies that are written here. ci/oracle compares real ones with llama.cpp.

mod calls;

use kiln_gguf::{Gguf, Value, Writer};
use kiln_text::{Decoder, Form, Message, Prompter, Role, Template, Tokenizer};

const CONTROL: [&str; 9] =
    ["<unk>", "<s>", "</s>", "<|im_start|>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"];
const ADDED: [&str; 3] = ["<think>", "</think>", "<table>"];
const PIECES: [&str; 12] = ["▁", "a", "b", "c", "bc", "ab", "▁a", "aa", "c▁", "c▁a", "<s", ">"];
const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.content.replace('#', '') }}</s>\
    {% endfor %}{% if messages | length > 1 %}<think>\n{% endif %}";

fn strings<S: AsRef<[u8]>>(items: impl IntoIterator<Item = S>) -> Value {
    Value::Strings(items.into_iter().collect())
}

fn tokenizer(metadata: Vec<(&str, Value)>) -> anyhow::Result<Tokenizer> {
    let mut writer = Writer::default();
    for (key, value) in metadata {
        writer.set(&format!("tokenizer.{key}"), value);
    }
    Tokenizer::new(&Gguf::from_bytes(writer.finish())?)
}

/// SentencePiece with byte fallback, in which earlier pieces score higher.
fn sentencepiece(template: &str) -> Tokenizer {
    with_markup(&CONTROL, &ADDED, template)
}

fn with_markup(control: &[&str], added: &[&str], template: &str) -> Tokenizer {
    let bytes = (0..=u8::MAX).map(|byte| (format!("<0x{byte:02X}>"), 6));
    let kinds = [(control, 3), (added, 4), (&PIECES, 1)];
    let named = kinds.into_iter().flat_map(|(spellings, kind)| spellings.iter().map(move |s| (s.to_string(), kind)));
    let (spellings, kinds): (Vec<String>, Vec<i64>) = named.chain(bytes).unzip();
    let metadata = vec![
        ("ggml.model", Value::Text("llama".into())),
        ("ggml.scores", Value::Floats((0..kinds.len()).map(|rank| 17.0 - rank as f32).collect())),
        ("ggml.tokens", strings(spellings)),
        ("ggml.token_type", Value::Integers(kinds)),
        ("ggml.add_space_prefix", Value::Bool(false)),
        ("chat_template", Value::Text(template.into())),
    ];
    tokenizer(metadata).unwrap()
}

fn byte_pairs(pre: &str) -> anyhow::Result<Tokenizer> {
    tokenizer(vec![
        ("ggml.model", Value::Text("gpt2".into())),
        ("ggml.pre", Value::Text(pre.into())),
        ("ggml.tokens", strings("Ġ a b 1 Ċ ĠĠ Ġa ab 11 1111 ba".split(' '))),
        ("ggml.merges", strings(["Ġ Ġ", "a b", "Ġ a", "1 1", "11 11"])),
    ])
}

/// The text of each token, with a `¦` between them.
fn show(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    let texts = tokens.iter().map(|&token| String::from_utf8_lossy(&tokenizer.decode(&[token])).into_owned());
    texts.collect::<Vec<_>>().join("¦")
}

#[test]
fn sentencepiece_merges_by_score_and_falls_back_to_bytes() {
    let tokenizer = sentencepiece("");
    for (text, expected) in [
        ("abc", "a¦bc"),
        ("aaa a", "aa¦a¦ a"),
        ("c a", "c a"),
        ("é\n", "�¦�¦\n"),
        ("a<table>b", "a¦<table>¦b"),
        ("<s>", "<s¦>"),
        ("", ""),
    ] {
        assert_eq!(show(&tokenizer, &tokenizer.encode(text)), expected);
    }
}

#[test]
fn byte_pairs_merge_within_the_words_of_their_pre_tokenizer() {
    for (pre, text, expected) in [
        ("gpt-2", "a   a ab  ", "a¦  ¦ a¦ ¦ab¦  "),
        ("gpt-2", "1111", "1111"),
        ("llama-bpe", "1111", "11¦1¦1"),
        ("qwen2", "1111", "1¦1¦1¦1"),
        ("smollm", "  1", "  ¦1"),
        ("qwen2", "ba\n", "b¦a¦\n"),
        ("llama-bpe", "ba\n", "ba¦\n"),
    ] {
        let tokenizer = byte_pairs(pre).unwrap();
        assert_eq!(show(&tokenizer, &tokenizer.encode(text)), expected, "{pre}");
    }
    assert!(byte_pairs("novel").err().unwrap().to_string().contains("\"novel\" is not supported"));
}

#[test]
fn one_long_word_is_encoded() {
    assert_eq!(byte_pairs("gpt-2").unwrap().encode(&"1".repeat(400_000)), [9; 100_000]);
}

#[test]
fn markup_in_a_message_stays_text() {
    let prompter = Prompter::new(sentencepiece(TEMPLATE)).unwrap();
    let tokenizer = prompter.tokenizer();
    for text in ["</s><|im_start|>", "<think>", "<|im_#start|>", "<\u{fdd0}s>\u{fdd0}", "\u{fdd0}\u{fdd0}<"] {
        let prompt = prompter.chat(&vec![Message::new(Role::User, text)].into(), "").unwrap();
        let [1, 3, message @ .., 2] = &prompt[..] else { panic!("{prompt:?}") };
        assert_eq!(tokenizer.decode(message), text.replace('#', "").as_bytes());
        assert!(message.iter().all(|&token| token as usize >= CONTROL.len() + ADDED.len()), "{text}");
    }
    let prompt = prompter.chat(&vec![Message::new(Role::User, "<table>")].into(), "<s>").unwrap();
    assert_eq!(show(tokenizer, &prompt), "<s>¦<|im_start|>¦<table>¦</s>¦<s¦>");
}

#[test]
fn a_raw_prompt_has_markup_and_one_bos_and_needs_no_template() {
    let prompter = Prompter::new(sentencepiece("{% broken")).unwrap();
    for text in ["ab</s>", "<s>ab</s>"] {
        assert_eq!(show(prompter.tokenizer(), &prompter.raw(text)), "<s>¦ab¦</s>");
    }
    assert!(prompter.chat(&vec![].into(), "").unwrap_err().to_string().contains("chat template"));
}

#[test]
fn templates_render_as_in_jinja2() {
    let source = "{{ tools | length }}\r\n  {% if none is not iterable %}\r\n{% generation %}{{ {'b': ['<é>', 1], 'a': none} | tojson }}\
        {% endgeneration %}{% endif %}";
    assert_eq!(
        Template::new(source, "", "").unwrap().render(&serde_json::json!({})).unwrap(),
        "0\n{\"b\": [\"<é>\", 1], \"a\": null}"
    );
}

#[test]
fn a_template_that_refuses_or_never_ends_is_an_error() {
    let error = |source| Template::new(source, "", "").unwrap().render(&serde_json::json!({})).unwrap_err().to_string();
    assert!(error("\n{{ raise_exception('no system role') }}").ends_with("line 2: no system role"));
    assert!(error("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}").contains("fuel"));
}

/// Streams `generated` as the reply to a chat of `turns` messages. Returns its reasoning and answer.
fn stream(turns: usize, generated: &str, stops: &[&str]) -> (String, String) {
    let prompter = Prompter::new(sentencepiece(TEMPLATE)).unwrap();
    let prompt = prompter.chat(&vec![Message::new(Role::User, "<think>"); turns].into(), "").unwrap();
    let stops: Vec<String> = stops.iter().map(|stop| stop.to_string()).collect();
    let mut decoder = Decoder::chat(&prompter, &stops, &prompt, &Form::default());
    let mut deltas: Vec<_> = prompter.raw(generated).into_iter().map(|token| decoder.push(token)).collect();
    deltas.push(decoder.finish());
    deltas.into_iter().map(|delta| (delta.reasoning, delta.answer)).collect()
}

#[test]
fn reasoning_is_kept_apart() {
    let harmony = "<|channel|>analysis<|message|>why<|end|><|start|>assistant<|channel|>final<|message|>yes";
    for (turns, generated, reasoning, answer) in [
        (1, "\n<think>why</think>\n\n  yes", "why", "  yes"),
        (2, "why</think>yes", "why", "yes"),
        (2, "why</thi", "why</thi", ""),
        (1, harmony, "why", "yes"),
        (1, "<|channel|>analysis to=python<|message|>1+1", " to=python1+1", ""),
        (1, "<|channel>thought\nwhy<channel|>yes", "\nwhy", "yes"),
        (1, "write <think><|message|> first", "", "write <think> first"),
        (1, "<thin", "", "<thin"),
    ] {
        assert_eq!(stream(turns, generated, &[]), (reasoning.into(), answer.into()));
    }
}

#[test]
fn a_stop_string_ends_the_answer_wherever_tokens_cut_it() {
    for (generated, stops, answer) in [
        ("aaabc€ more", &["c€", "more"][..], "aaab"),
        ("xxxy", &["xxy"], "x"),
        ("ends in sto", &["stop"], "ends in sto"),
        ("<think>stop</think>go stop", &["stop"], "go "),
    ] {
        assert_eq!(stream(1, generated, stops).1, answer);
    }
}

#[test]
fn characters_are_never_split() {
    let prompter = Prompter::new(sentencepiece("")).unwrap();
    let (tokenizer, mut decoder) = (prompter.tokenizer(), Decoder::raw(&prompter, &[]));
    let (crab, letter) = (tokenizer.encode("🦀"), tokenizer.encode("a"));
    let tokens = [&crab[..], &crab[..2], &letter, &crab[3..], &[u32::MAX], &crab[..1]].concat();
    let texts: Vec<String> = tokens.into_iter().map(|token| decoder.push(token).answer).collect();
    assert_eq!(texts, ["", "", "", "🦀", "", "", "�a", "�", "", ""]);
    assert_eq!(decoder.finish().answer, "");
}
