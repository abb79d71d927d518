"""A model stores its graph's properties and negative facts, and keeps them through updates and retraining."""

import pytest

import kgc_ray
from kgc_ray.io.property_values import make_property_table
from kgc_ray.pipeline.retrain import TrainingInput
from kgc_ray.storage import Directory
from tests.helpers import QUICK_FUSED, list_fact_ids, make_random_graph

SETTINGS = QUICK_FUSED | {"folds": 0, "without": "text,projection,embedding,words,wording"}
RANDOM_GRAPH = make_random_graph(0)
FACTS = list_fact_ids(RANDOM_GRAPH, RANDOM_GRAPH.full_graph.facts)
NEGATIVES = [fact for fact in (("e0", "r0", f"e{index}") for index in range(1, 30)) if fact not in FACTS]
PROPERTIES = {("e1", "mass", "1"), ("e2", "mass", "2")}


def make_records(properties):
    return [dict(zip(("id", "property", "value"), row, strict=True)) for row in properties]


def load_source(properties=PROPERTIES):
    return kgc_ray.load_graph(FACTS, properties=make_records(properties), negatives=NEGATIVES[:2])


def list_contents(graph):
    properties = {tuple(row.values()) for row in make_property_table(graph.entities).to_pylist()}
    return properties, set(list_fact_ids(graph, graph.negative_facts))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("annotated") / "model"
    kgc_ray.train(load_source(), directory, settings=SETTINGS)
    return directory


def test_a_stored_negative_is_suggested_only_in_the_training_context(model):
    ranker = kgc_ray.load_model(model)
    assert list_contents(ranker.graph) == (PROPERTIES, set(NEGATIVES[:2]))
    for context, is_listed in (("all", False), ("train", True)):
        answers = ranker.predict(head="e0", relation="r0", top=100, context=context).answers
        assert (NEGATIVES[0][2] in [answer.id for answer in answers]) == is_listed
        facts = ranker.discover(5_000, context=context, relations=["r0"], candidates=["e0"])
        assert (NEGATIVES[0] in [fact.key[:3] for fact in facts]) == is_listed


def test_updates_survive_retraining(model, tmp_path):
    out = Directory(tmp_path / "updated")
    ranker = kgc_ray.update(
        model,
        [("new", "r0", "e1")],
        out.path,
        properties=make_records([("e1", "mass", "5"), ("new", "mass", "6")]),
        negatives=[NEGATIVES[2], FACTS[0]],
        remove=FACTS[:1],
    )
    counts = ranker.manifest.updates[-1]
    assert (counts["negative_facts"], counts["property_values"]) == (2, 2)
    expected = ({("e1", "mass", "5"), ("e2", "mass", "2"), ("new", "mass", "6")}, {*NEGATIVES[:3], FACTS[0]})
    assert list_contents(kgc_ray.load_model(out).graph) == expected
    for source, source_model in ((None, out), (load_source(), None)):
        assert (
            list_contents(TrainingInput.from_source(source, source_model, out, discard_updates=False).graph) == expected
        )

    edited = TrainingInput.from_source(load_source({("e1", "mass", "9")}), None, out, discard_updates=False).graph
    assert list_contents(edited)[0] == {("e1", "mass", "9"), ("new", "mass", "6")}


def test_an_added_fact_replaces_its_negative(model, tmp_path):
    out = Directory(tmp_path / "updated")
    assert list_contents(kgc_ray.update(model, NEGATIVES[:1], out.path).graph) == (PROPERTIES, {NEGATIVES[1]})
    retrained = TrainingInput.from_source(None, out, out, discard_updates=False).graph
    assert list_contents(retrained) == (PROPERTIES, {NEGATIVES[1]})
