"""The `properties` signal, on small graphs whose facts depend on their properties in known ways."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import kgc_ray
from kgc_ray.graph.facts import NEW_ENTITY, Queries
from kgc_ray.graph.properties import Properties
from kgc_ray.signals.base import FitContext
from kgc_ray.signals.properties import PropertySignal
from kgc_ray.signals.property_terms import Term
from kgc_ray.signals.settings import StructureSettings
from tests.helpers import fit_signal, make_random_graph, split_rows
from tests.property_graphs import (
    KM_PER_DEGREE,
    QUICK_SETTINGS,
    TOWN_COUNT,
    add_properties,
    make_property_table,
    make_towns,
)


def make_query(graph, entity_id, relation_id):
    entity = graph.entities.resolve(entity_id) if entity_id else NEW_ENTITY
    return Queries(np.array([entity]), np.array([2 * graph.relations.resolve(relation_id)]), np.array([0]))


@pytest.fixture(scope="module")
def towns():
    return make_towns()


@pytest.fixture(scope="module")
def signal(towns, tmp_path_factory):
    return fit_signal(PropertySignal, towns, tmp_path_factory.mktemp("signal"))


def score_towns(signal, entity_id, relation_id):
    indices = [signal.graph.entities.resolve(f"t{town}") for town in range(TOWN_COUNT)]
    return signal.score_all(make_query(signal.graph, entity_id, relation_id))[0].numpy()[indices]


def test_the_function_of_distance_is_not_monotonic(signal):
    scores = score_towns(signal, "t220", "flight")
    assert scores[[185, 255]].min() > scores[[215, 225, 100, 350]].max() + 2


def test_each_relation_selects_the_term_that_generated_it(signal, towns):
    terms = {name: signal._get_terms(2 * index) for index, name in enumerate(towns.relations.ids)}
    assert {
        name: [(term.kind, term.answer_column) for term in terms[name] if term.group != "value"][:1] for name in terms
    } == {
        "flight": [("distance", "lat/lon")],
        "trades": [("match", "language")],
        "model_of": [("difference", "founded")],
        "random": [],
    }


def test_a_missing_value_is_neutral(signal):
    assert score_towns(signal, "t220", "flight")[210] == 0
    for entity_id in ("t210", None):
        assert not score_towns(signal, entity_id, "flight").any()


def test_evidence_states_the_values(signal, towns):
    def explain(relation_id, *answer_ids):
        candidates = np.array([towns.entities.resolve(answer_id) for answer_id in answer_ids])
        evidence = signal.explain(make_query(towns, "t220", relation_id), candidates)
        return [paths[0].text.partition(" (")[0] if paths else None for paths in evidence]

    assert explain("flight", "t255", "t221", "t210") == ["t220 and t255 are 350 km apart", None, None]
    assert explain("trades", "t3", "t4") == ["t220 has language L3 and t3 has language L3", None]


def test_measuring_all_entities_equals_measuring_candidates(signal, towns):
    terms = [term for relation in range(8) for term in signal._get_terms(relation)]
    terms += [Term(kind="number", answer_column="noise")]
    terms += [Term(kind="category", answer_column="language", categories=["L1"])]
    for column in ("lat/lon", "language", "founded"):
        terms += [Term(kind="query_peers", query_column=column), Term(kind="answer_peers", answer_column=column)]
    entities = np.array([0, 5, NEW_ENTITY, towns.entities.resolve("t210")])
    candidates = np.tile(np.arange(TOWN_COUNT), (len(entities), 1))
    evaluator = signal._get_evaluator(1)
    for term in terms:
        actual = np.broadcast_to(evaluator.measure_term(term, entities, None), candidates.shape)
        np.testing.assert_allclose(actual, evaluator.measure_term(term, entities, candidates), rtol=1e-5, atol=1e-3)


def test_a_graph_that_lost_or_retyped_its_properties_is_scored(signal, towns):
    queries, answers = towns.valid.to_queries()
    retyped = [(f"t{town}", name, f"text {town}") for town in range(30) for name in ("lat", "founded")]
    for entities in (replace(towns.entities, properties=Properties()), add_properties(towns, retyped).entities):
        rebound = pickle.loads(pickle.dumps(signal)).bind_graph(replace(towns.train, entities=entities))
        output = rebound.score_queries(queries)
        assert not output.dense_scores["pair"].any()
        assert all(np.isfinite(values).all() for values in output.compute_features(answers[:, None]).values())
        assert not any(rebound.explain(queries[:1], answers[:5]))


def test_a_graph_without_properties_has_no_such_signal():
    assert not PropertySignal.is_applicable(make_random_graph(0).train)


@pytest.mark.parametrize(
    "get_value",
    [lambda index: "N/A", lambda index: 1, lambda index: f"text {index}", lambda index: (-1) ** index * 1e300],
    ids=["missing", "constant", "text", "huge"],
)
def test_degenerate_values_on_a_temporal_graph_give_finite_features(get_value, tmp_path):
    rows = [(f"e{index}", name, get_value(index)) for index in range(30) for name in ("mass", "lat", "lon")]
    graph = add_properties(make_random_graph(0, days=5), rows)
    graph = replace(graph, train=graph.train.select_facts(graph.train.facts.relations > 0))
    queries, answers = graph.valid.to_queries()
    output = fit_signal(PropertySignal, graph, tmp_path).score_queries(queries)
    arrays = output.dense_scores | output.compute_features(answers[:, None])
    assert all(np.isfinite(values).all() for values in arrays.values())


def make_staff_graph(get_value):
    """300 people in 12 teams, in married couples. `get_value(person)` gives the values of the property `extra`."""
    facts = {(f"p{person}", "member", f"team{person % 12}") for person in range(300)}
    facts |= {(f"p{person}", "spouse", f"p{person ^ 1}") for person in range(300)}
    rows = [(f"p{person}", "extra", value) for person in range(300) if (value := get_value(person)) is not None]
    rows += [(f"p{person}", "number", 1000 + person) for person in range(300)]
    rows += [(f"p{person}", "kind", "person") for person in range(300)]
    return add_properties(split_rows(facts, np.random.default_rng(0)), rows)


@pytest.mark.parametrize(
    ("get_value", "expected"),
    [
        pytest.param(lambda person: f"team{person % 12}", {"member": ["extra"]}, id="answer id"),
        pytest.param(lambda person: 7 * (person % 12), {"member": ["extra"]}, id="numeric code"),
        pytest.param(lambda person: f"c{person % 12}" if person % 5 else None, {"member": ["extra"]}, id="partial"),
        pytest.param(lambda person: f"p{person ^ 1}", {"spouse": ["extra"]}, id="unique id"),
        pytest.param(lambda person: f"couple {person // 2}", {"spouse": ["extra"]}, id="shared key"),
        pytest.param(lambda person: 1000 + (person ^ 1), {"spouse": ["extra", "number"]}, id="foreign key"),
        pytest.param(lambda person: f"floor {person % 3}", {}, id="correlated"),
    ],
)
def test_a_restating_property_is_reported_and_not_used(get_value, expected, tmp_path, logs):
    graph = make_staff_graph(get_value)
    signal = fit_signal(PropertySignal, graph, tmp_path)
    assert signal.get_training_record() == {"restating_properties": expected}
    for relation_id, names in expected.items():
        assert f"{names[-1]!r} for {relation_id!r}" in logs()
        relation = graph.relations.resolve(relation_id)
        terms = signal._get_terms(2 * relation) + signal._get_terms(2 * relation + 1)
        assert not {column for term in terms for column in (term.query_column, term.answer_column)} & set(names)


def test_a_restating_property_is_used_on_request():
    graph = make_staff_graph(lambda person: f"c{person % 12}")
    settings = StructureSettings(use_restating_properties=True)
    parameters = PropertySignal.fit(FitContext(graph, settings, 0, 1.0, None, None, {}))
    output = PropertySignal(graph.train, graph.train, parameters).score_queries(make_query(graph, "p5", "member"))
    assert graph.entities.ids[output.dense_scores["peer"].argmax()] == "team5"


def test_a_model_ranks_an_added_entity_by_its_properties(towns, tmp_path):
    trained = kgc_ray.train(towns, tmp_path / "model", settings=QUICK_SETTINGS)
    assert trained.manifest.training["restating_properties"] == {}
    location = make_property_table([("new", "lat", 0), ("new", "lon", 160 + 1_000 / KM_PER_DEGREE)])
    ranker = kgc_ray.update(tmp_path / "model", [("new", "random", "t1")], tmp_path / "updated", properties=location)
    for answer in ranker.predict(head="new", relation="flight", top=5).answers:
        distance = 10 * abs(int(answer.id[1:]) - 100)
        assert 200 <= distance <= 500
        assert any(f"are {distance} km apart" in evidence.text and not evidence.facts for evidence in answer.evidence)
