"""`Ranker.predict`, and loading a model directory."""

import json
import shutil
from contextlib import nullcontext
from datetime import date

import numpy as np
import pytest

import kgc_ray
from kgc_ray.errors import InputError, ModelError, QueryError
from kgc_ray.graph.facts import Facts
from kgc_ray.nn.encoder import TextEncoder
from tests.helpers import QUICK_KERMIT, assert_same_answers, list_fact_ids, make_graph, make_random_graph

ALL_ANSWERS = {"top": 10_000, "include_known": True}


def test_predict_with_train_context_ranks_no_worse_than_evaluation(ranker):
    graph, ranks = ranker.graph, []
    true_facts = set(list_fact_ids(graph, graph.full_graph.facts))
    for head, relation, tail in list_fact_ids(graph, graph.test):
        answers = ranker.predict(head=head, relation=relation, context="train", **ALL_ANSWERS).answers
        ranks.append(
            [a.id for a in answers if a.id == tail or (head, relation, a.id) not in true_facts].index(tail) + 1
        )
    # `predict` omits the answers that would close a cycle, which can only improve a rank.
    assert -1e-6 < np.mean(1 / np.array(ranks)) - ranker.evaluate("test", "tail").mrr < 0.02


def test_context_masks_only_its_own_facts(ranker):
    head, relation, tail = list_fact_ids(ranker.graph, ranker.graph.test)[0]

    def find_answer(**options):
        answers = ranker.predict(tail=tail, relation=relation, top=10_000, **options).answers
        return next((answer for answer in answers if answer.id == head), None)

    assert find_answer() is None
    assert (find_answer(include_known=True).known, find_answer(include_known=True).probability) == (True, 1.0)
    assert not find_answer(context="train").known


def test_answers_are_independent_of_top_and_include_known(ranker):
    query = {"tail": "Spain", "relation": "part of"}
    all_answers = ranker.predict(**query, **ALL_ANSWERS).answers
    unknown = [answer for answer in all_answers if not answer.known]
    graph = ranker.graph.full_graph
    facts = Facts(np.array([ranker.resolve_fact((id_, "part of", "Spain")) for id_ in graph.entities.ids], np.int32))
    assert len(unknown) < len(all_answers) == np.count_nonzero(~graph.logic.find_violations(facts))
    assert [answer.score for answer in all_answers] == sorted((answer.score for answer in all_answers), reverse=True)
    assert ranker.predict(**query, top=5).answers == unknown[:5]
    assert ranker.predict(**query, top=5, include_known=True).answers == all_answers[:5]
    probabilities = [answer.conditional_probability for answer in unknown]
    assert probabilities == sorted(probabilities, reverse=True)


def test_batched_predictions_equal_single_ones(ranker):
    requests = [
        {"head": "Lisbon", "relation": "part of", "top": 2, "include_known": True},
        {"tail": {"name": "Gaul", "description": "a country"}, "relation": "part_of", "context": "train"},
        {"tail": "Italy", "relation": "part of", "top": 7},
    ]
    for batched, request in zip(ranker.predict_many(requests), requests, strict=True):
        assert_same_answers(batched.model_dump(), ranker.predict(**request).model_dump())


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({}, "either a head or a tail"),
        ({"head": "Lisbon", "tail": "Spain"}, "either a head or a tail"),
        ({"head": "Lisbn"}, "Lisbon"),
        ({"head": "Lisbon", "relation": "partof"}, "part_of"),
        ({"head": "Lisbon", "top": 0}, "top"),
        ({"head": "Lisbon", "time": "2014-01-01"}, "no times"),
        ({"head": "Lisbon", "context": "test"}, "context"),
    ],
)
def test_invalid_query_raises_a_specific_error(ranker, query, message):
    with pytest.raises(QueryError, match=message):
        ranker.predict(**{"relation": "part of"} | query)


def test_evaluation_graph_must_not_hold_out_training_facts(ranker):
    facts = list_fact_ids(ranker.graph, ranker.graph.train.facts)
    with pytest.raises(InputError, match="5 of that graph's test facts"):
        ranker.evaluate(graph=make_graph(facts[5:], test=[*facts[:5], ("new", "part_of", "newer")]))


def test_temporal_model_predicts_for_a_date(tmp_path):
    graph = make_random_graph(0, facts=80, days=9)
    ranker = kgc_ray.train(graph, tmp_path / "model", settings=QUICK_KERMIT)
    head, relation, tail = list_fact_ids(graph, graph.train.facts)[0]
    day = date.fromordinal(graph.train.facts.times[0])
    same_day, later_day = (
        ranker.predict(head=head, relation=relation, time=t, **ALL_ANSWERS).answers for t in (day, "2015-01-01")
    )
    assert tail in [answer.id for answer in same_day if answer.known]
    assert not any(answer.known for answer in later_day)
    assert same_day[0].score != later_day[0].score
    for time in (None, "last week"):
        with pytest.raises(QueryError, match="year-month-day"):
            ranker.predict(head=head, relation=relation, time=time)


def test_moved_model_has_no_pickle_and_reencodes_no_entity(model_directory, tmp_path, monkeypatch):
    moved = shutil.copytree(model_directory, tmp_path / "moved")
    assert {path.suffix for path in moved.rglob("*.*")} == {".json", ".parquet", ".safetensors", ".kgc"}
    queries = [{"head": "Lisbon", "relation": "part of", "context": context} for context in ("all", "train")]
    expected = kgc_ray.load_model(model_directory).predict_many(queries)
    encoded = []
    forward = TextEncoder.forward
    monkeypatch.setattr(TextEncoder, "forward", lambda self, rows: encoded.append(len(rows)) or forward(self, rows))
    assert kgc_ray.load_model(moved).predict_many(queries) == expected
    assert 2 <= sum(encoded) <= 22  # each query, and the opposite query of at most each of its 10 answers


def test_damaged_model_is_rejected(model_directory, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    (directory / "train.parquet").write_bytes(b"PAR1")
    with pytest.raises(ModelError, match=r"train\.parquet"):
        kgc_ray.load_model(directory)
    (directory / "train.parquet").write_bytes(bytes((model_directory / "train.parquet").stat().st_size))
    with pytest.raises(ModelError, match="is damaged"):
        kgc_ray.load_model(directory)


@pytest.mark.parametrize("model_type", ["bert", "custom"])
def test_loading_executes_no_code_from_the_directory(model_directory, tmp_path, monkeypatch, model_type):
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    directory = shutil.copytree(model_directory, tmp_path / "model")
    config = "kermit/query_encoder/config.json"
    (directory / config).with_name("custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    changes = {"model_type": model_type, "auto_map": classes, "attn_implementation": "nobody/kernel"}
    (directory / config).write_text(json.dumps(json.loads((directory / config).read_text()) | changes))
    manifest = json.loads((directory / "manifest.json").read_text())
    (directory / "manifest.json").write_text(json.dumps(manifest | {"file_sizes": {}}))
    with nullcontext() if model_type == "bert" else pytest.raises(ModelError, match="Cannot open"):
        kgc_ray.load_model(directory)
    assert not (tmp_path / "ran").exists()
