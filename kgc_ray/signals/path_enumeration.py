"""Bounded enumeration of the simple paths from an entity, for rule mining, scoring, evidence and COSIGN's pruning.

A prefix is a path that may be extended by one more edge. A path's rule body is its sequence of directed relations,
encoded as one integer with the digits `relation + 1` in base `2 * relation_count + 1`.

Every consumer visits the paths in the same way, and differs only in what it accumulates:

    for prefix in range(enumerate_prefixes(adjacency, source, limits, base, prefixes)):
        for group in get_next_groups(adjacency, prefixes, prefix):
            body, start, end = extend_prefix(adjacency, prefixes, prefix, group, base)
            for edge in range(start, end):
                if not is_visited(prefixes, prefix, adjacency.targets[edge]):
                    ...  # `prefix` followed by `edge` is a simple path with this `body`
"""

import numpy as np

from kgc_ray.graph.adjacency import RelationAdjacency
from kgc_ray.graph.jit import inlined, kernel
from kgc_ray.graph.lookups import get_edge_span

# Columns of the prefix table: the last entity, the row of the prefix without its last edge, that edge, the number of
# edges, the rule body, and the product of the sizes of the edge groups along the path. Row 0 is the empty path.
ENTITY, PARENT, EDGE, LENGTH, BODY, FAN_OUT_PRODUCT = range(6)
# Maximum number of prefixes of one source.
MAX_PREFIXES = 16_384
# Maximum size of an edge group that is followed in the first two hops.
MAX_NEAR_FAN_OUT = 8_192
# Maximum size of an edge group that is followed in later hops.
MAX_FAR_FAN_OUT = 64

# The limits that `choose_limits` tries for each hop, in order.
_LIMIT_CHOICES = (2**40, 2**16, 2**13, 2_048, 1_024, 512, 256, 128, 64, 32, 16)
# Maximum mean cost for one source of the second and each later hop, in edge visits.
_MAX_HOP_COSTS = (120_000, 25_000, 25_000, 25_000, 25_000)
# Cost of visiting an edge group, in edge visits.
_GROUP_COST = 8
# Number of sources on which the cost is estimated.
_COST_SAMPLE_SIZE = 200
# Maximum number of bits of an encoded rule body, which is an int64.
_MAX_BODY_BITS = 62


@inlined
def allocate_prefixes() -> np.ndarray:
    """Return an uninitialized prefix table, [MAX_PREFIXES, 6]."""
    return np.empty((MAX_PREFIXES, 6), np.int64)


@inlined
def get_next_groups(adjacency: RelationAdjacency, prefixes: np.ndarray, prefix: int) -> range:
    """Return the edge groups that leave the last entity of `prefix`, in the order of their relations."""
    entity = prefixes[prefix, ENTITY]
    return range(adjacency.group_offsets[entity], adjacency.group_offsets[entity + 1])


@inlined
def extend_prefix(
    adjacency: RelationAdjacency, prefixes: np.ndarray, prefix: int, group: int, base: int
) -> tuple[int, int, int]:
    """Return the rule body of `prefix` followed by `group`, and the group's edge span, which is empty if too large."""
    start, end = adjacency.edge_offsets[group], adjacency.edge_offsets[group + 1]
    max_fan_out = MAX_NEAR_FAN_OUT if prefixes[prefix, LENGTH] < 2 else MAX_FAR_FAN_OUT
    body = prefixes[prefix, BODY] * base + adjacency.relations[group] + 1
    return body, start, end if end - start <= max_fan_out else start


@inlined
def is_visited(prefixes: np.ndarray, prefix: int, entity: int) -> bool:
    """Return whether `entity` lies on `prefix`."""
    while prefix >= 0 and prefixes[prefix, ENTITY] != entity:
        prefix = prefixes[prefix, PARENT]
    return prefix >= 0


@kernel
def enumerate_prefixes(
    adjacency: RelationAdjacency, source: int, limits: np.ndarray, base: int, prefixes: np.ndarray
) -> int:
    """Fill `prefixes` in breadth-first order from `source`, and return their number, which is 0 for `NEW_ENTITY`.

    A path of n edges is a prefix if its fan-out product × the degree of its last entity is at most `limits[n - 1]`.
    """
    if source < 0:
        return 0
    prefixes[0, ENTITY] = source
    prefixes[0, PARENT] = prefixes[0, EDGE] = -1
    prefixes[0, LENGTH] = prefixes[0, BODY] = 0
    prefixes[0, FAN_OUT_PRODUCT] = 1
    prefix = 0
    prefix_count = 1
    while prefix < prefix_count and prefixes[prefix, LENGTH] < len(limits):
        length = prefixes[prefix, LENGTH]
        for group in get_next_groups(adjacency, prefixes, prefix):
            body, start, end = extend_prefix(adjacency, prefixes, prefix, group, base)
            fan_out_product = prefixes[prefix, FAN_OUT_PRODUCT] * (end - start)
            if fan_out_product > limits[length]:
                continue
            for edge in range(start, end):
                target = adjacency.targets[edge]
                target_start, target_end = get_edge_span(adjacency, target)
                if (
                    prefix_count < MAX_PREFIXES
                    and fan_out_product * (target_end - target_start) <= limits[length]
                    and not is_visited(prefixes, prefix, target)
                ):
                    prefixes[prefix_count, ENTITY] = target
                    prefixes[prefix_count, PARENT] = prefix
                    prefixes[prefix_count, EDGE] = edge
                    prefixes[prefix_count, LENGTH] = length + 1
                    prefixes[prefix_count, BODY] = body
                    prefixes[prefix_count, FAN_OUT_PRODUCT] = fan_out_product
                    prefix_count += 1
        prefix += 1
    return prefix_count


def choose_limits(adjacency: RelationAdjacency, max_length: int, base: int) -> np.ndarray:
    """Return the largest `limits` for `enumerate_prefixes` at which each hop stays within its maximum cost.

    Paths then have up to `len(limits) + 1 <= max_length` edges: more on a sparse graph and fewer on a dense one.
    """
    sources = np.random.default_rng(0).choice(adjacency.group_entities, _COST_SAMPLE_SIZE)
    limits: list[int] = []
    for max_cost in _MAX_HOP_COSTS[: min(max_length, int(_MAX_BODY_BITS / np.log2(base))) - 1]:
        for limit in _LIMIT_CHOICES:
            if _estimate_last_hop_cost(adjacency, sources, np.array([*limits, limit])) <= max_cost:
                limits.append(limit)
                break
        else:
            break
    return np.array(limits, np.int64)


@kernel
def _estimate_last_hop_cost(adjacency: RelationAdjacency, sources: np.ndarray, limits: np.ndarray) -> float:
    """Return the mean cost over `sources` of extending the longest prefixes."""
    prefixes = allocate_prefixes()
    cost = 0
    for source in sources:
        for prefix in range(enumerate_prefixes(adjacency, source, limits, 0, prefixes)):
            if prefixes[prefix, LENGTH] == len(limits):
                for group in get_next_groups(adjacency, prefixes, prefix):
                    _, start, end = extend_prefix(adjacency, prefixes, prefix, group, 0)
                    cost += _GROUP_COST + end - start
    return cost / len(sources)
