"""The probability of a fact through `Ranker`: its level, its agreement between calls, review decisions and logic."""

import copy
import pickle
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kgc_ray
from kgc_ray.calibration.fit import fit_calibration
from kgc_ray.calibration.model import Calibration
from kgc_ray.errors import QueryError
from kgc_ray.graph.facts import Facts
from kgc_ray.inference.model_directory import Model
from kgc_ray.inference.ranker import Ranker
from kgc_ray.inference.review import Decision
from kgc_ray.inference.schemas import NamedFact
from kgc_ray.io.merge_entities import merge_entities
from tests.evaluation.table_scorer import TableScorer
from tests.helpers import make_graph, split_rows

SONG_COUNT, ARTIST_COUNT = 1_200, 60


class BindableScorer(TableScorer):
    """A `TableScorer` that serves both contexts and counts the queries that it scores."""

    batch_size = 512
    query_count = 0

    def bind_graph(self, graph):
        scorer = copy.copy(self)
        scorer.graph = graph
        return scorer

    def _score_all(self, queries):
        self.query_count += len(queries)
        return self.table[queries.entities.copy(), queries.relations.copy()]


@cache
def make_song_model(hidden_fraction):
    """Return a model, and the facts hidden from it. Each song has one writer and one singer, and artists have friends.

    The scorer has two guesses for each song and relation. The first is right for 75% of the songs, and else the second.
    """
    random = np.random.default_rng(0)
    guesses, facts = [], []
    for relation in ("written by", "sung by"):
        for song in range(SONG_COUNT):
            first, second = (f"artist{index}" for index in random.choice(ARTIST_COUNT, 2, replace=False))
            guesses += [(f"song{song}", relation, first, 9.0), (f"song{song}", relation, second, 7.9)]
            facts.append((f"song{song}", relation, first if random.random() < 0.75 else second))
    for index in range(ARTIST_COUNT):
        for step in (-2, -1, 1, 2):
            facts.append((f"artist{index}", "friend", f"artist{(index + step) % ARTIST_COUNT}"))
    hidden = {facts[row] for row in random.permutation(len(facts))[: round(hidden_fraction * len(facts))]}
    graph = split_rows(set(facts) - hidden, random)

    indices = {id_: index for index, id_ in enumerate(graph.entities.ids)}
    table = torch.zeros(len(indices), 2 * len(graph.relations), len(indices))
    for head, relation, tail, score in guesses:
        if head in indices:
            directed = 2 * graph.relations.resolve(relation)
            table[indices[head], directed, indices[tail]] = table[indices[tail], directed + 1, indices[head]] = score
    scorer = BindableScorer(graph, table)
    calibration = fit_calibration(scorer, graph.drop_test_split())
    return Model(SimpleNamespace(target_relations=[]), graph, scorer, calibration), hidden


@pytest.fixture
def songs():
    """A new `Ranker` of a graph with a fifth of its facts hidden."""
    return Ranker(make_song_model(0.2)[0])


def decide_facts(facts, accepted_keys):
    return [
        Decision(
            **fact.model_dump(include=set(NamedFact.model_fields)),
            verdict="accepted" if fact.key[:3] in accepted_keys else "rejected",
        )
        for fact in facts
    ]


def compute_probabilities(ranker, facts):
    return np.array([fact.probability for fact in ranker.score(facts)])


@pytest.mark.parametrize("hidden_fraction", [0.02, 0.2])
def test_discovered_probabilities_sum_to_the_number_of_hidden_facts(hidden_fraction):
    model, hidden = make_song_model(hidden_fraction)
    facts = Ranker(model).discover(200)
    assert sum(fact.probability for fact in facts) == pytest.approx(sum(f.key[:3] in hidden for f in facts), abs=40)


@pytest.mark.parametrize("context", ["all", "train"])
@pytest.mark.parametrize("fixture_name", ["fused_directory", "model_directory"])
def test_predict_agrees_with_score_in_both_directions(request, fixture_name, context):
    directory = request.getfixturevalue(fixture_name)
    predictor, scorer = kgc_ray.load_model(directory), kgc_ray.load_model(directory)  # they share no cache
    for fact in scorer.score(scorer.graph.test[:8]):
        for end, other in (("head", "tail"), ("tail", "head")):
            query = {end: getattr(fact, end), "relation": fact.relation}
            answers = predictor.predict(**query, context=context).answers
            scored = scorer.score([query | {other: answer.id} for answer in answers], context=context)
            for answer, expected in zip(answers, scored, strict=True):
                tolerance = 1e-3 if max(answer.probability, expected.probability) > 0.1 else 0.1
                assert answer.probability == pytest.approx(expected.probability, abs=tolerance)
                assert answer.implied == expected.implied


def test_complete_query_has_no_confident_answer(songs):
    known = next(fact for fact in songs.score(songs.graph.test) if fact.relation == "sung by")
    prediction = songs.predict(head=known.head, relation="sung by")
    assert prediction.probably_complete
    assert prediction.answers[0].probability < 0.1 < prediction.answers[0].conditional_probability


def test_improbable_answers_are_not_scored_in_the_other_direction(songs):
    query_count = songs.get_scorer("all").query_count
    assert len(songs.predict(head="song1", relation="sung by", top=30).answers) == 30
    assert songs.get_scorer("all").query_count - query_count <= 3  # the query, and one for each of its two guesses


def test_query_without_its_usual_answer_has_a_confident_one(songs):
    fact = songs.discover(1, relations=["sung by"])[0]
    prediction = songs.predict(head=fact.head, relation="sung by")
    assert prediction.complete_probability < 0.5 < prediction.answers[0].probability
    assert not prediction.probably_complete


def test_described_entity_keeps_its_conditional_probabilities(fused):
    prediction = fused.predict(head={"name": "Evora", "description": "a city in Portugal"}, relation="part of")
    assert all(answer.probability == pytest.approx(answer.conditional_probability) for answer in prediction.answers)
    assert not prediction.probably_complete


def test_entity_added_with_only_a_description_gets_probable_answers(fused_directory, tmp_path):
    (tmp_path / "entities.csv").write_text("id,name,description\nnew,Guimaraes,a city in northern Portugal\n")
    ranker = kgc_ray.update(fused_directory, out=tmp_path / "model", entities=tmp_path / "entities.csv")
    prediction = ranker.predict(head="new", relation="part of")
    best = prediction.answers[0]
    assert not prediction.probably_complete
    assert best.probability > best.conditional_probability / 3
    assert compute_probabilities(ranker, [("new", "part of", best.id)]) == pytest.approx([best.probability], abs=0.1)


def test_lacking_query_is_confident_on_a_nearly_complete_graph():
    model, hidden = make_song_model(0.02)
    ranker = Ranker(model)
    queries = [{"head": head, "relation": relation} for head, relation, _ in sorted(hidden) if relation == "sung by"]
    predictions = ranker.predict_many([query for query in queries if query["head"] in model.graph.entities.ids])
    assert not any(prediction.probably_complete for prediction in predictions)
    assert np.mean([prediction.answers[0].probability > 0.5 for prediction in predictions]) > 0.8


def test_rejection_passes_to_the_rival_and_acceptance_takes_from_it(songs):
    query = {"head": songs.discover(1, relations=["sung by"])[0].head, "relation": "sung by"}
    first, second = (query | {"tail": answer.id} for answer in songs.predict(**query, top=2).answers)
    before = compute_probabilities(songs, [first, second])

    songs.reject([tuple(first.values())])
    after = compute_probabilities(songs, [first, second])
    assert after[0] == 0
    assert after[1] > before[1]
    [answer] = songs.predict(**query, top=1).answers
    assert (answer.id, answer.probability) == (second["tail"], pytest.approx(after[1]))

    songs.apply_decisions(decide_facts(songs.score([first]), {tuple(first.values())}))
    after = compute_probabilities(songs, [first, second])
    assert after[0] == 1
    assert after[1] < before[1] / 2
    songs.apply_decisions([])
    assert compute_probabilities(songs, [first, second]) == pytest.approx(before)


def test_reject_raises_on_an_unknown_name(songs):
    with pytest.raises(QueryError, match="nobody"):
        songs.reject([("song1", "sung by", "nobody")])


def test_negative_facts_pass_on_their_probability_and_do_not_recalibrate(songs):
    facts = songs.discover(31, relations=["sung by"])
    rival = (facts[0].head, "sung by", songs.predict(head=facts[0].head, relation="sung by").answers[1].id)
    negatives = Facts(np.array([songs.resolve_fact(fact) for fact in facts[:30]], np.int32))
    model = make_song_model(0.2)[0]
    ranker = Ranker(replace(model, graph=replace(model.graph, negatives={"train": negatives})))
    assert not compute_probabilities(ranker, facts[:30]).any()
    assert compute_probabilities(ranker, [rival]) > compute_probabilities(songs, [rival])
    assert compute_probabilities(ranker, facts[30:]) >= facts[30].probability - 1e-9


def test_decisions_recalibrate_each_relation_without_scoring_again(songs):
    facts = songs.discover(300, relations=["written by", "sung by"])
    query_count = songs.get_scorer("all").query_count
    songs.apply_decisions(decide_facts(facts[:100], {fact.key[:3] for fact in facts if fact.relation == "sung by"}))
    probabilities = compute_probabilities(songs, facts[100:])
    is_sung = np.array([fact.relation == "sung by" for fact in facts[100:]])
    assert songs.get_scorer("all").query_count == query_count
    assert probabilities[~is_sung].mean() < 0.5
    assert probabilities[is_sung].mean() > 0.7
    remaining = songs.discover(50)
    assert not {fact.key for fact in remaining} & {fact.key for fact in facts[:100]}
    assert "written by" not in {fact.relation for fact in remaining}


def test_accepted_facts_still_count_after_they_are_added(songs):
    model, hidden = make_song_model(0.2)
    facts = songs.discover(200, relations=["sung by"])
    decisions = decide_facts(facts[:100], hidden)
    songs.apply_decisions(decisions)
    expected = compute_probabilities(songs, facts[100:]).mean()
    accepted = songs.find_facts([decision for decision in decisions if decision.verdict == "accepted"])
    train = replace(model.graph.train, facts=Facts.concatenate([model.graph.train.facts, accepted]))
    updated_graph = replace(model.graph, train=train)
    for training_graph in (model.graph, None):  # added by an update, and by training again
        ranker = Ranker(replace(model, graph=updated_graph, training_graph=training_graph))
        ranker.apply_decisions(decisions)
        assert compute_probabilities(ranker, facts[100:]).mean() == pytest.approx(expected, abs=0.2)


def test_decisions_about_a_merged_entity_apply_to_the_kept_one(songs):
    model = make_song_model(0.2)[0]
    facts = songs.discover(2, relations=["sung by"])
    kept_ids = [id_ for id_ in ("artist0", "artist1", "artist2") if id_ not in {fact.tail for fact in facts}]
    merged_graph = merge_entities(model.graph, [(fact.tail, kept_ids[0]) for fact in facts])
    ranker = Ranker(replace(model, graph=merged_graph, training_graph=model.graph))
    ranker.apply_decisions(decide_facts(facts, {facts[0].key[:3]}))
    assert compute_probabilities(ranker, [(fact.head, fact.relation, kept_ids[0]) for fact in facts]).tolist() == [1, 0]


def test_relation_prediction_reports_a_complete_pair(songs):
    [fact] = songs.discover(1, relations=["sung by"])
    assert not songs.predict_relations(fact.head, fact.tail).probably_complete
    assert songs.predict_relations("artist0", "song0").probably_complete


def test_known_fact_is_not_marked_as_implied():
    chain = [(f"e{index}", "part of", f"e{index + 1}") for index in range(5)]
    graph = make_graph([*chain[:3], ("e0", "part of", "e2")], chain[3:4], chain[4:])
    scorer = BindableScorer(graph, torch.zeros(6, 2, 6))
    ranker = Ranker(Model(SimpleNamespace(target_relations=[]), graph, scorer, Calibration().requires_grad_(False)))
    answers = [ranker.predict_relations("e0", tail, include_known=True).answers[0] for tail in ("e2", "e3")]
    assert [(answer.known, answer.implied) for answer in answers] == [(True, False), (False, True)]


def test_decisions_change_nothing_in_the_training_context(songs):
    facts = songs.discover(20, context="train")
    songs.reject(facts)
    assert songs.discover(20, context="train") == facts


def test_scorer_keeps_its_recalibration_when_pickled(songs):
    facts = songs.discover(40)
    songs.reject(facts[:20])
    expected = compute_probabilities(songs, facts)
    unpickled = pickle.loads(pickle.dumps(songs.get_calibrated_scorer("all")))
    assert unpickled.compute_fact_probabilities(songs.find_facts(facts)) == pytest.approx(expected)


def test_symmetric_pair_is_one_suggestion_with_one_probability_and_one_verdict(songs):
    facts = songs.discover(500, relations=["friend"])
    assert len({frozenset((fact.head, fact.tail)) for fact in facts}) == len(facts)
    pair = [facts[-1].key[:3], facts[-1].key[2::-1]]
    assert compute_probabilities(songs, pair) == pytest.approx([facts[-1].probability] * 2)
    songs.reject(pair[:1])
    assert not compute_probabilities(songs, pair).any()


def test_missing_reverse_is_discovered_and_predicted_although_the_scorer_ignores_it(songs):
    facts = songs.discover(10, relations=["friend"])
    assert all(fact.key[:3] in make_song_model(0.2)[1] and fact.probability > 0.5 for fact in facts)
    answers = songs.predict(head=facts[0].head, relation="friend", top=4).answers
    assert {answer.id: answer.probability for answer in answers}[facts[0].tail] == pytest.approx(facts[0].probability)


def test_cycles_are_never_suggested_and_implied_facts_only_on_request(fused):
    assert fused.score([("Portugal", "part of", "Lisbon")])[0].probability == 0
    assert "Lisbon" not in [
        answer.name for answer in fused.predict(head="Portugal", relation="part of", top=9_999).answers
    ]
    options = {"relations": ["part of"], "candidates": ["Lisbon"]}
    assert not any(fact.implied for fact in fused.discover(100, **options))
    assert any(fact.implied for fact in fused.discover(100, **options, include_implied=True))


def test_estimate_of_incompleteness_is_listed_by_relation(songs):
    estimate = next(row for row in songs.estimate_incompleteness() if row.relation == "sung by")
    assert estimate.basis == "rule"
    assert estimate.missing_count == pytest.approx(0.2 * SONG_COUNT, rel=0.25)
