"""The reasons to doubt a known fact, and to prefer its replacement."""

from collections.abc import Iterator

import numpy as np
from scipy.stats import rankdata

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import Graph
from kgc_ray.inference.audit.features import PATH_COUNT_FEATURE, PEER_SIMILARITY_FEATURES
from kgc_ray.inference.audit.folds import Folds
from kgc_ray.inference.formatting import format_evidence
from kgc_ray.inference.schemas import Evidence
from kgc_ray.scorer import EvidencePath

_MIN_USUAL_FRACTION = 0.7  # of a relation's facts that follow a pattern, for an exception to be evidence
_MAX_QUOTED_FACTS = 2  # in one item of evidence
_ENDS = ("head", "tail")


class DoubtDescriber:
    """Compares facts with the other facts of their relation."""

    def __init__(self, folds: Folds, features: np.ndarray) -> None:
        """`features` [facts, leading features] are the out-of-fold features of the graph's facts."""
        self._graph = graph = folds.graph
        self._mentions = folds.attributes.mentions
        self._is_restated, self._restated_fractions = folds.measure_restatement()
        facts = graph.facts
        self._is_linked = features[:, PATH_COUNT_FEATURE] > 0
        relation_sizes = np.maximum(graph.relation_sizes, 1)
        self._linked_fractions = np.bincount(facts.relations, self._is_linked, len(relation_sizes)) / relation_sizes
        self._percentiles = np.zeros((len(facts), len(_ENDS)))
        for rows in np.split(np.argsort(facts.relations), np.cumsum(graph.relation_sizes)[:-1]):
            self._percentiles[rows] = rankdata(features[rows][:, PEER_SIMILARITY_FEATURES], "max", axis=0) / len(rows)
        queries, _ = facts.to_queries()
        self._spans = np.reshape(
            graph.get_answer_spans(queries), (2, len(_ENDS), -1)
        ).T  # [facts, ends, start and size]
        single_counts = np.bincount(queries.relations, self._spans[..., 1].T.ravel() == 1, 2 * len(relation_sizes))
        self._single_fractions = single_counts.reshape(-1, len(_ENDS)) / relation_sizes[:, None]

    def describe_facts(self, rows: np.ndarray, replacements: Facts) -> list[list[Evidence]]:
        """Return the evidence for the facts at `rows`. A fact without a replacement has itself in `replacements`."""
        facts, logic = self._graph.facts[rows], self._graph.logic
        violations = {
            "It closes a cycle in a hierarchy.": logic.find_cycles(facts, include_known=True),
            "The type of its head or tail is unusual for the relation.": logic.find_type_violations(
                facts, include_known=True
            ),
        }
        return [
            [
                *(self._make_evidence("logic", text) for text, is_violated in violations.items() if is_violated[index]),
                *self._describe_doubts(row),
                *self._describe_replacement(row, *replacements.table[index, [0, 2]].tolist()),
            ]
            for index, row in enumerate(rows.tolist())
        ]

    def _describe_doubts(self, row: int) -> Iterator[Evidence]:
        graph = self._graph
        head, relation, tail, _ = graph.facts.table[row].tolist()
        names = graph.entities.names[head], graph.entities.names[tail]
        for end in range(len(_ENDS)):
            fraction = self._single_fractions[relation, end]
            if fraction >= _MIN_USUAL_FRACTION and self._spans[row, end, 1] > 1:
                text = f"In {fraction:.0%} of the relation's facts the {_ENDS[end]} has no other {_ENDS[1 - end]}. Here"
                yield self._make_evidence("conflict", text, self._list_siblings(row, end))
        if (fraction := self._restated_fractions[row]) >= _MIN_USUAL_FRACTION and not self._is_restated[row]:
            text = f"{fraction:.0%} of the relation's facts are also stated in reverse or by a synonym, but not this."
            yield self._make_evidence("reverse", text)
        if (fraction := self._linked_fractions[relation]) >= _MIN_USUAL_FRACTION and not self._is_linked[row]:
            text = f"No other fact, neighbour or mention links them, unlike {fraction:.0%} of the relation's pairs."
            yield self._make_evidence("paths", text)
        has_peers = self._spans[row, ::-1, 1] > 1
        if not has_peers.any():
            yield self._make_evidence("peers", f"Neither {names[0]} nor {names[1]} has another fact in this role.")
            return
        end = int(np.argmin(np.where(has_peers, self._percentiles[row], np.inf)))
        text = (
            f"{names[end]} is unlike the others that {names[1 - end]} has in this role: "
            f"{1 - self._percentiles[row, end]:.0%} of the relation's facts fit better. Compare"
            if self._percentiles[row, end] < 0.5
            else f"{names[end]} resembles the others that {names[1 - end]} has in this role. Compare"
        )
        yield self._make_evidence("peers", text, self._list_siblings(row, 1 - end))

    def _describe_replacement(self, row: int, head: int, tail: int) -> Iterator[Evidence]:
        graph = self._graph
        old_head, _, old_tail, _ = graph.facts.table[row].tolist()
        if (head, tail) == (old_head, old_tail):
            return
        kept, new = (head, tail) if head == old_head else (tail, head)
        names = graph.entities.names
        mentions = self._mentions[slice(*np.searchsorted(self._mentions[:, 0], [kept, kept + 1]))]
        if new in mentions[:, 2]:
            yield self._make_evidence("replacement", f"The text of {names[kept]} mentions {names[new]}.")
        middles = np.setdiff1d(np.intersect1d(graph.neighbours[kept], graph.neighbours[new]), [old_head, old_tail])
        if len(middles):
            middle = middles[graph.degrees[middles].argmin()]
            path = np.array([self._find_fact(kept, middle), self._find_fact(new, middle)])
            yield self._make_evidence("replacement", f"A path leads to {names[new]}", path)

    def _find_fact(self, entity: int, neighbour: int) -> int:
        adjacency = self._graph.adjacency
        return int(
            adjacency.fact_indices[adjacency.targets.starts[entity] + (adjacency.targets[entity] == neighbour).argmax()]
        )

    def _list_siblings(self, row: int, end: int) -> np.ndarray:
        """Return some other facts with the relation, the time and the head (`end=0`) or tail of the fact at `row`."""
        start, size = self._spans[row, end]
        rows = self._graph.adjacency.fact_indices[start : start + min(size, _MAX_QUOTED_FACTS + 1)]
        return np.asarray(rows[rows != row][:_MAX_QUOTED_FACTS])

    def _make_evidence(self, signal: str, text: str, rows: np.ndarray | None = None) -> Evidence:
        return make_evidence(self._graph, signal, text, None if rows is None else self._graph.facts[rows])


def make_evidence(graph: Graph, signal: str, text: str, facts: Facts | None = None) -> Evidence:
    """Return the statement `text`, followed by `facts` if there are any."""
    if not facts:
        return Evidence(signal=signal, text=text, facts=[])
    evidence = format_evidence(graph, EvidencePath(signal, facts))
    return evidence.model_copy(update={"text": f"{text}: {evidence.text}"})
