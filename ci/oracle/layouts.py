"""Other ways in which published files lay out a family's tensors, each made from a tiny model."""

from collections.abc import Callable, Iterator

import logits
import numpy as np
import tiny_models
from gguf import GGMLQuantizationType as Type
from harness import Harness, Verdict
from tiny_models import WIDTH, Model


def fuse(m: Model, whole: str, *parts: str) -> None:
    """In every layer that has all the parts, replaces them by one tensor of their rows."""
    tensors = m.w.tensors[0]
    for block in sorted({name.removesuffix(parts[0]) for name in tensors if name.endswith(f".{parts[0]}")}):
        arrays = [np.asarray(tensors.pop(block + part).tensor) for part in parts]
        m.fixed(block + whole, np.concatenate(arrays, axis=max(0, arrays[0].ndim - 2)))


def fused_experts(m: Model) -> None:
    fuse(m, "ffn_gate_up_exps.weight", "ffn_gate_exps.weight", "ffn_up_exps.weight")


def fused_attention(m: Model) -> None:
    for kind in ("weight", "bias"):
        fuse(m, f"attn_qkv.{kind}", f"attn_q.{kind}", f"attn_k.{kind}", f"attn_v.{kind}")


def fused_delta_net(m: Model) -> None:
    fuse(m, "ssm_in.weight", "attn_qkv.weight", "attn_gate.weight")


def guessing_layer(m: Model) -> None:
    """A fifth layer, for multi-token prediction."""
    del m.w.kv_data[0]["qwen35.block_count"]
    m.w.add_block_count(5)
    m.w.add_uint32("qwen35.nextn_predict_layers", 1)
    tiny_models.attention(m, "blk.4.", 4, 2, 256, qk_norm=True, gated=True)
    tiny_models.mlp(m, "blk.4.")
    m.matrix("blk.4.nextn.eh_proj", WIDTH, 2 * WIDTH)
    for name in ("post_attention_norm", "nextn.enorm", "nextn.hnorm"):
        m.norm(f"blk.4.{name}")


def unused_keys(m: Model) -> None:
    """The layers that share a cache still carry their own matrices."""
    for block, head in [("blk.4.", 256), ("blk.5.", 512)]:
        m.matrix(block + "attn_k", 2 * head, WIDTH)
        m.matrix(block + "attn_v", 2 * head, WIDTH)
        m.norm(block + "attn_k_norm", head)


LAYOUTS: list[tuple[str, Callable[[Model], None]]] = [
    ("deepseek2", fused_experts),
    ("qwen35moe", fused_experts),
    ("qwen2", fused_attention),
    ("qwen3next", fused_delta_net),
    ("qwen35", guessing_layer),
    ("gemma4", unused_keys),
]


def layouts(h: Harness) -> Iterator[Verdict]:
    path = h.scratch / "layout.gguf"
    for seed, (family, rearrange) in enumerate(LAYOUTS, 1):
        model = Model(family, Type.F32, seed, dequantized=True)
        tiny_models.RECIPES[family](model)
        rearrange(model)
        model.save(str(path))
        tokens = logits.random_tokens(logits.SHORT, seed)
        yield logits.compare(h, f"{family} {rearrange.__name__}", path, path, tokens, "F32")
