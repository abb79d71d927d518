"""The `words` signal: shared word stems, and one entity's name in the other's description."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from kgc_ray.graph.facts import NEW_ENTITY, Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.nn.entities import has_natural_language
from kgc_ray.signals.base import Arrays, Signal, SignalOutput
from kgc_ray.signals.linear_algebra import compute_sparse_products, weight_terms
from kgc_ray.signals.similarity import compute_query_entity_similarity, score_by_similarity

_MAX_TEXT_CHARACTERS = 400
_STEM_CHARACTERS = 6  # a word's prefix approximates its stem in any language
_MAX_DOCUMENT_FREQUENCY = 5_000  # a stem of more entities gets weight 0


class _TermMatrices(NamedTuple):
    """Each is [texts, stems], or [stems, texts] in an inverted index."""

    text: sparse.csr_array  # L2-normalized IDF weights of the name and the description together
    name: sparse.csr_array  # L2-normalized IDF weights of the name
    name_fractions: sparse.csr_array  # the squares of `name`, which sum to 1
    description: sparse.csr_array  # position weights of the description


def _extract_stems(texts: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Return, for each word of `texts`, its stem, the index of its text and its position in that text."""
    truncated = pc.utf8_lower(pc.utf8_slice_codeunits(texts, 0, _MAX_TEXT_CHARACTERS))
    words = pc.split_pattern_regex(truncated, r"[^\pL\pN\pM]+")
    stems = pc.utf8_slice_codeunits(words.flatten(), 0, _STEM_CHARACTERS)
    rows = np.asarray(words.value_parent_indices())
    positions = np.arange(len(rows)) - np.asarray(words.offsets)[rows]
    is_word = np.asarray(pc.not_equal(stems, ""))
    return stems.filter(is_word), rows[is_word], positions[is_word]


class _StemIndex:
    """The term matrices of a graph's entities, and their inverted indexes."""

    def __init__(self, graph: Graph) -> None:
        columns = [_extract_stems(graph.entities.table[name].combine_chunks()) for name in ("name", "description")]
        self._stems = pc.unique(pa.concat_arrays([stems for stems, _, _ in columns]))
        names, descriptions = (self._build_position_weights(*column, len(graph.entities)) for column in columns)
        has_facts = graph.degrees > 0
        frequencies = has_facts @ ((names + descriptions) > 0).astype(np.int32)
        self._idf = np.log(1 + has_facts.sum() / (frequencies + 1)) * (frequencies <= _MAX_DOCUMENT_FREQUENCY)
        self._matrices = self._build_matrices(names, descriptions)
        self.inverted = _TermMatrices(*(matrix.T.tocsr() for matrix in self._matrices))

    def encode_queries(self, queries: Queries) -> tuple[_TermMatrices, np.ndarray]:
        """Return term matrices that cover the query entities, new ones included, and each query's row in them."""
        if queries.new_entity_texts is None:
            return self._matrices, queries.entities
        known_matrices = [matrix[np.maximum(queries.entities, 0)] for matrix in self._matrices]
        names, descriptions = (
            self._build_position_weights(*_extract_stems(pa.array(column, pa.string())), len(queries))
            for column in queries.new_entity_texts.T
        )
        pairs = zip(known_matrices, self._build_matrices(names, descriptions), strict=True)
        rows = np.arange(len(queries)) + len(queries) * (queries.entities == NEW_ENTITY)
        return _TermMatrices(*(sparse.vstack(pair, format="csr") for pair in pairs)), rows

    def _build_position_weights(
        self, stems: pa.Array, rows: np.ndarray, positions: np.ndarray, text_count: int
    ) -> sparse.csr_array:
        """Return [texts, stems] weights that decay with a stem's first position: a definition starts with the type."""
        columns = np.asarray(pc.index_in(stems, self._stems).fill_null(-1))
        _, first = np.unique(rows * (len(self._stems) + 1) + columns, return_index=True)
        first = first[columns[first] >= 0]
        weights = (0.5 + 0.5 / (1 + positions[first] / 3)).astype(np.float32)
        return sparse.csr_array((weights, (rows[first], columns[first])), (text_count, len(self._stems)))

    def _build_matrices(self, names: sparse.csr_array, descriptions: sparse.csr_array) -> _TermMatrices:
        name_weights = weight_terms(names, self._idf)
        text_weights = weight_terms(names + descriptions, self._idf)
        return _TermMatrices(text_weights, name_weights, name_weights * name_weights, descriptions)


class LexicalSignal(Signal):
    """IDF-weighted overlap between the names and descriptions of the query entity and a candidate."""

    name = "words"

    @classmethod
    def is_applicable(cls, graph: Graph) -> bool:
        return has_natural_language(graph.entities)

    def score_queries(self, queries: Queries) -> SignalOutput:
        terms, rows = self._stem_index.encode_queries(queries)
        inverted = self._stem_index.inverted
        text_similarity = compute_sparse_products(terms.text, rows, inverted.text)
        similarity_output = score_by_similarity(self.graph, queries, text_similarity)
        mentioned_by_query = compute_sparse_products(terms.description, rows, inverted.name_fractions)
        name_overlap = compute_sparse_products(terms.name, rows, inverted.name)

        def compute_features(candidates: np.ndarray) -> Arrays:
            arguments = (self.graph.relation_adjacency, queries.entities, queries.relations, candidates)
            by_mention = compute_query_entity_similarity(*arguments, mentioned_by_query)
            by_name = compute_query_entity_similarity(*arguments, name_overlap)
            return similarity_output.compute_features(candidates) | {
                "candidate_neighbour_mention_max": by_mention["candidate_neighbour_similarity_max"],
                "same_answer_name_overlap_max": by_name["same_answer_similarity_max"],
                "candidate_neighbour_name_overlap_max": by_name["candidate_neighbour_similarity_max"],
            }

        dense_scores = similarity_output.dense_scores | {
            "mentioned_by_query": mentioned_by_query,
            "mentions_query": compute_sparse_products(terms.name_fractions, rows, inverted.description),
            "name_overlap": name_overlap,
        }
        return SignalOutput(dense_scores, compute_features)

    @cached_property
    def _stem_index(self) -> _StemIndex:
        return _StemIndex(self.graph)
