"""Wherever a replacement stops, readers get the whole old or the whole new version, and the next write cleans up."""

import itertools
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import kgc_ray
from kgc_ray.inference.model_directory import read_model, write_model
from kgc_ray.serve.loaded_model import read_model_version
from kgc_ray.storage import Directory
from kgc_ray.storage.publication import read_published

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

OLD = {"marker": b"1", "shared": b"old", "old/only": b"old"}
NEW = {"marker": b"2", "shared": b"new", "new/only": b"new"}
NEXT = {"marker": b"3", "shared": b"next"}
WRITE_EVENTS = {"open", "os.mkdir", "os.link", "os.rename", "os.remove", "os.rmdir", "delete_file"}


def publish_files(directory, files):
    with directory.publish_contents("marker") as content_directory:
        for name, content in files.items():
            (content_directory / name).parent.mkdir(exist_ok=True)
            (content_directory / name).write_bytes(content)


def read_files(directory):
    return {name: directory.read_bytes(name) for name in directory.list_files()} if directory.has_file("marker") else {}


def read_version(directory):
    return read_published(directory, "marker", read_files)


def assert_next_write_cleans_up(directory):
    publish_files(directory, NEXT)
    entries = directory.list_entries(recursive=True)
    assert {entry.base_name for entry in entries if entry.is_file or directory.is_local} == set(NEXT)
    assert read_files(directory) == NEXT


def run_until_killed(function, should_kill):
    """Run `function` in a child process that gets SIGKILL at an audit event. Return whether it was killed."""
    if process_id := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        assert exit_code in (0, -signal.SIGKILL)
        return exit_code != 0

    def kill_at_event(event, arguments):
        if event in WRITE_EVENTS and should_kill(event, arguments):
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        delete_file = Directory.delete_file  # Arrow raises no audit events
        Directory.delete_file = lambda *arguments: sys.audit("delete_file") or delete_file(*arguments)
        sys.addaudithook(kill_at_event)
        function()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize(
    "old", [OLD, OLD | {"marker": NEW["marker"]}, {}, None], ids=["old", "same", "empty", "absent"]
)
def test_a_kill_at_each_local_operation_leaves_a_whole_version(old, tmp_path):
    versions = []
    for kill_index in itertools.count():
        directory = Directory(tmp_path / str(kill_index) / "model")
        counter = itertools.count(-kill_index)
        if old:
            publish_files(directory, old)
        elif old is not None:
            os.makedirs(directory.path)
        was_killed = run_until_killed(lambda: publish_files(directory, NEW), lambda *_: not next(counter))  # noqa: B023
        versions.append(read_version(directory))
        assert_next_write_cleans_up(directory)
        assert os.listdir(tmp_path / str(kill_index)) == ["model"]
        if not was_killed:
            break
    assert [version for version, _ in itertools.groupby(versions)] == [old or {}, NEW]


@pytest.mark.parametrize(
    ("old", "failure_count"), [(OLD, 1), (OLD, 1_000), ({}, 1_000)], ids=["one failure", "killed", "first write killed"]
)
def test_a_failure_of_each_s3_write_leaves_a_whole_version(old, failure_count, bucket, before_s3_write):
    versions = []
    root = Directory(bucket)
    for failure_index in itertools.count():
        directory = root / str(failure_index)
        counter = itertools.count(-failure_index)
        if old:
            publish_files(directory, old)
        before_s3_write.append(lambda _: 0 <= next(counter) < failure_count)  # noqa: B023
        with suppress(OSError):
            publish_files(directory, NEW)
        before_s3_write.clear()
        versions.append(read_version(directory))
        assert_next_write_cleans_up(directory)
        if next(counter) <= 0:
            break
    assert [version for version, _ in itertools.groupby(versions)] == [old, NEW]


def test_a_reader_that_overlaps_a_replacement_gets_no_mixture(tmp_path):
    directory = Directory(tmp_path / "model")
    pending = [NEW]
    publish_files(directory, OLD)

    def read_during_replacement(source):
        marker = source.read_bytes("marker")
        if pending:
            publish_files(directory, pending.pop())
        return marker, source.read_bytes("shared")

    assert read_published(directory, "marker", read_during_replacement) == (NEW["marker"], NEW["shared"])


def test_a_replacement_does_not_write_through_a_symbolic_link(tmp_path):
    directory, other = Directory(tmp_path / "model"), Directory(tmp_path / "other")
    publish_files(directory, NEXT)
    other.write_bytes("only", b"another model's")
    Path(directory.path, "new").symlink_to(other.path)
    publish_files(directory, NEW)
    assert (read_files(directory), other.read_bytes("only")) == (NEW, b"another model's")


def test_a_replacement_needs_no_hard_links(tmp_path, monkeypatch):
    def reject_link(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", reject_link)
    publish_files(Directory(tmp_path), OLD)
    assert_next_write_cleans_up(Directory(tmp_path))


def assert_model_opens_and_is_replaceable(directory, expected, replacement):
    assert kgc_ray.load_model(str(directory)).graph.compute_fingerprint() == expected.graph.compute_fingerprint()
    assert read_model_version(directory)
    write_model(replacement, directory)
    names = {"manifest.json", *read_model(directory).manifest.file_sizes}
    assert sum(entry.is_file for entry in directory.list_entries(recursive=True)) == len(names)


@pytest.mark.parametrize(
    ("failing_path", "expected_name"), [("/train.parquet", "kermit"), ("/m/train.parquet", "dated")]
)
def test_a_model_in_a_bucket_survives_a_failed_upload(
    failing_path, expected_name, bucket, before_s3_write, stored_models
):
    models = {name: read_model(Directory(stored_models / name)) for name in ("kermit", "dated")}
    directory = Directory(f"{bucket}/m")
    write_model(models["kermit"], directory)
    before_s3_write.append(lambda environ: environ["PATH_INFO"].endswith(failing_path))
    with pytest.raises(OSError, match=r"train\.parquet"):
        write_model(models["dated"], directory)
    before_s3_write.clear()
    assert_model_opens_and_is_replaceable(directory, models[expected_name], models["kermit"])


def test_a_local_model_survives_a_kill_between_two_renames(stored_models):
    directory = Directory(stored_models / "kermit")
    new_files = stored_models / "dated"
    old, new = read_model(directory), read_model(Directory(new_files))
    counter = itertools.count()

    def copy_new_model():
        with directory.publish_contents("manifest.json") as content_directory:
            for name in Directory(new_files).list_files():
                (content_directory / name).parent.mkdir(parents=True, exist_ok=True)
                (content_directory / name).write_bytes((new_files / name).read_bytes())

    def is_second_visible_rename(event, arguments):
        return event == "os.rename" and not str(arguments[1]).endswith("journal.json") and next(counter) == 1

    assert run_until_killed(copy_new_model, is_second_visible_rename)
    assert_model_opens_and_is_replaceable(directory, new, old)
