"""The official ollama client."""

import json
import unittest

import ollama
from server import DESCRIBE, MODEL, QUESTION, City, url

GREEDY = {"temperature": 0, "num_predict": 80}


class Ollama(unittest.TestCase):
    def setUp(self) -> None:
        self.client = self.enterContext(ollama.Client(url()))

    def test_list_show_and_ps(self) -> None:
        listed = self.client.list().models[0]
        self.assertEqual((listed.model, listed.details and listed.details.parameter_size), (MODEL, "135M"))
        shown = self.client.show(MODEL)
        self.assertEqual((shown.modelinfo or {})["llama.context_length"], 8192)
        self.assertEqual(shown.capabilities, ["completion"])
        self.assertEqual(self.client.generate(MODEL, keep_alive=0).done_reason, "unload")
        self.assertEqual(self.client.ps().models, [])
        self.assertEqual(self.client.generate(MODEL).done_reason, "load")
        self.assertEqual([model.digest for model in self.client.ps().models], [listed.digest])

    def test_a_chat_is_the_same_whole_and_streamed(self) -> None:
        whole = self.client.chat(MODEL, QUESTION, options=GREEDY)
        self.assertIn("Paris", whole.message.content or "")
        *parts, last = self.client.chat(MODEL, QUESTION, options=GREEDY, stream=True)
        self.assertEqual("".join(part.message.content or "" for part in parts), whole.message.content)
        self.assertEqual((last.done, last.done_reason, last.eval_count), (True, "stop", len(parts)))

    def test_a_last_message_of_the_assistant_is_continued(self) -> None:
        messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
        self.assertRegex(self.client.chat(MODEL, messages, options=GREEDY).message.content or "", "^ Paris")

    def test_generate_goes_on_from_its_context_and_gives_logprobs(self) -> None:
        first = self.client.generate(MODEL, QUESTION[0]["content"], options=GREEDY, logprobs=True, top_logprobs=2)
        self.assertEqual("".join(token.token for token in first.logprobs or []), first.response)
        past = list(first.context or [])
        *_, last = self.client.generate(MODEL, "And of Italy?", context=past, options=GREEDY, stream=True)
        self.assertEqual(list(last.context or [])[: len(past)], past)
        self.assertGreater(last.prompt_eval_count or 0, len(past) + 20)
        raw = self.client.generate(MODEL, "1, 2, 3, 4,", raw=True, options=GREEDY | {"stop": [", 7"]})
        self.assertEqual(raw.response, " 5, 6")

    def test_a_schema_and_plain_json(self) -> None:
        parts = self.client.chat(MODEL, DESCRIBE, format=City.model_json_schema(), options=GREEDY, stream=True)
        City.model_validate_json("".join(part.message.content or "" for part in parts))
        reply = self.client.generate(MODEL, 'Repeat this JSON: {"a": 1}', format="json", options=GREEDY)
        self.assertIsInstance(json.loads(reply.response or ""), dict)

    def test_errors(self) -> None:
        with self.assertRaisesRegex(ollama.ResponseError, "not found.*404"):
            self.client.chat("missing", QUESTION)
        with self.assertRaisesRegex(ollama.ResponseError, "mirostat.*400"):
            next(self.client.chat(MODEL, QUESTION, options={"mirostat": 1}, stream=True))
