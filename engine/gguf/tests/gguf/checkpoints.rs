//! Safetensors checkpoints: what they translate to, and what is refused. `ci/oracle` holds their logits and tokens.

use std::fs;

use anyhow::Result;
use kiln_gguf::{Format, Gguf, Strings};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::assert_refused;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

struct Checkpoint(TempDir);

fn safetensors(header: &Value, data: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn entry(dtype: &str, shape: &[u64], offsets: [u64; 2]) -> Value {
    json!({"dtype": dtype, "shape": shape, "data_offsets": offsets})
}

impl Checkpoint {
    fn new() -> Self {
        let checkpoint = Self(TempDir::new().unwrap());
        let config = json!({
            "model_type": "mistral", "vocab_size": 7, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
            "num_attention_heads": 2, "rms_norm_eps": 1e-5, "max_position_embeddings": 900, "sliding_window": 400,
            "rope_theta": 500, "rope_scaling": null, "eos_token_id": 0,
        });
        let tokenizer = json!({
            "added_tokens": [{"id": 3, "content": "<s>", "special": true}, {"id": 4, "content": "<think>"}, {"id": 7, "content": "<pad>"}],
            "pre_tokenizer": {"type": "ByteLevel"},
            "post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
            "model": {"vocab": {"ab": 2, "a": 0, "b": 1}, "merges": [["a", "b"]]},
        });
        let settings =
            json!({"eos_token": {"content": "<|end|>"}, "added_tokens_decoder": {"5": {"content": "<|end|>"}}});
        let header = json!({
            "__metadata__": {"format": "pt"},
            "model.embed_tokens.weight": entry("BF16", &[2, 1], [0, 4]),
            "model.layers.0.self_attn.q_proj.bias": entry("F32", &[1], [4, 8]),
            "model.layers.0.self_attn.rotary_emb.inv_freq": entry("F32", &[1], [8, 12]),
        });
        checkpoint.write("config.json", config.to_string());
        checkpoint.write("tokenizer.json", tokenizer.to_string());
        checkpoint.write("tokenizer_config.json", settings.to_string());
        checkpoint.write("generation_config.json", "\u{feff}{\r\n\"eos_token_id\": [5, 1]\r\n}\r\n");
        checkpoint.write("chat_template.jinja", "\u{feff}a\r\nb");
        checkpoint.write(WEIGHTS, safetensors(&header, &[0x80, 0x3f, 0, 0xc0, 0, 0, 0x40, 0x40, 0, 0, 0, 0]));
        checkpoint
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::write(self.0.path().join(name), content).unwrap();
        self
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn set(&self, name: &str, key: &str, value: Value) -> &Self {
        let mut file: Value = serde_json::from_slice(&self.read(name)).unwrap();
        file[key] = value;
        self.write(name, file.to_string())
    }

    fn open(&self) -> Result<Gguf> {
        Gguf::open(self.0.path())
    }
}

#[test]
fn a_checkpoint_opens_as_a_gguf() {
    let checkpoint = Checkpoint::new();
    let gguf = Gguf::open(&checkpoint.0.path().join(WEIGHTS)).unwrap();
    let [embedding, bias] = ["token_embd.weight", "blk.0.attn_q.bias"].map(|name| gguf.tensor(name).unwrap());
    assert_eq!((embedding.format, embedding.shape, gguf.tensors().count()), (Format::BF16, [1, 2, 1, 1], 2));
    assert_eq!([embedding, bias].map(|tensor| gguf.decode(tensor).unwrap()).concat(), [1.0, -2.0, 3.0]);

    let counts = [
        "llama.context_length",
        "llama.attention.key_length",
        "tokenizer.ggml.bos_token_id",
        "tokenizer.ggml.eos_token_id",
    ];
    assert_eq!(counts.map(|key| gguf.require::<u32>(key).unwrap()), [400, 4, 3, 5]);
    let [tokens, merges] =
        ["tokens", "merges"].map(|key| gguf.require::<&Strings>(&format!("tokenizer.ggml.{key}")).unwrap());
    assert_eq!(*tokens, Strings::from_iter(["a", "b", "ab", "<s>", "<think>", "<|end|>", ""]));
    assert_eq!(*merges, Strings::from_iter(["a b"]));
    assert_eq!(gguf.require::<&[i64]>("tokenizer.ggml.token_type").unwrap(), [1, 1, 1, 3, 4, 3, 5]);
    assert_eq!(gguf.require::<&[i64]>("tokenizer.ggml.eos_token_ids").unwrap(), [0, 5, 1]);
    assert!(gguf.require::<bool>("tokenizer.ggml.add_bos_token").unwrap());
    assert_eq!(gguf.require::<&str>("tokenizer.chat_template").unwrap(), "a\nb");

    checkpoint.write("other.safetensors", checkpoint.read(WEIGHTS));
    assert_refused(Gguf::open(&checkpoint.0.path().join("other.safetensors")), "not among the weights");
}

#[test]
fn a_setting_that_would_change_the_answers_is_refused_by_name() {
    for (file, key, value, cause) in [
        ("config.json", "model_type", json!("qwen3_moe"), "not \"qwen3_moe\""),
        ("config.json", "quantization_config", json!({"bits": 4}), "quantised"),
        ("config.json", "hidden_act", json!("gelu"), "\"gelu\" is not supported"),
        ("config.json", "rope_scaling", json!({"type": "longrope"}), "\"longrope\" is not supported"),
        ("config.json", "rope_scaling", json!({"type": "yarn", "factor": 2, "beta_fast": 4}), "beta_fast"),
        ("config.json", "rope_scaling", json!({"type": "linear"}), "no factor"),
        ("config.json", "tie_word_embeddings", json!(false), "lacks lm_head.weight"),
        ("config.json", "num_attention_heads", json!(0), "absurd size 0"),
        ("config.json", "vocab_size", json!(u32::MAX), "the limit is"),
        ("config.json", "vocab_size", json!(2), "the model has only 2"),
        ("config.json", "hidden_size", json!("wide"), "in config.json: invalid type"),
        ("tokenizer.json", "normalizer", json!({"type": "Lowercase"}), "\"Lowercase\" is not supported"),
        ("tokenizer.json", "pre_tokenizer", json!({"type": "Whitespace"}), "pre-tokenizer"),
        ("tokenizer.json", "model", json!({"vocab": [["a", 0.5]]}), "BPE"),
    ] {
        assert_refused(Checkpoint::new().set(file, key, value).open(), cause);
    }
}

#[test]
fn a_bad_file_gets_a_message_that_names_the_cause() {
    let one = |entry: Value| safetensors(&json!({"model.norm.weight": entry}), &[0; 8]);
    let twins = json!({"model.norm.weight": entry("F32", &[1], [0, 4]), "lm_head.weight": entry("F32", &[1], [2, 6])});
    let nested = format!("{{\"normalizer\": {}", "{\"normalizers\": [".repeat(10_000));
    for (file, content, cause) in [
        (WEIGHTS, b"<!DOCTYPE html>".to_vec(), "in model.safetensors: it is a web page"),
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1".to_vec(), "git lfs pull"),
        (WEIGHTS, [&[0xff; 8], &b"{}"[..]].concat(), "limit of 16 MiB"),
        (WEIGHTS, one(entry("F32", &[3], [0, 12])), "cut short"),
        (WEIGHTS, one(entry("F32", &[3], [0, 8])), "does not fit its shape"),
        (WEIGHTS, one(entry("F32", &[1 << 40, 1 << 40], [0, 0])), "absurd shape"),
        (WEIGHTS, one(entry("F8_E4M3", &[8], [0, 8])), "\"F8_E4M3\""),
        (WEIGHTS, safetensors(&twins, &[0; 8]), "overlaps"),
        (WEIGHTS, safetensors(&json!({"score.weight": entry("F32", &[1], [0, 4])}), &[0; 4]), "\"score.weight\""),
        (
            "tokenizer.json",
            b"version https://git-lfs.github.com/spec/v1".to_vec(),
            "in tokenizer.json: it is a Git LFS",
        ),
        ("tokenizer.json", nested.into(), "recursion limit"),
        ("config.json", vec![b' '; 5 << 20], "limit of 4 MiB"),
        ("config.json", vec![b'{'; 2 << 20], "lists and objects"),
        ("config.json", vec![0xff, 0xfe, b'{', 0], "UTF-8"),
    ] {
        assert_refused(Checkpoint::new().write(file, content).open(), cause);
    }
}

#[test]
fn shards_lie_beside_their_index() {
    let checkpoint = Checkpoint::new();
    checkpoint.write("a", checkpoint.read(WEIGHTS)).write("b", checkpoint.read(WEIGHTS));
    fs::remove_file(checkpoint.0.path().join(WEIGHTS)).unwrap();
    let with =
        |second: &str| checkpoint.write(INDEX, json!({"weight_map": {"x": "a", "y": second}}).to_string()).open();
    assert_eq!(with("a").unwrap().parts().len(), 1);
    for (second, cause) in
        [("b", "twice"), ("c", "in c: "), ("../a", "not a file beside it"), ("/a", "not a file beside it")]
    {
        assert_refused(with(second), cause);
    }
}

#[test]
fn damage_anywhere_gives_an_error_or_a_model_that_can_be_read() {
    let (checkpoint, mut random, mut refused) = (Checkpoint::new(), fastrand::Rng::with_seed(1), 0);
    for file in [WEIGHTS, "config.json", "tokenizer.json", "tokenizer_config.json"] {
        let whole = checkpoint.read(file);
        for _ in 0..400 {
            let (mut bytes, at) = (whole.clone(), random.usize(..whole.len()));
            let filling = ["", "0", "-", "99999999999999999999", "4294967295", "[", "\"", "null"][random.usize(..8)];
            bytes.splice(at..if random.u8(..8) == 0 { whole.len() } else { at + 1 }, filling.bytes());
            match checkpoint.write(file, bytes).open() {
                Ok(gguf) => gguf.tensors().for_each(|tensor| drop(gguf.decode(tensor).unwrap())),
                Err(_) => refused += 1,
            }
        }
        checkpoint.write(file, whole);
    }
    assert!((800..1600).contains(&refused), "{refused} were refused");
}
