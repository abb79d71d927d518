"""Ids that a spreadsheet converted are matched or rejected, and never become new entities."""

import pytest

from kgc_ray.errors import InputError
from kgc_ray.io.load import read_tables
from kgc_ray.io.resolve_ids import resolve_ids
from tests.helpers import make_graph

NAMES = {
    "09023321": "Lisbon",
    "1E5": "well",
    "123456789012345678": "account",
    "2310009E13": "clone",
    "12": "dozen",
    "250.00": "diabetes",
    "true": "truth",
    "SEPT2": "septin",
    "gene1": "MARCH1",
    "2014-05-13": "day",
    "007": "Bond",
    "7": "seven",
    "01": "first",
    "001": "other first",
    "x": "x",
}
GRAPH = make_graph([(id_, "05", "x") for id_ in NAMES], entities=[(id_, name, "") for id_, name in NAMES.items()])


def resolve_rows(rows, entities=None):
    records = [{"head": head, "relation": "05", "tail": "x", "head_name": name} for head, name in rows]
    return resolve_ids(GRAPH, read_tables(records, entities, known_ids=GRAPH.entities.table["id"]), "accepted.csv")


@pytest.mark.parametrize(
    ("cell", "name", "expected"),
    [
        ("9023321", "", "09023321"),
        ("9,023,321", "Lisbon", "09023321"),
        ("1.00E+05", "", "1E5"),
        ("100000", "", "1E5"),
        ("1.23457E+17", "account", "123456789012345678"),
        ("1,23457E+17", "account", "123456789012345678"),
        ("123456789012345000", "account", "123456789012345678"),
        ("2.31E+19", "clone", "2310009E13"),
        ("12.0", "", "12"),
        ("250", "", "250.00"),
        ("TRUE", "", "true"),
        ("2-Sep", "", "SEPT2"),
        ("Sep-02", "", "SEPT2"),
        ("2027-09-02 00:00:00", "septin", "SEPT2"),
        ("1-Mar", "", "gene1"),
        ("5/13/2014", "day", "2014-05-13"),
        ("7", "Bond", "007"),
        ("7", "", "7"),
        ("1", "other first", "001"),
        ("13", "", "13"),
        ("012", "", "012"),
    ],
)
def test_a_converted_id_is_restored(cell, name, expected):
    tables = resolve_rows([(cell, name)])
    assert tables.facts["train"]["head"].to_pylist() == [expected]
    assert not tables.entities


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("1", "")], r"'001' \(other first\) or '01' \(first\)"),
        ([("1.23457E+17", "")], "'123456789012345678'"),
        ([("9.87654E+17", "")], "that was in that cell"),
        ([("9023321", "Porto")], "'09023321'"),
        ([("9023321", ""), ("7", "")], r"'007' \(Bond\) or '7' \(seven\)"),
    ],
)
def test_an_ambiguous_or_lossy_conversion_is_rejected(rows, message):
    with pytest.raises(InputError, match=f"{message}.*--entities"):
        resolve_rows(rows)


def test_a_listed_id_is_new_unless_it_has_the_name_of_the_original():
    assert resolve_rows([("9023321", "")], [("9023321", "Porto")]).facts["train"]["head"].to_pylist() == ["9023321"]
    assert resolve_rows([], [("9023321", "Lisbon", "a port")]).entities["id"].to_pylist() == ["09023321"]


def test_a_converted_relation_id_is_restored():
    tables = resolve_ids(GRAPH, read_tables([("x", "5", "12")]), "accepted.csv")
    assert tables.facts["train"]["relation"].to_pylist() == ["05"]
