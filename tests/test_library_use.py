"""kgc_ray inside another program: neither changes the other's results or process-wide state."""

import random
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import kgc_ray
from kgc_ray.process_settings import share_across_threads
from tests.helpers import QUICK_FUSED, QUICK_KERMIT, make_random_graph

GRAPH = make_random_graph(0)
SETTINGS = {"fused": QUICK_FUSED | {"effort": 0.03, "folds": 0}, "kermit": QUICK_KERMIT | {"dropout": 0.1}}


@contextmanager
def use_non_default_modes():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def train_and_predict(method, directory):
    kgc_ray.train(GRAPH, directory, settings=SETTINGS[method])
    ranker = kgc_ray.load_model(directory)
    answers = ranker.predict(head="e1", relation="r1").answers
    return [answer.probability for answer in (*answers, *ranker.score([("e1", "r1", "e2")]))] + [ranker.evaluate().mrr]


def run_script(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout


@pytest.mark.parametrize("method", SETTINGS)
def test_the_callers_modes_and_seeds_have_no_effect_and_are_restored(method, tmp_path):
    torch.manual_seed(7)
    torch_state, numpy_state, python_state = torch.get_rng_state(), np.random.get_state()[1:3], random.getstate()
    expected = train_and_predict(method, tmp_path / "default")
    assert torch.initial_seed() == 7
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state()[1:3], numpy_state)
    assert random.getstate() == python_state

    with use_non_default_modes():
        actual = train_and_predict(method, tmp_path / "non-default")
        assert not torch.is_grad_enabled()
        assert torch.is_inference_mode_enabled()
        assert torch.is_autocast_enabled("cpu")
        assert (torch.zeros(1).dtype, torch.zeros(1).device.type) == (torch.float64, "meta")
    assert actual == pytest.approx(expected, abs=0.05 if torch.cuda.is_available() else 1e-6)


@pytest.mark.skipif(torch.cuda.is_available() or sys.platform != "linux", reason="CUDA does not survive a fork.")
def test_a_forked_process_predicts_the_same_as_its_parent(model_directory):
    script = """
import multiprocessing, sys, torch, kgc_ray
torch.set_num_threads(2)
ranker = kgc_ray.load_model(sys.argv[1])
def predict_ids():
    return [answer.id for answer in ranker.predict(head="Lisbon", relation="part of").answers]
expected = predict_ids()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(predict_ids).get(timeout=60) == expected)
"""
    assert run_script(script, model_directory) == "True\n"


@pytest.mark.skipif(sys.platform != "linux", reason="Only glibc's allocator is tuned.")
def test_memory_freed_after_training_and_predicting_returns_to_the_system(tmp_path):
    script = """
import sys, numpy, psutil
from tests.test_library_use import train_and_predict
train_and_predict("kermit", sys.argv[1])
initial_bytes = psutil.Process().memory_info().rss
arrays = [numpy.ones(2**21) for _ in range(48)]
del arrays
print((psutil.Process().memory_info().rss - initial_bytes) // 2**20)
"""
    assert int(run_script(script, tmp_path / "model")) < 200  # of the 768 MiB that were freed


def test_a_shared_setting_lasts_until_the_last_overlapping_block_ends():
    events = []

    @share_across_threads
    @contextmanager
    def apply_setting():
        events.append("applied")
        yield
        events.append("restored")

    first, second = apply_setting(), apply_setting()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert events == ["applied"]
    second.__exit__(None, None, None)
    assert events == ["applied", "restored"]
