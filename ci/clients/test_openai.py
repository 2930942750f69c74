"""The official openai client."""

import math
import unittest
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai
from prometheus_client.parser import text_string_to_metric_families
from server import DESCRIBE, MODEL, QUESTION, City, url

GREEDY: Any = {"model": MODEL, "temperature": 0, "max_tokens": 80}


class OpenAi(unittest.TestCase):
    def setUp(self) -> None:
        # Strict, so that every response must have the published shape.
        client = openai.OpenAI(base_url=f"{url()}/v1", api_key="unused", _strict_response_validation=True)
        self.client = self.enterContext(client)
        self.chat = client.chat.completions

    def test_models(self) -> None:
        self.assertEqual(self.client.models.list().data[0].id, MODEL)
        self.assertEqual(self.client.models.retrieve(MODEL).id, MODEL)

    def test_an_answer_is_the_same_whole_and_streamed(self) -> None:
        whole = self.chat.create(messages=QUESTION, **GREEDY)
        self.assertIn("Paris", whole.choices[0].message.content)
        self.assertEqual(whole.choices[0].finish_reason, "stop")
        with self.chat.stream(messages=QUESTION, stream_options={"include_usage": True}, **GREEDY) as stream:
            self.assertGreater(sum(event.type == "content.delta" for event in stream), 3)
            streamed = stream.get_final_completion()
        self.assertEqual(streamed.choices[0].message.content, whole.choices[0].message.content)
        self.assertEqual(streamed.usage and streamed.usage.total_tokens, whole.usage.total_tokens)

    def test_a_schema_whole_and_streamed(self) -> None:
        city = self.chat.parse(messages=DESCRIBE, response_format=City, **GREEDY).choices[0].message.parsed
        self.assertIsInstance(city, City)
        with self.chat.stream(messages=DESCRIBE, response_format=City, **GREEDY) as stream:
            self.assertIsInstance(stream.get_final_completion().choices[0].message.parsed, City)

    def test_a_next_turn_pays_only_for_its_new_text(self) -> None:
        first = self.chat.create(messages=QUESTION, **GREEDY)
        self.chat.create(messages=DESCRIBE, **GREEDY | {"max_tokens": 2})
        messages: Any = [*QUESTION, first.choices[0].message, {"role": "user", "content": "And of Italy?"}]
        second = self.chat.create(messages=messages, **GREEDY)
        self.assertIn("Rome", second.choices[0].message.content)
        self.assertGreaterEqual(second.usage.prompt_tokens_details.cached_tokens, first.usage.total_tokens)

    def test_stop_seed_and_logprobs(self) -> None:
        choice = self.chat.create(messages=QUESTION, stop=" Paris", logprobs=True, top_logprobs=3, **GREEDY).choices[0]
        self.assertEqual(choice.message.content, "The capital of France is")
        for token in choice.logprobs.content:
            self.assertEqual((token.token, token.logprob), (token.top_logprobs[0].token, token.top_logprobs[0].logprob))
            self.assertTrue(0.3 < sum(math.exp(best.logprob) for best in token.top_logprobs) < 1.001)

        def story(seed: int) -> str:
            return self.client.completions.create(model=MODEL, prompt="Once", seed=seed).choices[0].text

        self.assertEqual(story(1), story(1))
        self.assertNotEqual(story(1), story(2))

    def test_a_streamed_completion(self) -> None:
        # The client's own type for these chunks has no room for a finish_reason of null.
        with openai.OpenAI(base_url=f"{url()}/v1", api_key="unused") as client:
            stream = client.completions.create(prompt="1, 2, 3, 4,", stream=True, **GREEDY | {"max_tokens": 6})
            self.assertEqual("".join(chunk.choices[0].text for chunk in stream), " 5, 6,")

    def test_clients_at_once_get_their_own_answers(self) -> None:
        capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid", "Germany": "Berlin"}

        def ask(country: str) -> Any:
            messages: Any = [{"role": "user", "content": f"What is the capital of {country}?"}]
            return self.chat.create(messages=messages, **GREEDY | {"max_tokens": 16}).choices[0].message.content

        with ThreadPoolExecutor(len(capitals)) as pool:
            for capital, answer in zip(capitals.values(), pool.map(ask, capitals), strict=True):
                self.assertIn(capital, answer)

    def test_errors(self) -> None:
        with self.assertRaises(openai.NotFoundError) as missing:
            self.chat.create(model="owner/missing", messages=QUESTION)
        self.assertEqual(missing.exception.code, "model_not_found")
        with self.assertRaises(openai.BadRequestError) as refused:
            self.client.completions.create(model=MODEL, prompt="a", suffix="b")
        self.assertEqual((refused.exception.param, refused.exception.type), ("suffix", "invalid_request_error"))

    def test_metrics_are_in_prometheus_form(self) -> None:
        def generated() -> float:
            with urllib.request.urlopen(f"{url()}/metrics") as response:
                families = {family.name: family for family in text_string_to_metric_families(response.read().decode())}
            return families["kiln_generated_tokens"].samples[0].value

        before = generated()
        self.client.completions.create(prompt="1, 2,", **GREEDY | {"max_tokens": 3})
        self.assertEqual(generated() - before, 3)
