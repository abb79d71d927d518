"""Relation prediction, for each method and against `score`."""

import numpy as np
import pytest

from kgc_ray.errors import QueryError
from kgc_ray.inference.formatting import format_named_facts


def list_validation_facts(ranker, count):
    return format_named_facts(ranker.graph.train, ranker.graph.valid.sample(count))


@pytest.mark.parametrize("model", ["fused", "ranker", "cosign", "temporal_ranker"])
def test_probabilities_and_evidence_are_those_of_score(model, request):
    ranker = request.getfixturevalue(model)
    [fact] = list_validation_facts(ranker, 1)
    answers = ranker.predict_relations(fact.head, fact.tail, time=fact.time, context="train").answers
    scored = ranker.score([(fact.head, answer.id, fact.tail, fact.time) for answer in answers], context="train")
    probabilities = [answer.probability for answer in answers]
    assert fact.relation in [answer.id for answer in answers]
    assert probabilities == sorted(probabilities, reverse=True)
    np.testing.assert_allclose(probabilities, [item.probability for item in scored], atol=1e-4)
    assert [answer.evidence for answer in answers] == [item.evidence for item in scored]
    assert all(answer.probability <= answer.conditional_probability <= 1 for answer in answers)


def test_the_held_out_relation_is_ranked_first(fused):
    is_first = [
        fused.predict_relations(fact.head, fact.tail, top=1, context="train").answers[0].id == fact.relation
        for fact in list_validation_facts(fused, 20)
    ]
    assert np.mean(is_first) >= 0.85


def test_any_of_many_relations_can_be_requested(zero_shot):
    [fact] = list_validation_facts(zero_shot, 1)  # its relation has no training fact, and so no co-occurrence counts
    options = {"head": fact.head, "tail": fact.tail, "context": "train"}
    [answer] = zero_shot.predict_relations(**options, relations=[fact.relation]).answers
    assert answer.id == fact.relation
    assert len(zero_shot.predict_relations(**options, top=30).answers) == 30


def test_a_known_relation_is_an_answer_only_on_request(fused):
    prediction = fused.predict_relations("Lisbon", "Portugal")
    assert prediction.known_relations == ["part of"]
    assert "part_of" not in [answer.id for answer in prediction.answers]
    [answer] = fused.predict_relations("Lisbon", "Portugal", top=1, include_known=True).answers
    assert (answer.id, answer.known, answer.probability) == ("part_of", True, 1)


def test_a_cycle_is_not_suggested_and_an_implied_fact_is_marked(fused):
    assert "part_of" not in [answer.id for answer in fused.predict_relations("Portugal", "Lisbon").answers]
    answers = fused.predict_relations("Lisbon", "Iberian Peninsula").answers
    assert [answer.id for answer in answers if answer.implied] == ["part_of"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tail": "Atlantis II"}, "tail"),
        ({"top": 0}, "top"),
        ({"time": "2014-01-01"}, "time"),
        ({"relations": ["x"]}, "relations"),
    ],
)
def test_an_invalid_argument_is_named(fused, arguments, message):
    with pytest.raises(QueryError, match=message):
        fused.predict_relations(**{"head": "Lisbon", "tail": "Spain"} | arguments)


def test_the_command_ranks_relations(kgc, fused, fused_directory):
    result = kgc("predict", fused_directory, "--head", "Lisbon", "--tail", "Spain", "--json").json
    expected = fused.predict_relations("Lisbon", "Spain").answers
    assert [answer["id"] for answer in result["answers"]] == [answer.id for answer in expected]
