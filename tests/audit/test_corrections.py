"""Corrections of a graph, from the tables that a reviewer fills in."""

from dataclasses import replace

import pyarrow as pa
import pytest

from kgc_ray.errors import InputError
from kgc_ray.inference.review import Decision, ReviewStore
from kgc_ray.inference.schemas import Fact
from kgc_ray.io.build_graph import attach_types, make_type_table
from kgc_ray.io.extend_graph import remove_facts
from kgc_ray.io.merge_entities import merge_entities
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.property_values import attach_properties, make_property_table
from kgc_ray.pipeline.corrections import correct_graph, read_corrections, withdraw_acceptances
from kgc_ray.pipeline.review_labels import add_rejected_facts
from kgc_ray.pipeline.update_log import UpdateLog
from kgc_ray.storage import Directory
from tests.helpers import list_fact_ids, make_graph

MARRIAGES = [fact for i in range(30) for fact in ((f"a{i}", "spouse", f"b{i}"), (f"b{i}", "spouse", f"a{i}"))]


def apply_text(graph, tmp_path, text):
    (tmp_path / "corrections.csv").write_text(text)
    return correct_graph(graph, read_corrections(graph, tmp_path / "corrections.csv", ReadOptions()), None)


def collect_facts(graph, facts=None):
    return set(list_fact_ids(graph, graph.full_graph.facts if facts is None else facts))


def test_replacement_covers_the_reverse_and_the_wrong_fact_becomes_a_negative(tmp_path):
    graph = make_graph(MARRIAGES)
    text = "head,relation,tail,suggested_tail,action\na0,spouse,b0,b1,Replace\na2,spouse,b2,b3,remove\n"
    corrected, counts = apply_text(graph, tmp_path, text + "a4,spouse,b4,b5,\na6,spouse,b6,,keep\na7,spouse,b8,,remove")
    wrong = {*MARRIAGES[:2], *MARRIAGES[4:6]}
    assert collect_facts(corrected) == set(MARRIAGES) - wrong | {("a0", "spouse", "b1"), ("b1", "spouse", "a0")}
    assert collect_facts(corrected, corrected.negative_facts) == wrong
    assert counts == {"facts": 2, "removed_facts": 4, "merged_entities": 0, "rows_not_in_graph": 1}


def test_correction_applies_to_one_date_and_restores_ids_that_a_spreadsheet_converted(tmp_path):
    graph = make_graph([("007", "meets", "b", "2014-01-01"), ("007", "meets", "b", "2014-01-02")])
    corrected, _ = apply_text(graph, tmp_path, "head,relation,tail,time,action\n7,meets,b,2014-01-02,remove\n")
    assert corrected.full_graph.facts.table.tolist() == graph.train.facts.table[:1].tolist()


def test_merge_loses_nothing_and_the_log_repeats_it_on_a_grown_graph(tmp_path):
    train = [("x", "in", "p"), ("y", "in", "p"), ("y", "in", "q"), ("q", "has", "z")]
    graph = make_graph(train, test=[("z", "in", "q")], entities=[("x", "Ex", ""), ("y", "Why", "a letter")])
    entities = attach_types(graph.entities, pa.table({"id": ["x", "y"], "type": ["A", "B"]}))
    properties = {"id": ["x", "y", "y"], "property": ["size", "size", "colour"], "value": ["1", "2", "red"]}
    graph = replace(graph, train=replace(graph.train, entities=attach_properties(entities, pa.table(properties))))
    text = "first,second,action\ny,z,merge\nEx,Why,merge\np,q,keep\n"
    merged, counts = apply_text(graph, tmp_path, text)

    assert counts == {"facts": 0, "removed_facts": 0, "merged_entities": 2, "rows_not_in_graph": 0}
    assert collect_facts(merged) == {("x", "in", "p"), ("x", "in", "q"), ("q", "has", "x")}
    entities, kept = merged.entities, graph.entities.resolve("x")
    assert entities.ids == graph.entities.ids
    assert [entities.resolve(text) for text in ("y", "z", "Why")] == [kept] * 3
    assert entities.descriptions[kept] == "a letter"
    assert {row["type"] for row in make_type_table(entities).to_pylist() if row["id"] == "x"} == {"A", "B"}
    values = {tuple(row.values()) for row in make_property_table(entities).to_pylist()}
    assert values == {*zip(*properties.values(), strict=True), ("x", "colour", "red")}
    assert collect_facts(apply_text(merged, tmp_path, text.replace("Ex,Why", "x,y"))[0]) == collect_facts(merged)

    log = UpdateLog.model_validate_json(UpdateLog().append_difference(graph, merged).model_dump_json())
    grown = log.apply(make_graph([*train, ("z", "in", "r")]))
    assert collect_facts(grown) == collect_facts(merged) | {("x", "in", "r")}


@pytest.mark.parametrize("removed_ids", [("a0", "spouse", "b1"), ("b1", "spouse", "a0"), ("a2", "spouse", "b4")])
def test_removal_withdraws_the_acceptance_of_its_reverse_or_of_a_merged_id(tmp_path, removed_ids):
    store = ReviewStore(Directory(tmp_path / "model"))
    for head, tail in (("a0", "b1"), ("a3", "b4"), ("unknown", "b5")):
        names = {"head_name": head, "relation_name": "spouse", "tail_name": tail}
        store.record(Decision(head=head, relation="spouse", tail=tail, verdict="accepted", **names))
    graph, _ = correct_graph(merge_entities(make_graph(MARRIAGES), [("a3", "a2")]), [], store)
    facts = graph.full_graph.facts
    row = list_fact_ids(graph, facts).index(removed_ids)
    removed = facts[row : row + 1]
    graph = remove_facts(graph, removed)

    withdraw_acceptances(store, graph, removed)

    assert len(store.accepted) == 2
    assert collect_facts(correct_graph(graph, [], store)[0]) == collect_facts(graph)


def test_rejection_with_a_merged_id_is_a_negative_of_the_kept_entity():
    graph = merge_entities(make_graph(MARRIAGES), [("a3", "a2")])
    labelled = add_rejected_facts(graph, [Fact(head="a3", relation="spouse", tail="b9")])
    assert collect_facts(labelled, labelled.negative_facts) == {("a2", "spouse", "b9"), ("b9", "spouse", "a2")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("head,relation,tail\na0,spouse,b0", "Corrections need action"),
        ("head,relation,tail,action\na0,spouse,b0,", "no action in any row"),
        ("head,relation,tail,action\na0,spouse,b0,merge", "line 2.*action"),
        ("head,relation,tail,action\na0,spouse,b0,replace", "requires suggested_head or suggested_tail"),
        ("head,relation,tail,suggested_tail,action\na0,spouse,b0,nobody,replace", "line 2.*nobody"),
        ("head,relation,tail,action\na0,spouse,b0,keep\na0,spouse,b0,remove", "keep and remove"),
        ("first,second,action\na0,a0,merge", "same entity"),
    ],
)
def test_invalid_table_is_an_error(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        apply_text(make_graph(MARRIAGES), tmp_path, text)
