"""Times Kiln and llama.cpp on a mixture of experts that is larger than the GPU memory that they may use.

    overflow.py KILN LLAMA_BENCH MODEL [--cap-mib 8192] [--layers 48]

The peer gets the lowest --n-cpu-moe that keeps it under the cap. Memory is the peak that nvidia-smi shows, so the card
must be otherwise idle.
"""

import argparse
import json
import math
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROMPT, TOKENS = 4096, 128
WATCH = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=100"]


@dataclass(frozen=True)
class Result:
    setting: str
    prefill: float
    decode: float
    peak_mib: int

    def row(self) -> str:
        return f"| {self.setting} | {self.prefill:,.0f} | {self.decode:,.1f} | {self.peak_mib:,} |"


def watched(*command: object) -> tuple[Any, int]:
    """A command's JSON output, and the most MiB that the card had in use meanwhile."""
    with subprocess.Popen(WATCH, stdout=subprocess.PIPE, text=True) as watch:
        try:
            output = subprocess.run([str(word) for word in command], check=True, capture_output=True).stdout
        finally:
            watch.terminate()
        return json.loads(output), max(map(int, watch.communicate()[0].split()))


def kiln(program: Path, model: Path, cap_mib: int) -> Result:
    cap = f"--gpu-memory {cap_mib}M"
    report, peak = watched(program, "bench", model, "-p", PROMPT, "-n", TOKENS, "-r", 2, "--json", *cap.split())
    return Result(f"Kiln `{cap}`", report["prefill_tokens_per_s"], report["decode_tokens_per_s"], peak)


def peer(program: Path, model: Path, on_cpu: int, batch: int) -> Result:
    setting = f"--n-cpu-moe {on_cpu} -ub {batch}"
    sizes = ["-p", PROMPT, "-n", TOKENS, "-b", PROMPT, "-r", 1]
    (prefill, decode), peak = watched(program, "-m", model, "-fa", 1, "-o", "json", *sizes, *setting.split())
    return Result(f"llama.cpp `{setting}`", prefill["avg_ts"], decode["avg_ts"], peak)


def peer_under_cap(options: argparse.Namespace, batch: int, on_cpu: int) -> tuple[Result, int]:
    """Starts from a guess, and moves by as many layers as the peak was off."""
    layer_mib = options.model.stat().st_size / options.layers / 2**20
    results: dict[int, Result] = {}
    while on_cpu not in results:
        results[on_cpu] = peer(options.peer, options.model, on_cpu, batch)
        print(results[on_cpu].row(), flush=True)
        on_cpu = min(
            max(on_cpu + math.ceil((results[on_cpu].peak_mib - options.cap_mib) / layer_mib), 0), options.layers
        )
    best = min(on_cpu for on_cpu, result in results.items() if result.peak_mib <= options.cap_mib)
    return results[best], best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "kiln", "peer", "model":
        parser.add_argument(name, type=Path)
    parser.add_argument("--cap-mib", type=int, default=8192)
    parser.add_argument("--layers", type=int, default=48, help="the model's")
    options = parser.parse_args()

    print(f"| tokens per second | prefill {PROMPT} | decode {TOKENS} | peak MiB |\n|---|--:|--:|--:|", flush=True)
    ours = kiln(options.kiln, options.model, options.cap_mib)
    print(ours.row(), flush=True)
    # The first guess leaves the peer 3 GiB for all that is not routed experts.
    share = 1 - (options.cap_mib - 3072) * 2**20 / options.model.stat().st_size
    usual, on_cpu = peer_under_cap(options, 512, max(math.ceil(share * options.layers), 0))
    large, _ = peer_under_cap(options, 2048, min(on_cpu + 2, options.layers))
    for name, theirs in ("its default batch", [usual]), ("the better batch", [usual, large]):
        prefill, decode = max(result.prefill for result in theirs), max(result.decode for result in theirs)
        print(f"| ratio, under the cap, with {name} | {ours.prefill / prefill:.2f} | {ours.decode / decode:.2f} | |")


if __name__ == "__main__":
    main()
