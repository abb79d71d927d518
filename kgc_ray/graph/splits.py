"""Random and chronological splits for a graph that has no validation or test facts."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from kgc_ray.graph.facts import NO_TIME, Facts
from kgc_ray.graph.inverses import find_inverse_pairs

# Default fraction of the facts in each held-out split.
HELD_OUT_FRACTION = 0.05
# Maximum target size of a held-out split, in facts.
MAX_HELD_OUT = 20_000


def compute_held_out_count(fact_count: int, fraction: float = HELD_OUT_FRACTION) -> int:
    """Return the target size of one held-out split: `fraction` of `fact_count`, from 1 to `MAX_HELD_OUT`."""
    return min(max(round(fraction * fact_count), 1), MAX_HELD_OUT)


def select_target_facts(facts: Facts, relations: Sequence[int]) -> Facts:
    """Return the `facts` of the target relations `relations`, or all of them if there is no target."""
    return facts[np.isin(facts.relations, relations)] if len(relations) else facts


def find_cutoff_day(times: np.ndarray, count: int) -> int:
    """Return the last day on or after which at least `count` of `times` lie, but not the first day of several."""
    days, day_sizes = np.unique(times[times != NO_TIME], return_counts=True)
    later_day_count = int(np.searchsorted(np.cumsum(day_sizes[::-1]), count))
    return int(days[min(max(len(days) - 1 - later_day_count, 1), len(days) - 1)])


def split_facts(
    facts: Facts,
    held_out_split_count: int,
    fraction: float = HELD_OUT_FRACTION,
    *,
    separate_inverses: bool = False,
    allow_unseen_entities: bool = False,
    relations: Sequence[int] = (),
) -> list[Facts]:
    """Return the training facts, followed by `held_out_split_count` random splits of about `fraction` each.

    Every relation keeps a training fact, and so does every entity unless `allow_unseen_entities`. A fact and its
    inverse fact go to the same split unless `separate_inverses`. With `relations`, only their facts and the
    inverses of those are held out, and `fraction` is of their facts. The result is deterministic.
    """
    # Facts connected by inverse pairs form a group. Groups are held out in the order of their random ranks.
    pairs = (np.zeros(0, int),) * 2 if separate_inverses else find_inverse_pairs(facts)
    pair_matrix = coo_array((np.ones(len(pairs[0]), bool), pairs), shape=(len(facts), len(facts)))
    group_count, groups = connected_components(pair_matrix, directed=False)
    group_ranks = np.random.default_rng(0).permutation(group_count)
    is_eligible = np.isin(facts.relations, relations) if len(relations) else np.ones(len(facts), bool)
    if len(relations):  # other groups rank last, so that they are the training facts that their entities keep
        is_context = np.bincount(groups, is_eligible) == 0
        group_ranks = np.argsort(np.lexsort((group_ranks, is_context)))
    fact_ranks = group_ranks[groups]

    # Of the groups that contain a relation or entity, the one with the highest rank stays in the training split.
    is_required = np.zeros(group_count, bool)
    occurrences = [(facts.relations, fact_ranks)]
    if not allow_unseen_entities:
        occurrences.append((facts.table[:, [0, 2]].ravel(), np.repeat(fact_ranks, 2)))
    for indices, ranks in occurrences:
        max_ranks = np.full(indices.max() + 1, -1)
        np.maximum.at(max_ranks, indices, ranks)
        is_required[max_ranks[max_ranks >= 0]] = True

    group_sizes = np.where(is_required, 0, np.bincount(fact_ranks[is_eligible], minlength=group_count))
    max_split_size = max(group_sizes.sum() // held_out_split_count, 1)
    split_size = min(compute_held_out_count(int(is_eligible.sum()), fraction), max_split_size)
    group_splits = (np.cumsum(group_sizes) - group_sizes) // split_size + 1
    group_splits[(group_sizes == 0) | (group_splits > held_out_split_count)] = 0
    return [facts[group_splits[fact_ranks] == split] for split in range(held_out_split_count + 1)]
