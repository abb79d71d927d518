"""Rows that a fact table marks as false or undecided are not facts."""

import pyarrow as pa
import pytest

from kgc_ray import load_graph
from kgc_ray.errors import InputError
from kgc_ray.io.load import read_tables
from kgc_ray.io.options import ReadOptions
from tests.helpers import list_fact_ids


def load_text(tmp_path, text, **options):
    (tmp_path / "facts.csv").write_text(text, encoding="utf-8")
    return load_graph(tmp_path / "facts.csv", **options)


def list_facts(graph):
    return sorted(list_fact_ids(graph, graph.full_graph.facts))


@pytest.mark.parametrize(
    ("column", "true", "false"),
    [
        ("label", "1", "0"),
        ("Label", "1.0", "-1"),
        ("accepted", "TRUE", "FALSE"),
        ("Accepted?", "yes", "No"),
        ("is_correct", "WAHR", "FALSCH"),
        ("verdict", "accepted", "rejected"),
        ("status", "approved", "Rejected"),
        ("negated", "false", "true"),
        ("rejected", "", "x"),
        ("rejected", "accepted", "rejected"),
    ],
)
def test_a_row_marked_as_false_is_counted_and_excluded(column, true, false, tmp_path):
    graph = load_text(tmp_path, f"head,relation,tail,{column}\na,r,b,{true}\nc,r,d,{false}\n")
    assert list_facts(graph) == [("a", "r", "b")]
    assert (graph.entities.ids, graph.unused_rows) == (["a", "b"], {"marked as false": 1})


@pytest.mark.parametrize(
    "text",
    [
        "a,r,b,1\nc,r,d,-1\n",
        "h,r,t,label\na,r,b,1\nc,r,d,0\n",
        "source,label,target,accepted\na,r,b,1\nc,r,d,0\n",
        "head,relation,tail,tail_name,accepted\na,r,b,B,1\nc,r,d,D,\n",
        "head,relation,tail,accepted,negated\na,r,b,1,0\nc,r,d,1,1\n",
    ],
)
def test_verdicts_are_found_in_other_layouts(text, tmp_path):
    graph = load_text(tmp_path, text)
    assert (list_facts(graph), graph.entities.ids) == ([("a", "r", "b")], ["a", "b"])


def test_a_boolean_column_of_a_table_is_a_verdict():
    table = pa.table(
        {"head": ["a", "c", "e"], "relation": ["r"] * 3, "tail": ["b"] * 3, "accepted": [True, False, None]}
    )
    assert load_graph(table).unused_rows == {"marked as false": 1, "without a verdict": 1}


@pytest.mark.parametrize(
    "columns", ["probability,known\n0.9,False\n0,False", "status,label\nactive,old\nclosed,new", "label,weight\n,0\n,1"]
)
def test_other_columns_are_not_verdicts(columns, tmp_path):
    lines = zip(["head,relation,tail", "a,r,b", "c,r,d"], columns.split("\n"), strict=True)
    assert len(load_text(tmp_path, "\n".join(map(",".join, lines))).full_graph.facts) == 2


@pytest.mark.parametrize("column", ["accepted", "label"])
def test_an_unrecognized_verdict_is_rejected_with_its_line(column, tmp_path):
    text = f"head,relation,tail,{column}\na,r,b,1\nc,r,d,maybe\n"
    with pytest.raises(InputError, match=r"line 3 .*'maybe' in column 4 is not a verdict"):
        load_text(tmp_path, text)
    assert len(load_text(tmp_path, text, columns={"verdict": "none"}).full_graph.facts) == 2


def test_a_label_that_could_be_the_relation_or_the_verdict_needs_an_option(tmp_path):
    text = "source,target,label\na,b,1\nc,d,0\n"
    with pytest.raises(InputError, match="--column verdict=label or --column relation=label"):
        load_text(tmp_path, text)
    assert list_facts(load_text(tmp_path, text, columns={"verdict": "label"})) == [("a", "linked to", "b")]
    assert load_text(tmp_path, text, columns={"relation": "label"}).relations.ids == ["0", "1"]
    assert load_text(tmp_path, text + "e,f,2\n").relations.ids == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("subject,predicate,object,negated\na,r,b,\nb,r,a,True\n", {}),
        ("subject,predicate,object,qualifier\na,r,b,\nb,r,a,NOT\n", {}),
        ("head,relation,tail,target\na,r,b,1\nb,r,a,0\n", {}),
        ("a,r,b,+1\nb,r,a,-1\n", {}),
        ("0,1,2,3\na,r,b,1\nb,r,a,0\n", {}),
        ("a,r,b,1\nb,r,a,0\n", {"time": "none"}),
        ("a,b,r,1\nb,a,r,0\n", {"head": 1, "tail": 2, "relation": 3}),
    ],
)
def test_a_row_marked_as_false_is_a_negative(text, columns, tmp_path):
    (tmp_path / "facts.csv").write_text(text)
    tables = read_tables(tmp_path / "facts.csv", None, ReadOptions(columns=columns))
    assert [table["head"].to_pylist() for table in (tables.facts["train"], tables.negatives)] == [["a"], ["b"]]


def test_negatives_keep_the_split_of_their_table(tmp_path):
    files = {"train": "a,r,b,1\nb,r,a,0\n", "valid": "a,r,c,1\nc,r,a,0\n", "test_negatives": "c,r,b\n"}
    for name, text in files.items():
        (tmp_path / f"{name}.csv").write_text(text)
    tables = read_tables(tmp_path)
    assert len(tables.negatives) == 3
    tails_by_split = {split: table["tail"].to_pylist() for split, table in tables.held_out_negatives.items()}
    assert tails_by_split == {"valid": ["a"], "test": ["b"]}


def test_ignoring_a_column_that_rejects_rows_is_not_suggested(tmp_path):
    with pytest.raises(InputError, match=r"accepted or rejected\.$"):
        load_text(tmp_path, "head,relation,tail,label\na,r,b,0\nc,r,d,maybe\n")
