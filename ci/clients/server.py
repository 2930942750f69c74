"""One `kiln serve` for all tests, and what they ask of it."""

import atexit
import os
import subprocess
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, Field

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION: Any = [{"role": "user", "content": "What is the capital of France?"}]
DESCRIBE: Any = [{"role": "user", "content": "Describe the capital of France in JSON."}]


class Country(BaseModel, extra="forbid"):
    name: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]


class City(BaseModel, extra="forbid"):
    name: str = Field(max_length=20)
    districts: int = Field(ge=1, le=99)
    country: Country


@cache
def url() -> str:
    command = [os.environ["KILN"], "serve", MODEL, "--port", "0"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    atexit.register(process.terminate)
    notes = ""
    for line in process.stderr or []:
        if "listening on " in line:
            return line.split()[-1]
        notes += line
    raise RuntimeError(f"the server did not start:\n{notes}")
