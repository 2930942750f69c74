"""Times Kiln and llama.cpp on one GPU, row by row, and prints a Markdown table.

    gpu.py KILN PEER_BIN MODELS [--chart FILE.svg]

PEER_BIN holds llama-bench and llama-batched-bench. MODELS holds SHAPE:MIX.gguf files, which generate.py writes; rows
whose model is missing are left out, and any other model there gets a row for prefill and one for decoding.
"""

import argparse
import json
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

REPETITIONS = 3


def run(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, capture_output=True, text=True, errors="replace").stdout


def median_seconds(*command: object) -> float:
    times = []
    for _ in range(REPETITIONS):
        start = time.perf_counter()
        run(*command)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@dataclass(frozen=True)
class Row:
    """Prefill if it has a prompt, decoding if it has tokens, and else the time from start to exit with one token."""

    model: str
    prompt: int = 0
    tokens: int = 0
    depth: int = 0
    sequences: int = 1

    @property
    def is_start(self) -> bool:
        return self.prompt + self.tokens == 0

    def label(self) -> str:
        work = "start to exit, seconds" if self.is_start else f"prefill {self.prompt}" if self.prompt else "decode"
        if self.sequences > 1:
            work += f" over {self.sequences} sequences"
        elif self.depth:
            work += f" at depth {self.depth}"
        return f"{self.model.replace(':', ' ')} {work}"

    def kiln(self, kiln: Path, model: Path) -> float:
        if self.is_start:
            return median_seconds(kiln, "run", model, "w", "--raw", "-n", 1, "--require-gpu")
        sizes = ["-p", self.prompt, "-n", self.tokens, "-d", self.depth, "--sequences", self.sequences]
        report = json.loads(run(kiln, "bench", model, *sizes, "-r", REPETITIONS, "--require-gpu", "--json"))
        return float(report["prefill_tokens_per_s" if self.prompt else "decode_tokens_per_s"])

    def peer(self, folder: Path, model: Path) -> float:
        if self.sequences > 1:
            context = self.sequences * (self.depth + self.tokens)
            sizes = ["-c", context, "-npp", self.depth, "-ntg", self.tokens, "-npl", self.sequences]
            options = ["-ngl", 99, "-fa", "on", "--output-format", "jsonl"]
            lines = run(folder / "llama-batched-bench", "-m", model, *sizes, *options).splitlines()
            return float(next(json.loads(line) for line in lines if line.startswith("{"))["speed_tg"])
        bench = [folder / "llama-bench", "-m", model, "-fa", 1, "-o", "json"]
        if self.is_start:
            return median_seconds(*bench, "-p", 0, "-n", 1, "-r", 1, "--no-warmup")
        batches = "512,2048" if self.prompt > 512 else "2048"
        sizes = ["-p", self.prompt, "-n", self.tokens, "-d", self.depth, "-ub", batches]
        reports = json.loads(run(*bench, *sizes, "-r", REPETITIONS))
        return max(float(statistics.median(report["samples_ts"])) for report in reports)


MAIN, MIXTURE = "llama-8b:Q4_K_M", "qwen3-30b-a3b:Q4_K_M"
TUNED = [
    *(Row(model, tokens=128) for model in ("llama-1b:Q4_K_M", MAIN, "llama-8b:IQ3_S", "llama-8b:Q8_0", MIXTURE)),
    Row(MAIN, tokens=128, depth=8192),
    Row(MAIN, prompt=512),
    Row(MAIN, prompt=4096),
    Row(MIXTURE, prompt=4096),
    *(Row(MAIN, tokens=128, depth=512, sequences=count) for count in (8, 64)),
    Row(MAIN),
]
UNTUNED = [
    Row(model, *sizes)
    for model in ("llama-1b:F16", "qwen3-4b:Q4_K_M", "qwen3-4b:Q6_K", "llama-8b:IQ4_XS", "qwen3-14b:Q5_K_M")
    for sizes in ((0, 128), (0, 32, 32768), (37,), (3000,))
]


def chart(ratios: dict[str, float]) -> str:
    """A bar for each ratio, and lines at 1 and 2."""
    left, unit, pitch = 330, 100, 18
    height, width = pitch * (len(ratios) + 2), left + unit * max(2, *ratios.values()) + 50
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for line, (label, ratio) in enumerate(ratios.items(), 1):
        y = pitch * line
        parts.append(f'<text x="{left - 8}" y="{y}" text-anchor="end">{label}</text>')
        parts.append(f'<rect x="{left}" y="{y - 11}" width="{unit * ratio:.0f}" height="13" fill="#d9822b"/>')
        parts.append(f'<text x="{left + unit * ratio + 5:.0f}" y="{y}">{ratio:.2f}×</text>')
    for ratio, label in (1, "llama.cpp"), (2, "twice"):
        x = left + unit * ratio
        parts.append(f'<path d="M{x} 0V{height - 28}" stroke="#444" stroke-dasharray="2"/>')
        parts.append(f'<text x="{x}" y="{height - 14}" text-anchor="middle">{label}</text>')
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" font-family="sans-serif"'
    return "\n".join([f'<svg {frame} font-size="12">', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "kiln", "peer", "models", "--chart":
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    files = {path.stem: path for path in sorted(options.models.glob("*.gguf"))}
    others = [model for model in files if all(row.model != model for row in TUNED + UNTUNED)]
    rows = TUNED + [Row(model, *sizes) for model in others for sizes in ((0, 128), (3000,))] + UNTUNED

    print("| tokens per second | Kiln | llama.cpp | ratio |\n|---|--:|--:|--:|", flush=True)
    ratios: dict[str, float] = {}
    for row in (row for row in rows if row.model in files):
        ours, theirs = row.kiln(options.kiln, files[row.model]), row.peer(options.peer, files[row.model])
        ratio = ratios[row.label()] = theirs / ours if row.is_start else ours / theirs
        digits = 2 if row.is_start else 0
        print(f"| {row.label()} | {ours:,.{digits}f} | {theirs:,.{digits}f} | {ratio:.2f} |", flush=True)
        if options.chart:
            options.chart.write_text(chart(ratios))


if __name__ == "__main__":
    main()
