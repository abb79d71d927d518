"""A small real LLM behind each back end that runs without a GPU."""

from collections import deque

import pyarrow.parquet as pq
import pytest
import torch

import kgc_ray
from benchmarks.llama_server import PROGRAM, run_llama_server
from kgc_ray.errors import LlmError
from kgc_ray.llm.backend import PROMPT_TOO_LONG_ERROR, TRUNCATED_ERROR, Request
from kgc_ray.llm.local_model import LocalModelBackend
from kgc_ray.llm.settings import LlmConfig, LlmSettings
from tests.helpers import make_graph
from tests.pretrained_models import SMOL_LM

GRAPH = make_graph([("Lisbon", "capital of", "Portugal"), ("Paris", "capital of", "France")])


def assert_enriched(report, directory):
    assert (report.relations.done, report.queries.done) == (1, 4)
    assert report.queries.reply_tokens > 4 * 10
    assert all("; " in text for text in pq.read_table(directory / "descriptions.parquet")["text"].to_pylist())


def test_transformers_enriches_a_graph(tmp_path):
    assert_enriched(kgc_ray.enrich(GRAPH, tmp_path, llm=f"hf:{SMOL_LM}"), tmp_path)


def test_a_transformers_batch_equals_single_prompts_and_only_the_long_prompt_fails(monkeypatch):
    monkeypatch.setattr("kgc_ray.training.hardware.resolve_dtype", lambda *arguments: torch.float32)
    backend = LocalModelBackend(LlmConfig.parse(f"hf:{SMOL_LM}", None, LlmSettings(temperature=0, max_tokens=12)))
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    }
    prompts = ["Name the capital of France, in JSON.", "Name the capital of the old and famous land of Italy, in JSON."]

    def generate_responses(texts, schema=schema):
        batches = backend.stream(deque(Request(text, text, 0) for text in texts), schema)
        return {response.request.key: (response.text, response.error) for batch in batches for response in batch}

    batched = generate_responses([prompts[0], "word " * 5_000, prompts[1]])
    assert batched.pop("word " * 5_000) == ("", PROMPT_TOO_LONG_ERROR)
    assert batched == generate_responses(prompts[:1]) | generate_responses(prompts[1:])
    assert batched[prompts[0]] == ('{"city": "Paris"}', None)
    assert generate_responses(prompts[:1], {"type": "string", "minLength": 900})[prompts[0]][1] == TRUNCATED_ERROR


@pytest.mark.skipif(not PROGRAM, reason="needs llama.cpp's llama-server")
def test_a_llama_cpp_server_enriches_a_graph(tmp_path):
    with run_llama_server(slots=2, threads=1) as url:
        with pytest.raises(LlmError, match=r"It has: smol\.gguf"):
            kgc_ray.enrich(GRAPH, tmp_path / "text", llm="openai:another", llm_url=url)
        assert_enriched(kgc_ray.enrich(GRAPH, tmp_path / "text", llm="openai:smol", llm_url=url), tmp_path / "text")
