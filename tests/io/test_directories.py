"""Directories with id maps, header files, affixed split names and files of false facts."""

import pytest

from kgc_ray import load_graph
from kgc_ray.errors import InputError
from kgc_ray.graph.facts import format_time
from kgc_ray.io.load import read_tables
from kgc_ray.io.roles import infer_negatives_split
from tests.helpers import list_fact_ids

FACTS = [("ann", "knows", "bob"), ("bob", "pays", "cy"), ("cy", "knows", "dee")]
NAMED_FACTS = "ann\tknows\tbob\nbob\tpays\tcy\ncy\tknows\tdee\n"
INDEXED_FACTS = "0\t0\t1\n1\t1\t2\n2\t0\t3\n"
NAME_FIRST_MAPS = {"entity2id.txt": "ann\t0\nbob\t1\ncy\t2\ndee\t3\n", "relation2id.txt": "knows\t0\npays\t1\n"}
ENTITY_MAP, RELATION_MAP = "0\tann\n1\tbob\n2\tcy\n3\tdee\n", "0\tknows\n1\tpays\n"
MAPPED_DIRECTORIES = {
    "LibKGE": {
        "train.del": INDEXED_FACTS,
        "train_sample.del": "0\t1\t3\n",
        "entity_ids.del": ENTITY_MAP,
        "relation_ids.del": RELATION_MAP,
    },
    "LibKGE beside its source": {"train.txt": NAMED_FACTS, "train.del": "0\t1\t3\n", "entity_ids.del": ENTITY_MAP},
    "PyKEEN": {
        "metadata.json": "{}",
        "training_triples/numeric_triples.tsv": "head\trelation\ttail\n" + INDEXED_FACTS,
        "training_triples/entity_to_id.tsv": "id\tlabel\n" + ENTITY_MAP,
        "training_triples/relation_to_id.tsv": "id\tlabel\n" + RELATION_MAP,
    },
    "name first": NAME_FIRST_MAPS | {"train.txt": INDEXED_FACTS},
    "no splits": NAME_FIRST_MAPS | {"triples.txt": INDEXED_FACTS, "stat.txt": "4\t2\t0\n"},
    "unused maps": NAME_FIRST_MAPS | {"train.txt": NAMED_FACTS},
    "indices with the relation last": NAME_FIRST_MAPS | {"train.txt": "0\t1\t0\n1\t2\t1\n2\t3\t0\n"},
    "names with the relation last": NAME_FIRST_MAPS | {"train.txt": "ann\tbob\tknows\nbob\tcy\tpays\ncy\tdee\tknows\n"},
    "dict files": {"train.txt": INDEXED_FACTS, "entities.dict": ENTITY_MAP, "relations.dict": RELATION_MAP},
    "JSON, spaces and row counts": {
        "train.txt": "3\n" + INDEXED_FACTS,
        "ent2id.json": '{"ann": 0, "bob": 1, "cy": 2, "dee": 3}',
        "rel2id.txt": "2\nknows 0\npays 1\n",
    },
}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    return directory


def list_all_facts(graph):
    return sorted(list_fact_ids(graph, graph.full_graph.facts))


def list_times(graph):
    return [sorted(map(format_time, facts.times.tolist())) for facts in graph.splits.values()]


@pytest.mark.parametrize("layout", MAPPED_DIRECTORIES)
def test_id_maps_name_the_indices(tmp_path, layout):
    assert list_all_facts(load_graph(write_files(tmp_path, MAPPED_DIRECTORIES[layout]))) == FACTS


def test_libkge_strings_are_names(tmp_path):
    write_files(tmp_path, MAPPED_DIRECTORIES["LibKGE"] | {"entity_strings.del": "ann\tAnn Lee\n"})
    assert load_graph(tmp_path).entities.names == ["Ann Lee", "bob", "cy", "dee"]


def test_integer_ids_that_a_map_lists_as_names_are_kept(tmp_path):
    write_files(tmp_path, {"train.txt": "0042\tr\t0007\n", "entities.dict": "0\t0042\n1\t0007\n"})
    assert list_all_facts(load_graph(tmp_path)) == [("0042", "r", "0007")]


def test_two_indices_with_one_name_stay_two_entities(tmp_path):
    write_files(tmp_path, {"train.txt": "0\tr\t1\n", "entity2id.txt": "Paris\t0\nParis\t1\n"})
    assert list_all_facts(load_graph(tmp_path)) == [("Paris", "r", "Paris (1)")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test.txt": "0\t0\t1\n0\t0\t9\n"}, r"test\.txt, line 2 .*cell 3 is not an index in entity2id\.txt"),
        ({"entity2id.txt": "ann\t0\nbob\t0\n"}, r"entity2id\.txt, line 2 .*another name"),
    ],
)
def test_an_incomplete_or_conflicting_map_is_rejected(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load_graph(write_files(tmp_path, NAME_FIRST_MAPS | {"train.txt": INDEXED_FACTS} | files))


@pytest.mark.parametrize("padding", ["", "\t0", "\t-1"])
def test_the_training_file_determines_time_steps_for_every_split(tmp_path, padding):
    files = {"train.txt": f"0\t0\t1\t0{padding}\n0\t0\t1\t48{padding}\n", "valid.txt": f"1\t1\t2\t1992{padding}\n"}
    assert list_times(load_graph(write_files(tmp_path, NAME_FIRST_MAPS | files))) == [["0", "48"], ["1992"], []]


def test_a_row_with_a_start_and_an_end_takes_its_first_known_date(tmp_path):
    files = {
        "train.txt": "a\tr\tb\t1931-##-##\t1940-##-##\nb\tr\tc\t####-##-##\t1955-03-##\n",
        "valid.txt": "a\tr\tc\t1970\t1980\n",
    }
    assert list_times(load_graph(write_files(tmp_path, files))) == [["1931-01-01", "1955-03-01"], ["1970-01-01"], []]


def test_a_date_may_follow_a_time_modifier(tmp_path):
    write_files(tmp_path, {"train.txt": 'a\tr\tb\t<occursSince>\t"1931-##-##"\nb\tr\tc\n', "valid.txt": "a\tr\tc\n"})
    assert list_times(load_graph(tmp_path)) == [["", "1931-01-01"], [""], []]


def test_a_gds_export_takes_labels_and_relations_from_its_file_names(tmp_path):
    files = {
        "nodes_Person_header.csv": ":ID,name:string\n",
        "nodes_Person_0.csv": "0,Ann\n",
        "nodes_Person_1.csv": "1,Bob\n",
        "relationships_KNOWS_header.csv": ":START_ID,:END_ID,strength:double\n",
        "relationships_KNOWS_0.csv": "0,1,0.5\n",
        "relationships_KNOWS_OF_header.csv": ":START_ID,:END_ID\n",
        "relationships_KNOWS_OF_0.csv": "1,0\n",
        "node-schema.csv": "label,propertyKey,valueType\nPerson,name,string\n",
    }
    graph = load_graph(write_files(tmp_path, files))
    assert list_all_facts(graph) == [("0", "KNOWS", "1"), ("1", "KNOWS_OF", "0")]
    assert graph.entities.names == ["Ann", "Bob"]
    assert graph.entities.table["types"].to_pylist() == [["Person"], ["Person"]]


def test_a_header_file_gives_its_separator_and_column_order_to_its_shards(tmp_path):
    files = {"roles-header.csv": ":END_ID;note;:START_ID;:TYPE\n", "roles-part000.csv": "b;x,y,z,w,v;a;knows\n"}
    assert list_all_facts(load_graph(write_files(tmp_path, files))) == [("a", "knows", "b")]


@pytest.mark.parametrize("pattern", ["staff_{}.txt", "{}_triples.tsv", "staff.{}.tsv", "splits/{}.tsv", "pos_{}.tsv"])
def test_affixed_split_names_are_splits(tmp_path, pattern):
    contents = {"train": NAMED_FACTS, "dev": "ann\tpays\tcy\n", "test": "ann\tpays\tdee\n"}
    graph = load_graph(write_files(tmp_path, {pattern.format(split): text for split, text in contents.items()}))
    assert [sorted(list_fact_ids(graph, facts)) for facts in graph.splits.values()] == [
        FACTS,
        [("ann", "pays", "cy")],
        [("ann", "pays", "dee")],
    ]


def test_a_split_or_negative_token_may_be_part_of_a_relation_name(tmp_path):
    names = ["lab_test", "negative_regulation", "pos_tag", "train_station"]
    write_files(tmp_path, {f"{name}.csv": "source,target\na,b\n" for name in names})
    assert sorted(load_graph(tmp_path).relations.ids) == names


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["x_train.tsv", "x_test.tsv", "y_train.tsv", "y_test.tsv"], r"several training splits: x_train\.tsv, y_train"),
        (["edges.tsv", "negative_interactions.tsv"], "could hold false facts or true ones"),
    ],
)
def test_ambiguous_file_names_are_rejected(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        load_graph(write_files(tmp_path, dict.fromkeys(names, NAMED_FACTS)))


@pytest.mark.parametrize(
    "name", ["neg_train.tsv", "train_negatives.txt", "negative_edges.tsv", "false_triples.tsv", "train/neg.tsv"]
)
def test_a_file_of_false_facts_gives_negatives(tmp_path, name):
    tables = read_tables(write_files(tmp_path, {"train.tsv": NAMED_FACTS, name: "dee\tpays\tann\n"}))
    assert len(tables.facts["train"]) == len(FACTS)
    assert tables.negatives["head"].to_pylist() == ["dee"]


def test_positive_and_negative_edge_lists_share_their_relation(tmp_path):
    files = {"pos_knows.csv": "source,target\na,b\n", "neg_knows.csv": "source,target\nb,a\n"}
    tables = read_tables(write_files(tmp_path, files))
    assert tables.facts["train"]["relation"].to_pylist() == tables.negatives["relation"].to_pylist() == ["knows"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("neg_test_edges.tsv", "test"),
        ("dev_negatives/part-0.csv", "valid"),
        ("neg_train.tsv", None),
        ("my_test_graph/negatives.tsv", None),
    ],
)
def test_the_split_of_a_negatives_file_comes_from_its_path(name, expected):
    assert infer_negatives_split(name) == expected


def test_a_node_table_named_properties_holds_entities(tmp_path):
    files = {"owns.csv": "source,target\nann,p1\n", "properties.csv": "id,name,price\np1,Rose Cottage,100\n"}
    assert "Rose Cottage" in load_graph(write_files(tmp_path, files)).entities.names


@pytest.mark.parametrize("content", ["id,height\nann,170\n", "id,property,value\nann,height,170\n"])
def test_a_table_of_properties_beside_splits_may_be_wide_or_long(tmp_path, content):
    tables = read_tables(write_files(tmp_path, {"train.tsv": NAMED_FACTS, "properties.csv": content}))
    assert tables.properties.to_pylist() == [{"id": "ann", "property": "height", "value": "170"}]
