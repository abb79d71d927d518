"""Training, writing and locking in a bucket, on an S3 server on loopback."""

import pickle
import threading
import time

import boto3
import pytest

import kgc_ray
from benchmarks.mock_llm_server import MODEL
from kgc_ray.errors import InputError, ModelError, SettingsError, StorageError
from kgc_ray.inference.model_directory import read_model, write_model
from kgc_ray.pipeline.locks import lock_output_directory
from kgc_ray.storage import Directory
from tests.helpers import QUICK_KERMIT, make_random_graph, write_tsv

RULES_ONLY = {"without": "embedding,regression", "effort": 0.05}


def test_a_bucket_gives_the_same_model_as_a_disk(bucket, server, tmp_path):
    graph = make_random_graph(0, facts=70)
    llm = {"llm": f"openai:{MODEL}", "llm_url": server.url}
    local = kgc_ray.train(graph, tmp_path / "model", settings=QUICK_KERMIT, **llm)
    kgc_ray.train(graph, f"{bucket}/model", settings=QUICK_KERMIT, seed=1, **llm)
    call_count = server.calls
    kgc_ray.train(graph, f"{bucket}/model", settings=QUICK_KERMIT, force=True, **llm)

    assert server.calls == call_count
    assert kgc_ray.load_model(f"{bucket}/model").evaluate() == local.evaluate()
    assert {name.partition("/")[0] for name in Directory(bucket).list_files()} == {"model", "model.enrichment"}


def test_a_graph_is_read_from_a_file_or_a_directory_in_a_bucket(bucket):
    Directory(bucket).write_bytes("graph/facts.csv", b"head,relation,tail\na,knows,b\nb,knows,c\n")
    Directory(bucket).write_bytes("ragged.csv", b"a,knows,b\nb,knows\n")
    for address in (f"{bucket}/graph", f"{bucket}/graph/facts.csv"):
        assert kgc_ray.load_graph(address).entities.ids == ["a", "b", "c"]
    with pytest.raises(InputError, match=r"s3://runs/ragged\.csv, line 2"):
        kgc_ray.load_graph(f"{bucket}/ragged.csv")


def test_an_upload_that_fails_after_it_started_is_an_error(bucket, before_s3_write):
    Directory(bucket).write_bytes("checkpoint", b"old")
    before_s3_write.append(lambda environ: environ["REQUEST_METHOD"] == "PUT")
    with pytest.raises(OSError, match="checkpoint"):
        Directory(bucket).write_bytes("checkpoint", b"new")
    assert Directory(bucket).read_bytes("checkpoint") == b"old"


def test_an_interrupted_upload_is_not_a_model_and_can_be_retried(bucket, before_s3_write):
    graph = make_random_graph(0, facts=70)
    before_s3_write.append(lambda environ: environ["PATH_INFO"].endswith("train.parquet"))
    with pytest.raises(OSError, match=r"train\.parquet"):
        kgc_ray.train(graph, f"{bucket}/truncated", settings=RULES_ONLY)
    before_s3_write.clear()
    with pytest.raises(ModelError, match="not a model"):
        kgc_ray.load_model(f"{bucket}/truncated")
    assert kgc_ray.train(graph, f"{bucket}/truncated", settings=RULES_ONLY).manifest.test


def test_a_live_lease_blocks_other_runs_and_an_expired_one_does_not(bucket, monkeypatch):
    monkeypatch.setattr("kgc_ray.pipeline.locks._HEARTBEAT_INTERVAL_SECONDS", 0.3)
    output = Directory(f"{bucket}/held")
    output.get_sibling(".kgc-lock").write_bytes("killed", b"")
    with (
        lock_output_directory(output),
        pytest.raises(SettingsError, match="Another run"),
        lock_output_directory(output),
    ):
        pass
    assert not output.get_sibling(".kgc-lock").list_files()


def test_answers_are_written_to_a_bucket(bucket, kgc, model_directory, tmp_path):
    queries = write_tsv(tmp_path / "queries.tsv", [("head", "relation"), ("Lisbon", "part of")])
    assert kgc("predict", model_directory, "--queries", queries, "--out", f"{bucket}/answers.jsonl").code == 0
    assert Directory(bucket).read_json("answers.jsonl")["answers"]


def test_appending_does_not_block_on_uploads_and_raises_if_one_fails(bucket, monkeypatch):
    directory = Directory(f"{bucket}/responses")
    original_write = Directory.write_bytes
    write_allowed = threading.Event()
    lines = [b"%d\n" % index for index in range(200)]
    monkeypatch.setattr(
        Directory, "write_bytes", lambda *arguments: write_allowed.wait(10) and original_write(*arguments)
    )
    with directory.open_appender(".jsonl") as append:
        for line in lines:
            append(line)
        write_allowed.set()
    assert len(directory.list_files()) <= 2
    assert sorted(b"".join(directory.read_files(directory.list_files())).splitlines(keepends=True)) == sorted(lines)
    with (
        pytest.raises(OSError, match=r"(?i)bucket"),
        Directory("s3://absent/responses").open_appender(".jsonl") as append,
    ):
        append(b"lost")


def test_a_stalled_writer_stops_once_its_lease_is_taken_over(bucket, stored_models, monkeypatch):
    monkeypatch.setattr("kgc_ray.pipeline.locks._HEARTBEAT_INTERVAL_SECONDS", 0.1)
    stalled = Directory(f"{bucket}/model")
    successor = Directory(f"{bucket}/model")
    original_write = Directory.write_bytes
    stale_model, expected_model = (read_model(Directory(stored_models / name)) for name in ("kermit", "dated"))

    def write_except_heartbeats(*arguments):
        if threading.current_thread() is threading.main_thread():
            original_write(*arguments)

    with lock_output_directory(stalled):
        # As a Ray Train worker receives them.
        worker_output, checkpoints = pickle.loads(pickle.dumps((stalled, stalled.get_sibling(".partial"))))
        checkpoints.write_bytes("latest", b"stalled")
        with monkeypatch.context() as patch:
            patch.setattr(Directory, "write_bytes", write_except_heartbeats)
            with lock_output_directory(successor):
                successor.get_sibling(".partial").write_bytes("latest", b"successor")
                write_model(expected_model, successor)
        time.sleep(0.3)  # resumed heartbeats must not restore the lease
        for attempt in (
            lambda: checkpoints.write_bytes("latest", b"stale"),
            lambda: checkpoints.delete_file("latest"),
            checkpoints.delete_tree,
            lambda: write_model(stale_model, worker_output),
            lambda: write_model(stale_model, stalled),
        ):
            with pytest.raises(StorageError, match="lost its lease on s3://runs/model"):
                attempt()
    assert successor.get_sibling(".partial").read_bytes("latest") == b"successor"
    assert read_model(successor).manifest.data_hash == expected_model.manifest.data_hash
    assert not successor.get_sibling(".kgc-lock").list_files()


def test_a_bucket_root_holds_a_model_and_no_other_bucket_is_touched(bucket):
    other_buckets = [f"runs.{suffix}" for suffix in ("partial", "kgc-lock", "review")]
    for name in other_buckets:
        boto3.client("s3").create_bucket(Bucket=name)
        Directory(f"s3://{name}").write_bytes("other.json", b"another owner's")
    for seed in (0, 1):
        ranker = kgc_ray.train(make_random_graph(0, facts=70), bucket, settings=RULES_ONLY, seed=seed, force=True)
    Directory(bucket).get_sibling(".review").write_bytes("note", b"kept")

    assert kgc_ray.load_model(f"{bucket}/").manifest.seed == 1
    assert set(Directory(bucket).list_files()) == {"manifest.json", *ranker.manifest.file_sizes}
    assert Directory(bucket).get_sibling(".review").read_bytes("note") == b"kept"
    for name in other_buckets:
        assert [item["Key"] for item in boto3.client("s3").list_objects_v2(Bucket=name)["Contents"]] == ["other.json"]


def test_a_missing_bucket_is_rejected_before_training(bucket):
    with pytest.raises(StorageError, match="Cannot write to s3://absent/model"):
        kgc_ray.train("no graph is read", "s3://absent/model")
