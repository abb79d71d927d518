"""Deep nesting, huge counts and read-only directories give a result or one clear error."""

import os
import shutil
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient

import kgc_ray
from kgc_ray.errors import InputError
from kgc_ray.serve.app import build_app
from kgc_ray.serve.service import Service
from kgc_ray.serve.settings import ServeSettings
from tests.helpers import CHECKOUT

QUERY = {"head": "new", "relation": "near farm"}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(CHECKOUT / "tests/stored/format-1.zip", directory)
    return directory / "fused"


@pytest.fixture(scope="module")
def client(model_path):
    service = Service(ServeSettings(model=str(model_path)))
    with TestClient(build_app(service, None), base_url="http://127.0.0.1") as test_client:
        yield test_client
    service.stop()


def nest_objects(depth):
    return '{"a":' * depth + '"x"' + "}" * depth


@pytest.mark.parametrize("depth", [1_000, 20_000, 150_000])
@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_a_deeply_nested_record_is_an_error_that_names_the_file(kgc, model_path, tmp_path, suffix, depth):
    record = f'{{"head": "new", "relation": "near farm", "tail": "", "notes": {nest_objects(depth)}}}'
    path = tmp_path / f"input{suffix}"
    path.write_text(record if suffix == ".jsonl" else f"[{record}]")
    out = ("--out", tmp_path / "out.csv")
    for command in (
        ("inspect", path),
        ("score", model_path, path, *out),
        ("predict", model_path, "--queries", path, *out),
    ):
        result = kgc(*command)
        assert result.code == 2
        assert f"{path}, " in result.err
        assert "nests too deeply" in result.err


def test_a_nested_value_in_a_published_layout_is_an_error(tmp_path):
    nell, codex = tmp_path / "nell", tmp_path / "codex"
    files = {
        nell / "path_graph": "a\tr\tb\n",
        nell / "train_tasks.json": f'{{"r": [["a", "r", {nest_objects(900)}]]}}',
        codex / "triples/s/train.txt": "a\tr\tb\n",
        codex / "entities/en/entities.json": f'{{"a": {{"label": {nest_objects(900)}}}}}',
    }
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    with pytest.raises(InputError, match=r"train_tasks\.json: task 'r' must be a list"):
        kgc_ray.load_graph(nell)
    with pytest.raises(InputError, match=r"entities\.json: the label .* of 'a' must be strings"):
        kgc_ray.load_graph(codex)


@pytest.mark.parametrize("depth", [900, 5_000, 150_000])
@pytest.mark.parametrize("route", ["predict", "predict/batch", "score", "review/decisions"])
def test_a_deeply_nested_body_is_a_client_error(client, route, depth):
    for value in (nest_objects(depth), "[" * depth + "]" * depth):
        for body in (value, f'{{"head": {value}}}', f'{{"queries": [{value}]}}', f'{{"facts": [{value}]}}'):
            response = client.post(f"/v1/{route}", content=body, headers={"Content-Type": "application/json"})
            assert response.status_code in (400, 422)
            assert response.json()["detail"]


@pytest.mark.parametrize("count", [10**9, 10**20])
def test_a_huge_count_means_everything(model_path, count):
    ranker = kgc_ray.load_model(model_path)
    assert ranker.predict(**QUERY, top=count) == ranker.predict(**QUERY, top=len(ranker.graph.entities))
    facts = ranker.discover(10**6, candidates=["new"])
    assert facts
    assert ranker.discover(count, candidates=["new"]) == facts
    assert ranker.discover(count, candidates=["new"], max_queries=count) == facts
    assert ranker.evaluate(sample=count) == ranker.evaluate()


def test_a_huge_top_over_http_is_a_client_error(client):
    for response in (
        client.post("/v1/predict", json=QUERY | {"top": 10**20}),
        client.get("/v1/entity/missing", params={"id": "new", "top": 10**20}),
    ):
        assert response.status_code == 422
        assert "top" in response.json()["detail"]


def test_kernels_run_without_a_writable_cache_directory(tmp_path):
    """Regular files occupy the paths of the cache directories, since root ignores permissions."""
    package = shutil.copytree(CHECKOUT / "kgc_ray", tmp_path / "kgc_ray", ignore=shutil.ignore_patterns("__pycache__"))
    for path in (tmp_path / "home", *(module.with_name("__pycache__") for module in package.rglob("__init__.py"))):
        path.touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_", "KGC_"))}
    script = """
import numpy, kgc_ray, kgc_ray.pipeline.train
from kgc_ray.graph.bfs import compute_hop_distances
graph = kgc_ray.load_graph([("a", "r", "b"), ("b", "r", "c")]).full_graph
print(kgc_ray.__path__[0], compute_hop_distances(graph, numpy.array([graph.entities.resolve("a")]), 2).sum())
"""
    environment["HOME"] = str(tmp_path / "home")
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.stdout.split() == [str(package), "3"], result.stderr


def test_a_deeply_nested_recipe_or_manifest_is_an_error(kgc, tmp_path):
    (tmp_path / "recipe.yaml").write_text(f"seed: {nest_objects(900)}")
    (tmp_path / "manifest.json").write_text(nest_objects(500_000))
    result = kgc("train", "places", "--recipe", tmp_path / "recipe.yaml", "--out", tmp_path.with_name("unused"))
    assert "recipe.yaml nests too deeply" in result.err
    assert "manifest.json is damaged" in kgc("evaluate", tmp_path).err
