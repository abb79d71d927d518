"""All GPU measurements, without Ray. A part whose library is not installed is reported as skipped."""

import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

import kgc_ray
from benchmarks.steps import count_batch_tokens, time_steps
from kgc_ray.models.kermit.enrichment import Enrichment
from kgc_ray.models.kermit.fit import build_task
from kgc_ray.pipeline.recipe import read_overrides, resolve_recipe
from kgc_ray.training import hardware
from kgc_ray.training.distributed_context import DistributedContext

_PEAK_TERAFLOPS = {"H100 PCIe": 756, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}  # advertised, dense bf16
_WARM_UP_STEPS = 3  # untimed steps, which include compilation
_TESTS = ["tests/cuda", "tests/nn", "tests/training", "tests/models", "tests/evaluation", "tests/signals"]


def run_benchmark(graph, settings, parts, steps, time_budget):
    """Run the comma-separated `parts`, by default all, and return their results by name."""

    def run_other_benchmark(name, **options):
        return import_module(f"benchmarks.{name}").run_benchmark(graph, **options)

    measurements = {
        "throughput": lambda: measure_throughput(graph, settings, steps),
        "train": lambda: run_other_benchmark("train", settings=settings, rounds=2, steps=steps, seconds=30),
        "decode": lambda: run_other_benchmark("decode", settings={}, queries=256, rounds=4),
        "kermit": lambda: measure_training_run(graph, "kermit", time_budget, settings),
        "cosign": lambda: measure_training_run(graph, "cosign", time_budget, {}),
        "tests": run_tests,
    }
    result = {"device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"}
    for part in parts.split(",") if parts else measurements:
        try:
            result[part] = measurements[part]()
        except ModuleNotFoundError as error:
            result[part] = f"skipped: {error}"
        print(part, result[part], flush=True)
    return result


def measure_throughput(graph, settings, step_count):
    """Return tokens per second and the fraction of peak FLOPs for KERMIT's GPU defaults, eager and compiled.

    A token counts as three forward passes. Recomputation by gradient caching is not counted.
    """
    split_graph = kgc_ray.load_graph(graph).drop_test_split()
    context = DistributedContext.from_process_group()
    result = {}
    for mode in ("eager", "compiled"):
        kermit = resolve_recipe(read_overrides(None, settings | {"compile": mode == "compiled"}), gpu=True).kermit
        task = build_task(split_graph, Enrichment.empty(), kermit, 0, context)
        seconds = time_steps(task, kermit.training, step_count, _WARM_UP_STEPS)
        token_count = np.mean([count_batch_tokens(task, _WARM_UP_STEPS + step) for step in range(step_count)])
        flops = 3 * task.model.query_encoder.flops_per_token * token_count / seconds
        peak_flops = _get_peak_flops(context.device, hardware.resolve_dtype(kermit.training.precision, context.device))
        result[mode] = {
            "tokens_per_second": round(token_count / seconds),
            "fraction_of_peak": round(flops / peak_flops, 3),
        }
    return result


def measure_training_run(graph, method, time_budget, settings):
    """Train one model, and return its test metrics and duration."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = Path(temporary_directory, "model")
        start_time = time.perf_counter()
        ranker = kgc_ray.train(graph, model_directory, method=method, time_budget=time_budget, settings=settings)
    metrics = ranker.manifest.test.model_dump(include={"mrr", "hits_at_1", "hits_at_10", "queries"})
    return metrics | {"minutes": round((time.perf_counter() - start_time) / 60, 1)}


def run_tests():
    """Run the tests that use the default device, and return whether they pass."""
    import_module("pytest")  # reports the part as skipped if pytest is missing
    return not subprocess.run([sys.executable, "-m", "pytest", "-q", *_TESTS], stdout=sys.stderr).returncode


def _get_peak_flops(device, dtype):
    """Return the advertised peak of a listed GPU, or else the measured speed of a large matmul."""
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    advertised = next((teraflops * 1e12 for name, teraflops in _PEAK_TERAFLOPS.items() if name in device_name), None)
    return advertised or hardware.measure_matmul_flops(device, dtype)
