"""`kgc audit`, and its results through `kgc update` and `kgc train`."""

import csv
import shutil

import pandas as pd
import pytest

import kgc_ray
from kgc_ray.inference.audit.files import read_audit_results
from kgc_ray.inference.audit.schemas import FactCorrection, PairCorrection
from kgc_ray.inference.formatting import format_named_facts
from kgc_ray.inference.review import ReviewStore
from kgc_ray.storage import Directory
from tests.helpers import list_fact_ids


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def collect_facts(ranker):
    return set(list_fact_ids(ranker.graph, ranker.graph.full_graph.facts))


def test_reviewed_file_corrects_the_model(kgc, fused, fused_directory, tmp_path):
    path = tmp_path / "audit.csv"
    assert kgc("audit", fused_directory, "--top", 100, "--out", path, "--json").json == {"facts": 100, "out": str(path)}
    rows = read_rows(path)
    assert list(rows[0])[:8] == [
        *("head", "relation", "tail", "head_name", "relation_name", "tail_name", "error_probability", "evidence")
    ]
    probabilities = [fact.error_probability for fact in read_audit_results(path)]
    assert probabilities == sorted(probabilities, reverse=True)
    assert all(row["evidence"] for row in rows)
    keys = [(row["head"], row["relation"], row["tail"]) for row in rows]
    assert kgc("update", fused_directory, "--remove", path, "--out", tmp_path / "all").code == 0
    assert collect_facts(kgc_ray.load_model(tmp_path / "all")) == collect_facts(fused) - set(keys)

    table = pd.DataFrame(rows)
    replaced = table.index[(table.suggested_head + table.suggested_tail) != ""][0]
    removed, kept = table.index.drop(replaced)[:2]
    table.loc[[replaced, removed, kept], "action"] = ["replace", "remove", "keep"]
    table.to_csv(path, index=False)
    result = kgc("update", fused_directory, "--corrections", path, "--out", tmp_path / "new", "--json").json
    assert (result["added"]["facts"], result["removed_facts"]) == (1, 2)
    row = rows[replaced]
    replacement = (row["suggested_head"] or row["head"], row["relation"], row["suggested_tail"] or row["tail"])
    updated = kgc_ray.load_model(tmp_path / "new")
    assert collect_facts(updated) == collect_facts(fused) - {keys[replaced], keys[removed]} | {replacement}
    assert updated.score([keys[removed]])[0].probability == 0
    assert kgc("audit", tmp_path / "new", "--top", 10_000, "--out", path).code == 0
    listed = {(row["head"], row["relation"], row["tail"]) for row in read_rows(path)}
    assert listed == collect_facts(updated) - {keys[kept]}


def test_merges_and_stored_corrections_survive_updates_and_training(kgc, fused, fused_directory, tmp_path):
    lisbon, spain = (fused.graph.entities.ids[fused.graph.entities.resolve(name)] for name in ("Lisbon", "Spain"))
    name = "Santiago de Compostela Cathedral"
    facts = [
        ("old", "part_of", spain),
        ("new", "part_of", spain),
        ("new", "member_of", spain),
        ("old", "kind_of", spain),
    ]
    entities = pd.DataFrame({"id": ["new", "old"], "name": [name, name.replace("ll", "l").replace("Cath", "Cat")]})
    kgc_ray.update(fused_directory, [*facts, ("new", "part_of", lisbon)], tmp_path / "model", entities=entities)
    assert kgc("audit", tmp_path / "model", "--duplicates", "--out", tmp_path / "pairs.parquet").code == 0
    pair = read_audit_results(tmp_path / "pairs.parquet")[0]
    assert (pair.first, pair.second) == ("new", "old")

    wrong = format_named_facts(fused.graph.train, fused.graph.train.facts[:1])[0]
    store = ReviewStore(Directory(tmp_path / "model"))
    store.record(PairCorrection(**pair.model_dump(), action="merge"))
    merged = kgc_ray.update(tmp_path / "model", [("old", "kind_of", lisbon)], tmp_path / "merged", reviewed=True)
    expected = collect_facts(fused) | {("new", *fact[1:]) for fact in facts}
    expected |= {("new", "part_of", lisbon), ("new", "kind_of", lisbon)}
    assert collect_facts(merged) == expected

    ReviewStore(Directory(tmp_path / "merged")).record(FactCorrection(**dict(wrong), action="remove"))
    retrained = kgc_ray.train(tmp_path / "merged", tmp_path / "retrained", settings={"folds": 0, "effort": 0.05})
    assert collect_facts(retrained) == expected - {wrong.key[:3]}
    for ranker in (merged, kgc_ray.load_model(tmp_path / "retrained")):
        assert ranker.score([("old", "part_of", spain)])[0].known
        assert "old" not in {answer.id for answer in ranker.predict(tail=spain, relation="part_of", top=10_000).answers}
        assert not any("old" in pair.key for pair in ranker.find_duplicates())


def test_adding_a_removed_fact_again_withdraws_its_correction(fused, fused_directory, tmp_path):
    model = shutil.copytree(fused_directory, tmp_path / "model")
    fact = format_named_facts(fused.graph.train, fused.graph.train.facts[:1])[0]
    kgc_ray.update(model, out=model, corrections=[FactCorrection(**dict(fact), action="remove")], force=True)
    assert collect_facts(kgc_ray.update(model, [fact.key[:3]], model, force=True)) == collect_facts(fused)
    assert not ReviewStore(Directory(model)).corrections


def test_model_without_frozen_text_embeddings_is_audited(ranker):
    results = ranker.audit(5, relations=["part_of"])
    assert list(results.to_pandas().relation) == ["part_of"] * 5


@pytest.mark.parametrize("options", [("--duplicates", "--relation", "part_of"), ("--type", "city")])
def test_filter_of_the_other_audit_is_an_error(kgc, tmp_path, options):
    result = kgc("audit", tmp_path, "--out", tmp_path / "out.csv", *options)
    assert result.code == 2
    assert f"{options[-2]} {options[-1]} selects" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--duplicates",)])
def test_two_workers_equal_one_process(kgc, fused_directory, tmp_path, options):
    for name, workers in (("local", ()), ("ray", ("--workers", 2))):
        result = kgc("audit", fused_directory, "--out", tmp_path / f"{name}.parquet", *options, *workers)
        assert result.code == 0, result.err
    local, distributed = (pd.read_parquet(tmp_path / f"{name}.parquet") for name in ("local", "ray"))
    assert len(local)
    pd.testing.assert_frame_equal(local, distributed)
