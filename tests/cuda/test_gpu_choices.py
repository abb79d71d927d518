"""The kernels, dtypes and plans that are chosen on a GPU: a real one if there is one, and otherwise an emulated one."""

from contextlib import nullcontext

import pytest
import torch

import kgc_ray
from kgc_ray.models.cosign.plan import Throughput
from kgc_ray.models.fused.budget import plan_training
from kgc_ray.nn.attention import compute_attention
from kgc_ray.pipeline.recipe import resolve_recipe
from kgc_ray.runner import LocalRunner
from tests.cuda.emulation import emulate_cuda


@pytest.fixture
def use_gpu():
    return nullcontext if torch.cuda.is_available() else emulate_cuda


def test_attention_avoids_cudnn_and_restores_the_callers_choice(use_gpu, monkeypatch):
    original_attention = torch.nn.functional.scaled_dot_product_attention
    cudnn_states = []

    def record_cudnn_state(*args, **kwargs):
        cudnn_states.append(torch.backends.cuda.cudnn_sdp_enabled())
        return original_attention(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_cudnn_state)
    with use_gpu():
        states = torch.ones(2, 2, 5, 8, device="cuda", dtype=torch.bfloat16)
        compute_attention(states, states, states, None, 0.0, 1.0)
    assert cudnn_states == [False]
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_cosign_infers_in_bfloat16_on_a_gpu(use_gpu, cosign_directory):
    dtypes = set()
    with use_gpu():
        ranker = kgc_ray.load_model(cosign_directory)
        scorer = ranker.get_scorer("train")
        for name in ("collector", "answerer"):
            projection = getattr(scorer, name).t5.transformer.encoder.block[0].layer[0].SelfAttention.q
            projection.register_forward_hook(lambda _, __, output, name=name: dtypes.add((name, output.dtype)))
        ranker.predict(head="Lisbon", relation="part of", context="train")
    assert dtypes == {("collector", torch.bfloat16), ("answerer", torch.bfloat16)}


@pytest.mark.parametrize(
    ("device_type", "precision", "expected"),
    [
        ("cuda", "bf16", Throughput(8, 8, 8)),
        ("cuda", "fp16", Throughput(1, 1, 1)),
        ("cpu", "bf16", Throughput(8, 1, 1)),
    ],
)
def test_cosign_plans_by_the_dtypes_that_it_computes_in(device_type, precision, expected, monkeypatch):
    monkeypatch.setattr("kgc_ray.training.hardware.get_default_device", lambda: torch.device(device_type))
    monkeypatch.setattr(
        "kgc_ray.training.hardware.estimate_training_flops", lambda _, dtype: 1 if dtype.itemsize == 4 else 8
    )
    assert Throughput.from_measurement(precision) == expected


def test_kermit_gets_a_quarter_of_a_budget_that_the_other_signals_could_exhaust(europe, monkeypatch):
    monkeypatch.setattr("kgc_ray.training.hardware.estimate_training_flops", lambda device, dtype: 1e9)
    recipe = resolve_recipe({"time_budget": 400}, gpu=True)
    plan = plan_training(europe.drop_test_split(), recipe, {"text"}, 0.1, prefers_kermit=True)
    assert {"kermit", "text"} <= set(plan.signals)
    assert plan.kermit_seconds == 100
    assert plan.effort < 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_local_training_releases_cached_gpu_memory():
    def allocate_reference_cycle():
        cycle = [torch.empty(2**30, dtype=torch.uint8, device="cuda")]
        cycle.append(cycle)

    initial_bytes = torch.cuda.memory_reserved()
    LocalRunner().train(allocate_reference_cycle, None)
    assert torch.cuda.memory_reserved() <= initial_bytes
