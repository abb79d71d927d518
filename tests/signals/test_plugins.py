"""Signals from outside the package: registration, training, loading and serving, and their error messages."""

import json
import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

import kgc_ray
from kgc_ray.errors import ModelError, SettingsError
from kgc_ray.models.fused.signals import get_signal_class, list_signal_names
from kgc_ray.signals import registry
from tests.helpers import CHECKOUT, assert_same_answers, fit_signal, make_random_graph

DOCUMENTED_SIGNAL = re.search(r"```python\n(.+?)```", (CHECKOUT / "docs/extending.md").read_text(), re.S)[1]
UNDECORATED_SIGNAL = DOCUMENTED_SIGNAL.replace("@kgc_ray.register_signal\n", "")
SETTINGS = {"effort": 0.05, "folds": 1, "without": "constants,embedding,neighbours,paths,regression"}
QUERY = {"head": "e0", "relation": "r0"}
SERVE_SCRIPT = f"""
import json, sys
from fastapi.testclient import TestClient
from kgc_ray.serve.app import build_app
from kgc_ray.serve.service import Service
from kgc_ray.serve.settings import ServeSettings

service = Service(ServeSettings(model=sys.argv[1]))
with TestClient(build_app(service, None), base_url="http://127.0.0.1") as client:
    print(json.dumps(client.post("/v1/predict", json={QUERY!r}).json()))
service.stop()
"""


@pytest.fixture(autouse=True)
def restore_registry(monkeypatch):
    monkeypatch.setattr(registry, "_SIGNAL_CLASSES", dict(registry._SIGNAL_CLASSES))


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """A function that makes a distribution with one entry point visible to this process and to its children."""
    site_directory = tmp_path / "site"
    metadata_directory = site_directory / "my_signals-1.0.dist-info"

    def install(source, entry_point="popularity = my_signals:PopularitySignal"):
        metadata_directory.mkdir(parents=True)
        (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: my-signals\nVersion: 1.0\n")
        (metadata_directory / "entry_points.txt").write_text(f"[kgc_ray.signals]\n{entry_point}\n")
        (site_directory / "my_signals.py").write_text(source)
        monkeypatch.syspath_prepend(site_directory)
        monkeypatch.setenv("PYTHONPATH", str(site_directory), prepend=os.pathsep)

    yield install
    sys.modules.pop("my_signals", None)


def register_documented_signal(directory):
    (directory / "script.py").write_text(DOCUMENTED_SIGNAL)
    return runpy.run_path(str(directory / "script.py"), run_name="__main__")["PopularitySignal"]


def predict_over_http_in_new_process(model_directory, preamble=""):
    command = [sys.executable, "-c", preamble + SERVE_SCRIPT, str(model_directory)]
    process = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=300, check=False)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def make_signal_class(name="custom", **members):
    return type("CustomSignal", (kgc_ray.Signal,), {"name": name, "score_queries": lambda *_: None} | members)


def test_registered_signal_trains_loads_and_serves(tmp_path):
    register_documented_signal(tmp_path)
    model = kgc_ray.train(make_random_graph(0), tmp_path / "model", settings=SETTINGS)
    assert model.manifest.training["signals"] == ["popularity", "priors"]
    assert model.evaluate(signal="popularity").mrr > 0

    signal = model.get_scorer("train").signals["popularity"]
    query = model.graph.test.to_queries()[0][:1]
    queries, answers = model.graph.train.facts.to_queries()
    most_frequent_answer = np.bincount(answers[queries.relations == query.relations[0]]).argmax()
    assert signal.retrieve_top_k(query, 1)[0] == most_frequent_answer
    assert signal.parameters["mean_degree"] == model.graph.train.degrees.mean()

    served = predict_over_http_in_new_process(tmp_path / "model", DOCUMENTED_SIGNAL)
    assert_same_answers(served, model.predict(**QUERY).model_dump())

    del registry._SIGNAL_CLASSES["popularity"]
    with pytest.raises(ModelError, match=r"'popularity', which is not registered.*kgc_ray\.signals.*register_signal"):
        kgc_ray.load_model(tmp_path / "model")


def test_entry_point_signal_trains_loads_and_serves(install_plugin, tmp_path):
    install_plugin(UNDECORATED_SIGNAL)
    model = kgc_ray.train(make_random_graph(0), tmp_path / "model", settings=SETTINGS)
    assert model.manifest.training["signals"] == ["popularity", "priors"]
    assert_same_answers(predict_over_http_in_new_process(tmp_path / "model"), model.predict(**QUERY).model_dump())


@pytest.mark.slow
def test_signal_from_a_script_trains_on_ray_workers(tmp_path):
    register_documented_signal(tmp_path)
    local, distributed = (
        kgc_ray.train(make_random_graph(0), tmp_path / f"model-{workers}", settings=SETTINGS, workers=workers)
        for workers in (None, 2)
    )
    assert "popularity" in distributed.manifest.training["signals"]
    assert distributed.manifest.test.mrr == pytest.approx(local.manifest.test.mrr, abs=0.01)


def test_entry_point_may_also_use_the_decorator(install_plugin):
    install_plugin(DOCUMENTED_SIGNAL)
    assert get_signal_class("popularity").__module__ == "my_signals"
    assert list_signal_names().count("popularity") == 1


def test_stored_signal_name_is_never_imported(install_plugin):
    install_plugin(UNDECORATED_SIGNAL)
    for name in ("my_signals", "my_signals:PopularitySignal", "../priors"):
        with pytest.raises(ModelError, match="not registered"):
            get_signal_class(name)
    assert "my_signals" not in sys.modules


def test_broken_entry_point_fails_only_when_used(install_plugin, tmp_path):
    install_plugin("import missing_dependency")
    with pytest.raises(SettingsError, match=r"popularity = my_signals:.* failed to load .*missing_dependency"):
        kgc_ray.train(make_random_graph(0), tmp_path / "failed", settings=SETTINGS)
    settings = SETTINGS | {"without": SETTINGS["without"] + ",popularity"}
    model = kgc_ray.train(make_random_graph(0), tmp_path / "model", settings=settings)
    assert model.manifest.training["signals"] == ["priors"]


@pytest.mark.parametrize(
    ("class_name", "entry_point_name", "message"),
    [("popularity", "other", "the two names must be equal"), ("paths", "paths", "path_rules.* already has")],
)
def test_entry_point_with_a_wrong_name_is_rejected(install_plugin, class_name, entry_point_name, message):
    source = UNDECORATED_SIGNAL.replace('"popularity"', repr(class_name))
    install_plugin(source, f"{entry_point_name} = my_signals:PopularitySignal")
    with pytest.raises(SettingsError, match=message):
        list(map(get_signal_class, list_signal_names()))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "used in file names") for name in ("../up", "a/b", "a.b", "a,b", "Upper", "", "a\n", "a" * 65, None)),
        *((name, "reserved") for name in ("fusion", "shortlist", "nul")),
        *((name, "already has") for name in ("paths", "kermit")),
    ],
)
def test_unsafe_or_duplicate_name_is_rejected(name, message):
    with pytest.raises(SettingsError, match=message):
        kgc_ray.register_signal(make_signal_class(name))


def test_only_concrete_signal_classes_are_registered():
    with pytest.raises(SettingsError, match=r"subclass of kgc_ray\.Signal"):
        kgc_ray.register_signal(dict)
    with pytest.raises(SettingsError, match="must implement score_queries"):
        kgc_ray.register_signal(type("Incomplete", (kgc_ray.Signal,), {"name": "incomplete"}))


def test_redefining_a_class_replaces_it():
    kgc_ray.register_signal(make_signal_class())
    redefined = kgc_ray.register_signal(make_signal_class())
    assert get_signal_class("custom") is redefined


SCORES = {"score": np.zeros((1, 30))}


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (SCORES, "returned dict; expected a SignalOutput"),
        (kgc_ray.SignalOutput([SCORES["score"]], dict), "dict from each dense score name to its array; got list"),
        (kgc_ray.SignalOutput({}, dict), "dense_scores is empty"),
        (kgc_ray.SignalOutput({"My Score": SCORES["score"]}, dict), "'My Score' is not snake_case"),
        (kgc_ray.SignalOutput({"score": [0.0] * 30}, dict), "'score' must be a NumPy array"),
        (kgc_ray.SignalOutput({"score": np.zeros(30)}, dict), r"'score' has shape \(30,\).*entities=30"),
        (kgc_ray.SignalOutput({"score": np.full((1, 30), np.nan)}, dict), "'score' contains NaN"),
        (kgc_ray.SignalOutput(SCORES, None), "compute_features must be a function"),
        (kgc_ray.SignalOutput(SCORES, lambda _: {"size": np.zeros(3)}), r"'size' has shape \(3,\).*queries=3 and k=3"),
        (kgc_ray.SignalOutput(SCORES, lambda _: {"size": np.full((3, 1), -np.inf)}), "'size' contains NaN, infinity"),
        (kgc_ray.SignalOutput(SCORES, lambda _: {"size": np.full((3, 1), 10**6)}), "magnitude above 30,000"),
    ],
)
def test_invalid_output_is_rejected(output, message, tmp_path):
    graph = make_random_graph(0)
    signal = fit_signal(make_signal_class(score_queries=lambda *_: output), graph, tmp_path)
    with pytest.raises(ModelError, match=f"Signal 'custom'.*{message}"):
        signal.compute_output(graph.test.to_queries()[0][:3]).compute_features(np.zeros((3, 3), np.int64))


@pytest.mark.parametrize(
    ("parameters", "message"), [(None, "got NoneType"), ({"weight": np.array([np.nan])}, "'weight' contains NaN")]
)
def test_invalid_parameters_stop_training(parameters, message, tmp_path):
    kgc_ray.register_signal(make_signal_class(fit=classmethod(lambda *_: parameters)))
    with pytest.raises(ModelError, match=f"Signal 'custom'.*{message}"):
        kgc_ray.train(make_random_graph(0), tmp_path / "model", settings=SETTINGS)
