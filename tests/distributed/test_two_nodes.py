"""Every job through `ray job submit` on two nodes, with all inputs and outputs in an S3 bucket."""

import json
import os
import re
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
import yaml

import kgc_ray
from benchmarks.mock_llm_server import MODEL
from benchmarks.serving import find_free_port, is_healthy, wait_until
from kgc_ray.distributed.runner import open_runner
from kgc_ray.errors import ClusterError, LlmError, ModelError
from kgc_ray.shards import read_shards
from kgc_ray.stages import BatchStage, Stage
from kgc_ray.storage import Directory
from tests.helpers import (
    CHECKOUT,
    QUICK_FUSED,
    QUICK_KERMIT,
    assert_same_answers,
    assert_same_validations,
    format_set_options,
    post_json,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def head_address(cluster):
    return cluster.address


def test_enrichment_equals_a_local_run_and_never_stores_the_api_key(
    cluster, graph, bucket, server, tmp_path, monkeypatch
):
    server.key = cluster.llm_key
    llm = f"openai:{MODEL}"
    options = ("--llm", llm, "--llm-url", server.url, "--set=query_share=0.2", "--workers", 2)
    output = cluster.run_job("enrich", graph, *options, "--out", f"{bucket}/text")
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    kgc_ray.enrich(graph, tmp_path / "local", llm=llm, llm_url=server.url, settings={"query_share": 0.2})
    stored = Directory(f"{bucket}/text")
    for name in ("wording.tsv", "descriptions.parquet"):
        assert stored.read_bytes(name) == (tmp_path / "local" / name).read_bytes()

    with pytest.raises(LlmError, match="Check the model's name"):  # raised on an actor
        kgc_ray.enrich(graph, tmp_path / "x", llm=llm, llm_url=f"{server.url}/wrong", address=cluster.address)
    logs = [
        path.read_bytes()
        for directory in cluster.directories
        for path in directory.glob("session_2*/logs/**/*.*")
        if path.is_file()
    ]
    written = [
        output.encode(),
        cluster.run_job_command("list").encode(),
        *stored.read_files(stored.list_files()),
        *logs,
    ]
    assert len(logs) > 10
    assert not any(server.key.encode() in content for content in written)


def test_collected_paths_equal_a_local_run(cluster, graph, bucket, tmp_path):
    cluster.run_job("collect_paths", graph, "--out", f"{bucket}/paths", "--workers", 2)
    kgc_ray.collect(graph, tmp_path / "paths")
    assert read_shards(Directory(f"{bucket}/paths/paths")).equals(read_shards(Directory(tmp_path / "paths/paths")))


def test_kermit_resumes_after_driver_and_node_failures_and_is_served(cluster, graph, bucket, kgc, tmp_path):
    model = f"{bucket}/kermit"
    settings = QUICK_KERMIT | {"epochs": 8}
    arguments = ("train_kermit", graph, "--out", model, *format_set_options(settings))
    work_directory = Directory(f"{model}.partial")

    def count_curve_points():
        return len(work_directory.read_json("curve.json")["loss"]) if work_directory.has_file("curve.json") else 0

    job = cluster.submit_job(*arguments)
    wait_until(lambda: count_curve_points() or cluster.has_job_ended(job))
    for process in psutil.Process().children(recursive=True):
        if process.is_running() and process.name().startswith("python") and model in process.cmdline():
            process.kill()
    wait_until(lambda: cluster.has_job_ended(job))
    assert not Directory(model).list_files()

    job = cluster.submit_job(*arguments)
    wait_until(lambda: "Resuming at step" in cluster.get_job_logs(job) or cluster.has_job_ended(job), interval=0.2)
    cluster.kill_node()
    try:
        output = cluster.wait_for_job(job)
    finally:
        cluster.add_node()
    assert re.search(r"on 2 CPU worker.*lost a node.*on 1 CPU worker.*Test MRR: 0\.\d+", output, re.DOTALL)
    assert "Traceback" not in output
    assert_same_validations(kgc_ray.load_model(model), kgc_ray.train(graph, tmp_path / "one", settings=settings))

    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    job = cluster.submit_job("serve", model, "--port", port)
    names = ["Lisbon", "Madrid", "Atlantis the lost", "Barcelona"] * 2
    try:
        wait_until(lambda: is_healthy(f"{url}/healthz"))
        with ThreadPoolExecutor(len(names)) as pool:
            requests = ({"head": name, "relation": "part of"} for name in names)
            responses = list(pool.map(partial(post_json, f"{url}/v1/predict"), requests))
    finally:
        cluster.run_job_command("stop", job)
    for name, (status, response) in zip(names, responses, strict=True):
        assert status == (422 if "Atlantis" in name else 200)
        if status == 200:
            assert_same_answers(response, kgc("predict", model, "--head", name, "--relation", "part of", "--json").json)
    wait_until(lambda: not is_healthy(f"{url}/healthz"), timeout=60)


def test_cosign_equals_one_process(cluster, graph, bucket, quick_cosign, cosign):
    cluster.run_job(
        "train_cosign", graph, "--out", f"{bucket}/cosign", "--workers", 2, *format_set_options(quick_cosign)
    )
    ranker = kgc_ray.load_model(f"{bucket}/cosign")
    queries = cosign.graph.valid.sample(10).to_queries()[0]
    assert ranker.manifest.training["collector-1"]["workers"] == ranker.manifest.training["generator"]["workers"] == 2
    candidates, scores = cosign.get_scorer("train").retrieve_top_k(queries, 3)
    assert ranker.get_scorer("train").score_candidates(queries, candidates).numpy() == pytest.approx(scores, abs=0.02)


def test_serve_deploy_replaces_the_model_without_a_failed_request(cluster, fused_directory, model_directory, tmp_path):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    query = {"head": "Lisbon", "relation": "part of"}
    config = yaml.safe_load((CHECKOUT / "serve.yaml").read_bytes())
    config["http_options"]["port"] = port

    def run_serve_command(*arguments):
        address = ("--address", cluster.dashboard_url)
        subprocess.run(["serve", *map(str, arguments), *address], check=True, capture_output=True)

    def deploy_model(model):
        config["applications"][0]["args"]["model"] = str(model)
        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
        run_serve_command("deploy", tmp_path / "serve.yaml")

    def is_serving_kermit():
        status, response = post_json(f"{url}/v1/predict", query)
        assert status == 200
        return not any(answer["signals"] for answer in response["answers"])

    deploy_model(fused_directory)
    try:
        wait_until(lambda: is_healthy(f"{url}/healthz"))
        assert not is_serving_kermit()
        deploy_model(model_directory)
        wait_until(is_serving_kermit)
        assert b"kgc_requests_total" in urllib.request.urlopen(f"{url}/metrics").read()
    finally:
        run_serve_command("shutdown", "--yes")
    wait_until(lambda: not is_healthy(f"{url}/healthz"), timeout=60)


def test_fused_and_discover_jobs_equal_one_process(cluster, graph, bucket, fused):
    cluster.run_job("train_fused", graph, "--out", f"{bucket}/fused", *format_set_options(QUICK_FUSED))
    model = kgc_ray.load_model(f"{bucket}/fused")
    rules, expected = (ranker.get_scorer("train").signals["paths"].parameters for ranker in (model, fused))
    assert all(np.array_equal(rules[name], expected[name]) for name in expected)
    assert model.manifest.training["validation_mrr"] == pytest.approx(
        fused.manifest.training["validation_mrr"], abs=0.03
    )

    cluster.run_job("discover", f"{bucket}/fused", "--top", 20, "--max-queries", 300, "--out", f"{bucket}/new.jsonl")
    probabilities = [json.loads(line)["probability"] for line in Directory(bucket).read_bytes("new.jsonl").splitlines()]
    assert probabilities == pytest.approx([fact.probability for fact in model.discover(20, max_queries=300)], abs=1e-3)


def test_gradients_of_two_workers_equal_those_of_one(head_address, europe, tmp_path):
    def compute_gradients(cases):
        from torch.nn.parallel import DistributedDataParallel

        from kgc_ray.models.kermit.enrichment import Enrichment
        from kgc_ray.models.kermit.fit import build_task
        from kgc_ray.pipeline.recipe import read_overrides, resolve_recipe
        from kgc_ray.training.distributed_context import DistributedContext

        context = DistributedContext.from_process_group()
        results = []
        for overrides in cases:
            settings = resolve_recipe(read_overrides(None, QUICK_KERMIT | overrides)).kermit
            task = build_task(europe, Enrichment.empty(), settings, 0, context).train()
            model = DistributedDataParallel(task) if context.world_size > 1 else task  # must outlive the backward pass
            model(0).backward()
            results.append([weight.grad.numpy() for weight in task.parameters()])
        return context.world_size, results

    # Uneven shards, gradient caching, and fewer rows than workers.
    cases = [{"batch_size": 41}, {"batch_size": 41, "activation_gib": 0}, {"batch_size": 3}, {"batch_size": 2}]
    with open_runner(2, head_address) as runner:
        world_size, distributed_gradients = runner.train(partial(compute_gradients, cases), Directory(tmp_path))
    assert world_size == 2
    assert max(abs(gradient).max() for gradient in distributed_gradients[0]) > 0.1
    torch.testing.assert_close(distributed_gradients, compute_gradients(cases)[1], atol=1e-4, rtol=1e-3)


def test_invalid_job_raises_a_kgc_error(head_address, europe, tmp_path):
    with pytest.raises(ClusterError, match="can hold 2"):
        kgc_ray.train(europe, tmp_path / "model", settings=QUICK_KERMIT, workers=3, address=head_address)
    with pytest.raises(ModelError, match="Cannot open the model"):
        kgc_ray.train(europe, tmp_path / "model", settings={"encoder": str(tmp_path)}, address=head_address)


def test_unshared_directory_is_rejected(head_address, tmp_path):
    class UnsharedDirectory(Directory):
        def has_file(self, name):  # a local disk, as seen from another node
            return False

    with open_runner(1, head_address) as runner:
        with pytest.raises(ClusterError, match="shared storage"):
            runner.train(print, UnsharedDirectory(tmp_path))
        with pytest.raises(ClusterError, match="shared storage"):
            list(runner.map(Stage(BatchStage, (), 1, UnsharedDirectory(tmp_path)), pa.table({"row": [1]})))


def test_stage_yields_each_row_once_after_a_node_failure(cluster, tmp_path):
    class SlowStage(BatchStage):
        def __call__(self, batch):
            (tmp_path / str(os.getpid())).touch()
            time.sleep(0.5)
            return batch

    row_values = []
    with open_runner(2, cluster.address) as runner:
        try:
            for table in runner.map(Stage(SlowStage, (), 1), pa.table({"row": range(40)})):
                row_values += table["row"].to_pylist()
                if len([*tmp_path.iterdir()]) == 2 and cluster.node.poll() is None:
                    cluster.kill_node()
        finally:
            assert cluster.node.poll() is not None
            cluster.add_node()
    assert sorted(row_values) == list(range(40))


def test_repeated_worker_failures_raise_a_cluster_error(head_address, tmp_path, monkeypatch):
    class CrashingStage(BatchStage):
        def __init__(self, crash_point):
            self._crash_point = crash_point
            if crash_point == "constructor":
                os._exit(1)

        def __call__(self, batch):
            attempt_marker = tmp_path / str(batch["row"][0])
            if self._crash_point == "every attempt" or not attempt_marker.exists():
                attempt_marker.touch()
                os._exit(1)
            return batch

    monkeypatch.setattr("kgc_ray.distributed.data.MAX_CONSECUTIVE_FAILURES", 2)
    monkeypatch.setattr("kgc_ray.distributed.train.MAX_CONSECUTIVE_FAILURES", 1)
    rows = pa.table({"row": [1, 2, 3]})
    with open_runner(1, head_address) as runner:
        assert len(list(runner.map(Stage(CrashingStage, ("first attempt",), 1), rows))) == 3
        for crash_point in ("constructor", "every attempt"):
            with pytest.raises(ClusterError, match="died 2 time"):
                list(runner.map(Stage(CrashingStage, (crash_point,), 1), rows))
        with pytest.raises(ClusterError, match="ZeroDivisionError"):
            runner.train(lambda: 1 / 0, Directory(tmp_path))


def test_waiting_for_reserved_cpus_times_out(head_address, tmp_path, monkeypatch, logs):
    for module in ("data", "train"):
        monkeypatch.setattr(f"kgc_ray.distributed.{module}.SCHEDULING_TIMEOUT_SECONDS", 3)
    monkeypatch.setattr("kgc_ray.distributed.resources._RELEASE_TIMEOUT_SECONDS", 0)
    with open_runner(1, head_address) as runner:
        assert not runner.has_gpu
        from ray.util import placement_group

        assert placement_group([{"CPU": 1}] * 2).wait(60)
        with pytest.raises(ClusterError, match="No batch has finished"):
            list(runner.map(Stage(BatchStage, (), 1), pa.table({"row": [1]})))
        with pytest.raises(ClusterError, match="no free resources for 1 worker"):
            runner.train(print, Directory(tmp_path))
    assert "Waiting for 1 CPU" in logs()


def test_a_cpu_head_leaves_planning_encoding_and_ranking_to_the_gpu_node(
    cluster, europe, model_directory, bucket, tmp_path, monkeypatch
):
    """The GPU exists only in Ray's accounting, so the node computes on its CPU and the result is comparable."""

    def raise_on_head(*args, **kwargs):
        raise AssertionError("This ran on the head.")

    def raise_model_error():
        raise ModelError("Raised on a worker.")

    settings = QUICK_FUSED | {"kermit_model": str(model_directory), "folds": 0, "without": "embedding,projection"}
    expected = kgc_ray.train(europe, tmp_path / "model", settings=settings).manifest
    for name in (
        "nn.encoder.TextEncoder.forward",
        "pipeline.finalize.fit_calibration",
        "pipeline.finalize.evaluate_scorer",
    ):
        monkeypatch.setattr(f"kgc_ray.{name}", raise_on_head)
    monkeypatch.setattr("kgc_ray.training.hardware.estimate_training_flops", lambda device, dtype: 1e3)
    cluster.replace_node(gpu_count=1)
    try:
        actual = kgc_ray.train(europe, f"{bucket}/cpu-head", settings=settings, address=cluster.address).manifest
        with pytest.raises(ModelError, match="Raised on a worker"), open_runner(None, cluster.address) as runner:
            runner.call(raise_model_error, Directory(f"{bucket}/task"))
    finally:
        cluster.replace_node(gpu_count=0)
    assert {"kermit", "text"} <= set(actual.training["signals"])
    assert actual.test.mrr == pytest.approx(expected.test.mrr, abs=0.03)
