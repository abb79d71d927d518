"""After each fault a run reports the cause and leaves no partial model, and resuming equals an uninterrupted run."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

import kgc_ray
from kgc_ray.errors import InputError, ModelError
from kgc_ray.models.kermit.task import KermitTask
from tests.helpers import CHECKOUT, QUICK_KERMIT, make_random_graph

SETTINGS = QUICK_KERMIT | {"epochs": 3}
RULES_ONLY = {"without": "embedding,regression", "effort": 0.05}
TRAINING_SCRIPT = f"""
import os, signal, subprocess, sys, kgc_ray
from tests.helpers import make_random_graph

def train(out):
    return kgc_ray.train(make_random_graph(0), out, settings={SETTINGS!r})
"""
GROWING_DISK_SCRIPT = """
for size in ("40k", "60m", "120m", "400m"):  # capacity for no checkpoint, then for one, and so on
    subprocess.run(["mount", "-o", f"remount,size={size}", sys.argv[1]], check=True)
    try:
        print(train(f"{sys.argv[1]}/model").manifest.test.model_dump_json())
        break
    except kgc_ray.KgcError as error:
        print(error, os.path.exists(f"{sys.argv[1]}/model"))
"""
KILL_ON_WRITE_SCRIPT = """
def kill_on_write(event, arguments):
    if event == "open" and ".kgc-draft-" in str(arguments[0]) and str(arguments[0]).endswith(sys.argv[2]):
        if os.path.exists(f"{sys.argv[1]}.partial/latest.safetensors"):
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_on_write)
train(sys.argv[1])
"""


@pytest.fixture(scope="module")
def expected_metrics(tmp_path_factory):
    return kgc_ray.train(
        make_random_graph(0), tmp_path_factory.mktemp("expected_metrics") / "m", settings=SETTINGS
    ).manifest.test


def test_a_full_disk_is_reported_and_the_run_resumes(expected_metrics, tmp_path):
    mount_command = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mount_command, "true"]).returncode:
        pytest.skip("needs to mount a small disk")
    command = [*mount_command, sys.executable, "-c", TRAINING_SCRIPT + GROWING_DISK_SCRIPT, tmp_path]
    *failures, metrics = subprocess.run(command, stdout=subprocess.PIPE, cwd=CHECKOUT, check=True).stdout.splitlines()
    assert len(failures) >= 2
    assert all(line.startswith(b"The disk is full") and line.endswith(b"False") for line in failures)
    assert json.loads(metrics) == expected_metrics.model_dump(mode="json")


def test_a_kill_in_the_middle_of_a_write_loses_nothing(expected_metrics, tmp_path):
    for name in ("latest.safetensors", "proximity.json"):  # of a checkpoint, and of the model
        command = [sys.executable, "-c", TRAINING_SCRIPT + KILL_ON_WRITE_SCRIPT, tmp_path / "m", name]
        assert subprocess.run(command, cwd=CHECKOUT).returncode == -9
        assert not (tmp_path / "m").exists()
    assert kgc_ray.train(make_random_graph(0), tmp_path / "m", settings=SETTINGS).manifest.test == expected_metrics
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_an_out_of_memory_error_suggests_a_setting_that_resumes_the_run(expected_metrics, tmp_path, monkeypatch, logs):
    forward = KermitTask.forward

    def forward_with_large_allocation(task, step):
        if step == 4 and task._max_retained_tokens:
            torch.empty(2**55, device=task.model.device)
        return forward(task, step)

    monkeypatch.setattr(KermitTask, "forward", forward_with_large_allocation)
    with pytest.raises(ModelError, match=r"does not fit in memory.*activation_gib"):
        kgc_ray.train(make_random_graph(0), tmp_path / "m", settings=SETTINGS)
    resumed = kgc_ray.train(make_random_graph(0), tmp_path / "m", settings=SETTINGS | {"activation_gib": 0})
    assert "Resuming at step 4" in logs()
    assert resumed.manifest.test.mrr == pytest.approx(expected_metrics.mrr, abs=1e-3)


def interrupt_training(monkeypatch, target, out, settings):
    with monkeypatch.context() as patch:
        patch.setattr(target, lambda *arguments: sys.exit())
        with pytest.raises(SystemExit):
            kgc_ray.train(make_random_graph(0), out, settings=settings)


def test_a_run_that_had_only_planned_leaves_no_plan_for_other_settings(tmp_path, monkeypatch):
    interrupt_training(monkeypatch, "kgc_ray.models.fused.training.fit_fused_scorer", tmp_path / "m", {"effort": 3})
    assert kgc_ray.train(make_random_graph(0), tmp_path / "m", settings=RULES_ONLY).manifest.training["effort"] == 0.05


def test_a_truncated_signal_file_is_reported(tmp_path, monkeypatch):
    interrupt_training(monkeypatch, "kgc_ray.models.fused.fit.prepare_query_sets", tmp_path / "m", RULES_ONLY)
    path = tmp_path / "m.partial/signals/paths.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"paths\.safetensors is damaged.*Delete it"):
        kgc_ray.train(make_random_graph(0), tmp_path / "m", settings=RULES_ONLY)
    path.unlink()
    assert kgc_ray.train(make_random_graph(0), tmp_path / "m", settings=RULES_ONLY).manifest.test
