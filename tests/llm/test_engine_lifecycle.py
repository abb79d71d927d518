"""An engine ends with its stage and with its parent process, and its death ends the run. These need no vLLM."""

import signal
import sys
from collections import deque
from importlib import metadata

import psutil
import pyarrow as pa
import pytest
import torch

import kgc_ray
from benchmarks.serving import wait_until
from kgc_ray.errors import LlmError
from kgc_ray.llm.backend import PROMPT_TOO_LONG_ERROR, Request
from kgc_ray.llm.cache import read_records
from kgc_ray.llm.settings import LlmConfig, LlmSettings
from kgc_ray.llm.vllm_engine import VllmBackend
from kgc_ray.stages import BatchStage, map_locally
from kgc_ray.storage import Directory
from tests.helpers import write_tsv
from tests.llm.mock_vllm import install_mock_vllm, list_running_engines
from tests.pretrained_models import SMOL_LM

LLM = f"vllm:{SMOL_LM}"


@pytest.fixture
def pid_file(tmp_path, monkeypatch):
    return install_mock_vllm(tmp_path / "packages", monkeypatch)


@pytest.fixture
def graph_path(tmp_path):
    write_tsv(tmp_path / "facts.tsv", [("Lisbon", "capital of", "Portugal"), ("Paris", "capital of", "France")])
    return tmp_path / "facts.tsv"


@pytest.mark.parametrize("ending", ["complete", "stage error", "consumer error"])
def test_a_local_stage_is_closed_once_and_cuda_memory_is_then_released(ending, monkeypatch):
    events = []

    class ClosableStage(BatchStage):
        def __call__(self, batch):
            if ending == "stage error":
                raise ValueError(ending)
            return batch

        def close(self):
            events.append("close")

    def consume_batches():
        for _ in map_locally(ClosableStage, (), pa.table({"index": [0, 1]}), 1):
            if ending == "consumer error":
                raise ValueError(ending)
        raise ValueError("complete")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("empty_cache"))
    with pytest.raises(ValueError, match=ending):
        consume_batches()
    assert events == ["close", "empty_cache"]


@pytest.mark.parametrize("workers", [None, pytest.param(1, marks=pytest.mark.slow)])
def test_the_relations_engine_exits_before_the_queries_engine_starts(pid_file, graph_path, tmp_path, workers):
    report = kgc_ray.enrich(graph_path, tmp_path / "text", llm=LLM, workers=workers)
    assert (report.relations.done, report.queries.done) == (1, 4)
    assert len(pid_file.read_text().split()) == 2
    assert not list_running_engines(pid_file)


@pytest.mark.parametrize(("fault", "cause"), [("kill", "signal 9"), ("raise", "CUDA out of memory")])
def test_an_engine_failure_ends_the_run_which_then_resumes(pid_file, graph_path, tmp_path, monkeypatch, fault, cause):
    monkeypatch.setenv("MOCK_VLLM_FAULT", fault)
    with pytest.raises(LlmError, match=f"engine died: .*{cause}.*run this again"):
        kgc_ray.enrich(graph_path, tmp_path / "text", llm=LLM)
    assert not list_running_engines(pid_file)

    monkeypatch.delenv("MOCK_VLLM_FAULT")
    report = kgc_ray.enrich(graph_path, tmp_path / "text", llm=LLM)
    assert (report.relations.calls, report.queries.calls, report.queries.done) == (0, 2, 4)


def test_a_failed_start_reports_its_cause(pid_file, graph_path, tmp_path, monkeypatch):
    monkeypatch.setenv("MOCK_VLLM_FAULT", "start")
    with pytest.raises(LlmError, match=r"cannot start .*not enough free GPU memory"):
        kgc_ray.enrich(graph_path, tmp_path / "text", llm=LLM)


def test_a_back_end_skips_abandoned_responses_and_its_engine_exits_when_it_is_collected(pid_file):
    backend = VllmBackend(LlmConfig.parse(LLM, None, LlmSettings()))
    next(backend.stream(deque(Request(key, "prompt", 0) for key in "abc"), {}))
    batches = backend.stream(deque([Request("d", "prompt", 0), Request("long", "word " * 5_000, 0)]), {})
    assert {response.request.key: response.error for batch in batches for response in batch} == {
        "d": None,
        "long": PROMPT_TOO_LONG_ERROR,
    }
    assert len(list_running_engines(pid_file)) == 1
    del backend
    assert not list_running_engines(pid_file)


def test_only_a_gpu_build_requests_gpus_and_fails_without_one(pid_file, monkeypatch):
    llm = LlmConfig.parse(LLM, None, LlmSettings(tensor_parallel=2))
    assert VllmBackend.get_gpu_count(llm, has_gpu=False) == 0

    metadata_path = pid_file.parent / "vllm-0.dist-info/METADATA"
    metadata_path.write_text("Name: vllm\nVersion: 0.36.0")
    monkeypatch.setattr("kgc_ray.llm.vllm_engine.distributions", lambda name: [metadata.distribution("vllm")])
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    assert VllmBackend.get_gpu_count(llm, has_gpu=False) == 2
    with pytest.raises(LlmError, match="needs a GPU"):
        VllmBackend(llm)


@pytest.mark.parametrize(("signal_number", "exit_status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_to_the_command_ends_the_engine(
    pid_file, graph_path, tmp_path, monkeypatch, signal_number, exit_status
):
    monkeypatch.setenv("MOCK_VLLM_FAULT", "block")
    output_directory = tmp_path / "text"
    command = psutil.Popen(
        [sys.executable, "-m", "kgc_ray", "enrich", graph_path, "--llm", LLM, "--out", output_directory]
    )
    try:
        wait_until(lambda: len(list(read_records(Directory(output_directory) / "replies"))) == 3)
        assert len(list_running_engines(pid_file)) == 1
    finally:
        command.send_signal(signal_number)
    assert command.wait() == exit_status
    wait_until(lambda: not list_running_engines(pid_file))
    assert bool(list(tmp_path.glob("*.kgc-lock"))) == (signal_number == signal.SIGKILL)


def test_the_command_restores_the_sigterm_handler_and_the_library_installs_none(kgc, pid_file, graph_path, tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    assert kgc("inspect", graph_path).code == 0
    kgc_ray.enrich(graph_path, tmp_path / "text", llm=LLM)
    assert signal.getsignal(signal.SIGTERM) == handler
