"""Files as other tools write them give the right graph, or an error whose remedy does."""

import json
import re

import pandas as pd
import pyarrow as pa
import pytest

from kgc_ray import load_graph
from kgc_ray.errors import InputError
from tests.helpers import list_fact_ids

NAMES = [f"moon{letter}" for letter in "abcdefghijklmno"]
RELATIONS = ["orbits", "eclipses"]
TRIPLES = [(index, relation, (index + 1 + relation) % 15) for index in range(15) for relation in range(2)]
FACTS = sorted((NAMES[head], RELATIONS[relation], NAMES[tail]) for head, relation, tail in TRIPLES)
TURTLE_PREFIXES = """
@prefix : <urn:kgc:> . @prefix rdf: <http://www.w3.org/1999/02/22-rdf-syntax-ns#> .
@prefix skos: <http://www.w3.org/2004/02/skos/core#> . @prefix xl: <http://www.w3.org/2008/05/skos-xl#> .
@prefix sh: <http://www.w3.org/ns/shacl#> . @prefix prov: <http://www.w3.org/ns/prov#> .
"""


def format_edges(template, header=""):
    """Return a line for each fact. In `template`, {h}, {r} and {t} are its integers, and {H}, {R} and {T} its names."""
    lines = (template.format(h=h, r=r, t=t, H=NAMES[h], R=RELATIONS[r], T=NAMES[t]) for h, r, t in TRIPLES)
    return "".join(f"{line}\n" for line in (header, *lines) if line)


def format_names(template, names=NAMES, header=""):
    lines = (template.format(index=index, name=name) for index, name in enumerate(names))
    return "".join(f"{line}\n" for line in (header, *lines) if line)


def list_edges(*keys):
    return [dict(zip(keys, (head, RELATIONS[relation], tail), strict=True)) for head, relation, tail in TRIPLES]


def format_graphml(nodes, edges):
    keys = "".join(f'<key id="{name}" attr.name="{name}"/>' for name in ("id", "labels", "label", "type"))
    return f'<graphml>{keys}<graph edgedefault="directed">{nodes}{edges}</graph></graphml>'


def list_named_facts(graph):
    entities, relations = graph.entities.names, graph.relations.names
    return sorted((entities[h], relations[r], entities[t]) for h, r, t, _ in graph.full_graph.facts.table.tolist())


@pytest.fixture
def load_files(tmp_path):
    def load(files, **options):
        for name, content in files.items():
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return load_graph(tmp_path, **options)

    return load


ID_MAPS = {
    "entity2id.txt": format_names("{name}\t{index}"),
    "relation2id.txt": format_names("{name}\t{index}", RELATIONS),
}
NODES = [{"id": index, "name": name} for index, name in enumerate(NAMES)]
TURTLE = TURTLE_PREFIXES + format_edges(":{H} :{R} :{T} .")
LAYOUTS = {
    "SSSOM": {"a.tsv": "#  prefix: x\n" * 12 + format_edges("{H}\t{R}\t{T}", "subject_id\tpredicate_id\tobject_id")},
    "comments without a header": {"a.csv": "# Exported on Monday\n% by Ann\n" + format_edges("{H},{R},{T}")},
    "column groups": {"a.csv": format_edges("{H},{R},{T},1.5,x", "Fact,,,Details,\nhead,relation,tail,weight,note")},
    "RecBole": {"a.tsv": format_edges("{H}\t{R}\t{T}", "head_id:token\trelation_id:token\ttail_id:token")},
    "integers that pandas wrote as floats": {
        "edges.csv": format_edges("{h},{R},{t}.0", "head,relation,tail"),
        "nodes.csv": format_names("{index},{name}", header="id,name"),
    },
    "OpenKE without counts": {"train2id.txt": format_edges("{h} {t} {r}"), **ID_MAPS},
    "OpenKE with the relation in the middle": {"train2id.txt": format_edges("{h}\t{r}\t{t}", "30"), **ID_MAPS},
    "DGL-KE with names first": {
        "train.tsv": format_edges("{h}\t{r}\t{t}"),
        "entities.tsv": ID_MAPS["entity2id.txt"],
        "relations.tsv": ID_MAPS["relation2id.txt"],
    },
    "Hetionet": {
        "edges.sif": format_edges("{H}\tM{r}M\t{T}", "source\tmetaedge\ttarget"),
        "metaedges.tsv": format_names("{name}\tM{index}M\t15", RELATIONS, "metaedge\tabbreviation\tedges"),
        "metanodes.tsv": "metanode\tabbreviation\tnodes\nMoon\tM\t15\n",
    },
    "relation names in the facts": {
        "train.tsv": format_edges("{H}\t{R}\t{T}"),
        "relations.tsv": format_names("P{index}\t{name}", RELATIONS, "id\tname"),
    },
    "a split without a suffix": {"train": format_edges("{H}\t{R}\t{T}")},
    "Cytoscape.js": {
        "a.json": {
            "elements": {
                "nodes": [{"data": node} for node in NODES],
                "edges": [{"data": edge} for edge in list_edges("source", "interaction", "target")],
            }
        }
    },
    "OBO Graphs": {"a.json": {"graphs": [{"nodes": NODES, "edges": list_edges("sub", "pred", "obj")}]}},
    "D3": {"a.json": {"nodes": [{"name": name} for name in NAMES], "links": list_edges("source", "type", "target")}},
    "networkx keys": {"a.json": {"tags": ["sky"], "nodes": NODES, "links": list_edges("source", "key", "target")}},
    "an array in JSON Lines": {"a.jsonl": [dict(zip("spo", fact, strict=True)) for fact in FACTS]},
    "APOC's GraphML in .xml": {
        "pom.xml": "<project/>",
        "graph.xml": format_graphml(
            format_names('<node id="n{index}"><data key="labels">:Moon</data><data key="id">{name}</data></node>'),
            format_edges(
                '<edge source="n{h}" target="n{t}"><data key="label">{R}</data><data key="type">x{h}</data></edge>'
            ),
        ),
    },
    "N-Triples in .txt": {"a.txt": format_edges("<urn:kgc:{H}>\t<urn:kgc:{R}>\t<urn:kgc:{T}>\t.")},
    "an invalid escape": {
        "a.nt": "<urn:a> <urn:r> <http://e.org/\\z.y> .\n" + format_edges("<urn:kgc:{H}> <urn:kgc:{R}> <urn:kgc:{T}> .")
    },
    "reification": {"a.ttl": TURTLE + format_edges(":s{h} rdf:subject :{H} ; rdf:predicate :{R} ; rdf:object :{T} .")},
    "SHACL": {"a.ttl": TURTLE + ":shape a sh:NodeShape ; sh:property :rule . :rule sh:path :orbits ."},
    "DBpedia": {"a.ttl": TURTLE + format_names(":{name} prov:wasDerivedFrom <http://e.org/{name}?oldid=7> .")},
    "SKOS-XL": {
        "a.ttl": TURTLE_PREFIXES
        + format_edges(":c{h} :{R} :c{t} .")
        + format_names(":c{index} skos:inScheme :sky ; xl:prefLabel :l{index} . :l{index} xl:literalForm '{name}' .")
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_graph(layout, load_files):
    graph = load_files(LAYOUTS[layout])
    assert (list_named_facts(graph), len(graph.entities), len(graph.relations)) == (FACTS, 15, 2)


def test_a_table_of_relation_names_keeps_the_abbreviations_as_ids(load_files):
    assert load_files(LAYOUTS["Hetionet"]).relations.ids == ["M0M", "M1M"]


def test_a_row_that_starts_like_a_comment_is_a_fact(load_files):
    assert list_named_facts(load_files({"a.csv": "#io,tags,Io\nIo,orbits,Jupiter\n"}))[0] == ("#io", "tags", "Io")


@pytest.mark.parametrize("template", ["x{h}\t{T}\t{R}", "{R}\tx{h}\t{T}"])
def test_the_suggested_order_of_a_bipartite_graph_is_right(template, load_files):
    files = {"a.tsv": format_edges(template)}
    with pytest.raises(InputError, match="there is no header") as error:
        load_files(files)
    graph = load_files(files, columns=dict(re.findall(r"--column (\w+)=(\d)", str(error.value))))
    assert list_named_facts(graph) == sorted((f"x{h}", RELATIONS[r], NAMES[t]) for h, r, t in TRIPLES)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (format_edges("{h},{t},{R}", "concept_id_1,concept_id_2,kind_code"), {}),
        (format_edges("{H},{T},{r}", "Drug1_ID,Drug2_ID,Y"), {}),
        (format_edges("{H},{T},0.{h}", "protein1,protein2,combined_score"), {"columns": {"relation": "none"}}),
    ],
)
def test_an_unrecognized_header_is_never_a_fact(content, options, load_files):
    with pytest.raises(InputError, match="could be a header"):
        load_files({"a.csv": content}, **options)


@pytest.mark.parametrize(
    ("column", "true_cell", "false_cell"),
    [
        ("truth_label", "1", "0"),
        ("edge_label", "1", "0"),
        ("is_fake", "False", "True"),
        ("qualifier", "enables", "NOT|enables"),
        ("predicate_modifier", "", "Not"),
        ("rank", "normal", "deprecated"),
    ],
)
def test_a_column_marks_a_negative_fact(column, true_cell, false_cell, load_files):
    content = format_edges("{H},{R},{T}," + true_cell, f"head,relation,tail,{column}")
    graph = load_files({"a.csv": f"{content}moona,orbits,moonk,{false_cell}\n"})
    assert list_named_facts(graph) == FACTS
    assert list_fact_ids(graph, graph.negative_facts) == [("moona", "orbits", "moonk")]


def test_non_edges_are_negative_facts(load_files):
    graph = load_files({"edges.csv": "source,target\na,b\nb,c\n", "non_edges.csv": "source,target\na,c\n"})
    assert list_fact_ids(graph, graph.negative_facts) == [("a", "linked to", "c")]


@pytest.mark.parametrize("cell", ["41644", "1419900000"])
def test_dropping_a_date_column_is_never_suggested(cell, load_files):
    with pytest.raises(InputError, match="--date-format") as error:
        load_files({"a.csv": f"head,relation,tail,date\na,r,b,{cell}\n"})
    assert "time=none" not in str(error.value)


def test_full_width_forms_and_curly_apostrophes_do_not_split_an_id():
    graph = load_graph([("O'Neil", "r", "7"), ("O\u2019Neil", "\uff52", "\uff17")])
    assert list_fact_ids(graph, graph.full_graph.facts) == [("O'Neil", "r", "7")]


def test_rounded_ids_give_a_warning(caplog):
    load_graph([("1.23457E+11", "r", "7")])
    assert "exponent notation, such as '1.23457E+11'" in caplog.text


@pytest.mark.parametrize(
    ("masses", "radii"),
    [
        (("1,500", "12,000.5"), ("2.5", "#DIV/0!")),
        (("1.500", "12.000,5"), ("2,5", "n/a")),
        (("1\xa0500", "12 000,5"), ("\uff12,\uff15", "-")),
    ],
)
def test_numbers_are_read_in_their_locale(masses, radii):
    entities = pa.table({"id": ["a", "b"], "mass": masses, "radius": radii})
    properties = load_graph([("a", "r", "b")], entities=entities).entities.properties
    assert properties.table["number"].to_pylist() == [1500, 12000.5, 2.5, None]


def test_an_ambiguous_decimal_mark_follows_the_other_properties_or_gives_a_warning(caplog):
    def read_first_number(**columns):
        graph = load_graph([("a", "r", "b")], entities=pa.table({"id": ["a"], "mass": ["1.500"], **columns}))
        return graph.entities.properties.table["number"][0].as_py()

    assert read_first_number(radius=["2,5"]) == 1500
    assert "decimal mark" not in caplog.text
    assert read_first_number() == 1.5
    assert "decimal mark" in caplog.text


def test_a_row_of_totals_is_no_entity():
    entities = pa.table({"id": ["a", "b", "Total"], "mass": [1, 2, 3]})
    assert load_graph([("a", "r", "b")], entities=entities).entities.ids == ["a", "b"]


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
def test_tables_have_integer_ids_and_missing_cells(convert):
    graph = load_graph(
        convert({"head": [7, 8], "relation": [0, 0], "tail": [8.0, 9.0], "year": [2001.0, None]}),
        entities=convert({"id": [7.0, 8.0, None], "name": ["Io", None, None], "rank": [None, 2.0, None]}),
        properties=convert({"id": [9.0, 7.0], "property": ["mass", "mass"], "value": [1.5, None]}),
        negatives=convert({"head": [9.0, None], "relation": [0.0, None], "tail": [7.0, None]}),
    )
    assert list_named_facts(graph) == [("8", "0", "9"), ("Io", "0", "8")]
    assert list_fact_ids(graph, graph.negative_facts) == [("9", "0", "7")]
    assert graph.entities.properties.table["value"].to_pylist() == ["1.5", "2"]


def test_a_named_index_is_a_column_and_any_other_is_dropped():
    facts = pd.DataFrame([(0, "r", 1), (1, "r", "x")], index=[5, 3])
    entities = pd.DataFrame({"id": range(2), "name": ["Io", "Europa"]}).set_index("id")
    assert list_named_facts(load_graph(facts, entities=entities)) == [("Europa", "r", "x"), ("Io", "r", "Europa")]


def test_a_fact_with_a_missing_cell_is_reported_with_its_row():
    with pytest.raises(InputError, match=r"row 2 .*no tail"):
        load_graph(pd.DataFrame({"head": [7, 8], "relation": "r", "tail": [8, None]}))


def test_graphml_relations_may_be_xml_attributes_and_a_second_graph_is_not_dropped(tmp_path):
    edges = "".join(f'<edge source="{head}" target="{tail}" label="{relation}"/>' for head, relation, tail in FACTS)
    graph_element = f'<graph edgedefault="directed">{edges}</graph>'
    path = tmp_path / "graph.xml"
    path.write_text(f"<graphml>{graph_element}</graphml>")
    graph = load_graph(path)
    assert sorted(fact[:3] for fact in list_fact_ids(graph, graph.full_graph.facts)) == FACTS

    path.write_text(f"<graphml>{graph_element * 2}</graphml>")
    with pytest.raises(InputError, match="2 GraphML graphs"):
        load_graph(path)
