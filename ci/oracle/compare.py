"""Runs the comparisons and prints a line for each case. Started by `run`."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import checkpoints
import decoders
import files
import layouts
import logits
import perplexity
import text
from harness import Harness, Verdict

USUAL = [
    text.tokenizers,
    text.templates,
    decoders.decoders,
    files.files,
    logits.families,
    layouts.layouts,
    logits.tiny,
    logits.smollm2,
    perplexity.perplexity,
    checkpoints.checkpoints,
    checkpoints.hub,
]
ON_REQUEST = [logits.every_pair, logits.gpus, logits.accuracy]
CHECKS: dict[str, Callable[[Harness], Iterator[Verdict]]] = {check.__name__: check for check in USUAL + ON_REQUEST}


def main(program: str, shared: str, *names: str) -> int:
    if unknown := set(names) - set(CHECKS):
        sys.exit(f"unknown check {unknown.pop()}: the checks are {' '.join(CHECKS)}")
    verdicts = []
    with tempfile.TemporaryDirectory() as scratch:
        harness = Harness(Path(program), Path(shared), Path(scratch))
        for name in names or [check.__name__ for check in USUAL]:
            for verdict in CHECKS[name](harness):
                print(f"{'ok' if verdict.passed else 'FAILED':7}{name:12}{verdict.case:38}{verdict.detail}", flush=True)
                verdicts.append(verdict.passed)
    print(f"{sum(verdicts)} of {len(verdicts)} cases agree")
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
