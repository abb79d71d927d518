"""Enrichment by a real vLLM engine, in this process and on Ray Data. `make test-vllm-engine` runs these on a CPU."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import deque
from contextlib import closing, suppress
from importlib.util import find_spec

import psutil
import pyarrow.parquet as pq
import pytest
import torch

import kgc_ray
from benchmarks.serving import wait_until
from kgc_ray.llm.backend import TRUNCATED_ERROR, Request
from kgc_ray.llm.cache import read_records
from kgc_ray.llm.child_process import ChildProcess
from kgc_ray.llm.settings import LlmConfig, LlmSettings
from kgc_ray.llm.vllm_engine import VllmBackend, is_cpu_build
from kgc_ray.models.kermit.prompts import RelationPhrases
from kgc_ray.storage import Directory
from tests.helpers import kill_process_tree, write_tsv
from tests.pretrained_models import SMOL_LM

pytestmark = pytest.mark.skipif(
    not find_spec("vllm") or not (is_cpu_build() or torch.cuda.is_available()),
    reason="needs vLLM and a GPU, or vLLM's CPU build",
)

LLM = f"vllm:{SMOL_LM}"
FACTS = [("Lisbon", "capital of", "Portugal"), ("Paris", "capital of", "France"), ("Rome", "capital of", "Italy")]
QUERY_COUNT = 2 * len(FACTS)
ENGINE_TIMEOUT_SECONDS = 600  # for an engine to start and respond


@pytest.fixture(autouse=True)
def small_engine(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")


@pytest.fixture
def graph_path(tmp_path):
    write_tsv(tmp_path / "facts.tsv", FACTS)
    return tmp_path / "facts.tsv"


@pytest.fixture
def start_enrich(graph_path, tmp_path):
    """Starts `kgc enrich` with output directory `tmp_path`/text. Its standard error goes to `tmp_path`/log.txt."""
    commands = []

    def start_command(*options):
        arguments = ["-m", "kgc_ray", "enrich", graph_path, "--llm", LLM, "--out", tmp_path / "text", "--json"]
        with (tmp_path / "log.txt").open("w") as log:
            commands.append(psutil.Popen([sys.executable, *arguments, *options], stdout=subprocess.PIPE, stderr=log))
        return commands[-1]

    yield start_command
    for command in commands:
        if command.poll() is None:
            kill_process_tree(command)


def list_engines(process):
    engines = []
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            # An engine leads its session. Its forks have the same command line until they call exec.
            if ChildProcess.__module__ in child.cmdline() and os.getsid(child.pid) == child.pid:
                engines.append(child)
    return engines


def read_valid_keys(output_directory):
    return [record["key"] for record in read_records(Directory(output_directory) / "replies") if record["value"]]


def assert_readable(output_directory):
    texts = pq.read_table(output_directory / "descriptions.parquet")["text"].to_pylist()
    assert len(texts) == QUERY_COUNT
    names = {name for head, _, tail in FACTS for name in (head, tail)}
    # A model this small gives some irrelevant answers, so only half must name an entity.
    assert sum(bool(names & set(text.partition("; ")[0].split(", "))) for text in texts) >= QUERY_COUNT / 2, texts
    assert all(re.search("[A-Za-z]{3}", text.partition("; ")[2]) for text in texts), texts


@pytest.mark.parametrize("options", [(), ("--workers", "1")], ids=["in-process", "ray-data"])
def test_one_engine_at_a_time_writes_readable_text(start_enrich, tmp_path, options):
    command, engines = start_enrich(*options), set()

    def record_engines_until_exit():
        running = list_engines(command)
        assert len(running) <= 1
        engines.update(running)
        return command.poll() is not None

    wait_until(record_engines_until_exit, timeout=ENGINE_TIMEOUT_SECONDS, interval=0.5)
    assert command.returncode == 0, (tmp_path / "log.txt").read_text()
    assert json.load(command.stdout)["complete"]
    assert_readable(tmp_path / "text")
    assert [engine.is_running() for engine in engines] == [False, False]


def test_a_killed_engine_and_a_terminated_command_lose_no_response(start_enrich, graph_path, tmp_path):
    output_directory = tmp_path / "text"
    output_directory.mkdir()
    phrase_rows = [("relation", "phrase", "inverse"), ("capital of", "capital of", "has capital")]
    write_tsv(output_directory / "wording.tsv", phrase_rows)  # so that only the queries need an engine

    command = start_enrich()
    wait_until(lambda: read_valid_keys(output_directory), timeout=ENGINE_TIMEOUT_SECONDS, interval=0.02)
    list_engines(command)[0].kill()
    assert command.wait(ENGINE_TIMEOUT_SECONDS) == 2
    assert "Error: vLLM's engine died: its process ended with signal 9" in (tmp_path / "log.txt").read_text()
    stored_count = len(read_valid_keys(output_directory))

    command = start_enrich()
    (engine,) = wait_until(lambda: list_engines(command), timeout=ENGINE_TIMEOUT_SECONDS)
    command.terminate()
    assert command.wait(ENGINE_TIMEOUT_SECONDS) == 128 + signal.SIGTERM
    assert not engine.is_running()

    assert kgc_ray.enrich(graph_path, output_directory, llm=LLM).complete
    keys = read_valid_keys(output_directory)
    assert 0 < stored_count < len(keys) == len(set(keys)) == QUERY_COUNT
    assert_readable(output_directory)


def test_prompts_that_exceed_one_step_s_token_budget_are_completed_up_to_max_tokens():
    requests = deque(Request(str(index), f"{index} " + "word " * 250, 0) for index in range(20))  # over 4,096 tokens
    with closing(VllmBackend(LlmConfig.parse(LLM, None, LlmSettings(max_tokens=3)))) as backend:
        responses = [
            response for batch in backend.stream(requests, RelationPhrases.model_json_schema()) for response in batch
        ]
    assert [(response.error, response.response_tokens) for response in responses] == [(TRUNCATED_ERROR, 3)] * 20
