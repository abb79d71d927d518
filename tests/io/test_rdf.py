"""Reading and writing RDF, and reading OBO."""

import gzip
import json
import socket

import pyarrow as pa
import pyoxigraph as ox
import pytest

from kgc_ray import load_graph
from kgc_ray.errors import InputError
from kgc_ray.io.load import read_tables
from kgc_ray.io.rdf import syntax
from kgc_ray.io.rdf.syntax import write_triples

PREFIXES = """@prefix : <http://example.org/> . @prefix owl: <http://www.w3.org/2002/07/owl#> .
@prefix rdf: <http://www.w3.org/1999/02/22-rdf-syntax-ns#> . @prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
@prefix dc: <http://purl.org/dc/terms/> . @prefix schema: <http://schema.org/> .
@prefix wd: <http://www.wikidata.org/entity/> . @prefix wdt: <http://www.wikidata.org/prop/direct/> .
@prefix p: <http://www.wikidata.org/prop/> . @prefix ps: <http://www.wikidata.org/prop/statement/> .
@prefix wikibase: <http://wikiba.se/ontology#> .
"""
ORBITS = ":Io :orbits :Jupiter . :Jupiter :orbits :Sun ."
ORBIT_FACTS = {("Io", "orbits", "Jupiter"), ("Jupiter", "orbits", "Sun")}


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="graph.ttl"):
        content = (PREFIXES + content if name.endswith(".ttl") else content).encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return tmp_path / name

    return write_content


def get_named_facts(graph):
    entities, relations = graph.entities.names, graph.relations.names
    return {(entities[h], relations[r], entities[t]) for h, r, t, _ in graph.full_graph.facts.table}


def get_types(graph):
    return dict(zip(graph.entities.names, graph.entities.table["types"].to_pylist(), strict=True))


def list_rows(table, *columns):
    return sorted(tuple(row[name].removeprefix("http://example.org/") for name in columns) for row in table.to_pylist())


def test_annotations_and_deprecated_classes_are_not_facts(write_file):
    graph = load_graph(
        write_file(
            """:sky a owl:Ontology ; rdfs:label "Sky" ; dc:creator :ada . :ada rdfs:label "Ada" .
            :editor a owl:AnnotationProperty . :bob rdfs:label "Bob" . :unused a owl:ObjectProperty ; rdfs:label "u" .
            :Moon a owl:Class ; rdfs:subClassOf :Body ; :editor :bob ; rdfs:seeAlso :page ; dc:source :ticket .
            :Star owl:deprecated false ; rdfs:subClassOf :Body .
            :Aether owl:deprecated true ; rdfs:label "aether" ; rdfs:subClassOf :Body ."""
        )
    )
    assert get_named_facts(graph) == {("Moon", "sub class of", "Body"), ("Star", "sub class of", "Body")}
    assert sorted(graph.entities.names) == ["Body", "Moon", "Star"]


def test_provenance_of_individuals_is_a_fact(write_file):
    graph = load_graph(write_file(":Emma a :Book ; dc:creator :Austen ."))
    assert get_named_facts(graph) == {("Emma", "creator", "Austen")}


def test_a_vocabulary_has_classes_and_properties_as_types(write_file):
    graph = load_graph(write_file(":mass a rdf:Property ; schema:domainIncludes :Body . :Body a rdfs:Class ."))
    assert get_types(graph) == {"Body": ["Class"], "mass": ["Property"]}


def test_a_wikibase_dump_gives_its_direct_statements(write_file):
    path = write_file(
        """<https://www.wikidata.org/wiki/Special:EntityData/Q1> a schema:Dataset ; schema:about wd:Q1 ;
            schema:version 7 .
        <https://en.wikipedia.org/wiki/Io> a schema:Article ; schema:about wd:Q1 ; schema:name "Io (moon)"@en ;
            schema:isPartOf <https://en.wikipedia.org/> .
        wd:Q1 a wikibase:Item ; rdfs:label "Io"@en ; wikibase:sitelinks 3 ; wdt:P5 wd:Q2 ; wdt:P6 1821 ;
            wdt:P7 <https://example.org/io.jpg> ; wdt:P5 <http://www.wikidata.org/.well-known/genid/0a> ; p:P5 :s1 .
        :s1 a wikibase:Statement ; ps:P5 wd:Q2 ; wikibase:rank wikibase:NormalRank .
        wd:Q2 rdfs:label "Jupiter"@en . wd:Q3 owl:sameAs wd:Q2 .
        wd:P5 rdfs:label "orbits"@en ; wikibase:directClaim wdt:P5 ; wdt:P9 wd:Q9 .
        wd:P6 rdfs:label "radius"@en . wd:P7 rdfs:label "image"@en ."""
    )
    graph = load_graph(path)
    assert (get_named_facts(graph), graph.entities.names) == ({("Io", "orbits", "Jupiter")}, ["Io", "Jupiter"])
    assert not graph.entities.type_names
    assert list_rows(read_tables(path).properties, "property", "value") == [
        ("image", "https://example.org/io.jpg"),
        ("radius", "1821"),
    ]


def test_literals_are_properties_and_negative_assertions_are_negatives(write_file):
    tables = read_tables(
        write_file(
            f"""{ORBITS} :Io :meanRadius 1821.6 ; :colour "gelb"@de, "yellow"@en ; :note "" ; :scan "{"0" * 100_001}" .
            [] a owl:NegativePropertyAssertion ; owl:sourceIndividual :Sun ; owl:assertionProperty :orbits ;
                owl:targetIndividual :Io ."""
        )
    )
    assert list_rows(tables.properties, "id", "property", "value") == [
        ("Io", "colour", "yellow"),
        ("Io", "mean radius", "1821.6"),
    ]
    assert list_rows(tables.negatives, "head", "relation", "tail") == [("Sun", "orbits", "Io")]
    assert set(list_rows(tables.facts["train"], "head", "relation", "tail")) == ORBIT_FACTS


def test_invalid_iris_and_unlinked_resources_are_counted(write_file):
    path = write_file(f"{ORBITS} :Io :orbits <http://example.org/a b> . :dump a :Export ; :size 3 .")
    assert get_named_facts(load_graph(path)) == ORBIT_FACTS
    assert read_tables(path).skipped_rows == {"with an invalid IRI": 1, "about a resource in no fact": 2}


def test_types_and_labels_may_be_in_another_file(write_file, tmp_path):
    write_file(ORBITS)
    write_file(':Io a :Moon . :Sun rdfs:label "Sol" .', "details.ttl")
    assert get_types(load_graph(tmp_path)) == {"Io": ["Moon"], "Jupiter": None, "Sol": None}


@pytest.mark.parametrize(
    ("name", "rdf_format"),
    [
        *((name, ox.RdfFormat.RDF_XML) for name in ("a.owl", "a.rdf", "a.xml")),
        *((name, ox.RdfFormat.TURTLE) for name in ("a.owl", "a.rdf", "a.owl.gz")),
        *((name, ox.RdfFormat.JSON_LD) for name in ("a.jsonld", "a.json", "a.owl")),
    ],
    ids=str,
)
def test_the_content_selects_the_syntax(name, rdf_format, write_file):
    content = ox.serialize(ox.parse(PREFIXES + ORBITS, ox.RdfFormat.TURTLE), format=rdf_format).decode()
    assert get_named_facts(load_graph(write_file("\ufeff" + content, name))) == ORBIT_FACTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.owl", '<?xml version="1.0"?>\n<Ontology xmlns="http://www.w3.org/2002/07/owl#"/>', "OWL/XML.*as Turtle"),
        ("a.owl", "# Sky\nPrefix(:=<http://example.org/>)", "functional syntax.*as Turtle"),
        ("a.owl", "Prefix: : <http://example.org/>", "Manchester syntax.*as Turtle"),
        ("a.xml", "<project/>", "neither GraphML nor RDF/XML"),
        ("a.obo", "[Term]\nid: a\nno tag", "not valid OBO.*no tag"),
        ("a.obo", "[Term]\nname: a", "without an id"),
    ],
)
def test_an_unreadable_file_is_named_with_its_format(name, content, message, write_file):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_graph(write_file(content, name))


@pytest.mark.parametrize("is_import", [False, True])
def test_a_remote_context_is_never_fetched(is_import, write_file):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/context"
        document = {"@id": "http://example.org/Io", "orbits": {"@id": "http://example.org/Jupiter"}}
        context = {"@version": 1.1, "@import": url} if is_import else url
        with pytest.raises(InputError, match=r"never fetches.*@context object"):
            load_graph(write_file(json.dumps({"@context": context} | document), "a.json"))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    path = write_file(json.dumps({"@context": {"@vocab": "http://example.org/"}} | document), "a.json")
    assert get_named_facts(load_graph(path)) == {("Io", "orbits", "Jupiter")}


def test_json_ld_is_limited_by_the_available_memory(write_file, monkeypatch):
    monkeypatch.setattr("kgc_ray.io.rows.get_allocatable_bytes", lambda: 1_000)
    with pytest.raises(InputError, match=r"does not fit in memory.*as Turtle"):
        load_graph(write_file('[{"@id": "ex:a"}, {"@id": "ex:b"}]', "a.jsonld"))


def test_the_size_limit_applies_after_decompression(write_file, monkeypatch):
    monkeypatch.setattr(syntax, "_MAX_RDF_BYTES", 5_000_000)
    with pytest.raises(InputError, match="over the limit"):
        load_graph(write_file("# comment\n" * 600_000, "a.nt.gz"))


@pytest.mark.parametrize("suffix", [".nt", ".ttl"])
def test_iris_are_written_unchanged(suffix, tmp_path):
    heads = ["doi:10.1000/182", "GO:0008150", "Gene::7157", "plain id"]
    names = ["Handbook", "process", "TP53", "Plain"]
    path = tmp_path / f"out{suffix}"
    write_triples(
        path, pa.table({"head": heads, "relation": ["ex:cites"] * 4, "tail": ["geo:1,2"] * 4, "head_name": names})
    )
    subjects = [quad.subject.value for quad in ox.parse(path=path) if quad.predicate.value == "ex:cites"]
    assert subjects == ["doi:10.1000/182", "GO:0008150", "urn:kgc:Gene%3A%3A7157", "urn:kgc:plain%20id"]
    entities = load_graph(path).entities
    assert [entities.names[entities.ids.index(head)] for head in heads[1:]] == names[1:]
    assert "Handbook" not in path.read_text()


def test_obo_terms_give_facts_text_types_and_properties(write_file):
    path = write_file(
        r"""format-version: 1.4
import: missing.obo
[Term]
id: SKY:1
name: moon
namespace: bodies
def: "A \"natural\" satellite." [ISBN:1]

is_a: SKY:2 {source="x"} ! body
relationship: SKY:9 SKY:2 ! body
relationship: reviewed_by person:1
property_value: count "290" xsd:integer
[Term]
id: SKY:2
name: body\, celestial
[Term]
id: SKY:3
is_a: SKY:2
is_obsolete: true
[Typedef]
id: SKY:9
name: orbits
[Typedef]
id: reviewed_by
is_metadata_tag: true""",
        "sky.obo",
    )
    graph = load_graph(path)
    assert get_named_facts(graph) == {("moon", "is a", "body, celestial"), ("moon", "orbits", "body, celestial")}
    assert graph.entities.descriptions == ['A "natural" satellite.', ""]
    assert get_types(graph) == {"moon": ["bodies"], "body, celestial": None}
    assert list_rows(read_tables(path).properties, "id", "property", "value") == [("SKY:1", "count", "290")]
