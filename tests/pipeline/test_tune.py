"""`kgc tune`: search spaces, early stopping and resuming without Ray, and one search on real Ray Tune."""

import csv
import itertools
import math

import pytest
import yaml

import kgc_ray
from kgc_ray.errors import SettingsError
from kgc_ray.models.registry import list_methods
from kgc_ray.pipeline.recipe import check_overrides_apply, resolve_recipe
from kgc_ray.pipeline.tune_directory import SearchDirectory
from kgc_ray.pipeline.tune_results import Trial
from kgc_ray.pipeline.tune_search import STAGE_FRACTIONS, SettingsSearch
from kgc_ray.pipeline.tune_space import parse_search_space
from kgc_ray.storage import Directory
from tests.helpers import format_set_options, list_fact_ids, make_random_graph, write_tsv

PENALTY = "fusion.structure.embedding_penalty"
PENALTY_SPACE = {"embedding_penalty": {"low": "1e-3", "high": 1, "log": True}}


def open_search(path, max_trials, entries=PENALTY_SPACE, **options):
    store = SearchDirectory(Directory(path), {"method": "fused"}, {"data": "a"}, force=False)
    if not store.trials:
        store.trials.append(Trial(number=0, seed=0, settings={}, fractions=list(STAGE_FRACTIONS)))
    pending = [trial for trial in store.trials if trial.status == "unfinished"]
    space = parse_search_space(entries, {})
    return store, SettingsSearch(pending, store.save, store.trials, space, max_trials, **options)


def run_stages(search):
    """Run the trials in turn, yielding after each stage. The MRR peaks at a penalty of 0.1; the default is 0.004."""
    while trial := search.propose_job():
        should_continue = True
        while should_continue:
            quality = 1 / (1 + math.log(trial.settings.get(PENALTY, 0.004) / 0.1) ** 2)
            should_continue = search.record_result(trial, (quality * trial.fractions[len(trial.mrrs)], 1.0))
            yield


def test_the_search_finds_the_optimum_and_stops_poor_trials(tmp_path):
    store, search = open_search(tmp_path, 25)
    stage_count = len(list(run_stages(search)))
    assert (store.trials[0].settings, store.trials[0].status, len(store.trials)) == ({}, "complete", 25)
    assert stage_count < 0.75 * 25 * len(STAGE_FRACTIONS)
    assert 0.07 < yaml.safe_load((tmp_path / "best.yaml").read_text())[PENALTY] < 0.14
    rows = list(csv.DictReader((tmp_path / "trials.csv").read_text().splitlines()))
    assert {(row["status"], bool(row["validation_mrr"])) for row in rows} == {("complete", True), ("stopped", False)}


def test_a_resumed_search_equals_an_uninterrupted_one(tmp_path):
    expected, search = open_search(tmp_path / "whole", 10)
    for _ in range(len(list(run_stages(search)))):
        actual, search = open_search(tmp_path / "resumed", 10)
        list(itertools.islice(run_stages(search), 1))
    assert actual.trials == expected.trials


def test_a_small_space_is_tried_once(tmp_path):
    store, search = open_search(tmp_path, None, {"longest_path": {"low": 1, "high": 4}, "shortlist": [50, "60"]})
    list(run_stages(search))
    actual = sorted(tuple(trial.settings.values()) for trial in store.trials[1:])
    assert actual == list(itertools.product([1, 2, 3, 4], [50, 60]))


def test_the_deadline_spares_only_the_defaults(tmp_path):
    store, search = open_search(tmp_path, None, deadline=0.0)
    list(run_stages(search))
    assert [trial.status for trial in store.trials] == ["complete"]


@pytest.mark.parametrize(("gains", "expected_trial"), [([0.1, 0.2, 0.3], 1), ([-0.1, -0.2, -0.3], 0)])
def test_other_seeds_confirm_or_reject_the_top_trial(tmp_path, gains, expected_trial):
    def make_trial(number, seed, mrr):
        return Trial(number=number, seed=seed, settings={}, fractions=[1], mrrs=[mrr], status="complete")

    store = SearchDirectory(Directory(tmp_path), {}, {}, force=False)
    store.trials += [make_trial(0, 0, 0.5), make_trial(1, 0, 0.6)]
    for seed, gain in enumerate(gains, 1):
        store.repetitions += [make_trial(0, seed, 0.5), make_trial(1, seed, 0.5 + gain)]
    result = store.build_result()
    assert result.best_trial == expected_trial
    assert result.seeds.gain.interval == pytest.approx((gains[1] - 0.2484, gains[1] + 0.2484), abs=1e-4)


def test_another_search_or_other_files_are_not_overwritten(tmp_path):
    list(run_stages(open_search(tmp_path / "search", 1)[1]))
    with pytest.raises(SettingsError, match="differs in: data"):
        SearchDirectory(Directory(tmp_path / "search"), {}, {"data": "b"}, force=False)
    assert not SearchDirectory(Directory(tmp_path / "search"), {}, {"data": "b"}, force=True).trials
    with pytest.raises(SettingsError, match="not a search's"):
        SearchDirectory(Directory(tmp_path), {}, {}, force=True)


@pytest.mark.parametrize("method", list_methods(), ids=lambda method: method.name)
@pytest.mark.parametrize("has_gpu", [False, True])
def test_every_method_has_a_valid_space_and_shorter_stages(method, has_gpu):
    graph = make_random_graph(0).train
    overrides = {"method": method.name}
    assert len(parse_search_space(method.get_search_space(graph), overrides)) > 1
    recipe = resolve_recipe(overrides, gpu=has_gpu)
    scaled = method.scale_training(recipe, graph, 0.1, has_gpu=has_gpu)
    check_overrides_apply(scaled, method.name)
    assert resolve_recipe(overrides | scaled, gpu=has_gpu) != recipe


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"embedding_widht": [2]}}, "nearest are: fusion.structure.embedding_width"),
        ({"space": {"longest_path": {"low": 1, "high": 9}}}, "longest_path.*less than or equal to 6"),
        ({"space": {"relation_loss": {"low": 2, "high": 1}}}, "low=2 must be below high=1"),
        ({"space": {"relation_loss": {"low": 0, "high": 1, "log": True}}}, "Search space of relation_loss"),
        ({"space": {"shortlist": 100}}, "Give a list of values"),
        ({"space": {"beam": [2, 3]}}, "is for --method cosign"),
        ({"space": {"seed": [1, 2]}}, "cannot be searched"),
        ({"space": "missing.yaml"}, "no search space file"),
        ({"trials": 0}, "trials must be"),
        ({"time_budget": "soon"}, "time_budget"),
    ],
)
def test_invalid_options_are_rejected_before_the_graph_is_read(tmp_path, options, message):
    with pytest.raises(SettingsError, match=message):
        kgc_ray.tune(tmp_path / "no graph", tmp_path / "search", **options)


@pytest.mark.slow
def test_tuning_on_ray_resumes_ignores_test_facts_and_writes_a_usable_recipe(kgc, tmp_path):
    graph = make_random_graph(0)
    for split, facts in graph.splits.items():
        write_tsv(tmp_path / "graph" / f"{split}.tsv", list_fact_ids(graph, facts))
    (tmp_path / "space.yaml").write_text("longest_path: [1, 2]\nshortlist: {low: 5, high: 20}\n")
    settings = {"without": "text,projection,embedding,words,wording,regression,constants", "effort": 0.2, "folds": 0}
    search = ("tune", tmp_path / "graph", "--out", tmp_path / "search", "--space", tmp_path / "space.yaml")
    search += (*format_set_options(settings), "--workers", 1)
    first = kgc(*search, "--trials", 2, "--json").json
    assert [bool(trial["settings"]) for trial in first["trials"]] == [False, True]
    assert len(first["trials"][0]["mrrs"]) == len(STAGE_FRACTIONS)

    # The search's identity is a hash of the graph that its trials receive.
    write_tsv(tmp_path / "graph" / "test.tsv", [("e1", "other", "unseen")])
    resumed = kgc(*search, "--trials", 3, "--seeds", 2, "--json").json
    assert resumed["trials"][:2] == first["trials"]
    assert [trial["number"] for trial in resumed["trials"] if trial["seed"] == 0] == [0, 1, 2]
    assert len(resumed["seeds"]["tuned"]["values"]) == 2
    assert "95% interval" in kgc(*search, "--trials", 3, "--seeds", 2).out

    development_graph = kgc_ray.load_graph(tmp_path / "graph").drop_test_split()
    ranker = kgc_ray.train(development_graph, tmp_path / "model", recipe=resumed["recipe"])
    assert ranker.manifest.training["validation_mrr"] == pytest.approx(resumed["validation_mrr"], abs=2e-3)
