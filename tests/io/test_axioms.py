"""The axioms of a schema are kept with the relations."""

from kgc_ray import load_graph
from kgc_ray.io.extend_graph import extend_graph
from kgc_ray.io.load import read_tables

TURTLE = """
@prefix : <urn:kgc:> . @prefix owl: <http://www.w3.org/2002/07/owl#> .
@prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
:borders a owl:SymmetricProperty .
:partOf a owl:TransitiveProperty ; owl:inverseOf :hasPart ; rdfs:domain :Place .
:capital a owl:FunctionalProperty ; rdfs:range :City .
:City rdfs:subClassOf :Settlement . :Settlement rdfs:subClassOf :Place .
:lyon a :City ; :partOf :france . :paris a :City .
:france a :Place ; :borders :spain ; :capital :paris .
"""
OBO = """
[Term]
id: X:1
relationship: part_of X:2
relationship: near X:3
is_a: X:3

[Typedef]
id: part_of
is_transitive: true
is_anti_symmetric: true
inverse_of: has_part ! has part

[Typedef]
id: near
is_symmetric: true
is_transitive: false
"""


def get_axioms(graph):
    return {row["id"]: row["axioms"] for row in graph.relations.table.to_pylist() if row["axioms"]}


def test_owl_axioms_are_kept_with_the_subclasses_that_have_instances(tmp_path):
    (tmp_path / "graph.ttl").write_text(TURTLE)
    assert get_axioms(load_graph(tmp_path / "graph.ttl")) == {
        "borders": ["symmetric"],
        "capital": ["functional", "range City"],
        "partOf": ["domain City", "domain Place", "inverse hasPart", "transitive"],
    }


def test_obo_axioms_are_kept(tmp_path):
    (tmp_path / "graph.obo").write_text(OBO)
    assert get_axioms(load_graph(tmp_path / "graph.obo")) == {
        "near": ["symmetric"],
        "part_of": ["asymmetric", "inverse has_part", "transitive"],
    }


def test_axioms_of_a_relations_table_survive_an_update(tmp_path):
    (tmp_path / "train.tsv").write_text("a\tnear\tb\nb\tin\tc\n")
    (tmp_path / "relations.tsv").write_text(
        "id\tname\taxioms\nnear\tnear\tsymmetric\nin\tin\ttransitive | asymmetric\n"
    )
    graph = extend_graph(load_graph(tmp_path), read_tables([("c", "owns", "d")]), "The update")
    assert get_axioms(graph) == {"near": ["symmetric"], "in": ["asymmetric", "transitive"]}
