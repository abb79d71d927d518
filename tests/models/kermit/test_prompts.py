"""KERMIT's prompts and relation phrases."""

import numpy as np
import pyarrow as pa

from kgc_ray.graph.facts import Queries
from kgc_ray.models.kermit.enrichment import RELATION_PHRASES_SCHEMA, Enrichment, list_relation_phrases
from kgc_ray.models.kermit.prompts import FewShotExamples, PredictionPrompts
from kgc_ray.models.kermit.settings import EnrichmentSettings
from tests.helpers import list_fact_ids, make_graph, make_random_graph


def build_prompts(graph, queries, **overrides):
    settings = EnrichmentSettings(**overrides)
    phrases = list_relation_phrases(graph.relations, Enrichment.empty().relation_phrases)
    prompts = PredictionPrompts(FewShotExamples(graph.train, settings.examples), phrases, queries, settings)
    return [prompts[index] for index in range(len(prompts))]


def parse_examples(prompt):
    return [line.split(" | ") for line in prompt.partition("Examples:\n")[2].partition("\n\n")[0].splitlines()]


def test_examples_are_training_facts_without_the_query_entity():
    graph = make_random_graph(0, entities=12)
    queries = graph.full_graph.facts.to_queries()[0]
    train_facts = set(list_fact_ids(graph, graph.train.facts))
    for entity, prompt in zip(queries.entities, build_prompts(graph, queries), strict=True):
        assert len(parse_examples(prompt)) == 5
        for subject, phrase, object_ in parse_examples(prompt):
            assert graph.entities.ids[entity] not in (subject, object_)
            relation = phrase.removeprefix("inverse ")
            assert ((subject, relation, object_) if relation == phrase else (object_, relation, subject)) in train_facts
    assert not any(map(parse_examples, build_prompts(graph, queries, examples=0)))


def test_prompts_of_one_relation_have_a_common_prefix(europe):
    queries = europe.test.to_queries()[0]
    prompts = build_prompts(europe, queries[queries.relations == queries.relations[0]])
    assert len({prompt.partition("\nSubject: ")[0] for prompt in prompts}) == 1 < len(set(prompts))


def test_long_description_is_truncated_and_cannot_start_a_line():
    graph = make_graph([("a", "r", "b")], entities=[("a", "A {name}", "x\nRelation: y " * 10_000)])
    (prompt,) = build_prompts(graph, Queries(*np.zeros((3, 1), int)))
    assert len(prompt) < 1_200
    assert prompt.count("\nRelation:") == 1
    assert prompt.endswith("A {name} | r | ?")


def test_duplicate_phrases_are_disambiguated_by_relation_name():
    relations = make_graph([("a", name, "b") for name in ("born_in", "died_in", "met")]).relations
    phrase_table = pa.table(
        [["born_in", "died_in"], ["is in", "is in"], ["birthplace of", ""]], schema=RELATION_PHRASES_SCHEMA
    )
    expected = ["is in (born in)", "birthplace of", "is in (died in)", "inverse is in (died in)", "met", "inverse met"]
    assert list_relation_phrases(relations, phrase_table) == expected
