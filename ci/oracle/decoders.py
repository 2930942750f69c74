"""The digests that engine/gguf's tests expect of its decoders, against llama.cpp's and the gguf package's."""

import ctypes
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from harness import Harness, Verdict

DIGESTS = Path(__file__).parents[2] / "engine/gguf/tests/gguf/digests.txt"
VALUES = 1 << 18


def scrambled(count: int) -> np.ndarray:
    mixed = np.arange(count, dtype=np.uint64) * 0x9E3779B97F4A7C15
    return ((mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 >> 56).astype(np.uint8)


def digest(values: np.ndarray) -> str:
    bits = np.where(np.isnan(values), 1, (values + 0).view(np.uint32)).astype(np.uint64)
    return f"{(bits * np.arange(1, 2 * VALUES, 2, dtype=np.uint64)).sum():016x}"


def by_ggml(library: ctypes.CDLL, stored: np.ndarray, name: str) -> np.ndarray:
    values = np.empty(VALUES, np.float32)
    special = {"F16": "ggml_fp16_to_fp32_row", "BF16": "ggml_bf16_to_fp32_row"}
    function = library[special.get(name, "dequantize_row_" + name.lower().replace("_k", "_K"))]
    function(stored.ctypes, values.ctypes, ctypes.c_int64(VALUES))
    return values


def decoders(h: Harness) -> Iterator[Verdict]:
    library = ctypes.CDLL(str(h.llama_library("libggml-base.so")))
    for name, expected in map(str.split, DIGESTS.read_text().splitlines()):
        kind = gguf.GGMLQuantizationType[name]
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        stored = scrambled(VALUES // block_values * block_bytes)
        with np.errstate(all="ignore"):
            found = {digest(gguf.dequantize(stored, kind))}
            if name != "F32":
                found.add(digest(by_ggml(library, stored, name)))
        yield Verdict(name, found == {expected}, " ".join(found))
