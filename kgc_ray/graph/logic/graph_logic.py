"""`GraphLogic`: vectorized operations on facts and queries, by the logic of each relation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kgc_ray.graph.facts import NEW_ENTITY, Facts, Queries
from kgc_ray.graph.logic.axioms import Axioms, read_axioms
from kgc_ray.graph.logic.description import RelationLogic
from kgc_ray.graph.logic.ordering import Ordering, learn_ordering
from kgc_ray.graph.logic.symmetry import learn_inverses
from kgc_ray.graph.logic.type_constraints import TypeConstraint, learn_type_constraint
from kgc_ray.graph.ragged import Ragged
from kgc_ray.graph.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class GraphLogic:
    """The logic of the relations of one graph. A relation's constraints are learned on first use and then cached."""

    entities: Vocabulary
    relations: Vocabulary
    facts: Facts
    _orderings: dict[int, Ordering | None] = field(default_factory=dict)  # by relation
    _type_constraints: dict[int, TypeConstraint | None] = field(default_factory=dict)  # by directed relation

    @cached_property
    def inverses(self) -> np.ndarray:
        """[relations]: the relation that states the same facts in reverse, which may be the relation itself, or -1."""
        return learn_inverses(self.facts, self._relation_rows, self.relations.ids, self._axioms)

    @property
    def is_symmetric(self) -> np.ndarray:
        """[relations]: whether a fact and its reverse state the same thing."""
        return np.asarray(self.inverses == np.arange(len(self.relations)))

    @cached_property
    def canonical_directions(self) -> np.ndarray:
        """[directed relations]: the lower index of each directed relation and its equivalent through `inverses`."""
        directed = np.arange(2 * len(self.relations))
        inverses = self.inverses.repeat(2)
        return np.where(inverses >= 0, np.minimum(directed, 2 * inverses + 1 - directed % 2), directed)

    @cached_property
    def is_hierarchy(self) -> np.ndarray:
        """[relations]: whether the relation is acyclic."""
        orderings = map(self._get_ordering, range(len(self.relations)))
        return np.array([bool(ordering and ordering.is_acyclic) for ordering in orderings], bool)

    @cached_property
    def is_transitive(self) -> np.ndarray:
        """[relations]: whether a path of the relation's facts implies the fact between its ends."""
        orderings = map(self._get_ordering, range(len(self.relations)))
        return np.array([bool(ordering and ordering.is_transitive) for ordering in orderings], bool)

    def reverse(self, facts: Facts) -> Facts:
        """Return each fact's equivalent with head and tail swapped, or the fact itself if its relation has none."""
        inverses = self.inverses[facts.relations]
        reverses = np.stack([facts.tails, inverses, facts.heads, facts.times], axis=1, dtype=facts.table.dtype)
        return Facts(np.where(inverses[:, None] >= 0, reverses, facts.table))

    def canonicalize(self, facts: Facts) -> Facts:
        """Return each fact or its reverse, so that both give the same row."""
        reverses = self.reverse(facts)
        is_reversed = np.where(
            reverses.relations == facts.relations, reverses.heads < facts.heads, reverses.relations < facts.relations
        )
        return Facts(np.where(is_reversed[:, None], reverses.table, facts.table))

    def assign_units(self, facts: Facts) -> np.ndarray:
        """Return [facts]: consecutive indices from 0, equal only for copies of a fact and of its reverse."""
        return np.unique(self.canonicalize(facts).table, axis=0, return_inverse=True)[1].ravel()

    def add_reverses(self, facts: Facts) -> Facts:
        """Return the distinct facts among `facts` and their reverses, sorted."""
        return Facts.concatenate([facts, self.reverse(facts)]).deduplicate()

    def find_violations(self, facts: Facts) -> np.ndarray:
        """Return whether each fact closes a cycle or violates a type constraint. No fact of the graph does."""
        return np.asarray(self.find_cycles(facts) | self.find_type_violations(facts))

    def find_cycles(self, facts: Facts, *, include_known: bool = False) -> np.ndarray:
        """Return whether each fact closes a forbidden cycle. A fact of the graph does only if `include_known`."""
        closes_cycle = np.zeros(len(facts), bool)
        for relation, rows in _iterate_groups(facts.relations):
            if ordering := self._get_ordering(relation):
                closes_cycle[rows] = ordering.find_cycles(facts[rows], include_known)
        return closes_cycle

    def find_type_violations(self, facts: Facts, *, include_known: bool = False) -> np.ndarray:
        """Return whether each fact's head or tail has types, but none that its relation allows at that end.

        An entity that the graph already has at that end of the relation is exempt, unless `include_known`.
        """
        queries, answers = facts.to_queries()
        return np.asarray(self._check_types(answers, queries.relations, include_known).reshape(2, -1).any(axis=0))

    def find_implied(self, facts: Facts) -> np.ndarray:
        """Return whether each fact's relation is transitive, and two or more of its facts lead from head to tail."""
        is_implied = np.zeros(len(facts), bool)
        for relation, rows in _iterate_groups(facts.relations):
            if ordering := self._get_ordering(relation):
                is_implied[rows] = ordering.find_implied(facts[rows])
        return is_implied

    def find_implying_paths(self, facts: Facts) -> dict[int, Facts]:
        """Return, by the row of each implied fact, a shortest path that implies it.

        A fact of the path may be in the graph only as its reverse.
        """
        paths = {}
        for row in np.flatnonzero(self.find_implied(facts)).tolist():
            if ordering := self._get_ordering(int(facts.relations[row])):
                entities = ordering.find_implying_entities(facts[row : row + 1])
                if len(entities):
                    table = np.tile(facts.table[row], (len(entities) - 1, 1))
                    table[:, 0], table[:, 2] = entities[:-1], entities[1:]
                    paths[row] = Facts(table)
        return paths

    def mask_violations(self, queries: Queries) -> np.ndarray:
        """Return [queries, entities]: `find_violations` for every answer of each query."""
        mask = np.zeros((len(queries), len(self.entities)), bool)
        for relation, rows in _iterate_groups(queries.relations):
            if constraint := self._get_type_constraint(relation):
                mask[rows] = constraint.find_violations(np.arange(len(self.entities)), self.entities.types)
        rows = np.flatnonzero(queries.entities != NEW_ENTITY)
        mask[rows[self._check_types(queries.entities[rows], queries.relations[rows] ^ 1, False)]] = True
        for row, ordering, arguments in self._iterate_ordered_queries(queries):
            mask[row, ordering.list_cyclic_answers(*arguments)] = True
        return mask

    def mask_implied(self, queries: Queries) -> np.ndarray:
        """Return [queries, entities]: `find_implied` for every answer of each query."""
        mask = np.zeros((len(queries), len(self.entities)), bool)
        for row, ordering, arguments in self._iterate_ordered_queries(queries):
            mask[row, ordering.list_implied_answers(*arguments)] = True
        return mask

    def describe(self) -> list[RelationLogic]:
        """Return the logic of each relation that has any, in the order of `relations`."""
        descriptions = map(self._describe_relation, range(len(self.relations)))
        return [description for description in descriptions if description.text]

    def _describe_relation(self, relation: int) -> RelationLogic:
        ordering, inverse = self._get_ordering(relation), self.inverses[relation]
        has_inverse = inverse not in (-1, relation)
        tail_types, head_types = (
            [self.entities.type_names[index] for index in constraint.allowed_types] if constraint else []
            for constraint in map(self._get_type_constraint, (2 * relation, 2 * relation + 1))
        )
        return RelationLogic(
            relation=self.relations.ids[relation],
            relation_name=self.relations.names[relation],
            symmetric=inverse == relation,
            inverse=self.relations.ids[inverse] if has_inverse else None,
            inverse_name=self.relations.names[inverse] if has_inverse else None,
            asymmetric=bool(ordering and ordering.is_asymmetric),
            acyclic=bool(ordering and ordering.is_acyclic),
            transitive=bool(ordering and ordering.is_transitive),
            head_types=head_types,
            tail_types=tail_types,
        )

    @cached_property
    def _axioms(self) -> list[Axioms]:
        return read_axioms(self.relations)

    @cached_property
    def _relation_rows(self) -> Ragged:
        sizes = np.bincount(self.facts.relations, minlength=len(self.relations))
        return Ragged(np.argsort(self.facts.relations, kind="stable").astype(np.int32), sizes)

    @cached_property
    def _type_sizes(self) -> np.ndarray:
        return np.bincount(self.entities.types.values, minlength=len(self.entities.type_names))

    def _collect_facts(self, relation: int) -> Facts:
        """Return the distinct facts of `relation`, including those that its inverse states."""
        facts, inverse = self.facts[self._relation_rows[relation]], self.inverses[relation]
        if inverse < 0:
            return facts
        return Facts.concatenate([facts, self.reverse(self.facts[self._relation_rows[inverse]])]).deduplicate()

    def _get_ordering(self, relation: int) -> Ordering | None:
        if relation not in self._orderings:
            inverse = self.inverses[relation]
            axioms = [self._axioms[index] for index in (relation, inverse) if index >= 0]
            self._orderings[relation] = learn_ordering(self._collect_facts(relation), axioms, inverse == relation)
        return self._orderings[relation]

    def _get_type_constraint(self, directed_relation: int) -> TypeConstraint | None:
        """Return the constraint on the answers of `directed_relation`."""
        if self.entities.type_names and directed_relation not in self._type_constraints:
            relation, is_head_query = divmod(directed_relation, 2)
            facts, axioms = self._collect_facts(relation), self._axioms[relation]
            answers, declared = (facts.heads, axioms.head_types) if is_head_query else (facts.tails, axioms.tail_types)
            is_declared = (
                np.isin(self.entities.type_names, declared) if declared else np.zeros(len(self._type_sizes), bool)
            )
            constraint = learn_type_constraint(answers, self.entities.types, self._type_sizes, is_declared)
            self._type_constraints[directed_relation] = constraint
        return self._type_constraints.get(directed_relation)

    def _check_types(self, answers: np.ndarray, directed_relations: np.ndarray, include_known: bool) -> np.ndarray:
        is_violation = np.zeros(len(answers), bool)
        for relation, rows in _iterate_groups(directed_relations):
            if constraint := self._get_type_constraint(relation):
                types = self.entities.types.take(answers[rows])
                is_violation[rows] = constraint.find_violations(answers[rows], types, include_known)
        return is_violation

    def _iterate_ordered_queries(self, queries: Queries) -> Iterator[tuple[int, Ordering, tuple[int, int, bool]]]:
        """Yield each query whose relation has an ordering: its row, that, and (entity, time, is_head_query)."""
        for row, relation in enumerate(queries.relations.tolist()):
            if queries.entities[row] != NEW_ENTITY and (ordering := self._get_ordering(relation // 2)):
                yield row, ordering, (int(queries.entities[row]), int(queries.times[row]), relation % 2 == 1)


def _iterate_groups(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct value of `keys` with its indices."""
    order = np.argsort(keys, kind="stable")
    distinct_keys, starts = np.unique(keys[order], return_index=True)
    return zip(distinct_keys.tolist(), np.split(order, starts[1:]), strict=False)
