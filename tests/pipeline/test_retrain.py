"""Updates, removals and review decisions survive retraining."""

import shutil
import zipfile
from datetime import date

import numpy as np
import pytest

import kgc_ray
from kgc_ray.errors import InputError, ModelError, SettingsError
from kgc_ray.graph.summary import measure_leakage
from kgc_ray.inference.review import Decision, ReviewStore
from kgc_ray.pipeline.retrain import TrainingInput, inherit_settings
from kgc_ray.pipeline.update_log import UpdateLog
from kgc_ray.storage import Directory
from tests.helpers import (
    CHECKOUT,
    QUICK_FUSED,
    format_set_options,
    list_fact_ids,
    make_graph,
    make_random_graph,
    make_temporal_graph,
    write_tsv,
)

SETTINGS = QUICK_FUSED | {"folds": 0, "without": "text,projection,embedding,words,wording"}
HEADER = ("head", "relation", "tail")


def list_facts(graph):
    return set(list_fact_ids(graph, graph.full_graph.facts))


def load_facts(path):
    return list_facts(kgc_ray.load_model(path).graph)


def get_name(graph, id_):
    return graph.entities.names[graph.entities.resolve(id_)]


def record_decision(path, fact, verdict):
    fields = dict(zip(HEADER, fact, strict=True))
    ReviewStore(Directory(path)).record(
        Decision(**fields, **{f"{k}_name": v for k, v in fields.items()}, verdict=verdict)
    )


def list_decisions(path):
    return {decision.key[:3]: decision.verdict for decision in ReviewStore(Directory(path)).decisions}


def apply_added_facts(graph, added, monkeypatch):
    updates = UpdateLog(facts=[(fact, "train", 1) for fact in added])
    monkeypatch.setattr("kgc_ray.pipeline.retrain.read_replaced_updates", lambda *_: updates)
    return TrainingInput.from_source(graph, None, Directory("out"), discard_updates=False).graph


FACTS = sorted((f"0{h[1:]}", r, f"0{t[1:]}") for h, r, t in list_facts(make_random_graph(0)))
NEW_FACTS = [fact for fact in ((f"0{index}", "r0", "029") for index in range(10)) if fact not in FACTS]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("retrain")
    kgc_ray.train(write_tsv(directory / "facts.tsv", FACTS), directory / "model", settings=SETTINGS, seed=3)
    return directory


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copytree(trained / "model", tmp_path / "model")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    with zipfile.ZipFile(CHECKOUT / "tests/stored/format-1.zip") as archive:
        archive.extractall(directory)
    return directory


def test_training_over_a_model_keeps_its_updates_twice(trained, model, kgc):
    added = [NEW_FACTS[0], ("faro", "r1", "01")]
    text = [("faro", "Faro", "a port"), ("01", "One", "")]
    kgc_ray.update(model, added, model, entities=text, remove=FACTS[:1], force=True)
    for _ in range(2):
        result = kgc("train", trained / "facts.tsv", "--out", model, "--force", "--json", *format_set_options(SETTINGS))
        assert list(result.json["kept_updates"].values()) == [2, 1, 2, 0]
        assert "update_log" not in result.json["training"]
        graph = kgc_ray.load_model(model).graph
        assert list_facts(graph) == {*FACTS[1:], *added}
        assert set(added) <= set(list_fact_ids(graph, graph.train.facts))
        assert (get_name(graph, "01"), graph.entities.descriptions[graph.entities.resolve("Faro")]) == ("One", "a port")
    discarded = kgc_ray.train(FACTS, model, settings=SETTINGS, force=True, discard_updates=True)
    assert list_facts(discarded.graph) == set(FACTS)


def test_text_edited_in_the_source_after_an_update_is_kept(model):
    kgc_ray.update(model, out=model, entities=[("01", "One"), ("02", "Two")], force=True)
    graph = kgc_ray.load_graph(FACTS, entities=[("01", "Uno")])
    merged = TrainingInput.from_source(graph, None, Directory(model), discard_updates=False).graph
    assert [get_name(merged, id_) for id_ in ("01", "02")] == ["Uno", "Two"]


def test_an_unrelated_graph_does_not_replace_an_updated_model(model):
    kgc_ray.update(model, NEW_FACTS[:1], model, force=True)
    with pytest.raises(ModelError, match=r"added facts: 1.*--discard-updates"):
        kgc_ray.train(make_random_graph(1), model, settings=SETTINGS, force=True)
    assert NEW_FACTS[0] in load_facts(model)


def test_updating_another_model_onto_a_model_keeps_the_updates_of_both(model, tmp_path):
    other = tmp_path / "other"
    kgc_ray.update(model, NEW_FACTS[:1], other)
    kgc_ray.update(other, NEW_FACTS[1:2], model, remove=NEW_FACTS[:1], force=True)
    assert list_facts(kgc_ray.update(other, NEW_FACTS[2:3], model, force=True).graph) == {*FACTS, *NEW_FACTS[1:3]}
    assert list_facts(kgc_ray.update(other, [], model, force=True, discard_updates=True).graph) == {
        *FACTS,
        NEW_FACTS[0],
    }


def test_the_updates_of_a_format_1_model_are_kept(stored):
    original = kgc_ray.load_model(stored / "cosign").graph
    merged = TrainingInput.from_source(original, None, Directory(stored / "fused"), discard_updates=False).graph
    assert list_facts(merged) == load_facts(stored / "fused") > list_facts(original)


def test_a_model_is_trained_again_with_its_decisions_and_settings(model, kgc, tmp_path):
    before = kgc_ray.update(model, NEW_FACTS[:1], model, force=True)
    for fact, verdict in (
        (NEW_FACTS[1], "accepted"),
        (NEW_FACTS[2], "rejected"),
        (("unknown", "r0", "01"), "accepted"),
    ):
        record_decision(model, fact, verdict)
    assert kgc("train", model, "--out", tmp_path / "second", "--json").json["kept_updates"]["added_facts"] == 2
    after = kgc_ray.load_model(tmp_path / "second")
    assert list_facts(after.graph) == {*FACTS, *NEW_FACTS[:2]}
    assert after.manifest.settings == before.manifest.settings
    assert list_fact_ids(after.graph, after.graph.test) == list_fact_ids(before.graph, before.graph.test)
    assert "029" not in [answer.id for answer in after.predict(head=NEW_FACTS[2][0], relation="r0", top=30).answers]

    kgc_ray.update(model, NEW_FACTS[1:2], model, force=True)
    kgc_ray.update(model, out=model, remove=NEW_FACTS[1:2], force=True)
    in_place = kgc_ray.train(model, model, seed=4, force=True)
    assert list_facts(in_place.graph) == {*FACTS, NEW_FACTS[0]}
    assert in_place.manifest.settings == before.manifest.settings | {"seed": 4}


def test_a_model_is_trained_again_with_its_llm_text(stored, tmp_path):
    before = kgc_ray.load_model(stored / "kermit")
    after = kgc_ray.train(
        stored / "kermit", tmp_path / "new", settings={"encoder": SETTINGS["encoder"], "max_steps": 2}
    )
    texts = [ranker.get_scorer("train").input_builder.enrichment for ranker in (before, after)]
    assert len(texts[1].predicted_texts) > 0
    assert texts[1].compute_fingerprint() == texts[0].compute_fingerprint()


def test_an_override_changes_the_settings_that_follow_from_it(model):
    settings = inherit_settings(Directory(model), {"kermit.encoder": "other"}, has_llm=False, has_enrichment=False)
    assert (settings["fusion.text_encoder"], settings["fusion.effort"], settings["seed"]) == ("other", 0.2, 3)


def test_a_model_is_not_read_as_a_graph(model, kgc):
    assert "is a model, where a graph is expected" in kgc("inspect", model).err


def test_a_kept_fact_does_not_leak_its_held_out_inverse(monkeypatch):
    pairs = [(f"a{index}", "near", f"b{index}") for index in range(9)]
    graph = make_graph(pairs + [fact[::-1] for fact in pairs], [("a0", "near", "b1")], [("a0", "near", "b2")])
    merged = apply_added_facts(graph, [("b2", "near", "a0", 0), ("new", "near", "a0", 0)], monkeypatch)
    assert set(list_fact_ids(merged, merged.test)) == {("a0", "near", "b2"), ("b2", "near", "a0")}
    assert measure_leakage(merged, merged.test)["mirrored_in_train"] == 0
    assert ("new", "near", "a0") in list_fact_ids(merged, merged.train.facts)


def test_a_forecasting_split_stays_ordered_by_date(monkeypatch):
    source = make_temporal_graph(0)
    days = map(date.fromordinal, source.full_graph.facts.times)
    rows = [(*ids, day) for ids, day in zip(list_fact_ids(source, source.full_graph.facts), days, strict=True)]
    added = [("e0", "visits", "e1", date(2015, 1, 1).toordinal())]
    merged = apply_added_facts(kgc_ray.load_graph(rows, split_by="date"), added, monkeypatch)
    assert merged.is_forecast
    assert (len(merged.full_graph.facts), merged.test.times.max()) == (len(rows) + 1, added[0][3])


def test_a_removed_fact_is_neither_known_nor_evidence(model, kgc, logs, tmp_path):
    before = kgc_ray.load_model(model)
    cited = next(fact.evidence[0].facts[0] for fact in before.discover(50) if fact.evidence).key[:3]
    removed = {cited, *list_fact_ids(before.graph, before.graph.test[:1])}
    path = write_tsv(tmp_path / "wrong.tsv", [*removed, NEW_FACTS[0], ("unknown", "r0", "01")])
    result = kgc("update", model, "--remove", path, "--out", tmp_path / "new", "--json").json
    assert (result["removed_facts"], result["rows_not_in_graph"]) == (len(removed), 2)
    assert "(unknown, r0, 01)" in logs()
    after = kgc_ray.load_model(tmp_path / "new")
    assert (list_facts(after.graph), after.graph.entities.ids) == (set(FACTS) - removed, before.graph.entities.ids)
    assert not any(fact.known for fact in after.score(removed))
    assert cited not in {f.key[:3] for fact in after.discover(200) for path in fact.evidence for f in path.facts}


@pytest.mark.parametrize("fixture_name", ["fused", "kermit", "cosign"])
def test_a_whole_relation_can_be_removed_from_a_stored_model(fixture_name, stored, tmp_path):
    facts = sorted(load_facts(stored / fixture_name))
    removed = [fact for fact in facts if fact[1] == facts[0][1]]
    kgc_ray.update(stored / fixture_name, out=tmp_path / "new", remove=removed)
    [scored] = kgc_ray.load_model(tmp_path / "new").score(removed[:1])
    assert not scored.known
    assert np.isfinite(scored.probability)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"facts": NEW_FACTS[:1], "remove": NEW_FACTS[:1]}, "adds and --remove"),
        ({"remove": FACTS}, "every training fact"),
        ({"remove": [(*HEADER, "accepted"), (*FACTS[0], "yes"), (*FACTS[1], "no")]}, "different verdicts"),
        (
            {"facts": [(*HEADER, "accepted"), (*NEW_FACTS[0], "yes"), (*NEW_FACTS[0], "no")]},
            "both as true and as false",
        ),
        ({}, "nothing to update"),
    ],
)
def test_a_contradictory_update_is_rejected(arguments, message, model):
    with pytest.raises((InputError, SettingsError), match=message):
        kgc_ray.update(model, out=model, force=True, **arguments)
    assert load_facts(model) == set(FACTS)


def test_rejected_rows_become_review_rejections(model, kgc, tmp_path):
    rows = [
        (*HEADER, "accepted"),
        (*NEW_FACTS[0], "TRUE"),
        (*NEW_FACTS[1], "FALSE"),
        (*NEW_FACTS[2], ""),
        ("typo", "r0", "01", "no"),
    ]
    result = kgc("update", model, write_tsv(tmp_path / "rows.tsv", rows), "--out", model, "--force", "--json").json
    assert (result["added"]["entities"], result["rejected_facts"], result["undecided_rows"]) == (0, 1, 1)
    assert load_facts(model) == {*FACTS, NEW_FACTS[0]}
    assert list_decisions(model) == {NEW_FACTS[1]: "rejected"}


def test_ids_without_their_leading_zero_add_no_entity(model):
    head, relation, tail = NEW_FACTS[1]
    row = {"head": int(head), "relation": relation, "tail": int(tail), "head_name": int(head), "tail_name": int(tail)}
    graph = kgc_ray.update(model, [row], model, force=True).graph
    assert (list_facts(graph), get_name(graph, tail)) == ({*FACTS, NEW_FACTS[1]}, tail)
    assert len(graph.entities) == 30


@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", ""), ("a.csv", "head,relation,tail,label\n"), ("a.jsonl", ""), ("a.json", "[]")]
)
def test_an_empty_file_changes_nothing(name, content, model, kgc, tmp_path):
    (tmp_path / name).write_text(content)
    assert not any(kgc("update", model, tmp_path / name, "--out", model, "--force", "--json").json["added"].values())
    assert kgc_ray.load_model(model).manifest.test is not None


@pytest.mark.parametrize("option", [["--entities"], []])
def test_an_update_may_have_text_only(option, model, kgc, tmp_path):
    path = write_tsv(
        tmp_path / "things.tsv", [("id", "name", "type"), ("01", "One", "digit"), ("faro", "Faro", "city")]
    )
    result = kgc("update", model, *option, path, "--out", model, "--force", "--json").json
    assert (result["added"]["entities"], result["edited_entities"]) == (1, 1)
    graph = TrainingInput.from_source(FACTS, None, Directory(model), discard_updates=False).graph
    assert (list_facts(graph), get_name(graph, "01"), get_name(graph, "faro")) == (set(FACTS), "One", "Faro")
    assert graph.entities.type_names == ["city", "digit"]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet", ".nt"])
def test_exported_facts_read_back(suffix, model, kgc, tmp_path):
    expected = list_facts(kgc_ray.update(model, [("=A1", "r0", 'a, "b"')], model, remove=FACTS[:1], force=True).graph)
    assert kgc("export", model, "--facts", "--out", tmp_path / f"out{suffix}", "--json").json["facts"] == len(expected)
    assert list_facts(kgc_ray.load_graph(tmp_path / f"out{suffix}")) == expected


def test_exported_facts_keep_their_times(stored, tmp_path):
    kgc_ray.export(stored / "dated", tmp_path / "out.csv", facts=True)
    graphs = kgc_ray.load_graph(tmp_path / "out.csv"), kgc_ray.load_model(stored / "dated").graph
    actual, expected = (
        set(zip(list_fact_ids(g, g.full_graph.facts), g.full_graph.facts.times, strict=True)) for g in graphs
    )
    assert actual == expected
    with pytest.raises(SettingsError, match="times"):
        kgc_ray.export(stored / "dated", tmp_path / "out.nt", facts=True)
