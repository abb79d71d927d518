"""Delimited files: variants of one table, errors with line numbers, entity text and types."""

import gzip
import subprocess
import sys
from datetime import date
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from kgc_ray import load_graph
from kgc_ray.errors import InputError
from kgc_ray.io.delimited import read_rows
from kgc_ray.io.writers import write_rows
from tests.helpers import list_fact_ids, write_tsv

FACTS = [("00260881", "near", "0260881"), ("nan", "near", "NA"), ("null", "in", "Zürich"), ("nan", "in", '5" disk')]
CLEAN = "".join("\t".join(fact) + "\n" for fact in FACTS)
QUOTED = [['"' + cell.replace('"', '""') + '"' for cell in fact] for fact in FACTS]
FILE_VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "empty rows": "\n\t\t\n" + CLEAN.replace("\n", "\n\n"),
    "stray spaces": CLEAN.replace("\t", " \t\xa0"),
    "padded cells": CLEAN.replace("\n", "\t\t\t\n"),
    "header": "Head\tRelation\tTail\n" + CLEAN,
    "title rows": "Our graph\nExported\ttoday\n\nhead\trelation\ttail\n" + CLEAN,
    "other columns": "note\tobject\tsubject\tpredicate\n" + "".join(f"x\t{t}\t{h}\t{r}\n" for h, r, t in FACTS),
    "quoted": "".join("\t".join(fact) + "\n" for fact in QUOTED),
    "commas": "".join(",".join(fact) + "\n" for fact in QUOTED),
    "bars": CLEAN.replace("\t", "|"),
    "Excel's hint": "sep=;\n" + CLEAN.replace("\t", ";"),
    "joined files": "head\trelation\ttail\n".join(["", CLEAN, CLEAN]),
    "semicolons": CLEAN.replace("\t", ";"),
    "reordered and repeated": "".join(sorted(CLEAN.splitlines(keepends=True) * 2)),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_every_variant_of_a_file_gives_the_same_facts(tmp_path, variant):
    (tmp_path / "facts.txt").write_bytes(FILE_VARIANTS[variant].encode())
    graph = load_graph(tmp_path / "facts.txt")
    assert sorted(list_fact_ids(graph, graph.full_graph.facts)) == sorted(FACTS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no training facts"),
        (b"a\tr\tb\n\nc\tr\n", r"line 3 .*needs a head, a relation and a tail"),
        (b"a\tr\tb\nc\t\td\n", "line 2"),
        (b"a r b\n", "line 1 .*tabs or commas"),
        (b"a\tr\tb\t2014-01-02\tx\n", "line 1 .*over 4 cells"),
        (b"a\tr\tb\t2014-01-02\na\tr\tb\t01/02/2014\n", "line 2 .*--date-format day-first"),
        (b"a\tr\tb\t2014-02-30\n", "line 1 .*not a date"),
        (b"source\tverb\ttarget\na\tr\tb\n", "line 1 .*--column relation=verb"),
        (b"who\trelation\ttail\na\tr\tb\n", "line 1 .*looks like a header"),
        (b"who,relation,what\n" + b"a,r,b\n" * 4, "line 1 .*looks like a header"),
        (b"head,relation,tail,tail\na,r,b,c\n", "line 1 .*two columns are named tail"),
        (b"head,relation,tail\na,r,Paris, Texas\n", "line 2 .*more cells than the header"),
        (b"a\tr\tb\na\tr\t" + b"x" * 2_001, "line 2 .*limit of 2,000"),
        (b"a\tr\tb\na\tr\t" + b"x" * 100_001, "line 2.*limit of 100,000"),
        pytest.param(b"a\tr\tb\n" + b"x" * 2**23, "line 2.*limit of 4,194,304", id="endless line"),
        (b'a,r,b\nc,r,"d\ne,r,f\n', "line 2.*quote"),
        ("a\tr\tb\nc\tr\tZürich\n".encode("cp1252"), "line 2.*Save the file as UTF-8"),
        ("a\tr\tb\n".encode("utf-16-le"), "Save the file as UTF-8"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_invalid_file_is_reported_with_its_line(tmp_path, content, message):
    (tmp_path / "facts.tsv").write_bytes(content)
    with pytest.raises(InputError, match=rf"facts\.tsv.*{message}"):
        load_graph(tmp_path / "facts.tsv")


def test_a_file_that_exceeds_the_memory_limit_is_rejected_while_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("kgc_ray.memory.get_memory_limit", lambda: 0)
    (tmp_path / "facts.tsv").write_text("mill\tsupplies\tbakery\n" * 300_000)
    with pytest.raises(InputError, match=r"facts\.tsv does not fit in memory.*Raise the memory limit"):
        load_graph(tmp_path / "facts.tsv")


def test_gzip_is_read_and_a_truncated_file_is_rejected(tmp_path):
    path, compressed = tmp_path / "facts.tsv.gz", gzip.compress(CLEAN.encode())
    path.write_bytes(compressed)
    assert len(load_graph(path).full_graph.facts) == len(FACTS)
    path.write_bytes(compressed[:-12])
    with pytest.raises(InputError, match="Cannot read"):
        load_graph(path)


def test_the_split_of_a_single_file_is_independent_of_row_order(europe, tmp_path):
    rows = list_fact_ids(europe, europe.full_graph.facts)
    graph = load_graph(write_tsv(tmp_path / "one.tsv", rows))
    assert (
        graph.compute_fingerprint() == load_graph(write_tsv(tmp_path / "other.tsv", rows[::-1])).compute_fingerprint()
    )
    assert len(graph.valid) == len(graph.test) == round(0.05 * len(rows))
    assert len(graph.train.facts) == len(rows) - 2 * len(graph.test)


def test_entity_text_joins_by_id(tmp_path):
    facts = write_tsv(tmp_path / "facts.tsv", [("q1", "worksFor", "big_firm")])
    rows = [("Staff list",), ("description", "id", "name"), ('"Al" to friends', "q1", "Albert"), ("", "q2", "Nobody")]
    graph = load_graph(facts, entities=write_tsv(tmp_path / "text.tsv", rows))
    assert graph.entities.names == ["big firm", "Albert", "Nobody"]
    assert graph.entities.descriptions == ["", '"Al" to friends', ""]
    assert graph.relations.names == ["works for"]

    for invalid_rows, message in [
        ([("q1", "Albert", "a tab", "in the text")], "line 1"),
        ([("q1", "Albert"), ("q1", "Bert")], "line 2 .*earlier row"),
        ([("Staff list",), ("q1", "Albert")], "line 1 .*could be a title"),
        ([("Albert", "q1")], "none of the graph's ids"),
    ]:
        with pytest.raises(InputError, match=message):
            load_graph(facts, entities=write_tsv(tmp_path / "text.tsv", invalid_rows))


@pytest.mark.parametrize("table_class", [pa.table, pd.DataFrame])
def test_a_table_in_memory_is_a_graph(table_class):
    graph = load_graph(table_class({"tail": [2], "head": [1], "relation": ["r"], "date": [date(2014, 5, 13)]}))
    assert list_fact_ids(graph, graph.full_graph.facts) == [("1", "r", "2")]
    assert graph.full_graph.facts.times.tolist() == [date(2014, 5, 13).toordinal()]


@pytest.mark.parametrize("suffix", [".tsv", ".csv"])
def test_formulas_are_escaped_on_writing_and_restored_on_reading(tmp_path, suffix):
    cells = ["=1+1", "@cmd", "-x", "'=1", "-5", 'say "hi", twice']
    write_rows(tmp_path / f"out{suffix}", pa.table({"text": cells, "number": range(len(cells))}))
    assert (tmp_path / f"out{suffix}").read_text().replace("\t", ",").split()[1:6] == [
        "'=1+1,0",
        "'@cmd,1",
        "'-x,2",
        "''=1,3",
        "-5,4",
    ]
    assert read_rows(tmp_path / f"out{suffix}")[1:].get_column(0).to_pylist() == cells


def test_the_bundled_places_graph_is_complete():
    places = load_graph("places")
    assert (len(places.entities), len(places.full_graph.facts)) == (3209, 5377)
    assert sorted(places.relations.names) == ["instance of", "kind of", "member of", "part of"]
    assert all(places.entities.descriptions)


@pytest.mark.skipif(not Path("/usr/share/wordnet/data.noun").exists(), reason="needs Debian's wordnet-base")
def test_the_script_builds_the_bundled_places(tmp_path):
    subprocess.run([sys.executable, "scripts/build_places.py", "/usr/share/wordnet", tmp_path], check=True)
    built, bundled = load_graph(tmp_path), load_graph("places")
    assert set(list_fact_ids(built, built.full_graph.facts)) == set(list_fact_ids(bundled, bundled.full_graph.facts))
    assert sorted(built.entities.descriptions) == sorted(bundled.entities.descriptions)
    assert "Princeton University" in (tmp_path / "LICENSE").read_text()


def test_types_are_read_with_or_without_a_header(tmp_path):
    write_tsv(tmp_path / "train.tsv", [("a", "r", "b"), ("b", "r", "c")])
    for rows in (
        [("a", "Q5", "person"), ("a", "poet"), ("c", "poet"), ("z", "poet")],
        [("Type", "ID"), ("poet", "c"), ("person", "a"), ("poet", "a"), ("poet", "a")],
    ):
        write_tsv(tmp_path / "types.tsv", rows)
        entities = load_graph(tmp_path).entities
        assert entities.table["types"].to_pylist() == [["person", "poet"], None, ["poet"]]
        assert entities.build_mask(["a", "b"], ["poet"]).tolist() == [True, False, False]
    write_tsv(tmp_path / "types.tsv", [("poet", "a")])
    with pytest.raises(InputError, match="none of the graph's ids"):
        load_graph(tmp_path)
