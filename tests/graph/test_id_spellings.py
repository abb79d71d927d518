"""Unicode forms and invisible characters do not split an entity."""

import pytest

import kgc_ray

COMPOSED, DECOMPOSED = "Zo\xeb Inn", "Zoe\u0308 Inn"


def load_pair(first, second, **options):
    return kgc_ray.load_graph([(first, "near", "a"), (second, "near", "b")], **options)


@pytest.mark.parametrize(
    ("expected", "variant"),
    [(COMPOSED, DECOMPOSED), ("Old Inn", "Old\xa0Inn"), ("Inn", "Inn\u200b"), ("Inn", "I\xadn\u200dn")],
)
def test_variants_are_one_entity_in_any_row_order(expected, variant):
    for pair in ((expected, variant), (variant, expected)):
        entities = load_pair(*pair).entities
        assert set(entities.ids) == {expected, "a", "b"}
        assert entities.ids[entities.resolve(variant)] == expected


@pytest.mark.parametrize("pair", [("m\xb2", "m2"), ("Zo\xeb", "Zoe"), ("\u0645\u200c\u0631", "\u0645\u0631")])
def test_visibly_different_ids_stay_distinct(pair):
    assert set(load_pair(*pair).entities.ids) == {*pair, "a", "b"}


def test_a_single_spelling_is_never_normalized():
    entities = load_pair(DECOMPOSED, DECOMPOSED).entities
    assert entities.ids[entities.resolve(COMPOSED)] == DECOMPOSED


def test_the_entity_table_selects_the_spelling():
    entities = load_pair(COMPOSED, DECOMPOSED, entities=[(DECOMPOSED, "The inn")]).entities
    assert dict(zip(entities.ids, entities.names, strict=True)) == {DECOMPOSED: "The inn", "a": "a", "b": "b"}


def test_variants_with_different_names_stay_distinct():
    graph = load_pair(COMPOSED, DECOMPOSED, entities=[(COMPOSED, "First"), (DECOMPOSED, "Second")])
    assert set(graph.entities.names) == {"First", "Second", "a", "b"}


def test_relation_variants_are_one_relation():
    assert kgc_ray.load_graph([("a", "part of", "b"), ("b", "part\xa0of", "c")]).relations.ids == ["part of"]


def test_an_iri_is_found_by_its_local_name():
    relations = kgc_ray.load_graph([("a", "http://example.org/schema#subClassOf", "b"), ("a", "near", "b")]).relations
    for text in ("subClassOf", "rdfs:subClassOf"):
        assert relations.ids[relations.resolve(text)] == "http://example.org/schema#subClassOf"
