"""Logits against llama.cpp's, which are taken on each model's F32 twin: the same values, unquantised."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tiny_models
from harness import Harness, Verdict

FAMILIES = list(tiny_models.RECIPES)
TYPES = tiny_models.TYPES
MIXTURES = ("moe", "gpt-oss", "deepseek2", "qwen3next")
BRIEF, SHORT, LONG = 12, 48, 600  # All pass the sliding window, and the long one crosses prefill chunks.
TWIN_LENGTHS = [SHORT, SHORT, LONG]  # One for each seed.
TYPE_TURNS = 6  # `tiny` gives each family every sixth type, so each type meets two families.

# Limits on the median position's normalised squared error. The cache is F16, so F32 shares that limit.
LIMITS = {"F32": 2e-5, "F16": 2e-5, "BF16": 5e-4}
QUANTISED_LIMIT = 1e-2
# No position may be worse than this many limits, unless rounding can flip a choice of experts.
OUTLIER = 20

JOKE = "Hello! Can you tell me a short joke?"
END_OF_TURN, ANSWER_LIMIT = 2, 60
# SmolLM2's types, and how close two logits must be for rounding to decide between them.
TIES = {"f16": 0.02, "q8_0": 0.5, "q4_k_m": 0.5}
CHAT = [
    {"role": "user", "content": JOKE},
    {"role": "assistant", "content": "Why did the scarecrow win a prize? He was outstanding in his field."},
]


def errors(path: Path, reference: np.ndarray) -> np.ndarray:
    """The normalised squared error at each position."""
    actual = np.fromfile(path, "<f4").astype(np.float64).reshape(reference.shape)
    return np.asarray(np.square(actual - reference).sum(1) / np.square(reference).sum(1))


def judge(case: str, runs: dict[str, np.ndarray], kind: str, has_experts: bool) -> Verdict:
    """Passes if each run's errors are within the type's limits. NaN never is."""
    limit = LIMITS.get(kind.upper(), QUANTISED_LIMIT)
    ceiling = 1.0 if has_experts else OUTLIER * limit
    failed = [name for name, run in runs.items() if not (np.median(run) <= limit and run.max() <= ceiling)]
    median, worst = (np.max([measure(run) for run in runs.values()]) for measure in (np.median, np.max))
    detail = f"median {median:.0e} of {limit:.0e}, worst {worst:.0e}, {len(runs)} runs"
    return Verdict(case, bool(runs) and not failed, "; ".join([detail, *failed]))


def reference_logits(h: Harness, twin: Path, tokens: list[int]) -> np.ndarray:
    out = h.scratch / "reference.f32"
    h.oracle("logits", twin, ",".join(map(str, tokens)), out)
    return np.fromfile(out, "<f4").astype(np.float64).reshape(len(tokens), -1)


def compare(h: Harness, case: str, model: Path, twin: Path, tokens: list[int], kind: str) -> Verdict:
    ids, out = ",".join(map(str, tokens)), h.scratch / "logits.f32"
    reference = reference_logits(h, twin, tokens)
    runs = {}
    for variant in h.variants:
        for mode in ([], ["--step"]):
            h.logits(model, ids, out, variant, *mode)
            runs[" ".join([variant, *mode])] = errors(out, reference)
    return judge(case, runs, kind, any(name in case for name in MIXTURES))


def random_tokens(count: int, seed: int) -> list[int]:
    return [int(token) for token in np.random.default_rng(seed).integers(0, tiny_models.VOCAB, count)]


def pair(h: Harness, family: str, kind: str, length: int = SHORT) -> Verdict:
    model, twin, seed = h.scratch / "model.gguf", h.scratch / "twin.gguf", TYPES.index(kind) + 1
    tiny_models.write(family, str(model), kind, seed)
    tiny_models.write(family, str(twin), kind, seed, dequantized=True)
    coarsest = "MXFP4" if family == "gpt-oss" else kind
    return compare(h, f"{family} {kind}", model, twin, random_tokens(length, seed), coarsest)


def families(h: Harness) -> Iterator[Verdict]:
    """Each family on F32 twins, where no quantisation noise can hide a mistake."""
    twin = h.scratch / "twin.gguf"
    for family in FAMILIES:
        for seed, length in enumerate(TWIN_LENGTHS, 1):
            tiny_models.write(family, str(twin), "F32", seed, dequantized=True)
            yield compare(h, f"{family} seed {seed}, {length} tokens", twin, twin, random_tokens(length, seed), "F32")


def gpus(h: Harness) -> Iterator[Verdict]:
    """On the GPUs alone, and brief enough for simulated ones: a twin of each family, then each type."""
    h = copy.copy(h)
    h.variants = [variant for variant in h.variants if not variant.startswith("cpu/")]
    if not h.variants:
        yield Verdict("any family", False, "no GPU is in use")
        return
    twin = h.scratch / "twin.gguf"
    for family in FAMILIES:
        tiny_models.write(family, str(twin), "F32", dequantized=True)
        yield compare(h, " ".join([family, *h.variants]), twin, twin, random_tokens(BRIEF, 1), "F32")
    yield from (pair(h, "llama", kind, BRIEF) for kind in TYPES if kind != "F32")


def tiny(h: Harness) -> Iterator[Verdict]:
    for turn, family in enumerate(FAMILIES):
        yield from (pair(h, family, kind) for kind in TYPES[turn % TYPE_TURNS :: TYPE_TURNS])


def every_pair(h: Harness) -> Iterator[Verdict]:
    yield from (pair(h, family, kind) for family in FAMILIES for kind in TYPES)


def joke(h: Harness, model: Path, twin: Path, kind: str) -> Verdict:
    """Each token of the greedy answer, and its end if it came, must be llama.cpp's choice or nearly tie with it."""
    answer = h.kiln("run", model, JOKE, "--temp", 0, "-n", ANSWER_LIMIT).removesuffix("\n")
    prompt = json.loads(h.kiln("tokenize", model, "--chat", stdin=json.dumps(CHAT[:1])))
    reply = [*json.loads(h.kiln("tokenize", model, stdin=answer)), END_OF_TURN][:ANSWER_LIMIT]
    rows = reference_logits(h, twin, prompt + reply)[len(prompt) - 1 : -1]
    shortfall = (rows.max(1) - rows[np.arange(len(reply)), reply]).max()
    return Verdict(f"{kind} joke", shortfall <= TIES[kind], f"at most {shortfall:.3f} below the best: {answer!r}")


def smollm2(h: Harness) -> Iterator[Verdict]:
    twin = h.scratch / "twin.gguf"
    for kind in TIES:
        model = Path(h.oracle("smollm2", kind).strip())
        h.oracle("bin", "quantize", "--allow-requantize", model, twin, "F32")
        tokens = json.loads(h.kiln("tokenize", model, "--chat", stdin=json.dumps(CHAT)))
        yield compare(h, kind, model, twin, tokens, kind)
        yield joke(h, model, twin, kind)


def against_stock(h: Harness, case: str, model: Path, twin: Path, tokens: list[int]) -> Verdict:
    """No variant's error may be larger than llama.cpp's with its defaults."""
    ids, out = ",".join(map(str, tokens)), h.scratch / "logits.f32"
    reference, shares = reference_logits(h, twin, tokens), []
    # Token by token, since this build hands a batch to BLAS in f32 and not to its own kernels.
    h.oracle("logits", model, ids, out, "--stock", "--step")
    stock = np.median(errors(out, reference))
    for variant in h.variants:
        for mode in ([], ["--step"]):
            h.logits(model, ids, out, variant, *mode)
            shares.append(np.median(errors(out, reference)) / stock)
    least, most = np.min(shares), np.max(shares)
    return Verdict(case, bool(most <= 1), f"{least:.2f} to {most:.2f} of llama.cpp's error")


def accuracy(h: Harness) -> Iterator[Verdict]:
    """Each type on a tiny llama, and SmolLM2."""
    model, twin = h.scratch / "model.gguf", h.scratch / "twin.gguf"
    for seed, kind in enumerate(TYPES, 1):
        tiny_models.write("llama", str(model), kind, seed)
        tiny_models.write("llama", str(twin), kind, seed, dequantized=True)
        yield against_stock(h, f"llama {kind}", model, twin, random_tokens(2 * SHORT, seed))
    for kind in TIES:
        model = Path(h.oracle("smollm2", kind).strip())
        h.oracle("bin", "quantize", "--allow-requantize", model, twin, "F32")
        tokens = json.loads(h.kiln("tokenize", model, "--chat", stdin=json.dumps(CHAT)))
        yield against_stock(h, f"SmolLM2 {kind}", model, twin, tokens)
