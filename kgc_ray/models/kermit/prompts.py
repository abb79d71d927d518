"""KERMIT's LLM prompts and response models.

Cache keys hash the prompt text and the response schema, so changing either invalidates every cached response.
"""

import zlib
from itertools import islice
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from kgc_ray.graph.facts import NEW_ENTITY, Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import Ragged
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.llm.schemas import (
    MAX_NAME_CHARACTERS,
    StrictResponse,
    Text,
    append_description,
    collapse_whitespace,
    has_words,
    make_bounded_field,
)
from kgc_ray.llm.stage import Prompts
from kgc_ray.models.kermit.settings import EnrichmentSettings

_RELATION_TEMPLATE = """\
A knowledge graph links a subject to an object by a relation. Put one of its relations into plain words.
Reply with a JSON object of two short phrases that name no particular subject or object.
"phrase" fits the sentence: subject, phrase, object.
"inverse" says the same thing the other way round: object, inverse, subject.

Relation: {relation}
{examples}"""

_PREDICTION_TEMPLATE = """\
A knowledge graph holds facts written as: subject | relation | object. One fact lacks its object.
Reply with a JSON object. "answers" lists the names of five likely objects, best first. \
"description" says in 10 to 30 words what kind of thing the object is.{explanation}

Relation: {relation}
{examples}
Subject: {subject}
Incomplete fact: {name} | {relation} | ?"""

_EXPLANATION_REQUEST = ' "explanation" gives your reasons in a sentence or two.'


# The response models have comments instead of docstrings, since a docstring would enter the JSON schema.
class RelationPhrases(StrictResponse):
    # The response to `RelationPhrasePrompts`.
    phrase: Text = make_bounded_field(80)
    inverse: Text = make_bounded_field(80)


class AnswerDescription(StrictResponse):
    # The response to `PredictionPrompts`. The schema requests five answers, but one is accepted.
    answers: list[Annotated[Text, make_bounded_field(60)]] = Field(
        min_length=1, json_schema_extra={"minItems": 5, "maxItems": 5}
    )
    description: Text = make_bounded_field(200)

    def to_text(self) -> str:
        """Return the query's predicted text: the distinct answers, "; " and the description."""
        return f"{', '.join(dict.fromkeys(self.answers))}; {self.description}"


class ExplainedAnswerDescription(AnswerDescription):
    # The response to `PredictionPrompts` with `explanation=true`.
    explanation: Text = make_bounded_field(300)


def is_usable_prediction(text: str) -> bool:
    """Return whether `text`, from `AnswerDescription.to_text`, has words in both its answers and its description."""
    parts = text.split("; ")  # either side may contain the separator too
    return sum(map(has_words, parts)) >= min(len(parts), 2)


def hash_ids(vocabulary: Vocabulary) -> np.ndarray:
    """Return a nonzero uint64 hash of each id in `vocabulary`, which is the same in every graph."""
    return np.array([zlib.crc32(id_.encode()) for id_ in vocabulary.ids], np.uint64) + np.uint64(1)


def mix_hashes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each ordered pair of `hash_ids` values."""
    mixed = (first << np.uint64(32) ^ second) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)


class FewShotExamples:
    """Selects up to `example_count` facts of `graph` for a prompt.

    Each relation's facts are ordered by a hash of their ids, so most prompts stay the same when the graph grows.
    """

    def __init__(self, graph: Graph, example_count: int) -> None:
        self.graph = graph
        self._example_count = example_count
        facts = graph.facts
        hashes = hash_ids(graph.entities)
        order = np.lexsort((mix_hashes(hashes[facts.heads], hashes[facts.tails]), facts.relations))
        is_new_triple = np.r_[True, np.diff(facts.table[order, :3], axis=0).any(axis=1)]  # ignores the time column
        order = order[is_new_triple]
        self._facts_by_relation = Ragged(order, np.bincount(facts.relations[order], minlength=len(graph.relations)))

    def format_examples(self, directed_relation: int, phrase: str, excluded_entity: int) -> str:
        """Return a prompt's "Examples:" section, with `phrase` for the relation, or "" if there are none.

        Facts that involve `excluded_entity` are skipped, since they could contain an answer to its query.
        """
        table = self.graph.facts.table
        names = self.graph.entities.names
        pairs = (table[fact, 0:3:2].tolist() for fact in self._facts_by_relation[directed_relation // 2])
        lines = []
        for head, tail in islice((pair for pair in pairs if excluded_entity not in pair), self._example_count):
            subject, object_ = (tail, head) if directed_relation % 2 else (head, tail)
            lines.append(f"{collapse_whitespace(names[subject])} | {phrase} | {collapse_whitespace(names[object_])}\n")
        return "Examples:\n" + "".join(lines) if lines else ""


class RelationPhrasePrompts(Prompts):
    """One prompt for each index in `relations`, which requests its phrase and its inverse phrase."""

    response_type: type[BaseModel] = RelationPhrases

    def __init__(self, examples: FewShotExamples, relations: np.ndarray) -> None:
        self._examples = examples
        self._relations = relations

    def __len__(self) -> int:
        return len(self._relations)

    def __getitem__(self, index: int) -> str:
        relation = self._relations[index]
        vocabulary = self._examples.graph.relations
        name = collapse_whitespace(vocabulary.names[relation])
        return _RELATION_TEMPLATE.format(
            relation=append_description(name, vocabulary.descriptions[relation], MAX_NAME_CHARACTERS),
            examples=self._examples.format_examples(2 * relation, "?", NEW_ENTITY),
        )


class PredictionPrompts(Prompts):
    """One prompt for each of `queries`, which requests likely answers and a description of them.

    `phrases` has one entry for each directed relation. The text that a relation's prompts have in common comes first,
    for the server's prefix cache.
    """

    def __init__(
        self, examples: FewShotExamples, phrases: list[str], queries: Queries, settings: EnrichmentSettings
    ) -> None:
        self._examples = examples
        self._phrases = phrases
        self._queries = queries
        self._settings = settings
        self.response_type: type[BaseModel] = ExplainedAnswerDescription if settings.explanation else AnswerDescription

    def __len__(self) -> int:
        return len(self._queries)

    def __getitem__(self, index: int) -> str:
        queries = self._queries
        entities = self._examples.graph.entities
        entity = int(queries.entities[index])
        relation = int(queries.relations[index])
        if queries.new_entity_texts is not None and entity == NEW_ENTITY:
            name, description = queries.new_entity_texts[index]
        else:
            name, description = entities.names[entity], entities.descriptions[entity]
        phrase = collapse_whitespace(self._phrases[relation])
        return _PREDICTION_TEMPLATE.format(
            explanation=_EXPLANATION_REQUEST if self._settings.explanation else "",
            relation=phrase,
            examples=self._examples.format_examples(relation, phrase, excluded_entity=entity),
            subject=append_description(collapse_whitespace(name), description, self._settings.description_characters),
            name=collapse_whitespace(name),
        )
