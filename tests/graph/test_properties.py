"""Property values are typed and attached to entities."""

from datetime import date

import pytest

import kgc_ray
from kgc_ray.errors import InputError
from tests.helpers import write_tsv

FACTS = [(f"e{index}", "next", f"e{index + 1}") for index in range(20)]


def load_properties(rows, directory):
    path = write_tsv(directory / "values.tsv", [("id", "property", "value"), *rows])
    return kgc_ray.load_graph(FACTS, properties=path)


def list_values(graph):
    rows = graph.entities.properties.table.to_pylist()
    return {(graph.entities.ids[row["entity"]], row["property"], row["kind"], row["number"]) for row in rows}


def get_ordinal(year, month=1, day=1):
    return date(year, month, day).toordinal()


@pytest.mark.parametrize(
    ("name", "values", "kind", "numbers"),
    [
        ("mass", ["1.5", "-2", "+3e2", "N/A"], "number", [1.5, -2, 300, None]),
        ("zip", ["02134", "02134", "10001", "10001"], "category", [None] * 4),
        ("continent", ["NA", "NA", "EU", "EU"], "category", [None] * 4),
        ("motto", ["ever onward", "no retreat", "7"], "text", [None] * 3),
        ("born", ["+1952-03-11T00:00:00Z", "1960"], "date", [get_ordinal(1952, 3, 11), get_ordinal(1960)]),
        ("opened", ["01/02/2014", "13/02/2014"], "date", [get_ordinal(2014, 2, 1), get_ordinal(2014, 2, 13)]),
        ("geoLat", ["33.6", "-61"], "latitude", [33.6, -61]),
        ("wgs84#long", ["-84.4", "150"], "longitude", [-84.4, 150]),
        ("long", ["12390", "150"], "number", [12390, 150]),
        ("flat", ["1", "2"], "number", [1, 2]),
    ],
)
def test_values_determine_the_kind(name, values, kind, numbers, tmp_path):
    graph = load_properties([(f"e{index}", name, value) for index, value in enumerate(values)], tmp_path)
    assert list_values(graph) == {(f"e{index}", name, kind, number) for index, number in enumerate(numbers)}
    assert graph.entities.properties.table["value"].to_pylist() == values


@pytest.mark.parametrize(
    "point", ["Point(2.3514 48.8575)", "48.8575, 2.3514", '{"crs":"wgs-84","latitude":48.8575,"longitude":2.3514}']
)
def test_a_point_gives_a_latitude_and_a_longitude(point, tmp_path):
    assert list_values(load_properties([("e1", "site", point)], tmp_path)) == {
        ("e1", "site.latitude", "latitude", 48.8575),
        ("e1", "site.longitude", "longitude", 2.3514),
    }


def test_properties_add_no_entity_and_keep_the_fingerprint(tmp_path):
    rows = [("e1", "mass", "1"), ("e1", "mass", "1"), ("e1", "mass", "2"), ("absent", "mass", "3")]
    graph = load_properties(rows, tmp_path)
    assert graph.entities.properties.summarize_values() == {"mass": {"kind": "number", "values": 2}}
    assert graph.compute_fingerprint() == kgc_ray.load_graph(FACTS).compute_fingerprint()


def test_properties_that_match_no_entity_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"values\.tsv"):
        load_properties([("absent", "mass", "3")], tmp_path)
