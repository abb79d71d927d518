"""`kgc inspect` shows what was read."""

import pyarrow as pa
import pytest

import kgc_ray
from kgc_ray.errors import InputError
from tests.helpers import write_tsv


def test_inspect_shows_columns_facts_properties_and_negatives(kgc, tmp_path):
    rows = [("source", "relation", "target", "page_\x1b[2J"), ("Oslo", "part_of", "Nor\x1b[31mway", "3")]
    arguments = (
        "inspect",
        write_tsv(tmp_path / "facts.tsv", rows),
        "--properties",
        write_tsv(tmp_path / "values.tsv", [("id", "property", "value"), ("Oslo", "area_km2", "454")]),
        "--negatives",
        write_tsv(tmp_path / "false.tsv", [rows[0][:3], rows[1][2::-1]]),
    )
    summary = kgc(*arguments, "--json").json
    [(file, ignored_columns)] = summary["ignored_columns"].items()
    assert ignored_columns == ["page_\x1b[2J"]
    assert summary["columns"][file] == {"head": "source", "relation": "relation", "tail": "target"}
    assert summary["sample_facts"] == ["Oslo [part of] Nor\x1b[31mway"]
    assert (summary["negative_facts"], summary["properties"]) == (1, {"area_km2": {"kind": "number", "values": 1}})
    text = kgc(*arguments).out
    assert "\x1b" not in text
    for expected in ("head=source", "ignored: page_", "Oslo [part of] Nor", "negative facts: 1", "area_km2 (number)"):
        assert expected in text


@pytest.mark.parametrize("error", [MemoryError(), pa.ArrowMemoryError("malloc of size 64 failed")])
@pytest.mark.parametrize("function", ["merge_tables", "build_split_graph"])
def test_running_out_of_memory_is_an_input_error(function, error, monkeypatch):
    def raise_error(*arguments, **options):
        raise error

    monkeypatch.setattr(f"kgc_ray.io.load.{function}", raise_error)
    with pytest.raises(InputError, match="places does not fit in memory"):
        kgc_ray.load_graph("places")
