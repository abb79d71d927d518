"""Entity search by name, and listings of an entity's facts and of a graph's relations."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field

from kgc_ray.graph.facts import Facts, format_time
from kgc_ray.graph.graph import Graph

_MIN_SIMILARITY = 80  # edit similarity, from 0 to 100, of an approximate match to the search text
_MAX_APPROXIMATE_TEXT_LENGTH = 200  # characters of the search text that approximate matching compares


class EntitySummary(BaseModel):
    """An entity's text, types and degree."""

    id: str
    name: str
    description: str
    types: list[str]
    facts: int = Field(description="Number of facts with this entity.")


class EntityMatch(EntitySummary):
    """A search result."""

    approximate: bool = Field(description="Whether the name only resembles the search text, which no name contains.")


class RelationSummary(BaseModel):
    """A relation's name, size and inverse."""

    id: str
    name: str
    facts: int = Field(description="Number of facts with this relation.")
    inverse: str | None = Field(description="The id of the inverse relation. A symmetric relation has its own id.")


class Neighbour(BaseModel):
    """The entity at the other end of a fact, and the fact's date."""

    id: str
    name: str
    time: str | None


class KnownFacts(BaseModel):
    """An entity's facts of one relation and direction."""

    relation: str
    relation_name: str
    is_head: bool = Field(description="Whether the entity is the head of these facts.")
    count: int = Field(description="Number of facts, including those that `others` omits.")
    others: list[Neighbour] = Field(description="The other ends, most recent first and then by name.")


class EntityProperty(BaseModel):
    """An entity's values of one property."""

    name: str
    values: list[str] = Field(description="The values, as in the input.")


class EntityDetails(EntitySummary):
    """An entity with its properties, and its facts grouped by relation and direction."""

    properties: list[EntityProperty]
    known: list[KnownFacts]


@dataclass(frozen=True, eq=False)
class EntitySearch:
    """Looks up the entities and relations of `graph` for the explorer."""

    graph: Graph

    def search(self, text: str, limit: int) -> list[EntityMatch]:
        """Return up to `limit` entities whose name contains `text`, ignoring case and accents, or else resembles it.

        Matches are ordered by exact id, exact name, name prefix, word prefix and substring, then by descending degree.
        An empty `text` orders all entities by degree.
        """
        text = text.strip()
        if text:
            pattern = _normalize_names(pa.array([text]))[0].as_py()
            matches = self._find_substring_matches(text, pattern)
            indices = matches if len(matches) else self._find_approximate_matches(pattern, limit)
        else:
            indices = matches = np.argsort(-self.graph.degrees, kind="stable")
        indices = self.graph.entities.merge_targets[indices]  # a merged entity's name finds the one that was kept
        indices = indices[np.sort(np.unique(indices, return_index=True)[1])]
        return [
            EntityMatch(**dict(self.summarize_entity(index)), approximate=not len(matches)) for index in indices[:limit]
        ]

    def get_entity_details(self, entity: int, limit: int, *, omit_reverses: bool = False) -> EntityDetails:
        """Return the entity at index `entity`, with the first `limit` facts of each relation and direction.

        With `omit_reverses`, a fact with the entity as its tail is left out if the graph also has its reverse.
        """
        facts, directed_relations = self._select_facts(entity, omit_reverses=omit_reverses)
        groups = [
            self._summarize_facts(facts[directed_relations == relation], relation, slice(limit))
            for relation in np.unique(directed_relations)
        ]
        summary = self.summarize_entity(entity)
        return EntityDetails(**dict(summary), properties=self._list_properties(entity), known=groups)

    def list_known_facts(
        self, entity: int, directed_relation: int, page: slice, *, time: int | None = None, omit_reverses: bool = False
    ) -> KnownFacts:
        """Return a `page` of one group of `get_entity_details`, optionally of the facts at `time` only."""
        facts, directed_relations = self._select_facts(entity, omit_reverses=omit_reverses)
        is_selected = directed_relations == directed_relation
        if not omit_reverses and directed_relation % 2:  # a self-loop answers the queries of both directions
            is_selected |= (facts.relations == directed_relation // 2) & (facts.heads == facts.tails)
        if time is not None:
            is_selected &= facts.times == time
        return self._summarize_facts(facts[is_selected], directed_relation, page)

    def list_relations(self) -> list[RelationSummary]:
        """Return every relation, in index order."""
        relations = self.graph.relations
        rows = zip(relations.ids, relations.names, self.graph.relation_sizes, self.graph.logic.inverses, strict=True)
        return [
            RelationSummary(id=id_, name=name, facts=count, inverse=relations.ids[inverse] if inverse >= 0 else None)
            for id_, name, count, inverse in rows
        ]

    def summarize_entity(self, index: int) -> EntitySummary:
        """Return the text, types and degree of the entity at `index`."""
        entities = self.graph.entities
        return EntitySummary(
            id=entities.ids[index],
            name=entities.names[index],
            description=entities.descriptions[index],
            types=[entities.type_names[type_index] for type_index in entities.types[index]],
            facts=self.graph.degrees[index],
        )

    def _find_substring_matches(self, text: str, pattern: str) -> np.ndarray:
        is_id = np.asarray(pc.equal(self.graph.entities.table["id"], text))
        matches = np.flatnonzero(is_id | np.asarray(pc.match_substring(self._normalized_names, pattern)))
        names = self._normalized_names.take(matches)
        criteria = [
            pc.match_substring(names, f" {pattern}"),
            pc.starts_with(names, pattern),
            pc.equal(names, pattern),
            is_id[matches],
        ]
        match_scores = np.stack(criteria, axis=1) @ [1, 2, 4, 8]
        return matches[np.lexsort((-self.graph.degrees[matches], -match_scores))]

    def _find_approximate_matches(self, pattern: str, limit: int) -> np.ndarray:
        from rapidfuzz import fuzz, process

        matches = process.extract(
            pattern[:_MAX_APPROXIMATE_TEXT_LENGTH],
            self._normalized_names.to_pylist(),
            scorer=fuzz.ratio,
            limit=limit,
            score_cutoff=_MIN_SIMILARITY,
        )
        return np.array([index for _, _, index in matches], np.int64)

    def _select_facts(self, entity: int, *, omit_reverses: bool) -> tuple[Facts, np.ndarray]:
        """Return the facts with `entity`, and for each the directed relation that leads from `entity`."""
        adjacency = self.graph.adjacency
        start = adjacency.targets.starts[entity]
        fact_indices = adjacency.fact_indices[start : start + adjacency.targets.lengths[entity]]
        facts = self.graph.facts[fact_indices].deduplicate()
        if omit_reverses:
            is_outgoing = facts.heads == entity
            facts = facts[is_outgoing | ~self.graph.logic.reverse(facts).is_in(facts[is_outgoing])]
        return facts, 2 * facts.relations + (facts.heads != entity)

    def _summarize_facts(self, facts: Facts, directed_relation: int, page: slice) -> KnownFacts:
        entities, relations = self.graph.entities, self.graph.relations
        is_head = not directed_relation % 2
        others = facts.tails if is_head else facts.heads
        table = pa.table({"time": facts.times, "name": self._normalized_names.take(others)})
        rows = np.asarray(pc.sort_indices(table, [("time", "descending"), ("name", "ascending")]))[page]
        return KnownFacts(
            relation=relations.ids[directed_relation // 2],
            relation_name=relations.names[directed_relation // 2],
            is_head=is_head,
            count=len(facts),
            others=[
                Neighbour(id=entities.ids[index], name=entities.names[index], time=format_time(time) or None)
                for index, time in zip(others[rows], facts.times[rows], strict=True)
            ],
        )

    def _list_properties(self, entity: int) -> list[EntityProperty]:
        table = self.graph.entities.properties.table
        rows = table.filter(pc.equal(table["entity"], entity))
        groups = rows.group_by("property", use_threads=False).aggregate([("value", "list")]).sort_by("property")
        return [EntityProperty(name=group["property"], values=group["value_list"]) for group in groups.to_pylist()]

    @cached_property
    def _normalized_names(self) -> pa.Array:
        return _normalize_names(self.graph.entities.table["name"].combine_chunks())


def _normalize_names(names: pa.Array) -> pa.Array:
    """Lowercase `names` and strip their combining accents."""
    return pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(names, "NFKD")), r"[\x{300}-\x{36f}]", "")
