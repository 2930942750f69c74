"""The two programs under comparison, and the verdicts on them."""

import json
import os
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path


@dataclass(frozen=True)
class Verdict:
    case: str
    passed: bool
    detail: str


def call(*command: object, stdin: str = "") -> str:
    """The command's stdout. Bytes go both ways as they are, line ends included."""
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin.encode(), capture_output=True, timeout=600, check=False)
    if done.returncode:
        message = done.stderr.decode(errors="replace")[-1000:]
        raise RuntimeError(f"{' '.join(words)[:300]} exited with {done.returncode}:\n{message}")
    return done.stdout.decode()


@dataclass
class Harness:
    program: Path
    shared: Path
    scratch: Path

    def kiln(self, *arguments: object, stdin: str = "") -> str:
        return call(self.program, *arguments, stdin=stdin)

    def logits(self, model: object, ids: str, out: Path, variant: str, *options: str) -> None:
        out.unlink(missing_ok=True)
        gpu = [] if variant.startswith("cpu/") else ["--require-gpu"]
        self.kiln("logits", model, "--tokens", ids, "--out", out, "--variant", variant, *gpu, *options)

    def oracle(self, *arguments: object) -> str:
        return call(self.shared / "oracle/oracle.sh", *arguments)

    def llama_library(self, name: str) -> Path:
        self.oracle("bin", "gguf-split", "--version")  # Installs llama.cpp.
        home = Path(os.environ.get("ORACLE_HOME", Path.home() / ".cache/llama-oracle"))
        return max(home.glob(f"llama-*/lib/{name}"))

    @cached_property
    def variants(self) -> list[str]:
        """Every installed CPU variant that this machine runs, and the variant of each GPU."""
        doctor = json.loads(self.kiln("doctor", "--json"))
        manifest = json.loads((self.program.resolve().parents[1] / "lib/kiln/manifest.json").read_text())
        installed = [variant["id"] for variant in manifest["variants"]]
        cpu = [name for name in installed if name.startswith("cpu/") and name <= doctor["cpu"]["variant"]]
        return sorted({*cpu, *(gpu["variant"] for gpu in doctor["gpus"] if gpu["variant"])})
