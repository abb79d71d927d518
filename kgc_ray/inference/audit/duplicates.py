"""Finds pairs of entities that are one, by adding the weights of their names, text, types, properties and facts.

A weight is a log likelihood ratio, as in Fellegi and Sunter's record linkage. Agreement weighs more the rarer the
shared value is, and disagreement the more often its relation has a single answer.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import isclose, log
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import expit, logit

from kgc_ray.errors import QueryError
from kgc_ray.graph.graph import Graph
from kgc_ray.inference.audit.attributes import split_words
from kgc_ray.inference.audit.blocking import select_pairs
from kgc_ray.inference.audit.evidence import make_evidence
from kgc_ray.inference.audit.names import NameComparer
from kgc_ray.inference.audit.schemas import DuplicatePair, EntityPair
from kgc_ray.inference.tables import ResultList
from kgc_ray.stages import BatchStage, MapStage, map_locally

_PRIOR_LOG_ODDS = -3.5  # of a pair that blocking selects
_MIN_PROBABILITY = 0.02  # of a listed pair
_BATCH_SIZE = 20_000  # pairs
_IDENTITY_RELATION = re.compile(r"same as|exact match|equivalent (class|property|to)|duplicate of")
_IDENTITY_WEIGHT = 9.0  # of a fact of such a relation between the two
_LINK_WEIGHT = -3.0  # of any other fact between them
_DISJOINT_TYPES_WEIGHT = -6.0
# Fractions of the shorter description's words that the other has, and their weights. Siblings differ in few words.
_DESCRIPTION_WEIGHTS = ((0.2, 0.9, 1.0), (-4.5, -2.5, 0.5))
_RARITY_FACTOR = 0.4  # scales the summed log rarity of shared facts or values, which are not independent
_MAX_AGREEMENT_WEIGHT = 3.0  # of shared facts, and of shared values: distinct siblings share many too
_MIN_CONFLICT_RATIO = 0.01  # lowest likelihood ratio of different answers to one relation
_PROPERTY_CONFLICT_WEIGHTS = {"latitude": -3.0, "longitude": -3.0, "date": -3.0, "text": -1.5, "category": -1.0}
_NUMBER_CONFLICT_WEIGHT = -0.3  # counts and measurements often differ between two records of one entity
_COORDINATE_TOLERANCE = 0.05  # degrees
_MAX_QUOTED_ITEMS = 3  # facts or properties in one item of evidence


class _Comparison(NamedTuple):
    weight: float
    signal: str
    text: str
    fact_rows: Sequence[int] = ()


class PairComparer(BatchStage):
    """Maps the entities `first` and `second` to the `log_odds` that they are one."""

    def __init__(self, graph: Graph, names: NameComparer) -> None:
        self._graph = graph
        self._names = names
        self._adjacency = adjacency = graph.relation_adjacency
        self._edge_relations = np.repeat(adjacency.relations, adjacency.group_sizes)
        self._group_sizes = adjacency.group_sizes
        self._query_counts = np.bincount(adjacency.relations, minlength=2 * len(graph.relations))
        self._is_identity = _find_identity_relations(graph)
        self._properties: dict[int, dict[str, dict[str, float | None]]] = defaultdict(dict)
        self._property_kinds: dict[str, str] = {}
        self._value_counts = Counter[tuple[str, str]]()
        for entity, name, kind, value, number in zip(
            *graph.entities.properties.table.to_pydict().values(), strict=True
        ):
            self._properties[entity].setdefault(name, {})[value.casefold()] = number
            self._property_kinds[name] = kind
            self._value_counts[name, value.casefold()] += 1

    def __call__(self, batch: pa.Table) -> pa.Table:
        pairs = zip(batch["first"].to_pylist(), batch["second"].to_pylist(), strict=True)
        weights = [sum(comparison.weight for comparison in self.compare_entities(*pair)) for pair in pairs]
        return batch.append_column("log_odds", pa.array(np.add(weights, _PRIOR_LOG_ODDS)))

    def compare_entities(self, first: int, second: int) -> Iterator[_Comparison]:
        """Yield each respect in which two entities agree or conflict."""
        weight, text = self._names.compare_names(first, second)
        yield _Comparison(weight, "name", text)
        entities = self._graph.entities
        types, other_types = (set(entities.types[entity].tolist()) for entity in (first, second))
        if types and other_types and types.isdisjoint(other_types):
            yield _Comparison(_DISJOINT_TYPES_WEIGHT, "types", "They have no type in common.")
        if entities.descriptions[first] and entities.descriptions[second]:
            words, other_words = (set(split_words(entities.descriptions[entity])) for entity in (first, second))
            overlap = len(words & other_words) / max(min(len(words), len(other_words)), 1)
            text = f"{overlap:.0%} of the shorter description's words are in the other."
            yield _Comparison(float(np.interp(overlap, *_DESCRIPTION_WEIGHTS)), "description", text)
        yield from self._compare_properties(first, second)
        yield from self._compare_facts(first, second)

    def _compare_properties(self, first: int, second: int) -> Iterator[_Comparison]:
        properties, other_properties = self._properties.get(first, {}), self._properties.get(second, {})
        agreements, conflicts = {}, {}
        for name in sorted(properties.keys() & other_properties.keys()):
            values, other_values, kind = properties[name], other_properties[name], self._property_kinds[name]
            if shared := values.keys() & other_values.keys():
                agreements[name] = log(len(self._properties) / min(self._value_counts[name, value] for value in shared))
            elif not _have_equal_number(values, other_values, kind):
                conflicts[name] = _PROPERTY_CONFLICT_WEIGHTS.get(kind, _NUMBER_CONFLICT_WEIGHT)
        if agreements:
            weight = min(_RARITY_FACTOR * sum(agreements.values()), _MAX_AGREEMENT_WEIGHT)
            yield _Comparison(weight, "properties", f"They agree on {_format_heaviest(agreements)}.")
        if conflicts:
            yield _Comparison(sum(conflicts.values()), "properties", f"They differ in {_format_heaviest(conflicts)}.")

    def _compare_facts(self, first: int, second: int) -> Iterator[_Comparison]:
        adjacency = self._adjacency
        edges, other_edges = (
            np.arange(*adjacency.edge_offsets[adjacency.group_offsets[entity : entity + 2]])
            for entity in (first, second)
        )
        if len(links := edges[adjacency.targets[edges] == second]):
            weight = _IDENTITY_WEIGHT if self._is_identity[self._edge_relations[links] // 2].any() else _LINK_WEIGHT
            yield _Comparison(weight, "facts", "A fact links them", adjacency.fact_indices[links].tolist())
        shared = edges[np.isin(adjacency.reverse_groups[edges], adjacency.reverse_groups[other_edges], kind="sort")]
        if len(shared):
            sizes = self._group_sizes[adjacency.reverse_groups[shared]]
            rarities = np.log(self._query_counts[self._edge_relations[shared]] / sizes)
            overlap = len(shared) / min(len(edges), len(other_edges))
            weight = overlap * min(_RARITY_FACTOR * float(rarities.sum()), _MAX_AGREEMENT_WEIGHT)
            text = f"They share {len(shared):,} of their {len(edges):,} and {len(other_edges):,} facts"
            yield _Comparison(weight, "facts", text, adjacency.fact_indices[shared[np.argsort(sizes)]].tolist())
        relations, other_relations = self._edge_relations[edges], self._edge_relations[other_edges]
        for relation in sorted(
            {*relations.tolist()} & {*other_relations.tolist()} - {*self._edge_relations[shared].tolist()}
        ):
            groups = edges[relations == relation], other_edges[other_relations == relation]
            # Two records of one entity can differ only as often as the relation has several answers.
            single_fraction = float(self._graph.relation_statistics[relation, 2])
            if single_fraction > 0.5 and len(groups[0]) == len(groups[1]) == 1:
                weight = log(max(1 - single_fraction, _MIN_CONFLICT_RATIO))
                rows = adjacency.fact_indices[np.concatenate(groups)].tolist()
                yield _Comparison(weight, "facts", "They differ in a relation that usually has one answer", rows)


def find_duplicates(
    graph: Graph, top: int, types: Sequence[str] | None, skipped: Sequence[EntityPair], run: MapStage = map_locally
) -> ResultList[DuplicatePair]:
    """Return at most `top` pairs of entities of `types` that may be one, likeliest first, except those of `skipped`."""
    if top < 1:
        raise QueryError(f"top must be at least 1, not {top}.")
    entities, results = graph.entities, ResultList(DuplicatePair)
    names = NameComparer(entities.names)
    linked_pairs = graph.facts[_find_identity_relations(graph)[graph.facts.relations]].table[:, [0, 2]]
    pairs = select_pairs(graph, names.words, entities.build_mask(types=types), linked_pairs)
    if not len(pairs):
        return results
    is_swapped = graph.degrees[pairs[:, 0]] < graph.degrees[pairs[:, 1]]
    pairs[is_swapped] = pairs[is_swapped, ::-1]
    rows = pa.table(list(pairs.T), ["first", "second"])
    table = pa.concat_tables(run(PairComparer, (graph, names), rows, _BATCH_SIZE))
    table = table.filter(table["log_odds"].to_numpy() >= logit(_MIN_PROBABILITY))
    table = table.sort_by([("log_odds", "descending"), ("first", "ascending"), ("second", "ascending")])
    comparer, skipped_keys = PairComparer(graph, names), {pair.key for pair in skipped}
    for first, second, log_odds in zip(*table[: top + len(skipped)].to_pydict().values(), strict=True):
        pair = DuplicatePair(
            first=entities.ids[first],
            second=entities.ids[second],
            first_name=entities.names[first],
            second_name=entities.names[second],
            probability=float(expit(log_odds)),
            evidence=[
                make_evidence(graph, signal, text, graph.facts[np.array(fact_rows[:_MAX_QUOTED_ITEMS], int)])
                for _, signal, text, fact_rows in comparer.compare_entities(first, second)
            ],
        )
        if pair.key not in skipped_keys:
            results.append(pair)
    return results[:top]


def _find_identity_relations(graph: Graph) -> np.ndarray:
    """Return [relations]: whether each relation's name says that its head is its tail."""
    return np.array([bool(_IDENTITY_RELATION.search(" ".join(split_words(name)))) for name in graph.relations.names])


def _have_equal_number(values: dict[str, float | None], other_values: dict[str, float | None], kind: str) -> bool:
    """Whether two sets of differently written values have one number, date or coordinate in common."""
    tolerance = _COORDINATE_TOLERANCE if kind in ("latitude", "longitude") else 0
    return any(
        number is not None and other is not None and isclose(number, other, abs_tol=tolerance)
        for number in values.values()
        for other in other_values.values()
    )


def _format_heaviest(weights: dict[str, float]) -> str:
    return ", ".join(sorted(weights, key=lambda name: -abs(weights[name]))[:_MAX_QUOTED_ITEMS])
