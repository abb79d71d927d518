"""Every input format, and the read options."""

from datetime import date, datetime

import networkx as nx
import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kgc_ray import load_graph
from kgc_ray.errors import InputError, SettingsError
from kgc_ray.graph.summary import summarize_graph
from kgc_ray.io import delimited
from kgc_ray.io.names import derive_name
from kgc_ray.io.rdf.syntax import write_triples
from kgc_ray.io.writers import write_rows
from tests.helpers import list_fact_ids, make_temporal_graph, write_tsv
from tests.io.sample_graph import EDGES, NODES, SOURCE_BUILDERS


def load_source(source):
    return load_graph(source[0], entities=source[1]) if isinstance(source, tuple) else load_graph(source)


def get_fact_set(graph):
    return set(list_fact_ids(graph, graph.full_graph.facts))


def load_content(directory, name, content, **options):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_graph(directory / name, **options)


@pytest.mark.parametrize("source_format", SOURCE_BUILDERS)
def test_every_format_gives_the_same_graph(source_format, tmp_path):
    graph = load_source(SOURCE_BUILDERS[source_format](tmp_path))
    assert get_fact_set(graph) == set(EDGES)
    assert sorted((*list(row.values())[:3], row["types"] or []) for row in graph.entities.table.to_pylist()) == sorted(
        NODES
    )
    assert graph.relations.names == ["near", "works for"]
    assert graph.compute_fingerprint() == load_source(SOURCE_BUILDERS["tuples"](None)).compute_fingerprint()


@pytest.mark.parametrize(
    "source_format", ["xlsx", "Neo4j APOC JSON", "node-link JSON", "GraphML", "N-Triples", "Turtle", "Parquet shards"]
)
@pytest.mark.parametrize("kept_fraction", [0, 0.503])
def test_an_empty_or_truncated_file_is_named_in_the_error(source_format, kept_fraction, tmp_path):
    path = SOURCE_BUILDERS[source_format](tmp_path)
    path = path / "nodes.parquet" if path.is_dir() else path
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=path.name):
        load_graph(path)


_SPECIAL_FRAGMENTS = st.lists(
    st.sampled_from([*"\t\n\"',;|=+-@\\<>%#é東 0a", "nan", "NA", "🙂", "\u2028", "http://", "urn:kgc:", "/"]),
    min_size=1,
    max_size=6,
)
_CELLS = _SPECIAL_FRAGMENTS.map("".join).map(str.strip).filter(bool)


@pytest.mark.parametrize("suffix", [".tsv", ".csv", ".jsonl", ".parquet", ".nt"])
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(facts=st.sets(st.tuples(_CELLS, _CELLS, _CELLS), min_size=1, max_size=4), name=_CELLS)
def test_special_characters_round_trip_through_every_writer(suffix, facts, name, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / f"awkward{suffix}"
    columns = [*zip(*sorted(facts), strict=True), [name] * len(facts)]
    (write_triples if suffix == ".nt" else write_rows)(
        path, pa.table(columns, ["head", "relation", "tail", "head_name"])
    )
    graph = load_graph(path)
    assert get_fact_set(graph) == facts
    head = min(facts)[0]
    assert graph.entities.names[graph.entities.ids.index(head)] == name or (suffix == ".nt" and ":" in head)


@pytest.mark.parametrize("suffix", [".tsv", ".csv"])
def test_block_boundaries_change_neither_rows_nor_line_numbers(suffix, tmp_path, monkeypatch):
    facts = {(f"two\nlines {n}", "é", f'"{n}",\t') for n in range(3_000)}
    facts = {(head, relation, tail.strip()) for head, relation, tail in facts}
    write_rows(tmp_path / f"facts{suffix}", pa.table(list(zip(*facts, strict=True)), ["head", "relation", "tail"]))
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 4_099)
    assert get_fact_set(load_graph(tmp_path / f"facts{suffix}")) == facts
    with (tmp_path / f"facts{suffix}").open("a") as file:
        file.write("short\n")
    with pytest.raises(InputError, match="line 6002"):
        load_graph(tmp_path / f"facts{suffix}")


def test_a_stray_quote_merges_no_rows(tmp_path):
    graph = load_content(tmp_path, "facts.tsv", 'a\tr\t"open\nb\tr\tc\nd\tr\t12"\n')
    assert get_fact_set(graph) == {("a", "r", '"open'), ("b", "r", "c"), ("d", "r", '12"')}


def test_an_oversized_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "facts.tsv").open("wb") as file:
        file.truncate(2**33 + 1)
    with pytest.raises(InputError, match="limit of 8 GiB"):
        load_graph(tmp_path / "facts.tsv")


@pytest.mark.parametrize(
    ("first", "second", "date_format"),
    [
        ("2014/5/13", "20140602", None),
        ("2014-05-13T23:10:00+02:00", "2014-06-02 08:00", None),
        ("13.05.2014", "02.06.2014", None),
        ("5/13/2014 3:04 PM", "6/2/2014", None),
        ("13 May 2014", "June 2nd, 2014", None),
        ("Tue, 13 May 2014 10:00:00 GMT", "02-Jun-2014", None),
        ("13/05/14", "02/06/14", "%d/%m/%y"),
        ("41772", "41792.5", "excel"),
        ("1399939200", "1401700000", "unix"),
    ],
)
def test_common_date_formats_are_parsed(first, second, date_format, tmp_path):
    graph = load_content(tmp_path, "facts.tsv", f"a\tr\tb\t{first}\nb\tr\tc\t{second}\n", date_format=date_format)
    assert graph.full_graph.facts.times.tolist() == [date(2014, 5, 13).toordinal(), date(2014, 6, 2).toordinal()]


def test_an_ambiguous_date_error_names_the_option_that_resolves_it(tmp_path):
    for cells, message in [
        (("13/05/2014", "05/13/2014"), "day-first"),
        (("Spring 2014",) * 2, "not a date"),
        (("0.5",) * 2, "time=none"),
    ]:
        with pytest.raises(InputError, match=message):
            load_content(tmp_path, "facts.tsv", "".join(f"a\tr\tb\t{cell}\n" for cell in cells))
    assert not load_content(tmp_path, "facts.tsv", "a\tr\tb\t1500\n", columns={"time": "none"}).train.is_temporal
    for content, options in [
        ("a,r,b,01/01/2014\nb,r,c,02/01/2014\n", {"date_format": "month-first"}),
        ("s,p,o,year\na,r,b,2014\nb,r,c,2014-02\n", {}),
    ]:
        assert load_content(tmp_path, "facts.csv", content, **options).full_graph.facts.times.tolist() == [
            735234,
            735265,
        ]


def test_workbook_dates_and_numbers_are_converted(tmp_path):
    book = openpyxl.Workbook()
    book.active.append([12, "r", 1.5, datetime(2014, 5, 13, 9)])
    book.create_sheet("Notes").append(["Do not edit"])
    book.save(tmp_path / "facts.xlsx")
    graph = load_graph(tmp_path / "facts.xlsx", sheet="Sheet")
    assert (get_fact_set(graph), graph.full_graph.facts.times[0]) == (
        {("12", "r", "1.5")},
        date(2014, 5, 13).toordinal(),
    )


def test_columns_can_be_named_or_numbered(tmp_path, kgc):
    content = "Größe;Wer;Was;Wen\n3;a;mag;b\n".encode("cp1252")
    columns = {"head": "wer", "relation": "Was", "tail": "Wen"}
    assert get_fact_set(load_content(tmp_path, "facts.csv", content, columns=columns, encoding="windows-1252")) == {
        ("a", "mag", "b")
    }
    options = [word for pair in columns.items() for word in ("--column", "=".join(pair))]
    assert kgc("inspect", tmp_path / "facts.csv", *options, "--encoding", "latin1", "--json").json["entities"] == 2
    assert get_fact_set(
        load_content(tmp_path, "f.txt", "b a r 9\n", columns={"head": 2, "tail": 1, "relation": 3}, separator="space")
    ) == {("a", "r", "b")}
    with pytest.raises(InputError, match="No table has the column whom"):
        load_content(tmp_path, "facts.csv", "s,p,o\na,r,b\n", columns={"tail": "whom"})
    with pytest.raises(SettingsError, match="columns"):
        load_graph("places", columns={"subject": "x"})

    entities_path = write_tsv(
        tmp_path / "things.tsv", [("SKU", "Product", "Brand", "Colour"), ("a", "Kettle", "Acme", "red")]
    )
    graph = load_content(
        tmp_path,
        "facts.csv",
        "a,r,b\n",
        entities=entities_path,
        columns={"id": "SKU", "name": "Product", "description": "Brand+Colour"},
    )
    assert (graph.entities.names[0], graph.entities.descriptions[0]) == ("Kettle", "Acme; red")


def test_undirected_edges_give_both_directions_and_need_no_relation(tmp_path):
    expected = {("a", "linked to", "b"), ("b", "linked to", "a")}
    assert (
        get_fact_set(load_content(tmp_path, "edges.csv", "Source,Target,Type,Id,Label,Weight\na,b,Undirected,0,,1\n"))
        == expected
    )
    assert get_fact_set(load_graph(nx.Graph([("a", "b")]))) == expected
    assert get_fact_set(load_graph(nx.MultiDiGraph([(1, 2, "likes")]))) == {("1", "likes", "2")}


def test_neo4j_ids_keep_their_space_where_two_spaces_share_one(tmp_path):
    (tmp_path / "people.csv").write_text(":ID(Person),name\n1,Ada\n")
    (tmp_path / "films.csv").write_text(":ID(Film),title\n1,Up\n")
    (tmp_path / "acted_in.csv").write_text(":START_ID(Person),:END_ID(Film)\n1,1\n")
    graph = load_graph(tmp_path)
    assert (get_fact_set(graph), graph.entities.names) == ({("Person:1", "acted_in", "Film:1")}, ["Up", "Ada"])


def test_shards_keep_their_split_and_cannot_disagree_on_the_columns(tmp_path):
    for name, rows in {
        "train-00000-of-00002": [("a", "r", "b")],
        "train-00001-of-00002": [("b", "r", "c")],
        "dev/0": [("a", "r", "c")],
    }.items():
        write_tsv(tmp_path / f"{name}.tsv", rows)
    assert [len(facts) for facts in load_graph(tmp_path).splits.values()] == [2, 1, 0]
    write_tsv(tmp_path / "train-00000-of-00002.tsv", [("head", "tail", "relation"), ("a", "b", "r")])
    with pytest.raises(InputError, match="has no header"):
        load_graph(tmp_path)


def test_every_triple_of_an_ontology_is_used_or_counted(tmp_path):
    graph = load_content(
        tmp_path,
        "cars.ttl",
        """@prefix : <http://example.org/> . @prefix owl: <http://www.w3.org/2002/07/owl#> .
        @prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
        :Wheel a owl:Class ; rdfs:label "Rad"@de ; :weight 9 ; :maker [ :country :Japan ] ;
            rdfs:subClassOf :CarPart, :CarPart, [ owl:onProperty :p1 ; owl:someValuesFrom :Car ] .
        :p1 rdfs:label "Teil von"@de ; rdfs:domain :CarPart .""",
    )
    assert {
        (graph.entities.names[h], graph.relations.names[r], graph.entities.names[t])
        for h, r, t, _ in graph.full_graph.facts.table
    } == {
        ("Rad", "Teil von", "Car"),
        ("Rad", "sub class of", "Car Part"),
    }
    assert summarize_graph(graph)["unused_rows"] == {
        "about the schema": 2,
        "with a blank node": 2,
        "duplicates": 1,
    }


def test_names_and_types_are_derived_from_ids():
    ids = {
        "ex:worksFor": "works for",
        "Gene::7157": "Gene 7157",
        "GO:0008150": "GO:0008150",
        "/film/directedBy": "film directed by",
    }
    ids |= {
        "http://dbpedia.org/resource/S%C3%A3o_Paulo": "São Paulo",
        "McDonald": "McDonald",
        "iPhone case": "iPhone case",
        "_": "_",
    }
    assert {id_: derive_name(id_) for id_ in ids} == ids
    assert load_graph([("Gene::7157", "binds", "Compound::DB01")]).entities.table["types"].to_pylist() == [
        ["Compound"],
        ["Gene"],
    ]


def test_a_split_by_date_leaves_only_the_past_in_train(tmp_path):
    source = make_temporal_graph(0)
    rows = [
        (*ids, date.fromordinal(time))
        for ids, time in zip(list_fact_ids(source, source.full_graph.facts), source.full_graph.facts.times, strict=True)
    ]
    graph = load_graph(rows, split_by="date")
    assert graph.train.facts.times.max() < graph.valid.times.min() <= graph.valid.times.max() < graph.test.times.min()
    assert graph.is_forecast
    assert all(0.05 <= len(facts) / len(rows) < 0.07 for facts in (graph.valid, graph.test))
    with pytest.raises(InputError, match="three days"):
        load_graph(EDGES, split_by="date")


def test_file_names_in_a_directory_become_relations_and_unread_text_is_logged(tmp_path, logs):
    files = {
        "nodes.csv": "id,name,type,start,end\na,Apple,tree,1990,2000\nb,Beech,tree,1991,2001\n",
        "P31.csv": "source,target\na,b\n",
        "P279.csv": "source,target\nb,a\n",
        "licensed_by.csv": "source,target\na,c\n",
        "knows-001.csv": "source,target\nb,c\n",
        "knows-002.csv": "source,target\nc,a\n",
        "LICENSE.txt": "Free to use.\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    graph = load_graph(tmp_path)
    assert sorted(graph.relations.ids) == ["knows", "licensed_by", "p279", "p31"]
    assert sorted(graph.entities.names) == ["Apple", "Beech", "c"]

    (tmp_path / "train.tsv").write_text("a\tnear\tb\nb\tnear\ta\n")
    (tmp_path / "relations.json").write_text('{"near": 0}')
    assert load_graph(tmp_path).relations.ids == ["near"]
    assert "relations.json is not read" in logs()
