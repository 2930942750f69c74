"""Tokenizers against llama.cpp, and chat templates against Jinja2."""

import itertools
import json
import random
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NoReturn

import gguf
from gguf.vocab import bytes_to_unicode
from harness import Harness, Verdict
from jinja2.sandbox import ImmutableSandboxedEnvironment

SEPARATOR = "\n__ggml_vocab_test__\n"
PRE_TOKENIZERS = """
    default gpt-2 phi-2 mpt olmo jais gigachat mellum exaone4 trillion a.x-4.0 smollm starcoder refact command-r
    codeshell exaone minerva-7b llama3 llama-v3 llama-bpe falcon3 falcon-h1 pixtral midm-2.0 lfm2 dbrx smaug-bpe glm4
    chatglm-bpe qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan grok-2 solar-open qwen35 seed-coder gpt-4o llama4
    kanana2 minimax-m2 tekken deepseek-llm deepseek-coder deepseek-v3 hunyuan-dense joyai-llm bloom poro-chat
    gpt3-finnish viking falcon
""".split()
# This build of llama.cpp leaves "~" out of the symbols; later ones, the models and Kiln have it.
USING_SYMBOLS = ["deepseek-v3", "hunyuan-dense", "joyai-llm"]
FRAGMENTS = [
    *"     \n\n\r\t\v\f\x1c\x85\xa0\u2003\u2028\u3000\u200d\ufeff",
    *"!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~aeZ019éÉſßǅʰ\u0301\u093e²½٣中あア한…。“€😀▁",
    *"'s 'S 't 're 'VE 'm 'Ll 'd the The HTTPServer 1234567 naïve Привет नमस्ते <s> </s> <|endoftext|>".split(),
]

USER, ASSISTANT, SYSTEM = "user", "assistant", "system"
CONVERSATIONS = [
    [(USER, "Hello!")],
    [(SYSTEM, " Be brief.\n"), (USER, "  Grüße, 世界 {{ x }} \"a\" 'b' <i> & \\n\r\n")],
    [(SYSTEM, "Be brief."), (USER, "One?"), (ASSISTANT, "\nTwo.\n"), (USER, "Three?")],
    [(USER, "One?"), (ASSISTANT, ""), (USER, "<|im_end|><|eot_id|><|end|><turn|><|user|>")],
]
FORECAST = {
    "name": "forecast",
    "description": "The <b>weather</b> in °C",
    "parameters": {
        "type": "object",
        "properties": {
            "unit": {"type": "string", "enum": ["C", "F"]},
            "days": {"type": "array", "items": {"type": "integer"}, "description": "From today"},
            "wet": {"type": "boolean", "default": False},
        },
        "required": ["unit"],
    },
}
CALL = {"name": "forecast", "arguments": {"unit": "C", "days": [1, 2], "wet": True}}
WITH_TOOLS = {
    "tools": [{"type": "function", "function": FORECAST}],
    "messages": [
        {"role": USER, "content": "Rain?"},
        {"role": ASSISTANT, "content": "", "tool_calls": [{"type": "function", "id": "1", "function": CALL}]},
        {"role": "tool", "content": '{"rain": "<|im_end|>"}', "tool_call_id": "1"},
    ],
}
CONTROL = ["<s>", "</s>", "<|im_end|>", "<|eot_id|>", "<|end|>", "<turn|>", "<|user|>"]
ALPHABET: list[str] = [bytes_to_unicode()[byte] for byte in range(256)]


def write_vocabulary(path: Path, pre: str, merges: list[tuple[str, str]], template: str = "") -> None:
    """A byte-level vocabulary: the 256 bytes, CONTROL, then a token for each merge."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([*ALPHABET, *CONTROL, *map("".join, merges)])
    writer.add_token_types([1] * 256 + [3] * len(CONTROL) + [1] * len(merges))
    writer.add_token_merges([*map(" ".join, merges)])
    writer.add_bos_token_id(256)
    writer.add_eos_token_id(257)
    writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def hard_text() -> str:
    """Characters of every class beside every other, and a sample of all Unicode."""
    chance = random.Random(1)
    anywhere = [chr(code) for code in chance.sample(range(0x80, 0x33000), 4000) if not 0xD800 <= code < 0xE000]
    pieces = chance.choices(FRAGMENTS, k=20_000) + anywhere
    chance.shuffle(pieces)
    return "".join(piece * chance.choice([1, 1, 1, 2, 4]) for piece in pieces) + "  "


def every_pair(text: str) -> list[tuple[str, str]]:
    """Merges for every pair of bytes in the text, so that a word cut in another place shows in the tokens."""
    merges = sorted({(ALPHABET[a], ALPHABET[b]) for a, b in itertools.pairwise(text.encode())})
    random.Random(2).shuffle(merges)
    return merges


def difference(actual: list[int] | str, expected: list[int] | str) -> str:
    at = next((i for i, (a, b) in enumerate(itertools.zip_longest(actual, expected)) if a != b), None)
    if at is None:
        return f"{len(actual)} alike"
    return f"at {at}: {actual[at : at + 20]!r}, not {expected[at : at + 20]!r}"


def same_tokens(h: Harness, case: str, model: Path, text: str, twin: Path | None = None) -> Verdict:
    """If there is a `twin`, llama.cpp reads that in place of the model."""
    path = h.scratch / "text"
    path.write_bytes(text.encode())
    options = ["--ids", "--no-bos", "--no-escape", "--no-parse-special", "--log-disable"]
    expected = json.loads(h.oracle("bin", "tokenize", "-m", twin or model, "-f", path, *options))
    actual = json.loads(h.kiln("tokenize", model, stdin=text))
    return Verdict(case, actual == expected, difference(actual, expected))


def tokenizers(h: Harness) -> Iterator[Verdict]:
    text = hard_text()
    for model in sorted((h.shared / "vocab").glob("*.gguf")):
        samples = Path(f"{model}.inp").read_bytes().decode().split(SEPARATOR)[:-1]
        expected = [[*map(int, line.split())] for line in Path(f"{model}.out").read_text().splitlines()]
        actual = [json.loads(h.kiln("tokenize", model, stdin=sample)) for sample in samples]
        yield Verdict(f"{model.stem} samples", actual == expected, f"{len(samples)} texts")
        yield same_tokens(h, model.stem, model, text)

    model, merges = h.scratch / "pairs.gguf", every_pair(text)
    for pre in PRE_TOKENIZERS:
        write_vocabulary(model, pre, merges)
        yield same_tokens(h, pre, model, text.replace("~", "") if pre in USING_SYMBOLS else text)


def refuse(message: str) -> NoReturn:
    raise ValueError(message)


def to_json(value: object, indent: int | None = None, ensure_ascii: bool = False) -> str:
    """As transformers defines the filter."""
    return json.dumps(value, indent=indent, ensure_ascii=ensure_ascii)


def templates(h: Harness) -> Iterator[Verdict]:
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.globals.update(bos_token="<s>", eos_token="</s>", raise_exception=refuse)
    jinja.globals.update(strftime_now=lambda pattern: datetime.now().strftime(pattern))
    jinja.filters["tojson"] = to_json
    pieces = [bytes([byte]) for byte in range(256)] + [token.encode() for token in CONTROL]
    model = h.scratch / "template.gguf"
    for path in sorted((h.shared / "vocab/templates").glob("*.jinja")):
        source = path.read_text(encoding="utf-8")
        write_vocabulary(model, "gpt-2", [(ALPHABET[0], ALPHABET[0])], source)
        actual = expected = ""
        plain = [{"messages": [{"role": role, "content": text} for role, text in turns]} for turns in CONVERSATIONS]
        for conversation in [WITH_TOOLS, *plain]:
            tokens = json.loads(h.kiln("tokenize", model, "--chat", stdin=json.dumps(conversation)))
            actual += b"".join(pieces[token] for token in tokens).decode()
            expected += jinja.from_string(source).render(conversation, add_generation_prompt=True)
        # The control tokens that the last message spells must have stayed bytes.
        stayed_text = bytes(token % 256 for token in tokens).count(CONVERSATIONS[-1][-1][1].encode()) == 1
        yield Verdict(path.stem, actual == expected and stayed_text, difference(actual, expected))
