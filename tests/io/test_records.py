"""GraphML, JSON, workbooks and Parquet: their variants and their size limits."""

import json
import sys

import networkx as nx
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kgc_ray import load_graph
from kgc_ray.errors import InputError
from kgc_ray.io import records, workbooks
from kgc_ray.io.files import read_table
from tests.helpers import list_fact_ids
from tests.io.sample_graph import SOURCE_BUILDERS

FACTS = [("io", "orbits", "jupiter"), ("jupiter", "orbits", "sun")]
RECORDS = [dict(zip(("head", "relation", "tail"), fact, strict=True)) for fact in FACTS]


def load_facts(path):
    graph = load_graph(path)
    return sorted(list_fact_ids(graph, graph.full_graph.facts))


def test_tinkerpop_labels_take_precedence_over_other_attributes(tmp_path):
    network = nx.DiGraph()
    network.add_node("1", labelV="moon", name="Io", type="volcanic")
    network.add_node("2", labelV="planet", name="Jupiter", type="gas giant")
    network.add_edge("1", "2", labelE="orbits", type="prograde", source="Galileo")
    nx.write_graphml(network, tmp_path / "sky.xml")
    assert load_facts(tmp_path / "sky.xml") == [("1", "orbits", "2")]
    entities = load_graph(tmp_path / "sky.xml").entities
    assert (entities.names, entities.table["types"].to_pylist()) == (["Io", "Jupiter"], [["moon"], ["planet"]])


@pytest.mark.parametrize(
    "content",
    [
        "\r\n\r\n".join(map(json.dumps, RECORDS)),
        "\n".join(map(json.dumps, FACTS)),
        json.dumps(RECORDS, indent=0),
        "[" + ",\n".join(map(json.dumps, RECORDS)) + "]\n",
    ],
)
def test_a_json_file_holds_one_value_or_one_record_per_line(content, tmp_path):
    (tmp_path / "facts.json").write_text(content)
    assert load_facts(tmp_path / "facts.json") == FACTS


@pytest.mark.parametrize(
    ("source_format", "remedy"), [("node-link JSON", "one record per line"), ("GraphML", "as CSV")]
)
def test_a_document_is_limited_by_the_available_memory(source_format, remedy, tmp_path, monkeypatch):
    monkeypatch.setattr("kgc_ray.io.rows.get_allocatable_bytes", lambda: 1_000)
    with pytest.raises(InputError, match=f"does not fit in memory.*{remedy}"):
        load_graph(SOURCE_BUILDERS[source_format](tmp_path))


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_a_sheet_with_a_distant_cell_does_not_abort_the_process(tmp_path, monkeypatch):
    monkeypatch.setattr(workbooks, "get_allocatable_bytes", lambda: 2**29)
    book = openpyxl.Workbook()
    book.active["A1"], book.active["ALL90000"] = "head", "note"
    book.save(tmp_path / "facts.xlsx")
    with pytest.raises(InputError, match=r"does not fit in memory\. Delete any value far"):
        load_graph(tmp_path / "facts.xlsx")


def test_sheets_of_notes_are_skipped(tmp_path, caplog):
    book = openpyxl.Workbook()
    book.active.append(["Exported on Monday"])
    book.create_sheet("Read me").append(["Author", "Ann", "Lee"])
    sheet = book.create_sheet("Data")
    for fact in FACTS:
        sheet.append(fact)
    book.save(tmp_path / "facts.xlsx")
    assert load_facts(tmp_path / "facts.xlsx") == FACTS
    assert "not read: Sheet, Read me" in caplog.text


def test_running_out_of_memory_is_an_input_error(tmp_path, monkeypatch):
    def raise_memory_error(path):
        raise pa.ArrowMemoryError

    monkeypatch.setattr(pq, "ParquetFile", raise_memory_error)
    (tmp_path / "facts.parquet").touch()
    with pytest.raises(InputError, match=r"facts\.parquet does not fit in the available memory"):
        load_graph(tmp_path / "facts.parquet")


def test_batches_keep_cells_and_row_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_BATCH_SIZE", 1)
    monkeypatch.setattr(workbooks, "_BATCH_CELLS", 1)
    book = openpyxl.Workbook()
    for row_number, fact in zip((3, 5), FACTS, strict=True):
        for column_number, cell in enumerate(fact, 2):
            book.active.cell(row_number, column_number, cell)
    book.save(tmp_path / "facts.xlsx")
    pq.write_table(pa.Table.from_pylist([RECORDS[0], {}, RECORDS[1]]), tmp_path / "facts.parquet")
    for name, line_numbers in {"facts.xlsx": [3, 5], "facts.parquet": [0, 1, 3]}.items():
        rows = read_table(tmp_path / name)
        assert (rows.cells.to_pylist()[-2:], rows.lines.tolist()) == (list(map(list, FACTS)), line_numbers)
