"""Terms: the quantities that the `properties` signal measures for a query entity and a candidate."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel
from scipy.sparse import csr_array

from kgc_ray.graph.graph import Graph
from kgc_ray.io.property_columns import PropertyColumns, build_indicator_matrix, convert_to_kilometres

_PEER_PSEUDO_COUNT = 0.25  # added to the observed and the expected count of peers, which bounds their ratio

TermKind = Literal["number", "category", "difference", "distance", "match", "query_peers", "answer_peers"]
TERM_GROUPS: dict[TermKind, str] = {
    "number": "value",  # the candidate's number or date
    "category": "value",  # the candidate's category
    "difference": "pair",  # the candidate's number or date minus the query entity's
    "distance": "pair",  # in kilometres along a great circle
    "match": "pair",  # whether the two have a category in common
    "query_peers": "peer",  # the query entity's peers that have the candidate as an answer, relative to chance
    "answer_peers": "peer",  # the candidate's peers that are answers of the query entity, relative to chance
}


class Term(BaseModel):
    """A step function of one measurement. Bin 0 is for a missing value, and its weights are 0."""

    kind: TermKind
    query_column: str = ""
    answer_column: str = ""
    categories: list[str] = []  # of a `category` term, whose measurement is an index in this list
    edges: list[float] = []  # the inclusive upper bounds of all bins but bin 0 and the last
    weights: list[float] = []  # [bins]: log-odds of a fact against random candidates
    plausible_weights: list[float] = []  # [bins]: the same against candidates that the graph's structure suggests

    @property
    def group(self) -> str:
        """The name of the score to which the term adds."""
        return TERM_GROUPS[self.kind]

    def assign_bins(self, measurements: np.ndarray) -> np.ndarray:
        """Return the bin index of each of `measurements`, which is 0 for NaN."""
        is_present = ~np.isnan(measurements)
        bins = np.zeros(measurements.shape, np.uint8)
        bins[is_present] = np.searchsorted(self.edges, measurements[is_present]) + 1
        return bins


@dataclass(frozen=True, eq=False)
class _SparseProduct:
    """The matrix `left @ right.T`, which is too large to store."""

    left: csr_array
    right: csr_array

    @cached_property
    def _transposed_right(self) -> csr_array:
        return self.right.T.tocsr()

    def gather(self, rows: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
        """Return the entries in `rows` [n] at `columns` [n, k], or in every column but the last if that is None."""
        if columns is None:
            return np.asarray((self.left[rows] @ self._transposed_right).toarray()[:, :-1])
        sides = [(self.left, np.repeat(rows, columns.shape[1])), (self.right, columns.ravel())]
        sides.sort(key=lambda side: np.diff(side[0].indptr, append=side[0].nnz)[side[1]].sum())
        (sparser, sparser_rows), (denser, denser_rows) = sides
        entries = sparser[sparser_rows].tocoo()
        products = entries.data * denser[denser_rows[entries.row], entries.col] if entries.nnz else None
        return np.bincount(entries.row, products, columns.size).reshape(columns.shape)


@dataclass(frozen=True, eq=False)
class _PeerLinks:
    """For an entity and a target, how many of the entity's other peers have an edge to that target."""

    counts: _SparseProduct  # [queries, candidates], in which the entity may count as its own peer
    self_counts: np.ndarray  # [rows]: how often each entity is its own peer
    peer_counts: np.ndarray  # [rows]: the other peers that have any edge; NaN if there are none
    target_rates: np.ndarray  # [rows]: the fraction of the entities with a value and an edge that link to each target

    @classmethod
    def from_edges(cls, factors: tuple[csr_array, csr_array], edges: csr_array, *, is_query_side: bool) -> "_PeerLinks":
        groups, members = factors
        is_source = (np.diff(edges.indptr) > 0) & (np.diff(groups.indptr) > 0)
        sources = is_source.astype(np.float32)
        self_counts = groups.multiply(members).sum(axis=1).astype(np.float32)
        peer_counts = groups @ (sources @ members) - self_counts * sources
        target_counts = (edges.T @ members).tocsr()
        target_counts.sum_duplicates()  # sorts each row, which enables binary search
        return cls(
            _SparseProduct(groups, target_counts) if is_query_side else _SparseProduct(target_counts, groups),
            self_counts,
            np.where(peer_counts > 0, peer_counts, np.nan),
            sources @ edges / max(sources.sum(), 1),
        )


@dataclass(frozen=True, eq=False)
class TermEvaluator:
    """Measures terms for one directed relation, with the properties and the facts of one graph.

    Query entities are [n]. Candidates are [n, k], or None for all entities. Results are [n or 1, k or entities].
    """

    graph: Graph
    columns: PropertyColumns
    relation: int
    _peer_links: dict[tuple[str, str], _PeerLinks] = field(default_factory=dict)
    _category_indices: dict[str, np.ndarray] = field(default_factory=dict)
    _matches: dict[tuple[str, str], _SparseProduct] = field(default_factory=dict)

    @cached_property
    def edges(self) -> csr_array:
        """[rows, rows]: 1 for each query entity and answer of the relation, at any time."""
        facts = self.graph.facts[self.graph.facts.relations == self.relation // 2]
        sources, targets = (facts.tails, facts.heads) if self.relation % 2 else (facts.heads, facts.tails)
        return build_indicator_matrix(sources, targets, (self.columns.row_count,) * 2)

    def measure_term(self, term: Term, entities: np.ndarray, candidates: np.ndarray | None) -> np.ndarray:
        """Return the measurement of `term` for each query entity and candidate, or NaN where a value is missing."""
        columns = self.columns
        match term.kind:
            case "number":
                return _gather_values(columns.get_numbers(term.answer_column), candidates)
            case "category":
                if term.answer_column not in self._category_indices:
                    self._category_indices[term.answer_column] = self._index_categories(term)
                return _gather_values(self._category_indices[term.answer_column], candidates)
            case "difference":
                answer_numbers = _gather_values(columns.get_numbers(term.answer_column), candidates)
                return answer_numbers - columns.get_numbers(term.query_column)[entities, None]
            case "distance":
                answer_points = _gather_values(columns.get_points(term.answer_column), candidates)
                cosines = (answer_points @ columns.get_points(term.query_column)[entities, :, None])[..., 0]
                return convert_to_kilometres(cosines)
            case "match":
                return self._measure_match(term, entities, candidates)
        observed, peer_counts, rates = self.count_peers(term, entities, candidates)
        return (observed + _PEER_PSEUDO_COUNT) / (peer_counts * rates + _PEER_PSEUDO_COUNT)

    def count_peers(
        self, term: Term, entities: np.ndarray, candidates: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the number of peers with the fact, the number of peers, and the fact's rate among all entities.

        The pair's own fact is not counted, so that a known answer is measured as a missing one would be.
        """
        is_query_side = term.kind == "query_peers"
        key = (term.query_column, term.answer_column)
        if key not in self._peer_links:
            factors = self.columns.get_peer_factors(term.query_column or term.answer_column)
            edges = self.edges if is_query_side else self.edges.T.tocsr()
            self._peer_links[key] = _PeerLinks.from_edges(factors, edges, is_query_side=is_query_side)
        links = self._peer_links[key]

        def gather_side(values: np.ndarray, of_query: bool) -> np.ndarray:
            return values[entities, None] if of_query else _gather_values(values, candidates)

        own_counts = gather_side(links.self_counts, is_query_side) * self.find_answers(entities, candidates)
        return (
            links.counts.gather(entities, candidates) - own_counts,
            gather_side(links.peer_counts, is_query_side),
            gather_side(links.target_rates, not is_query_side),
        )

    def find_answers(self, entities: np.ndarray, candidates: np.ndarray | None) -> np.ndarray:
        """Return 1 where the candidate is a known answer of the query entity, and otherwise 0."""
        if candidates is None:
            return np.asarray(self.edges[entities].toarray()[:, :-1])
        rows = np.repeat(entities, candidates.shape[1])
        return np.asarray(self.edges[rows, candidates.ravel()]).reshape(candidates.shape)

    def _measure_match(self, term: Term, entities: np.ndarray, candidates: np.ndarray | None) -> np.ndarray:
        key = (term.query_column, term.answer_column)
        if key not in self._matches:
            self._matches[key] = _SparseProduct(*map(self.columns.get_members, key))
        product = self._matches[key]
        has_values = (np.diff(product.left.indptr) > 0)[entities, None] & _gather_values(
            np.diff(product.right.indptr) > 0, candidates
        )
        return np.where(has_values, product.gather(entities, candidates) > 0, np.float32(np.nan))

    def _index_categories(self, term: Term) -> np.ndarray:
        """Return [rows]: the lowest index in `term.categories` of each entity's values, or NaN."""
        members = self.columns.get_members(term.answer_column).tocoo()
        values = self.columns.distinct_values.take(members.col)
        indices = pc.index_in(values, pa.array(term.categories, pa.string())).fill_null(len(term.categories))
        lowest = np.full(self.columns.row_count, np.nan)
        np.fmin.at(lowest, members.row, indices.to_numpy())
        return lowest


def _gather_values(values: np.ndarray, candidates: np.ndarray | None) -> np.ndarray:
    return values[None, :-1] if candidates is None else values[candidates]
