"""Updating a trained model's graph, and exporting from a model."""

from datetime import date

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import kgc_ray
from kgc_ray.errors import InputError, SettingsError
from kgc_ray.models.cosign.examples import MaskedQueries
from kgc_ray.models.fused.query_sets import FOLD_FRACTION, _iterate_folds
from kgc_ray.nn.language import is_english
from tests.helpers import QUICK_FUSED, list_fact_ids, make_graph, make_temporal_graph, write_tsv
from tests.models.cosign.test_paths import fit_path_finder

NEW_FACTS = [("faro", "part_of", "Portugal"), ("faro", "twinned with", "Lisbon")]


@pytest.mark.parametrize("fixture_name", ["fused_directory", "model_directory", "cosign_directory"])
def test_an_updated_model_has_the_new_facts_and_scores_the_same_after_reloading(fixture_name, request, tmp_path):
    directory = request.getfixturevalue(fixture_name)
    before, names = kgc_ray.load_model(directory), write_tsv(tmp_path / "names.tsv", [("faro", "Faro", "a port city")])
    held_out = list_fact_ids(before.graph, before.graph.test[:1])
    updated = kgc_ray.update(directory, NEW_FACTS + held_out, tmp_path / "new", entities=names)
    reloaded = kgc_ray.load_model(tmp_path / "new")
    assert reloaded.manifest.updates == [{"facts": 2, "entities": 1, "relations": 1, "rows_known_already": 1}]
    assert reloaded.graph.entities.ids == [*before.graph.entities.ids, "faro"]
    assert np.array_equal(reloaded.graph.test.table, before.graph.test.table)
    assert reloaded.score([("Faro", "part of", "Portugal")])[0].known
    queries = reloaded.graph.train.facts[-20:].to_queries()[0]
    for context in ("train", "all"):
        torch.testing.assert_close(
            reloaded.get_scorer(context).score_all(queries), updated.get_scorer(context).score_all(queries)
        )

    updated_twice = kgc_ray.update(tmp_path / "new", [("tavira", "part_of", "faro")], tmp_path / "new", force=True)
    assert (
        len(kgc_ray.load_model(tmp_path / "new").graph.entities)
        == len(updated_twice.graph.entities)
        == len(reloaded.graph.entities) + 1
    )


def test_a_new_entity_is_embedded_from_its_facts(fused_directory, fused, kgc, tmp_path):
    lisbon = fused.graph.entities.ids[fused.graph.entities.resolve("Lisbon")]
    copied_facts = [
        ["x1" if id_ == lisbon else id_ for id_ in row]
        for row in list_fact_ids(fused.graph, fused.graph.full_graph.facts)
        if lisbon in row
    ]
    result = kgc(
        "update", fused_directory, write_tsv(tmp_path / "new.tsv", copied_facts), "--out", tmp_path / "new", "--json"
    )
    assert result.json["added"]["entities"] == 1
    vectors, ids = kgc_ray.load_model(tmp_path / "new").vectors(), fused.graph.entities.ids
    similarity = vectors[:-1] @ vectors[-1] / (np.linalg.norm(vectors[:-1], axis=1) + 1e-9)
    assert ids.index(lisbon) in np.argsort(-similarity)[:15]
    assert (
        "already holds a model" in kgc("update", fused_directory, tmp_path / "new.tsv", "--out", tmp_path / "new").err
    )


def test_a_known_name_in_another_unicode_form_adds_no_entity(fused_directory, fused, tmp_path):
    accented = kgc_ray.update(fused_directory, NEW_FACTS, tmp_path / "one", entities=[("faro", "F\u00e1ro")])
    extended = kgc_ray.update(tmp_path / "one", [("Fa\u0301ro", "part\u00a0of", "Spain")], tmp_path / "two")
    assert extended.graph.entities.ids == accented.graph.entities.ids
    assert extended.score([("faro", "part_of", "Spain")])[0].known

    uppercase_facts = [("LISBON", "part_of", "Spain")]
    with pytest.raises(InputError, match=r"only in case .* 'LISBON' and 'Lisbon'"):
        kgc_ray.update(fused_directory, uppercase_facts, tmp_path / "new")
    listed = kgc_ray.update(fused_directory, uppercase_facts, tmp_path / "new", entities=[("LISBON", "a ship")])
    assert listed.graph.entities.ids == [*fused.graph.entities.ids, "LISBON"]


def test_dated_facts_are_rejected_by_an_undated_model(fused_directory, tmp_path):
    with pytest.raises(InputError, match="have none"):
        kgc_ray.update(fused_directory, [("a", "part_of", "b", "2014-01-01")], tmp_path / "new")


def test_an_update_rejects_split_by(fused_directory, tmp_path):
    with pytest.raises(SettingsError, match="split_by"):
        kgc_ray.update(fused_directory, NEW_FACTS, tmp_path / "new", split_by="date")


def test_a_model_ranks_a_graph_of_other_entities_by_its_relations(temporal_ranker):
    other = make_temporal_graph(1)
    rows = {
        split: [
            (f"o{h}", r, f"o{t}", str(date.fromordinal(day)))
            for (h, r, t), day in zip(list_fact_ids(other, facts), facts.times, strict=True)
        ]
        for split, facts in other.splits.items()
    }
    assert temporal_ranker.evaluate(graph=make_graph(*rows.values())).mrr > 0.8 * temporal_ranker.evaluate().mrr
    with pytest.raises(InputError, match="none of this model's relations"):
        temporal_ranker.evaluate(graph=make_graph([("a", "x", "b")], test=[("b", "x", "a")]))


def test_vectors_are_exported_with_their_ids(fused_directory, fused, cosign_directory, kgc, tmp_path):
    assert (
        kgc("export", fused_directory, "--out", tmp_path / "v.parquet", "--signal", "text", "--json").json["width"]
        == 128
    )
    table = pq.read_table(tmp_path / "v.parquet")
    assert table["id"].to_pylist() == fused.graph.entities.ids
    assert np.array_equal(table["vector"].to_pylist(), fused.vectors("text"))
    kgc("export", fused_directory, "--out", tmp_path / "v.csv")
    assert (tmp_path / "v.csv").read_text().startswith("id,name,v0,v1,")
    assert "embedding, text" in kgc("export", fused_directory, "--out", tmp_path / "v.csv", "--signal", "paths").err
    assert "no entity embeddings" in kgc("export", cosign_directory, "--out", tmp_path / "v.csv").err


@pytest.mark.parametrize("suffix", [".csv", ".nt", ".jsonl", ".parquet"])
def test_suggestions_load_back(suffix, fused_directory, fused, kgc, tmp_path):
    assert (
        kgc(
            "discover", fused_directory, "--top", 5, "--max-queries", 20, "--out", tmp_path / f"suggestions{suffix}"
        ).code
        == 0
    )
    updated = kgc_ray.update(fused_directory, tmp_path / f"suggestions{suffix}", tmp_path / "new")
    assert updated.manifest.updates == [{"facts": 5, "entities": 0, "relations": 0, "rows_known_already": 0}]
    assert updated.graph.entities.names == fused.graph.entities.names


def test_training_on_a_split_by_date_uses_only_earlier_facts(tmp_path):
    source = make_temporal_graph(0)
    rows = [
        (*ids, date.fromordinal(day))
        for ids, day in zip(list_fact_ids(source, source.full_graph.facts), source.full_graph.facts.times, strict=True)
    ]
    graph = kgc_ray.load_graph(rows, split_by="date")
    folds = list(_iterate_folds(graph, 2, FOLD_FRACTION, ()))
    assert len(folds) == 2
    assert all(fold.is_forecast for fold in folds)
    examples = MaskedQueries.from_training_facts(graph, 0)
    path_facts = fit_path_finder(graph, tmp_path)(examples).facts
    assert (path_facts >= 0).any()
    assert (graph.train.facts.times[path_facts] < examples.queries.times[:, None, None])[path_facts >= 0].all()
    assert kgc_ray.train(graph, tmp_path / "model", settings=QUICK_FUSED).manifest.test.queries == 2 * len(graph.test)


def test_a_graph_that_is_too_small_is_rejected(tmp_path):
    with pytest.raises(InputError, match="too small to learn from"):
        kgc_ray.train([(n, "next", n % 7) for n in range(30)], tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "description", "expected"),
    [
        ("Kettle", "a pot for boiling water, with a handle and a spout", True),
        ("Wasserkocher", "ein Gerät, mit dem man in der Küche Wasser erhitzt", False),
        ("Bouilloire", "un récipient qui sert à faire chauffer de l'eau", False),
        ("電気ケトル", "", False),
        ("Q42", "", True),
    ],
)
def test_non_english_text_is_detected(name, description, expected, europe):
    entities = [(f"e{n}", f"{name}{n}" if name == "Q42" else name, description) for n in range(30)]
    assert is_english(make_graph([("e0", "r", "e1")], entities=entities).entities) == expected
    assert is_english(europe.entities)
