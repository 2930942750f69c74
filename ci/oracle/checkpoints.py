"""Safetensors checkpoints against the same models as GGUF in llama.cpp, and the cache against its own client."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import huggingface_hub
import logits
import numpy as np
import text
import tiny_models
from gguf import GGMLQuantizationType as Type
from harness import Harness, Verdict

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODULES = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head",
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj", "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm",
    "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj",
}  # fmt: skip
SETTINGS = {
    "block_count": "num_hidden_layers", "context_length": "max_position_embeddings", "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size", "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads", "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps", "rope.freq_base": "rope_theta",
}  # fmt: skip
# The original context is short, so that scaling shows within a few tokens.
SCALING = {"factor": 8.0, "original_max_position_embeddings": 64, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# The model type, the matrices' type, the RoPE scaling and the number of shards.
CASES = [
    ("llama", Type.BF16, "llama3", 3),
    ("llama", Type.F32, "yarn", 1),
    ("mistral", Type.F16, "linear", 2),
    ("qwen2", Type.F32, "yarn", 2),
    ("qwen3", Type.BF16, "default", 1),
]
CONTRACTIONS, SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITS = {
    "llama-bpe": CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES,
    "qwen2": CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES,
}


def write_safetensors(path: Path, tensors: dict[str, np.ndarray], kind: Type) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    data = bytearray()
    for name, values in tensors.items():
        own = kind if values.ndim == 2 else Type.F32
        stored = gguf.quantize(values, own).tobytes()
        header[name] = {"dtype": own.name, "shape": values.shape, "data_offsets": [len(data), len(data) + len(stored)]}
        data += stored
    listing = json.dumps(header).encode()
    path.write_bytes(len(listing).to_bytes(8, "little") + listing + data)


def scale_rope(m: tiny_models.Model, scaling: str, base: float, head: int) -> None:
    m.w.tensors[0].pop("rope_freqs.weight", None)
    if scaling == "llama3":  # Wavelengths up to a quarter of the original context stay, and those past it stretch.
        wavelengths = 2 * np.pi * base ** (np.arange(0, head, 2) / head)
        m.fixed("rope_freqs.weight", 1 / np.interp(64 / wavelengths, [1, 4], [1 / 8, 1]))
    elif scaling != "default":
        m.w.add_rope_scaling_type(gguf.RopeScalingType(scaling))
        m.w.add_rope_scaling_factor(8.0)
        m.w.add_rope_scaling_orig_ctx_len(64)


def write_both(folder: Path, twin: Path, model_type: str, kind: Type, scaling: str, shards: int) -> None:
    """A tiny model as a checkpoint, and as its F32 twin."""
    family = model_type.replace("mistral", "llama")
    m = tiny_models.Model(family, kind, 1, True)
    tiny_models.RECIPES[family](m)
    keys = m.w.kv_data[0]
    config = {ours: keys[f"{family}.{key}"].value for key, ours in SETTINGS.items() if f"{family}.{key}" in keys}
    head = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    scale_rope(m, scaling, config["rope_theta"], head)
    rope = {"rope_type": scaling, **SCALING}
    if family == "llama":
        config["rope_scaling"] = rope
    else:  # As transformers 5 saves it.
        config["rope_parameters"] = {**rope, "rope_theta": config.pop("rope_theta")}
    config |= {"model_type": model_type, "vocab_size": tiny_models.VOCAB}
    (folder / "config.json").write_text(json.dumps(config))

    tensors = {}
    for name, info in m.w.tensors[0].items():
        *block, module, role = name.split(".")
        values = np.asarray(info.tensor)
        if family == "llama" and module in ("attn_q", "attn_k"):  # From adjacent pairs back to halves.
            values = values.reshape(-1, head // 2, 2, tiny_models.WIDTH).swapaxes(1, 2).reshape(values.shape)
        if module != "rope_freqs":
            tensors[f"{f'model.layers.{block[1]}.' if block else ''}{MODULES[module]}.{role}"] = values
    files = {
        name: f"model-{i % shards}.safetensors" if shards > 1 else "model.safetensors" for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        write_safetensors(folder / file, {name: tensors[name] for name in tensors if files[name] == file}, kind)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    m.save(str(twin))


def write_tokenizer(folder: Path, vocabulary: Path) -> None:
    """A checkpoint with a GGUF's tokenizer, as the `tokenizers` library would have it, and no tensors."""
    fields = gguf.GGUFReader(vocabulary).fields
    own = {key.removeprefix("tokenizer.ggml."): field.contents() for key, field in fields.items()}
    ids = {token: index for index, token in enumerate(own["tokens"])}
    control = [token for token, kind in zip(own["tokens"], own["token_type"], strict=True) if kind in (2, 3)]
    tokenizer: dict[str, Any] = {"added_tokens": [{"id": ids[t], "content": t, "special": True} for t in control]}
    if own["model"] == "llama":
        by_score = sorted(ids, key=lambda token: -own["scores"][ids[token]])
        cuts = ((token[:at], token[at:]) for token in by_score for at in range(1, len(token)))
        model = {"merges": [cut for cut in cuts if cut[0] in ids and cut[1] in ids], "byte_fallback": True}
        tokenizer["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "split": False}
    else:
        model = {"merges": own["merges"], "ignore_merges": own["pre"] == "llama-bpe"}
        split = {"type": "Split", "pattern": {"Regex": SPLITS[own["pre"]]}, "behavior": "Isolated"}
        stages = [split, {"type": "ByteLevel", "use_regex": False}]
        tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": stages}
    tokenizer["model"] = {"type": "BPE", "vocab": ids, **model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = dict.fromkeys(SETTINGS.values(), 64) | {"model_type": "llama", "vocab_size": len(own["tokens"])}
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / "model.safetensors", {}, Type.F32)


def checkpoints(h: Harness) -> Iterator[Verdict]:
    twin, sample = h.scratch / "twin.gguf", text.hard_text()
    for model_type, kind, scaling, shards in CASES:
        case = f"{model_type} {kind.name} {scaling}, {shards} files"
        (folder := h.scratch / case).mkdir()
        write_both(folder, twin, model_type, kind, scaling, shards)
        yield logits.compare(h, case, folder, twin, logits.random_tokens(logits.SHORT, 1), "F32")

    (folder := h.scratch / "tokenizer").mkdir()
    write_tokenizer(folder, sentencepiece := h.shared / "vocab/ggml-vocab-llama-spm.gguf")
    yield text.same_tokens(
        h, "SentencePiece", folder, sample + "".join(" " * n + "a" for n in range(70)), sentencepiece
    )
    for pre in SPLITS:
        text.write_vocabulary(twin, pre, text.every_pair(sample))
        write_tokenizer(folder, twin)
        yield text.same_tokens(h, pre, folder, sample, twin)


def hub(h: Harness) -> Iterator[Verdict]:
    """The real SmolLM2, from the real hub, by its name."""
    converted, twin, cache = Path(h.oracle("smollm2", "f16").strip()), h.scratch / "twin.gguf", h.scratch / "hub"
    h.oracle("bin", "quantize", converted, twin, "F32")
    with mock.patch.dict(os.environ, HF_HUB_CACHE=str(cache)):
        yield logits.joke(h, Path(SMOLLM2), twin, "f16")
    with mock.patch.dict(os.environ, HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE="1"):
        chats = [h.kiln("tokenize", model, "--chat", stdin=json.dumps(logits.CHAT)) for model in (SMOLLM2, converted)]
        yield Verdict("chat template", chats[0] == chats[1], text.difference(*chats))
        yield text.same_tokens(h, "tokens", Path(SMOLLM2), text.hard_text(), converted)
        yield logits.compare(h, "logits", Path(SMOLLM2), twin, json.loads(chats[0]), "F16")

    with mock.patch.dict(os.environ, HF_HUB_CACHE=str(cache)):
        weights = huggingface_hub.try_to_load_from_cache(SMOLLM2, "model.safetensors", cache)
        is_sound = isinstance(weights, str) and not huggingface_hub.scan_cache_dir(cache).warnings
        yield Verdict("huggingface_hub reads the cache", is_sound, "")
        theirs = huggingface_hub.hf_hub_download(SMOLLM2, "vocab.json", cache_dir=cache)
        h.kiln("rm", SMOLLM2)
        scan = huggingface_hub.scan_cache_dir(cache)
        left = [str(file.file_path) for repo in scan.repos for revision in repo.revisions for file in revision.files]
        yield Verdict("rm leaves only its download", left == [theirs] and not scan.warnings, scan.size_on_disk_str)
