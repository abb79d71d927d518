"""Learning of whether a relation is acyclic and whether it is transitive, and the facts that this rules out or implies.

A fact on a cycle is one that acyclicity would have excluded, had it been missing. The fraction of such facts is
therefore the leave-one-out estimate of the constraint's error.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.logic.axioms import Axioms
from kgc_ray.graph.logic.digraph import Digraph
from kgc_ray.graph.logic.rules import is_rule_supported

# Minimum number of facts from which acyclicity is learned: in any relation, and in a tree-like one.
_MIN_FACT_COUNT = 200
_MIN_FACT_COUNT_OF_TREE = 30
# Minimum fraction of facts that are part of a path of two facts. Without such paths, acyclicity is vacuous.
_MIN_CHAINED_FRACTION = 0.4
# Maximum fraction of facts on cycles: in any relation, in a tree-like one, and in one that is declared or named so.
_MAX_CYCLIC_FRACTION = 0.005
_MAX_CYCLIC_FRACTION_OF_TREE = 0.05
_MAX_CYCLIC_FRACTION_IF_DECLARED = 0.2
# Maximum mean number of parents, not counting shortcuts to grandparents: in a tree-like relation, and in one whose
# cycles are attributed to wrong facts.
_MAX_TREE_PARENT_COUNT = 1.25
_MAX_NOISY_TREE_PARENT_COUNT = 1.1
# A tree-like relation is transitive if it has this many shortcuts, and they are this fraction of its surplus parents.
_MIN_SHORTCUT_COUNT = 5
_MIN_SHORTCUT_FRACTION = 0.1
# Maximum number of edges sampled for the statistics of paths, and of parents examined for each.
_MAX_SAMPLE_SIZE = 10_000
_MAX_SAMPLED_PARENTS = 32


@dataclass(frozen=True, eq=False)
class Ordering:
    """The order properties of one relation that is acyclic, asymmetric or transitive."""

    digraph: Digraph  # its facts
    is_acyclic: bool
    is_asymmetric: bool  # true if `is_acyclic`
    is_transitive: bool
    is_irreflexive: bool  # whether a self-loop counts as a cycle

    @cached_property
    def consistent_digraph(self) -> Digraph:
        """The facts from which conclusions are drawn: in an acyclic relation, a fact on a cycle may be wrong."""
        edges = self.digraph.successors
        return self.digraph.select_edges(
            ~self.digraph.is_on_cycle if self.is_acyclic else edges.row_indices != edges.values
        )

    def find_cycles(self, facts: Facts, include_known: bool) -> np.ndarray:
        """Return whether each of `facts` closes a cycle. A known fact does so only if `include_known`."""
        heads, tails = self._find_nodes(facts)
        is_self_loop = facts.heads == facts.tails
        is_known = self.digraph.has_edges(heads, tails)
        closes_cycle = self.digraph.has_edges(tails, heads) & self.is_asymmetric
        if self.is_acyclic:
            closes_cycle |= self.consistent_digraph.has_paths(tails, heads)
            known_keys = heads[is_known] * len(self.digraph.node_keys) + tails[is_known]
            closes_cycle[is_known] = self.digraph.is_on_cycle[np.searchsorted(self.digraph.edge_keys, known_keys)]
        return np.where(is_self_loop, self.is_irreflexive, closes_cycle) & (include_known | ~is_known)

    def find_implied(self, facts: Facts) -> np.ndarray:
        """Return whether each of `facts` follows by transitivity."""
        if not self.is_transitive:
            return np.zeros(len(facts), bool)
        return self.consistent_digraph.has_paths(*self._find_nodes(facts))

    def find_implying_entities(self, fact: Facts) -> np.ndarray:
        """Return the entities along a shortest path that implies the single `fact`, which `find_implied` accepts."""
        [head], [tail] = self._find_nodes(fact)
        return self.digraph.get_entities(np.array(self.consistent_digraph.find_path(int(head), int(tail)), np.int64))

    def list_cyclic_answers(self, entity: int, time: int, is_head_query: bool) -> np.ndarray:
        """Return the unknown answers that close a cycle, for the query about `entity` at `time`."""
        answers = [np.array([entity] if self.is_irreflexive else [], np.int64)]
        node = int(self.digraph.find_nodes(np.array([entity]), np.array([time]))[0])
        if node < 0:
            return answers[0]
        forward, backward = _orient(self.digraph, is_head_query), _orient(self.digraph, not is_head_query)
        if self.is_asymmetric:
            answers.append(backward.get_entities(backward.successors[node]))
        if self.is_acyclic:
            answers.append(_orient(self.consistent_digraph, not is_head_query).list_reachable_entities(node))
        cyclic_answers = np.concatenate(answers)
        return cyclic_answers[~np.isin(cyclic_answers, forward.get_entities(forward.successors[node]))]

    def list_implied_answers(self, entity: int, time: int, is_head_query: bool) -> np.ndarray:
        """Return the answers that follow by transitivity, for the query about `entity` at `time`."""
        node = int(self.digraph.find_nodes(np.array([entity]), np.array([time]))[0])
        if node < 0 or not self.is_transitive:
            return np.zeros(0, np.int64)
        return _orient(self.consistent_digraph, is_head_query).list_reachable_entities(node)

    def _find_nodes(self, facts: Facts) -> tuple[np.ndarray, np.ndarray]:
        return self.digraph.find_nodes(facts.heads, facts.times), self.digraph.find_nodes(facts.tails, facts.times)


def learn_ordering(facts: Facts, axioms: list[Axioms], is_symmetric: bool) -> Ordering | None:
    """Return the order properties of the relation with the distinct `facts`, or None if it has none.

    `axioms` are those of the relation and of its inverse.
    """
    is_transitive = any(declared.is_transitive for declared in axioms)
    is_asymmetric = not is_symmetric and any(declared.is_asymmetric for declared in axioms)
    is_acyclic = False
    is_link = facts.heads != facts.tails
    if not is_symmetric and is_link.any():
        # The facts of a single time are too few to show the shape of a relation.
        links = facts[is_link].drop_times() if facts.times.any() else facts[is_link]
        has_name = any(declared.has_hierarchy_name for declared in axioms)
        is_acyclic, is_transitive = _classify_links(links, is_transitive, has_name)
    if not (is_acyclic or is_asymmetric or is_transitive):
        return None
    is_asymmetric |= is_acyclic
    is_irreflexive = is_asymmetric and bool((~is_link).sum() <= _MAX_CYCLIC_FRACTION * len(facts))
    return Ordering(Digraph.from_facts(facts), is_acyclic, is_asymmetric, is_transitive, is_irreflexive)


def _classify_links(links: Facts, is_declared_transitive: bool, has_name: bool) -> tuple[bool, bool]:
    """Return whether the relation with the undated facts `links`, none a self-loop, is acyclic and is transitive."""
    is_chained = np.isin(links.tails, links.heads) | np.isin(links.heads, links.tails)
    is_declared = is_declared_transitive or (has_name and bool(is_chained.any()))
    if not is_declared and (len(links) < _MIN_FACT_COUNT_OF_TREE or is_chained.mean() < _MIN_CHAINED_FRACTION):
        return False, False
    digraph = Digraph.from_facts(links)
    cyclic_fraction = digraph.is_on_cycle.mean()
    if is_declared:
        is_acyclic = bool(cyclic_fraction <= _MAX_CYCLIC_FRACTION_IF_DECLARED)
        return is_acyclic, is_acyclic or is_declared_transitive
    if cyclic_fraction > _MAX_CYCLIC_FRACTION_OF_TREE:
        return False, False

    digraph = _orient(digraph, not digraph.points_to_roots)
    edges = np.random.default_rng(0).choice(len(links), min(len(links), _MAX_SAMPLE_SIZE), replace=False)
    shortcut_count = _find_shortcuts(digraph, edges).mean() * len(links)
    child_count = np.count_nonzero(digraph.successors.lengths)
    parent_count = (len(links) - shortcut_count) / child_count
    if cyclic_fraction > _MAX_CYCLIC_FRACTION and parent_count > _MAX_NOISY_TREE_PARENT_COUNT:
        return False, False
    is_tree = bool(parent_count <= _MAX_TREE_PARENT_COUNT)
    has_shortcuts = shortcut_count >= max(_MIN_SHORTCUT_COUNT, _MIN_SHORTCUT_FRACTION * (len(links) - child_count))
    is_transitive = bool(is_tree and has_shortcuts) or _is_transitively_closed(digraph, edges)
    return is_tree or is_transitive or len(links) >= _MIN_FACT_COUNT, is_transitive


def _find_shortcuts(digraph: Digraph, edges: np.ndarray) -> np.ndarray:
    """Return whether a path of two edges connects the ends of each of `edges`."""
    successors = digraph.successors
    parents = successors.truncate(_MAX_SAMPLED_PARENTS).take(successors.row_indices[edges])
    return parents.sum_rows(digraph.has_edges(parents.values, successors.values[edges][parents.row_indices])) > 0


def _is_transitively_closed(digraph: Digraph, edges: np.ndarray) -> bool:
    """Return whether an edge connects the ends of most of the paths of two edges that start with one of `edges`."""
    successors = digraph.successors
    grandparents = successors.truncate(_MAX_SAMPLED_PARENTS).take(successors.values[edges])
    sources = successors.row_indices[edges][grandparents.row_indices]
    ends = np.divmod(np.unique(sources * len(successors) + grandparents.values), len(successors))
    return len(sources) > 0 and is_rule_supported(float(digraph.has_edges(*ends).mean()), len(ends[0]))


def _orient(digraph: Digraph, is_transposed: bool) -> Digraph:
    return digraph.transposed if is_transposed else digraph
