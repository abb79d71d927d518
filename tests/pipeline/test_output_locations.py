"""Where a command may write: on a mount point, but not inside a model, and never unchecked until after training."""

import json
import shutil
import subprocess
import sys

import pytest

import kgc_ray
from kgc_ray.errors import InputError, SettingsError
from kgc_ray.inference.model_directory import read_model, write_model
from kgc_ray.pipeline.runs import resolve_persistent_file
from kgc_ray.storage import Directory
from tests.helpers import CHECKOUT, list_fact_ids, write_tsv

ON_MOUNT_POINTS = """
import json, os, subprocess, sys, kgc_ray
from kgc_ray.storage import Directory
from tests.helpers import make_random_graph

def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)

os.chdir(sys.argv[1])
for path in ("writable/volume", "read-only/volume"):
    os.mkdir(os.path.dirname(path))
    mount("-t", "tmpfs", "none", os.path.dirname(path))
    os.mkdir(path)
    mount("-t", "tmpfs", "none", path)
    os.mkdir(f"{path}/lost+found")
    open(f"{path}/lost+found/#12", "w").close()
os.mkdir("read-only/existing")
mount("-o", "remount,ro", "read-only")

results, settings = {}, {"without": "embedding,regression", "effort": 0.05}
for path in ("writable/volume", "read-only/volume"):
    kgc_ray.train(make_random_graph(0, facts=70), path, settings=settings)
    Directory(path).get_sibling(".review").write_bytes("note", b"")
    ranker = kgc_ray.train(make_random_graph(0, facts=70), path, settings=settings, seed=1, force=True)
    other_names = set(os.listdir(path)) - {name.partition("/")[0] for name in ranker.manifest.file_sizes}
    results[path] = [ranker.manifest.seed, sorted(other_names), os.listdir(f"{path}/lost+found")]
results["beside"] = os.listdir("writable")
for path in ("read-only/existing", "read-only/new/model"):
    try:
        kgc_ray.train("no graph is read", path)
    except kgc_ray.KgcError as error:
        results[path] = str(error).replace(os.getcwd(), "")
print(json.dumps(results))
"""


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_mount_point_holds_a_model_and_a_read_only_path_is_rejected_before_training(tmp_path):
    namespace = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*namespace, "mount", "-t", "tmpfs", "none", tmp_path]).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    command = [*namespace, sys.executable, "-c", ON_MOUNT_POINTS, tmp_path]
    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, cwd=CHECKOUT, check=True).stdout)
    for path in ("writable/volume", "read-only/volume"):
        assert results[path] == [1, [".kgc-sidecar.review", "lost+found", "manifest.json"], ["#12"]]
    assert results["beside"] == ["volume"]
    for path in ("read-only/existing", "read-only/new/model"):
        assert results[path].startswith(f"Cannot write to /{path} (Read-only file system)")


def test_the_working_directory_stays_valid_when_its_model_is_replaced(stored_models, monkeypatch):
    model = read_model(Directory(stored_models / "dated"))
    monkeypatch.chdir(stored_models / "kermit")
    write_model(model, Directory("."))
    assert kgc_ray.load_model(".").graph.compute_fingerprint() == model.graph.compute_fingerprint()


def test_the_root_directory_and_a_file_are_rejected_before_training(tmp_path):
    with pytest.raises(SettingsError, match="root directory"):
        kgc_ray.train("no graph is read", "/")
    with pytest.raises(InputError, match="is a file"):
        kgc_ray.train("no graph is read", write_tsv(tmp_path / "facts.tsv", [("a", "r", "b")]))


@pytest.mark.parametrize(
    "arguments",
    [
        "export kermit --out kermit/entities.parquet",
        "export kermit --out fused/origin/new/vectors.parquet",
        "export kermit --out directory-link/entities.parquet",
        "export kermit --out file-link.parquet",
        "discover kermit --out kermit/suggestions.csv",
        "score kermit facts.tsv --out kermit/train.parquet",
        "predict kermit --queries facts.tsv --out kermit/test.parquet",
        "report kermit --out kermit/report.html",
        "train facts.tsv --out kermit/nested",
        "update kermit facts.tsv --out kermit/origin",
        "enrich facts.tsv --llm openai:unused --llm-url http://127.0.0.1:9 --out kermit",
        "collect facts.tsv --out kermit/paths",
        "enrich facts.tsv --llm openai:unused --llm-url http://127.0.0.1:9 --out kermit/text",
    ],
)
def test_no_command_writes_into_a_model(arguments, kgc, stored_models, monkeypatch):
    monkeypatch.chdir(stored_models)
    graph = kgc_ray.load_model("kermit").graph
    write_tsv(stored_models / "facts.tsv", list_fact_ids(graph, graph.train.facts))
    (stored_models / "directory-link").symlink_to("kermit")
    (stored_models / "file-link.parquet").symlink_to("kermit/entities.parquet")
    expected = read_tree(stored_models)
    result = kgc(*arguments.split())
    assert result.code == 2
    assert "is in the model directory" in result.err
    assert read_tree(stored_models) == expected


def test_no_file_is_written_into_a_model_in_a_bucket(bucket, stored_models):
    write_model(read_model(Directory(stored_models / "kermit")), Directory(f"{bucket}/model"))
    with pytest.raises(SettingsError, match="is in the model directory s3://runs/model"):
        resolve_persistent_file(f"{bucket}/model/kermit/predicted.parquet?region=us-east-1")
    with pytest.raises(SettingsError, match="names a bucket"):
        resolve_persistent_file(bucket)


def test_another_tool_s_manifest_is_not_a_model(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "web app"}')
    directory, name = resolve_persistent_file(str(tmp_path / "report.html"))
    assert (str(directory), name) == (str(tmp_path), "report.html")
