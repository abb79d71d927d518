"""Each registered back end loads on demand and states the resources of its stage."""

import subprocess
import sys

import pytest

from kgc_ray.errors import SettingsError
from kgc_ray.llm.backend import load_backend_class
from kgc_ray.llm.settings import LlmConfig, LlmSettings


@pytest.mark.parametrize(
    ("prefix", "batch_size", "gpu_counts", "is_compute_bound"),
    [("openai", 80, [0, 0], False), ("hf", 10, [0, 1], True), ("vllm", 4_096, [2, 2], True)],
)
def test_a_back_end_states_its_stage_resources(prefix, batch_size, gpu_counts, is_compute_bound, monkeypatch):
    monkeypatch.setattr("kgc_ray.llm.vllm_engine.is_cpu_build", lambda: False)
    llm = LlmConfig.parse(f"{prefix}:model", None, LlmSettings(concurrency=5, tensor_parallel=2))
    backend = load_backend_class(llm)
    assert backend.get_batch_size(llm) == batch_size
    assert [backend.get_gpu_count(llm, has_gpu=has_gpu) for has_gpu in (False, True)] == gpu_counts
    assert backend.is_compute_bound == is_compute_bound


def test_an_unknown_prefix_is_rejected_with_the_registered_ones():
    with pytest.raises(SettingsError, match="vllm:MODEL, hf:MODEL or openai:MODEL"):
        LlmConfig.parse("other:model", None, LlmSettings())


def test_importing_the_online_client_loads_no_back_end_library():
    script = "import sys, kgc_ray.llm.online_client; print(*{'openai', 'llguidance', 'vllm'} & sys.modules.keys())"
    assert not subprocess.check_output([sys.executable, "-c", script]).strip()
