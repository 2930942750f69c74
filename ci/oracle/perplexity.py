"""SmolLM2's perplexity on the Apache licence, against llama.cpp's on the same file with its defaults."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import Harness, Verdict

TEXT = Path(__file__).parents[2] / "LICENSE-APACHE"
MARGIN = 1.005


def measure(logits: Path, tokens: list[int]) -> float:
    rows = np.memmap(logits, "<f4", "r").reshape(len(tokens), -1)
    losses = [np.log(np.exp(row - row[token], dtype=np.float64).sum()) for row, token in zip(rows, tokens[1:])]
    return float(np.exp(np.mean(losses)))


def perplexity(h: Harness) -> Iterator[Verdict]:
    out = h.scratch / "logits.f32"
    # The text is long, so that chance stays well inside the margin, and only the variants that users get read it.
    slower = [variant for variant in h.variants if variant.startswith("cpu/")][:-1]
    variants = set(h.variants) - set(slower)
    for kind in ("f16", "q8_0", "q4_k_m"):
        model = h.oracle("smollm2", kind).strip()
        tokens = json.loads(h.kiln("tokenize", model, stdin=" ".join(TEXT.read_text().split())))
        ids = ",".join(map(str, tokens))
        h.oracle("logits", model, ids, out, "--stock")
        reference = measure(out, tokens)
        for variant in sorted(variants):
            h.logits(model, ids, out, variant)
            found = measure(out, tokens)
            detail = f"{found:.4f} against {reference:.4f}, {found / reference - 1:+.2%}"
            yield Verdict(f"{kind} {variant}", found <= MARGIN * reference, detail)
