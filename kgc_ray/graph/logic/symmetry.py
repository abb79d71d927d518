"""Learning of symmetric relations and of pairs of inverse relations."""

import numpy as np

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.inverses import find_reversed_pairs
from kgc_ray.graph.logic.axioms import Axioms
from kgc_ray.graph.logic.rules import MIN_CONFIDENCE, is_rule_supported
from kgc_ray.graph.ragged import Ragged

# The quantile of degree up to which facts are tested separately for their reverses.
_LOW_DEGREE_QUANTILE = 0.25
# The confidence that those facts must exceed. It is below `MIN_CONFIDENCE`, since missing facts lower the degree.
_LOW_DEGREE_CONFIDENCE = 0.5


def learn_inverses(facts: Facts, relation_rows: Ragged, relation_ids: list[str], axioms: list[Axioms]) -> np.ndarray:
    """Return [relations]: each relation's inverse, which is itself if it is symmetric, or -1.

    The mapping is an involution. Declarations take precedence, then symmetry, then the higher confidence.
    `relation_rows` has a row for each relation, of its indices in `facts`.
    """
    index_by_id = {id_: index for index, id_ in enumerate(relation_ids)}
    pairs = [(relation, relation) for relation, declared in enumerate(axioms) if declared.is_symmetric]
    for relation, declared in enumerate(axioms):
        pairs += [(relation, index_by_id[id_]) for id_ in declared.inverse_ids if id_ in index_by_id]
    inverses = np.full(len(relation_ids), -1)
    for first, second in pairs + _list_supported_pairs(facts, relation_rows):
        if inverses[first] == inverses[second] == -1:
            inverses[first], inverses[second] = second, first
    return inverses


def _list_supported_pairs(facts: Facts, relation_rows: Ragged) -> list[tuple[int, int]]:
    """Return the pairs of relations that reverse each other's facts: symmetric ones first, then by confidence."""
    is_link = facts.heads != facts.tails
    rows, reverse_rows = find_reversed_pairs(facts)
    rows, reverse_rows = rows[is_link[rows]], reverse_rows[is_link[rows]]
    relation_count = len(relation_rows)
    pair_keys = facts.relations[rows].astype(np.int64) * relation_count + facts.relations[reverse_rows]
    keys, counts = np.unique(pair_keys, return_counts=True)
    firsts, seconds = np.divmod(keys, relation_count)
    sizes = np.bincount(facts.relations[is_link], minlength=relation_count)
    instance_counts = np.maximum(sizes[firsts], sizes[seconds])
    confidences = counts / instance_counts
    # A reciprocated pair is one observation, although both of its facts are counted.
    instance_counts = instance_counts - np.where(firsts == seconds, counts / 2, 0)
    has_symmetric_reverse = np.zeros(len(facts), bool)
    has_symmetric_reverse[rows[facts.relations[rows] == facts.relations[reverse_rows]]] = True

    pairs = []
    candidates = np.flatnonzero((firsts <= seconds) & (confidences >= MIN_CONFIDENCE))
    for index in sorted(candidates, key=lambda index: (firsts[index] != seconds[index], -confidences[index])):
        first, second = int(firsts[index]), int(seconds[index])
        if is_rule_supported(confidences[index], instance_counts[index]) and (
            first != second
            or _is_reciprocated_at_low_degree(facts[relation_rows[first]], has_symmetric_reverse[relation_rows[first]])
        ):
            pairs.append((first, second))
    return pairs


def _is_reciprocated_at_low_degree(facts: Facts, has_reverse: np.ndarray) -> bool:
    """Return whether most `facts` of the entities with few neighbours have their reverse.

    A directed relation can be mostly reciprocated by chance, but only between entities of high degree.
    """
    is_link = facts.heads != facts.tails
    ends, has_reverse = facts.table[is_link][:, [0, 2]], has_reverse[is_link]
    degrees = np.bincount(ends.ravel(), np.repeat(np.where(has_reverse, 0.5, 1), 2))[ends].min(axis=1)
    return bool(has_reverse[degrees <= np.quantile(degrees, _LOW_DEGREE_QUANTILE)].mean() > _LOW_DEGREE_CONFIDENCE)
