"""A model gives the same logits however llama.cpp's own tools lay it out in files."""

from collections.abc import Iterator
from pathlib import Path

import tiny_models
from gguf import GGMLQuantizationType as Type
from harness import Harness, Verdict


def files(h: Harness) -> Iterator[Verdict]:
    folder, out = h.scratch / "modèles à 模型", h.scratch / "logits.f32"
    folder.mkdir()

    def logits(model: Path) -> bytes:
        h.logits(model, "1,5,9", out, h.variants[-1])
        return out.read_bytes()

    whole = folder / "whole.gguf"
    tiny_models.write("qwen3moe", str(whole), "IQ2_XS")
    expected = logits(whole)

    h.oracle("bin", "gguf-split", "--split-max-tensors", 12, "--no-tensor-first-split", whole, folder / "a part")
    parts = sorted(folder.glob("a part-*"))
    yield Verdict("split", len(parts) > 2 and all(logits(part) == expected for part in parts), f"{len(parts)} parts")

    h.oracle("bin", "gguf-split", "--merge", parts[0], folder / "merged.gguf")
    yield Verdict("merged again", logits(folder / "merged.gguf") == expected, "")

    for alignment in (8, 4096):
        model = tiny_models.Model("qwen3moe", Type.IQ2_XS, 1, False)
        model.w.add_custom_alignment(alignment)
        tiny_models.RECIPES["qwen3moe"](model)
        model.save(str(whole))
        yield Verdict(f"aligned to {alignment}", logits(whole) == expected, "")
