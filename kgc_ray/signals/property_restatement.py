"""Detects properties that restate a relation, and so would reveal its held-out facts.

A value restates a relation if it is a label of one answer, such as a country's code, or a key that both ends hold,
such as the answer's id.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow.compute as pc
from scipy.sparse import csr_array, diags_array

from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.io.property_columns import PropertyColumns, build_indicator_matrix

_MAX_SAMPLED_EDGES = 50_000  # bounds the edges of one directed relation that are examined, but for one entity's
_MIN_CORRELATION = 0.8  # between having a value and having an answer, for the value to be that answer's label
_MIN_KEY_LIFT = 1.8  # lower bound of a key's precision, as a multiple of that of random pairs
# The next two are well below 1 because held-out facts are missing from the graph.
_MIN_KEY_PRECISION = 0.7  # fraction of the pairs with the same value that must be linked, for it to be a key
_MIN_RESTATED_FRACTION = 0.7  # of a property's values, not counting the unique ones that are no key
_MIN_OVERALL_FRACTION = 0.2  # the same fraction among all its values
_MIN_RESTATED_VALUES = 10  # lower bound of their number
_MIN_DETERMINED_FRACTION = 0.95  # of one property's repeated values that must imply another's, for it to refine that


@dataclass(frozen=True, eq=False)
class RestatementDetector:
    """Tests all properties at once. An item is a distinct pair of a property and a value."""

    columns: PropertyColumns
    entities: Vocabulary

    def find_properties(self, edges: csr_array, generator: np.random.Generator) -> set[str]:
        """Return the properties of the query entities that restate `edges`, [query entities, answers]."""
        edges = edges - diags_array(edges.diagonal())  # the two ends of a self-loop hold the same values
        degrees = np.diff(edges.indptr)
        sources = generator.permutation(np.flatnonzero(degrees))
        sources = sources[np.cumsum(degrees[sources]) - degrees[sources] < _MAX_SAMPLED_EDGES]
        edges, holdings = edges[sources], self._holdings[sources]
        item_properties, item_codes = self._items
        holder_counts = holdings.sum(axis=0)
        joint = (holdings.T @ edges).tocoo()  # [items, answers]: the query entities that have both
        if not joint.nnz:
            return set()

        is_label = (joint.data > 1) & (self._correlate(holdings, edges, joint) >= _MIN_CORRELATION)
        labelled_counts = np.zeros(len(item_codes))
        np.maximum.at(labelled_counts, joint.row[is_label], joint.data[is_label])

        is_answer = (edges.sum(axis=0) > 0).astype(np.float32)
        pair_counts = holder_counts * (is_answer @ self._keys)[item_codes] - is_answer[sources] @ holdings
        linked_counts = np.bincount(
            joint.row, joint.data * self._keys[joint.col, item_codes[joint.row]], len(item_codes)
        )
        density = edges.nnz / (len(sources) * is_answer.sum())  # the precision of a value that means nothing
        is_key = linked_counts >= max(_MIN_KEY_PRECISION, _MIN_KEY_LIFT * density) * pair_counts
        keyed_counts = np.minimum(linked_counts, holder_counts) * is_key

        restated_counts = np.maximum(labelled_counts, keyed_counts)
        is_testable = (holder_counts > 1) | (pair_counts > 0)
        restated, testable, total = (
            np.bincount(item_properties, counts)
            for counts in (restated_counts, holder_counts * is_testable, holder_counts)
        )
        thresholds = np.maximum(_MIN_RESTATED_FRACTION * testable, _MIN_OVERALL_FRACTION * total)
        all_names = list(self.columns.rows)
        names = {all_names[index] for index in np.flatnonzero(restated >= thresholds.clip(min=_MIN_RESTATED_VALUES))}
        return names | {
            name
            for name, count in zip(all_names, total, strict=True)
            if count >= _MIN_RESTATED_VALUES and any(self._is_refinement(name, other, sources) for other in names)
        }

    @cached_property
    def _encoded_items(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted keys of the items, and the item index of each value."""
        sizes = [rows.stop - rows.start for rows in self.columns.rows.values()]
        keys = np.repeat(np.arange(len(sizes)), sizes) * len(self.columns.distinct_values) + self.columns.value_codes
        return np.unique(keys, return_inverse=True)

    @cached_property
    def _items(self) -> tuple[np.ndarray, np.ndarray]:
        """The property index and the value code of each item."""
        return np.divmod(self._encoded_items[0], len(self.columns.distinct_values))

    @cached_property
    def _holdings(self) -> csr_array:
        """[rows, items]: 1 where an entity has the item."""
        keys, item_indices = self._encoded_items
        return build_indicator_matrix(self.columns.entity_indices, item_indices, (self.columns.row_count, len(keys)))

    @cached_property
    def _keys(self) -> csr_array:
        """[rows, distinct values]: 1 where the value is an entity's id, its name or one of its properties' values."""
        columns = self.columns
        rows, codes = [columns.entity_indices], [columns.value_codes]
        for name in ("id", "name"):
            indices = pc.index_in(self.entities.table[name], columns.distinct_values).fill_null(-1).to_numpy()
            rows.append(np.flatnonzero(indices >= 0))
            codes.append(indices[indices >= 0])
        shape = (columns.row_count, len(columns.distinct_values))
        return build_indicator_matrix(np.concatenate(rows), np.concatenate(codes), shape)

    def _correlate(self, holdings: csr_array, edges: csr_array, joint: csr_array) -> np.ndarray:
        """Return the phi coefficient of each entry of `joint`, among the query entities with the item's property."""
        item_properties = self._items[0]
        entries = holdings.tocoo()
        shape = (holdings.shape[0], len(self.columns.rows))
        has_property = build_indicator_matrix(entries.row, item_properties[entries.col], shape)
        properties = item_properties[joint.row]
        totals = has_property.sum(axis=0).astype(np.float64)[properties]
        value_rates = holdings.sum(axis=0)[joint.row] / totals
        answer_rates = (has_property.T @ edges).tocsr().sorted_indices()[properties, joint.col] / totals
        variances = value_rates * (1 - value_rates) * answer_rates * (1 - answer_rates)
        return np.asarray((joint.data / totals - value_rates * answer_rates) / np.sqrt(variances.clip(min=1e-12)))

    def _is_refinement(self, name: str, other_name: str, sources: np.ndarray) -> bool:
        """Return whether, among `sources`, the property `name` implies `other_name`, as a region implies a country."""
        members, other_members = (self.columns.get_members(column)[sources] for column in (name, other_name))
        counts = (np.diff(other_members.indptr) > 0).astype(np.float32) @ members
        is_repeated = counts > 1
        repeated_count = counts[is_repeated].sum()
        if repeated_count < max(_MIN_OVERALL_FRACTION * members.nnz, _MIN_RESTATED_VALUES):
            return False
        majority_counts = (members.T @ other_members).max(axis=1).toarray()
        has_majority_value = other_members.sum(axis=0).max() >= _MIN_RESTATED_FRACTION * other_members.nnz
        # The first holder of a value agrees with itself, so it is not counted.
        agreement = (majority_counts[is_repeated] - 1).sum() / (counts[is_repeated] - 1).sum()
        return bool(agreement >= _MIN_DETERMINED_FRACTION and not has_majority_value)
