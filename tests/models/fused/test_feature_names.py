"""Stored feature names select a model's columns, and a frozen table supplies them for models that have none."""

import json
import shutil

import numpy as np
import pytest
import torch

import kgc_ray
from kgc_ray.errors import ModelError
from kgc_ray.inference.model_directory import FORMAT_VERSION
from kgc_ray.models.fused.migration import get_format_1_names
from kgc_ray.models.fused.scorer import FusedScorer
from kgc_ray.signals import registry
from kgc_ray.signals.priors import PriorSignal
from tests.helpers import CHECKOUT, assert_same_answers, make_random_graph

SETTINGS = {"effort": 0.05, "folds": 1, "without": "constants,embedding,paths,regression"}


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return kgc_ray.train(make_random_graph(0), tmp_path_factory.mktemp("models") / "small", settings=SETTINGS)


def patch_prior_output(monkeypatch, *, edit_scores=dict, edit_features=dict):
    score_queries = PriorSignal.score_queries

    def score_edited(signal, queries):
        output = score_queries(signal, queries)
        return kgc_ray.SignalOutput(
            edit_scores(output.dense_scores), lambda candidates: edit_features(output.compute_features(candidates))
        )

    monkeypatch.setattr(PriorSignal, "score_queries", score_edited)


def prepend_and_reverse(arrays):
    return {"added": np.ones_like(next(iter(arrays.values())))} | dict(reversed(arrays.items()))


def reload_scorer(scorer, directory, edit_config=lambda config: None):
    scorer.save(directory)
    config = json.loads((directory / "fusion.json").read_text())
    edit_config(config)
    (directory / "fusion.json").write_text(json.dumps(config))
    return FusedScorer.load(directory, scorer.graph)


def test_added_and_reordered_arrays_change_no_score(small_model, tmp_path, monkeypatch):
    scorer = small_model.get_scorer("train")
    queries, _ = small_model.graph.test.to_queries()
    expected = scorer.score_all(queries)
    patch_prior_output(monkeypatch, edit_scores=prepend_and_reverse, edit_features=prepend_and_reverse)
    assert torch.equal(reload_scorer(scorer, tmp_path).score_all(queries), expected)


@pytest.mark.parametrize(
    ("argument", "role", "name"),
    [("edit_scores", "dense score", "log_degree"), ("edit_features", "feature", "is_head_query")],
)
def test_removed_array_is_named_in_the_error(small_model, monkeypatch, argument, role, name):
    patch_prior_output(monkeypatch, **{argument: lambda arrays: {key: arrays[key] for key in arrays if key != name}})
    with pytest.raises(ModelError, match=f"{role} '{name}' of the signal 'priors'"):
        small_model.predict(head="e0", relation="r0")


def test_names_that_do_not_match_the_weights_are_rejected(small_model, tmp_path):
    with pytest.raises(ModelError, match="do not match the columns"):
        reload_scorer(
            small_model.get_scorer("train"),
            tmp_path,
            lambda config: config["feature_names"]["priors"]["features"].pop(),
        )


@pytest.mark.parametrize("model_name", ["fused", "dated"])
def test_released_model_keeps_its_answers_when_a_signal_gains_arrays(model_name, tmp_path, monkeypatch):
    shutil.unpack_archive(CHECKOUT / "tests/stored/format-1.zip", tmp_path)
    assert "feature_names" not in json.loads((tmp_path / model_name / "fused/fusion.json").read_text())
    expected = json.loads((tmp_path / "expected.json").read_text())[model_name]
    patch_prior_output(monkeypatch, edit_scores=prepend_and_reverse, edit_features=prepend_and_reverse)
    prediction = kgc_ray.load_model(tmp_path / model_name).predict(**expected["query"], top=100).model_dump()
    by_id = {answer["id"]: answer for answer in prediction["answers"]}  # another CPU may order near ties differently
    answers = [by_id[answer["id"]] for answer in expected["prediction"]["answers"]]
    assert_same_answers({"answers": answers}, expected["prediction"])


def test_plugin_of_a_model_with_no_names_is_read_by_position(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_SIGNAL_CLASSES", dict(registry._SIGNAL_CLASSES))
    kgc_ray.register_signal(type("CopiedPriors", (PriorSignal,), {"name": "copied", "__module__": __name__}))
    scorer = kgc_ray.train(make_random_graph(0), tmp_path / "model", settings=SETTINGS).get_scorer("train")
    (tmp_path / "scorer").mkdir()
    assert (
        reload_scorer(scorer, tmp_path / "scorer", lambda config: config.pop("feature_names")).layout == scorer.layout
    )


@pytest.mark.parametrize(
    "fixture_name", ["fused", "temporal_ranker", "zero_shot", "fused_with_kermit", "fused_with_cosign"]
)
def test_format_version_rises_when_the_built_in_columns_change(fixture_name, request):
    """Release 0.1.0 reads any model of format 1 by position, so such a model must have exactly its columns."""
    scorer = request.getfixturevalue(fixture_name).get_scorer("train")
    released = {group: get_format_1_names(group, is_temporal=scorer.graph.is_temporal) for group in scorer.layout}
    assert scorer.layout == released or FORMAT_VERSION > 1
