"""What a training run takes from review decisions, and from the model that it replaces."""

import shutil

import pytest

import kgc_ray
from kgc_ray.models.fused.method import FusedMethod
from kgc_ray.pipeline.retrain import inherit_settings
from kgc_ray.storage import Directory
from tests.helpers import list_fact_ids
from tests.pipeline.test_properties_and_negatives import (
    FACTS,
    NEGATIVES,
    PROPERTIES,
    SETTINGS,
    list_contents,
    load_source,
    make_records,
)
from tests.pipeline.test_retrain import record_decision


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels") / "model"
    kgc_ray.train(load_source(), directory, settings=SETTINGS)
    return directory


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "model")


@pytest.fixture
def get_context(monkeypatch):
    """A function that takes the arguments of `train`, and returns what the method would train on."""

    class TrainingStarted(Exception):
        pass

    def raise_context(_, context):
        raise TrainingStarted(context)

    def start_training(*arguments, **options):
        with pytest.raises(TrainingStarted) as started:
            kgc_ray.train(*arguments, settings=SETTINGS, force=True, **options)
        return started.value.args[0]

    monkeypatch.setattr(FusedMethod, "train", raise_context)
    return start_training


@pytest.mark.parametrize("is_from_model", [True, False])
def test_decisions_become_labels(model, get_context, is_from_model, tmp_path):
    for fact, verdict in zip(NEGATIVES[2:], ["accepted", "rejected", "rejected"], strict=False):
        record_decision(model, fact, verdict)
    record_decision(model, NEGATIVES[4], "undecided")
    context = get_context(model, tmp_path / "new") if is_from_model else get_context(FACTS, model)
    for graph in (context.graph, context.refit_graph):
        assert NEGATIVES[2] in list_fact_ids(graph, graph.train.facts)
        assert set(list_fact_ids(graph, graph.negatives["train"])) == {*NEGATIVES[:2], NEGATIVES[3]}


def test_a_rejection_is_not_stored_as_a_negative(model):
    record_decision(model, NEGATIVES[3], "rejected")
    assert list_contents(kgc_ray.train(model, model, force=True).graph) == (PROPERTIES, set(NEGATIVES[:2]))


def test_test_negatives_are_never_labels(model, get_context):
    graph = load_source()
    graph.negatives["test"] = graph.negatives.pop("train")
    record_decision(model, NEGATIVES[0], "rejected")
    context = get_context(graph, model)
    assert len(context.graph.negative_facts) == len(context.refit_graph.negative_facts) == 0


def test_force_keeps_the_properties_and_negatives_that_the_new_graph_lacks(model, get_context):
    assert list_contents(get_context(FACTS, model).graph) == (PROPERTIES, set(NEGATIVES[:2]))
    source = kgc_ray.load_graph(FACTS, properties=make_records([("e1", "age", "3")]), negatives=NEGATIVES[2:3])
    assert list_contents(get_context(source, model).graph) == ({*PROPERTIES, ("e1", "age", "3")}, {NEGATIVES[2]})
    assert list_contents(get_context(FACTS, model, discard_updates=True).graph) == (set(), set())


@pytest.mark.parametrize(("is_former_release", "expected"), [(True, "auto"), (False, False)])
def test_refit_false_is_inherited_unless_it_was_the_default(model, is_former_release, expected):
    directory = Directory(model)
    manifest = directory.read_json("manifest.json")
    manifest["settings"]["fusion"]["refit"] = False
    if is_former_release:
        del manifest["settings"]["target_relations"]
    directory.write_json("manifest.json", manifest)
    assert inherit_settings(directory, {}, has_llm=False, has_enrichment=False)["fusion.refit"] == expected
