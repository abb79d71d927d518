"""Learning of the types that the heads or the tails of a relation may have: its domain or its range."""

from dataclasses import dataclass

import numpy as np

from kgc_ray.graph.ragged import Ragged, find_sorted

# Minimum number of facts with a typed entity from which a constraint is learned.
_MIN_FACT_COUNT = 30
# Maximum leave-one-out estimate of the fraction of facts whose entity has only types that no other fact has.
_MAX_UNSEEN_FRACTION = 0.002
# A type is noise if its entities have at most this many facts each, relative to those of the most common type...
_MAX_NOISE_RATE = 0.05
# ...and the entities with only such types have at most this fraction of the facts.
_MAX_NOISE_FRACTION = 0.03
# Minimum fraction of the facts that must agree with a declared domain or range.
_MIN_DECLARED_AGREEMENT = 0.9


@dataclass(frozen=True, eq=False)
class TypeConstraint:
    """The types that the answers of one directed relation may have. An entity with no type satisfies it."""

    allowed_types: np.ndarray  # type indices, in descending order of their number of facts
    exceptions: np.ndarray  # sorted: the known answers that have no allowed type

    def find_violations(self, entities: np.ndarray, types: Ragged, include_known: bool = False) -> np.ndarray:
        """Return whether each of `entities`, with the same row of `types`, violates the constraint.

        An entity that is already an answer of the relation does so only if `include_known`.
        """
        is_violation = (types.lengths > 0) & (types.sum_rows(np.isin(types.values, self.allowed_types)) == 0)
        if not include_known:
            is_violation[is_violation] = find_sorted(self.exceptions, entities[is_violation]) < 0
        return np.asarray(is_violation)


def learn_type_constraint(
    answers: np.ndarray, entity_types: Ragged, type_sizes: np.ndarray, is_declared: np.ndarray
) -> TypeConstraint | None:
    """Return the constraint that `answers` [facts] support, or None.

    `entity_types` has a row for each entity. `type_sizes` [types] is the number of entities of each type, and
    `is_declared` [types] is the domain or range in the schema.
    """
    entities, fact_counts = np.unique(answers[entity_types.lengths[answers] > 0], return_counts=True)
    types = entity_types.take(entities)
    fact_count = fact_counts.sum()
    if not fact_count:
        return None
    type_fact_counts = np.bincount(types.values, fact_counts[types.row_indices], len(type_sizes))

    def lacks_types(type_mask: np.ndarray) -> np.ndarray:
        return types.sum_rows(type_mask[types.values]) == 0

    if fact_counts[~lacks_types(is_declared)].sum() < _MIN_DECLARED_AGREEMENT * fact_count:
        if fact_count < _MIN_FACT_COUNT:
            return None
        is_declared = np.zeros_like(is_declared)

    rates = type_fact_counts / np.maximum(type_sizes, 1)
    is_allowed = is_declared | (rates > _MAX_NOISE_RATE * rates[type_fact_counts.argmax()])
    if fact_counts[lacks_types(is_allowed)].sum() > _MAX_NOISE_FRACTION * fact_count:
        is_allowed |= type_fact_counts > 0
    is_exception = lacks_types(is_allowed)
    unseen_count = (lacks_types(is_declared | (type_fact_counts > 1)) & ~is_exception).sum()
    if is_allowed.all() or unseen_count > _MAX_UNSEEN_FRACTION * fact_count:
        return None
    allowed_types = np.flatnonzero(is_allowed)
    order = np.argsort(-type_fact_counts[allowed_types], kind="stable")
    return TypeConstraint(allowed_types[order], entities[is_exception])
