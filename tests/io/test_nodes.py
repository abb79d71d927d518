"""Node tables and the ends of edges: identity, names, types and properties."""

import json

import pytest

from kgc_ray import load_graph
from kgc_ray.errors import InputError
from kgc_ray.io.delimited import read_rows
from kgc_ray.io.load import read_tables
from kgc_ray.io.merge_tables import merge_tables
from kgc_ray.io.options import DEFAULT_READ_OPTIONS
from tests.helpers import list_fact_ids

TYPED_HEADER = "head,head_type,head_name,relation,tail,tail_type,tail_name\n"


def write_files(directory, **contents):
    for name, text in contents.items():
        (directory / f"{name}.csv").write_text(text)
    return directory


def list_facts(graph):
    return sorted(list_fact_ids(graph, graph.full_graph.facts))


def get_entities(graph):
    return {row["id"]: (row["name"], row.get("types")) for row in graph.entities.table.to_pylist()}


def list_properties(tables):
    return sorted(tuple(row.values()) for row in tables.properties.to_pylist())


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_the_id_property_of_an_apoc_export_replaces_the_internal_id(suffix, tmp_path):
    nodes = [("0", "Tree", "1", "Oak"), ("1", "Tree", "0", "Elm"), ("2", "Bird", "1", "Jay"), ("3", "Bird", "", "Owl")]
    edges = [("0", "1", "SHADES"), ("2", "0", "NESTS_IN"), ("3", "1", "NESTS_IN")]
    lines = ["_id,_labels,id,name,_start,_end,_type"]
    lines += [f"{key},:{label},{id_},{name},,," for key, label, id_, name in nodes]
    lines += [f",,,,{','.join(edge)}" for edge in edges]
    if suffix == ".jsonl":
        records = [
            {"type": "node", "id": key, "labels": [label], "properties": {"id": id_, "name": name}}
            for key, label, id_, name in nodes
        ]
        records += [
            {
                "type": "relationship",
                "id": "0",
                "label": r,
                "properties": {"type": "x"},
                "start": {"id": h},
                "end": {"id": t},
            }
            for h, t, r in edges
        ]
        lines = list(map(json.dumps, records))
    path = tmp_path / f"all{suffix}"
    path.write_text("\n".join(lines))
    graph = load_graph(path)
    assert list_facts(graph) == [
        ("Bird:1", "NESTS_IN", "Tree:1"),
        ("Tree:1", "SHADES", "0"),
        ("_id:3", "NESTS_IN", "0"),
    ]
    assert get_entities(graph)["0"] == ("Elm", ["Tree"])
    assert load_graph(path, columns={"id": "_id" if suffix == ".csv" else "id"}).entities.ids == ["0", "1", "2", "3"]


def test_an_id_with_a_name_for_each_type_is_two_entities(tmp_path):
    write_files(tmp_path, facts=TYPED_HEADER + "7,bird,Jay,nests in,7,tree,Oak\n7,bird,Jay,nests in,8,tree,Elm\n")
    graph = load_graph(tmp_path)
    assert list_facts(graph) == [("bird:7", "nests in", "8"), ("bird:7", "nests in", "tree:7")]
    assert get_entities(graph) == {"8": ("Elm", ["tree"]), "bird:7": ("Jay", ["bird"]), "tree:7": ("Oak", ["tree"])}
    update = read_tables(tmp_path / "facts.csv", None, DEFAULT_READ_OPTIONS, graph.entities.table["id"])
    assert update.facts["train"]["tail"].to_pylist() == ["tree:7", "8"]


def test_an_id_with_one_name_may_have_two_types(tmp_path):
    write_files(tmp_path, facts=TYPED_HEADER + "7,tree,Oak,near,8,tree,Elm\n8,tree,Elm,near,7,timber,Oak\n")
    assert get_entities(load_graph(tmp_path))["7"] == ("Oak", ["timber", "tree"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"facts": TYPED_HEADER + "7,tree,Oak,near,7,tree,Elm\n"}, "'7' has two names, 'Elm' and 'Oak'"),
        ({"facts": TYPED_HEADER + "ash,tree,,yields,ash,residue,\n"}, "'ash' has two types, 'residue' and 'tree'"),
        ({"edges": "7,near,8\n", "birds": "id,type\n7,bird\n", "trees": "id,type\n7,tree\n"}, "another type"),
        ({"edges": "7,near,8\n", "nodes": "id,name\nT7,Oak\nT8,Elm\n"}, "nodes.csv has none of the graph's ids"),
        ({"edges": "7,near,8\n", "nodes": "id,name,tag\nT7,Oak,7\nT8,Elm,8\n"}, "Add --column id=tag"),
        ({"edges": "7,near,b\n", "trees": "id,name\n7,Oak\n", "birds": "id,name\nB,Jay\n"}, "birds.csv has none"),
    ],
)
def test_conflicting_or_unmatched_ids_are_rejected(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_graph(write_files(tmp_path, **files))


def test_edges_may_refer_to_nodes_by_name(tmp_path, logs):
    write_files(
        tmp_path,
        entities="id,title,type\nu1,Oak,tree\nu2,Jay,bird\n",
        relationships="id,source,target,description,weight\nr1,Jay,Oak,It nests there.,2.5\n",
        documents="id,title,text\nd1,Oak,Notes on it.\n",
    )
    assert get_entities(load_graph(tmp_path)) == {"Jay": ("Jay", ["bird"]), "Oak": ("Oak", ["tree"])}
    assert "documents.csv is not read" in logs()


def test_other_node_columns_are_properties_and_a_code_names_a_numeric_id(tmp_path):
    write_files(
        tmp_path,
        nodes="~id,~label,type:string,code:string,lat:double,tags:string[],note\n1,pier,old,NP,1.5,a;b,\n2,pier,,SP,,,\n",
        edges="~id,~from,~to,~label,dist:int\n3,1,2,ferry,9\n",
    )
    assert get_entities(load_graph(tmp_path)) == {"1": ("NP", ["pier"]), "2": ("SP", ["pier"])}
    tables = read_tables(tmp_path)
    assert list_properties(tables) == [
        ("1", "lat", "1.5"),
        ("1", "tags", "a"),
        ("1", "tags", "b"),
        ("1", "type", "old"),
    ]
    assert tables.columns["nodes.csv"]["name"] == "code:string"
    assert tables.ignored_columns == {"edges.csv": ["~id", "dist:int"], "nodes.csv": ["note"]}


@pytest.mark.parametrize(
    "text", ["a,height,3\nb,age,4\n", "value,id,property\n3,a,height\n4,b,age\n", "id,height,age\na,3,\nb,,4\n"]
)
def test_a_table_of_properties_may_be_long_or_wide(text, tmp_path):
    path = write_files(tmp_path, properties=text) / "properties.csv"
    tables = merge_tables([(read_rows(path), "properties")], DEFAULT_READ_OPTIONS)
    assert list_properties(tables) == [("a", "height", "3"), ("b", "age", "4")]
