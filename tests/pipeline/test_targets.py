"""Target relations: the split, the report, discovery, and what a later run keeps."""

import shutil
from datetime import date

import numpy as np
import pytest

import kgc_ray
from kgc_ray.errors import InputError, SettingsError
from kgc_ray.graph.summary import count_common_facts, measure_leakage
from kgc_ray.models.fused.plan import make_plan
from kgc_ray.models.fused.query_sets import build_query_sets
from kgc_ray.models.fused.settings import FusionSettings
from kgc_ray.pipeline.targets import prepare_targets
from tests.helpers import QUICK_KERMIT, format_set_options, list_fact_ids, make_graph, make_temporal_graph

SETTINGS = {"effort": 0.05, "without": "text,projection,embedding,words,wording,regression"}


def make_facts():
    """A drug treats the diseases that are associated with a gene that it binds."""
    random = np.random.default_rng(0)
    binds = {(f"Drug::{drug}", f"Gene::{gene}") for drug in range(60) for gene in random.integers(100, size=4)}
    causes = {(f"Gene::{gene}", f"Disease::{random.integers(30)}") for gene in range(100)}
    treats = {(drug, disease) for drug, gene in binds for other, disease in causes if gene == other}
    pairs_by_relation = {"binds": binds, "causes": causes, "treats": treats}
    return sorted((head, relation, tail) for relation, pairs in pairs_by_relation.items() for head, tail in pairs)


FACTS = make_facts()
TREATS_COUNT = sum(fact[1] == "treats" for fact in FACTS)


def list_relations(graph, facts):
    return {fact[1] for fact in list_fact_ids(graph, facts)}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("targets") / "model"
    kgc_ray.train(FACTS, directory, target_relations=["treats"], settings=SETTINGS)
    return directory


def test_a_default_split_is_replaced_by_one_of_the_target_facts():
    graph, ids = prepare_targets(kgc_ray.load_graph(FACTS), ["Treats"])
    assert ids == ["treats"]
    assert list_relations(graph, graph.valid) == list_relations(graph, graph.test) == {"treats"}
    assert (len(graph.valid), len(graph.test)) == (round(0.1 * TREATS_COUNT), round(0.2 * TREATS_COUNT))
    assert sorted(fact for facts in graph.splits.values() for fact in list_fact_ids(graph, facts)) == FACTS
    assert prepare_targets(graph, ids)[0].compute_fingerprint() == graph.compute_fingerprint()


@pytest.mark.parametrize("names", [[], ["binds"]])
def test_a_split_for_former_targets_is_replaced(names):
    source = kgc_ray.load_graph(FACTS)
    graph, _ = prepare_targets(prepare_targets(source, ["treats"])[0], names, former_ids=["treats"])
    assert graph.compute_fingerprint() == prepare_targets(source, names)[0].compute_fingerprint()


def test_an_inverse_relation_is_held_out_with_its_target():
    inverses = [(tail, "treated by", head) for head, relation, tail in FACTS if relation == "treats"]
    graph, _ = prepare_targets(kgc_ray.load_graph(FACTS + inverses), ["treats"])
    assert len(graph.test) == 2 * round(0.2 * TREATS_COUNT)
    assert measure_leakage(graph, graph.test)["mirrored_in_train"] == 0


def test_a_given_split_is_kept_and_filled_only_where_it_lacks_the_target():
    binds, treats = ([fact for fact in FACTS if fact[1] == relation][:5] for relation in ("binds", "treats"))
    given = make_graph([fact for fact in FACTS if fact not in binds + treats], binds, treats)
    graph, _ = prepare_targets(given, ["treats"])
    assert sorted(list_fact_ids(graph, graph.test)) == treats
    assert count_common_facts(graph.valid, given.valid) == len(binds) < len(graph.valid)
    assert count_common_facts(graph.train.facts, graph.valid) == 0


def test_a_forecasting_split_stays_ordered_by_date(tmp_path):
    source = make_temporal_graph(0)
    days = map(date.fromordinal, source.full_graph.facts.times)
    rows = [(*ids, day) for ids, day in zip(list_fact_ids(source, source.full_graph.facts), days, strict=True)]
    graph = kgc_ray.load_graph(rows, split_by="date")
    settings = {"effort": 0.05, "folds": 2, "without": "embedding,temporal-embedding,regression"}
    model = kgc_ray.train(graph, tmp_path / "m", target_relations="visits", settings=settings)
    assert model.graph.compute_fingerprint() == graph.compute_fingerprint()
    assert list(model.manifest.test.by_relation) == list(model.manifest.cross_validation.by_relation) == ["visits"]


def test_an_unusable_target_is_an_error():
    graph = kgc_ray.load_graph([*FACTS, ("Drug::0", "resembles", "Drug::1")])
    with pytest.raises(SettingsError, match=r"--target-relation: No relation has the id or name 'treat'"):
        prepare_targets(graph, ["treat"])
    with pytest.raises(InputError, match="no validation fact for --target-relation resembles: 1 train, 0 valid"):
        prepare_targets(graph, ["resembles"])


def test_the_report_is_of_the_target_among_its_types(model_directory):
    model = kgc_ray.load_model(model_directory)
    test, cross_validation = model.manifest.test, model.manifest.cross_validation
    assert model.manifest.target_relations == list(test.by_relation) == ["treats"]
    assert test == model.evaluate()
    assert test.by_direction["head"] == model.evaluate(relations=["treats"], types=["Drug"]).by_direction["head"]
    assert cross_validation.queries == pytest.approx(2 * TREATS_COUNT - test.queries, abs=6)
    for metrics in (test, cross_validation):
        assert "60 heads of treats" in metrics.protocol
        assert metrics.intervals["mrr"][0] > 3 * metrics.baselines["degree"].mrr


def test_the_combiner_trains_on_held_out_queries_of_the_target(model_directory):
    model = kgc_ray.load_model(model_directory)
    graph = model.graph.drop_test_split()
    targets = [graph.relations.resolve("treats")]
    plan = make_plan(graph, FusionSettings(), set(), None, targets)
    signal_set = model.get_scorer("train").signal_set
    query_sets = build_query_sets(
        graph, signal_set, lambda *_: signal_set, plan.folds, 1, 0, targets, plan.fold_fraction
    )
    assert {relation // 2 for query_set in query_sets for relation in query_set.queries.relations} == set(targets)
    folds = [query_set for query_set in query_sets if query_set.fold_facts]
    assert len(folds) == 4
    assert not any(count_common_facts(fold.context_graph.facts, fold.fold_facts) for fold in folds)


def test_discovery_defaults_to_the_target(model_directory):
    model = kgc_ray.load_model(model_directory)
    assert {fact.relation for fact in model.discover(50)} == {"treats"}
    assert {fact.relation for fact in model.discover(5, relations=["binds"])} == {"binds"}


def test_later_runs_keep_the_target_and_its_split(model_directory, kgc, tmp_path):
    expected = kgc_ray.load_model(model_directory).graph
    out = shutil.copytree(model_directory, tmp_path / "model")
    settings = SETTINGS | {"folds": 0}
    for source in (out, FACTS):
        model = kgc_ray.train(source, out, settings=settings, force=True)
        assert model.manifest.target_relations == ["treats"]
        assert list_fact_ids(model.graph, model.graph.test) == list_fact_ids(expected, expected.test)
    result = kgc("train", out, "--out", out, "--force", "--target-relation", "binds", *format_set_options(settings))
    assert "Only facts of binds" in result.out
    assert "Best baseline MRR" in result.out
    assert not kgc_ray.train(FACTS, out, settings=settings, force=True, discard_updates=True).manifest.target_relations


def test_another_method_takes_a_target(europe, tmp_path):
    model = kgc_ray.train(
        europe, tmp_path / "m", target_relations=["part of"], settings=QUICK_KERMIT | {"max_steps": 2}
    )
    assert list(model.manifest.test.by_relation) == ["part_of"]
