"""Scoring given facts, discovering new ones, and the filters."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kgc_ray.calibration.fit import fit_calibration
from kgc_ray.errors import QueryError
from kgc_ray.graph.facts import Facts
from kgc_ray.inference.fact_files import read_candidates
from kgc_ray.inference.model_directory import Model
from kgc_ray.inference.ranker import Ranker
from tests.evaluation.table_scorer import TableScorer
from tests.helpers import assert_same_answers, list_fact_ids, make_graph, write_tsv


@pytest.fixture(params=["fused", "ranker", "temporal_ranker"])
def model(request):
    return request.getfixturevalue(request.param)


def list_keys(facts):
    return [(fact.head, fact.relation, fact.tail, fact.time) for fact in facts]


def get_ids_of_type(model, name):
    entities = model.graph.entities
    return {
        id_
        for id_, types in zip(entities.ids, entities.table["types"].to_pylist(), strict=True)
        if name in (types or ())
    }


def test_known_facts_have_probability_one_and_held_out_facts_outscore_corrupted_ones(model):
    test = model.graph.test
    assert all(fact.known and fact.probability == 1 for fact in model.score(test))
    corrupted = test.table.copy()
    corrupted[:, 2] = np.random.default_rng(0).integers(len(model.graph.entities), size=len(test))
    positive, negative = (
        [fact.probability for fact in model.score(facts, context="train")] for facts in (test, Facts(corrupted))
    )
    assert np.mean(np.greater(positive, negative)) > 0.7
    assert model.score([]) == []


@pytest.mark.parametrize("context", ["all", "train"])
def test_discovered_facts_are_new_distinct_and_consistent_with_score(model, context):
    discovered = model.discover(60, context=context, max_queries=4_000)
    assert len(set(list_keys(discovered))) == 60
    assert [fact.probability for fact in discovered] == sorted((fact.probability for fact in discovered), reverse=True)
    assert list_keys(model.discover(7, context=context, max_queries=4_000)) == list_keys(discovered[:7])
    rescored = model.score(list_keys(discovered), context=context)
    assert not any(fact.known for fact in rescored)
    assert [fact.probability for fact in rescored] == pytest.approx([fact.probability for fact in discovered], abs=1e-3)


def test_discovery_finds_held_out_facts_with_evidence(temporal_ranker):
    discovered = temporal_ranker.discover(100, context="train")
    hits = [fact.known for fact in temporal_ranker.score(list_keys(discovered))]
    assert np.mean(hits) > 0.9
    assert np.mean([fact.probability for fact in discovered]) == pytest.approx(np.mean(hits), abs=0.05)
    assert all(fact.evidence for fact in discovered[:20])


def test_discovered_probabilities_match_known_true_probabilities():
    """Each head has one planted tail, which is a held-out fact for exactly 20%, 50% or 80% of the heads in its group.

    The scorer gives each planted fact its true log-odds, scaled and shifted so that only calibration can recover it.
    """
    group_size, tolerance = 400, 0.05
    true_probabilities = np.repeat([0.2, 0.5, 0.8], group_size)
    entity_count = len(true_probabilities)
    heads = np.arange(entity_count)
    tails = np.roll(heads, 1)
    is_held_out = heads % group_size < np.round(true_probabilities * group_size)
    # Half as many random facts as entities are held out too, which the scorer cannot identify.
    random_pairs = np.random.default_rng(0).integers(entity_count, size=(entity_count // 2, 2))
    ids = [f"{index:04}" for index in range(entity_count)]
    pairs = [*zip(heads[is_held_out], tails[is_held_out], strict=True), *random_pairs]
    held_out = [(ids[head], "r", ids[tail]) for head, tail in pairs]
    graph = make_graph([(id_, "r", id_) for id_ in ids], held_out[::2], held_out[1::2])

    log_odds = torch.full((entity_count, 2, entity_count), np.log(0.5 / entity_count))
    log_odds[heads, 0, tails] = log_odds[tails, 1, heads] = torch.from_numpy(true_probabilities).float().logit()
    scorer = TableScorer(graph, 3 * log_odds + 5)
    calibration = fit_calibration(scorer, graph.drop_test_split())
    ranker = Ranker(Model(SimpleNamespace(target_relations=[]), graph, scorer, calibration))

    def measure_max_error():
        facts = sorted(ranker.discover(entity_count, context="train"), key=lambda fact: fact.head)
        assert [(fact.head, fact.tail) for fact in facts] == [(ids[head], ids[tails[head]]) for head in heads]
        return np.abs([fact.probability for fact in facts] - true_probabilities).max()

    assert measure_max_error() < tolerance
    calibration.merged[1] += 0.5  # half a unit of log-odds too confident
    assert measure_max_error() > tolerance


def test_discovery_applies_its_filters(fused):
    cities, countries = get_ids_of_type(fused, "city"), get_ids_of_type(fused, "European country")
    discovered = fused.discover(20, relations=["part of"], head_types=["city"], tail_types=["european country"])
    assert len(discovered) == 20
    assert all(fact.head in cities and fact.relation == "part_of" and fact.tail in countries for fact in discovered)
    assert all("Lisbon" in (fact.head_name, fact.tail_name) for fact in fused.discover(20, candidates=["Lisbon"]))
    assert fused.discover(5, relations=[]) == []
    with pytest.raises(QueryError, match=r"No type has the id or name 'cty'\. The nearest are:\n  city"):
        fused.discover(head_types=["cty"])


def test_predict_filters_change_no_score(fused, temporal_ranker):
    query = {"tail": "Spain", "relation": "part of"}
    all_answers, cities = fused.predict(**query, top=10_000).answers, get_ids_of_type(fused, "city")

    def assert_predicts(answers, **filters):
        assert_same_answers(
            fused.predict(**query, **filters).model_dump(), {"answers": [a.model_dump() for a in answers]}
        )

    assert_predicts([answer for answer in all_answers if answer.id in cities][:5], top=5, types=["city"])
    selected = [all_answers[3], all_answers[-1]]
    assert_predicts(selected, candidates=[answer.id for answer in selected])
    with pytest.raises(QueryError, match="have no types"):
        temporal_ranker.predict(head="e1", relation="visits", time="2014-02-03", types=["city"])


def test_answers_are_attributed_to_signals(temporal_ranker):
    head, relation, _, time = list_keys(temporal_ranker.discover(1))[0]
    best = temporal_ranker.predict(head=head, relation=relation, time=time).answers[0]
    assert next(iter(best.signals)) == "time"
    assert sum(best.signals.values()) <= 1.02


def test_answer_probabilities_are_calibrated(temporal_ranker, zero_shot):
    assert max(model.manifest.test.calibration_error for model in (temporal_ranker, zero_shot)) < 0.03


def test_score_and_discover_commands(kgc, fused, fused_directory, tmp_path):
    rows = [
        ("Lisbon", "part of", "Spain"),
        *list_fact_ids(fused.graph, fused.graph.test[:3]),
        ("Lisbon", "part of", "Spain"),
    ]
    facts = write_tsv(tmp_path / "facts.tsv", [("head", "relation", "tail"), *rows])
    assert (
        kgc("score", fused_directory, facts, "--out", tmp_path / "s.jsonl", "--context", "train", "--json").json[
            "facts"
        ]
        == 5
    )
    written = [json.loads(line) for line in (tmp_path / "s.jsonl").read_text().splitlines()]
    assert written == [  # rounding depends on the batch in which a cached score was computed
        fact.model_dump(exclude={"time"}) | {"probability": pytest.approx(fact.probability, abs=1e-5)}
        for fact in fused.score(rows, context="train")
    ]

    candidates_path = write_tsv(tmp_path / "list.txt", [("id",), ("Lisbon",), ("Spain",)])
    assert (
        kgc("discover", fused_directory, "--top", 4, "--candidates", candidates_path, "--out", tmp_path / "d.csv").code
        == 0
    )
    with (tmp_path / "d.csv").open(newline="") as file:
        discovered = list(csv.DictReader(file))
    assert [(r["head"], r["relation"], r["tail"], None) for r in discovered] == list_keys(
        fused.discover(4, candidates=["Lisbon", "Spain"])
    )
    assert kgc("score", fused_directory, tmp_path / "d.csv", "--out", tmp_path / "again.csv").code == 0
    result = kgc(
        "predict",
        fused_directory,
        "--head",
        "Sevilla",
        "--relation",
        "part of",
        "--candidates",
        candidates_path,
        "--json",
    )
    assert {answer["name"] for answer in result.json["answers"]} <= {"Lisbon", "Spain"}


def test_invalid_row_is_reported_and_nothing_is_written(kgc, fused_directory, tmp_path):
    facts = write_tsv(tmp_path / "facts.tsv", [("Lisbon", "part of", "Spain"), ("Lisbon", "part of", "Spainn")])
    result = kgc("score", fused_directory, facts, "--out", tmp_path / "s.csv")
    assert result.code == 2
    assert "facts.tsv, line 2" in result.err
    assert not (tmp_path / "s.csv").exists()
    original = facts.read_bytes()
    assert "not the output of a kgc command" in kgc("score", fused_directory, facts, "--out", facts).err
    assert facts.read_bytes() == original


def test_candidate_file_preserves_commas_and_accents(tmp_path):
    names = [("a", "Washington", ""), ("b", "Washington, D.C.", ""), ("c", "M\u00e1laga", "")]
    entities = make_graph([("a", "r", "b"), ("b", "r", "c")], entities=names).entities
    for text in ("Washington, D.C.\nMa\u0301laga\n", "name,id\nThe capital,b\nA port,c\n", "candidates\nb\nc\n"):
        (tmp_path / "list.csv").write_text(text, encoding="utf-8")
        assert read_candidates(entities, tmp_path / "list.csv") == ["b", "c"]


def test_discovery_scores_at_most_max_queries_plus_the_pool(fused, monkeypatch):
    scorer_class = type(fused.get_scorer("all"))
    score_all = scorer_class._score_all
    batch_sizes = []

    def record_batch_size(self, queries):
        batch_sizes.append(len(queries))
        return score_all(self, queries)

    monkeypatch.setattr(scorer_class, "_score_all", record_batch_size)
    assert len(fused.discover(5, max_queries=40)) == 5
    assert 40 <= sum(batch_sizes) <= 40 + 2 * 4 * 5  # the pool is rescored in both directions
