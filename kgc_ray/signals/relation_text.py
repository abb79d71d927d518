"""The `wording` signal: what a relation's name implies about its answers, which needs no fact of that relation."""

from collections import Counter
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import softmax

from kgc_ray.graph.adjacency import RelationAdjacency
from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.jit import kernel
from kgc_ray.graph.lookups import get_edge_span
from kgc_ray.nn.entities import has_natural_language
from kgc_ray.signals.base import Arrays, SignalOutput, compute_soft_log, gather_candidates
from kgc_ray.signals.linear_algebra import compute_candidate_products, compute_dense_products
from kgc_ray.signals.text import TextSignal

MIN_ZERO_SHOT_RELATIONS = 20  # with fewer, training cannot mask enough relations to learn zero-shot ranking

_INVERSE_TEMPERATURE = 12.0  # of the softmax over similar relations
_MAX_CATEGORIES = 1_000  # only this many of the most frequent labels become categories
_MIN_CATEGORY_SIZE = 3  # minimum number of entities with a category's label
_MAX_FIRST_HOP_EDGES = 256  # read for each query entity
_MAX_SECOND_HOP_FAN_OUT = 64  # a larger adjacency group is skipped

# The phrases of a directed relation: its name, and the half and the 1, 2 and 3 words at the answer's end of the name.
_PHRASES = ("name", "half", "one_word", "two_words", "three_words")
# Two relations are compared by their names, by the answer's ends of those, or by one's end and the other's answers.
_MEASURES = ("name", "suffix", "answers")

_DENSE_SCORE_NAMES = (
    "answers_of_similar_by_suffix",
    "answers_of_similar_by_name",
    "answers_of_similar_by_answers",
    "answer_word_cosine",
    "category_cosine_cubed",
)
_FEATURE_NAMES = (
    *(f"category_{phrase}_cosine" for phrase in _PHRASES),
    "category_query_end_cosine",
    "query_category_query_end_cosine",
    "best_category_cosine",
    "categories_cosine",
    "half_cosine",
    "name_cosine",
    "query_word_cosine",
    *(f"centroid_of_similar_by_{measure}_cosine" for measure in _MEASURES),
    *(f"{hop}_hop_{measure}_similarity" for hop in ("first", "second") for measure in _MEASURES[:2]),
    "answer_word_cosine_max",
    "answer_word_cosine_std",
    *(f"relation_{measure}_similarity_max" for measure in _MEASURES),
)


class RelationTextSignal(TextSignal):
    """Compares a relation's name with the candidate's text and category, and with the names of other relations.

    A name tends to start with its head's category and end with its tail's, as in `team plays in city`.
    """

    name = "wording"

    @classmethod
    def is_applicable(cls, graph: Graph) -> bool:
        return has_natural_language(graph.relations) and len(graph.relations) >= MIN_ZERO_SHOT_RELATIONS

    def score_queries(self, queries: Queries) -> SignalOutput:
        relations, relation_rows = np.unique(queries.relations, return_inverse=True)
        arrays = self._get_relation_arrays(relations)
        entity_categories, category_embeddings = self._categories

        def compute_features(candidates: np.ndarray) -> Arrays:
            rows = relation_rows[:, None]
            categories = entity_categories[candidates]
            query_categories = entity_categories[queries.entities, None] * (queries.entities >= 0)[:, None]
            relation_similarity = np.ascontiguousarray(arrays["relation_similarity"][relation_rows].swapaxes(0, 1))
            edge_similarity = _compute_edge_similarity(
                self.graph.relation_adjacency, queries.entities, relation_similarity
            )
            probes = arrays["probes"][relation_rows].swapaxes(0, 1)
            features = [
                *arrays["answer_end_cosines"].swapaxes(0, 1)[:, rows, categories],
                arrays["query_end_cosines"][rows, categories],
                arrays["query_end_cosines"][rows, query_categories],
                arrays["answer_end_cosines"][:, 1:].max(axis=(1, 2))[relation_rows, None],
                *compute_candidate_products(
                    category_embeddings, categories, category_embeddings[query_categories[:, 0]]
                ),
                *compute_candidate_products(self.text_embeddings, candidates, *probes),
                *gather_candidates(edge_similarity, candidates),
                *arrays["statistics"][relation_rows].T[..., None],
            ]
            return dict(zip(_FEATURE_NAMES, features, strict=True))

        dense_scores = [scores[relation_rows] for scores in arrays["dense_scores"].swapaxes(0, 1)]
        return SignalOutput(dict(zip(_DENSE_SCORE_NAMES, dense_scores, strict=True)), compute_features)

    def _compute_relation_arrays(self, relation: int) -> Arrays:
        phrases = self._phrase_embeddings
        entity_categories, category_embeddings = self._categories
        all_relations = np.arange(phrases.shape[1])
        name, half, answer_word = phrases[:3, relation, None]
        similarity = np.concatenate(  # [measures, directed relations]
            [
                compute_dense_products(name, phrases[0]) - 0.2 * (all_relations % 2 != relation % 2),
                (compute_dense_products(half, phrases[1]) + compute_dense_products(answer_word, phrases[2])) / 2,
                compute_dense_products(answer_word, self.answer_centroids) * 2,
            ]
        )
        is_usable = (self.graph.relation_sizes > 0).repeat(2) & (all_relations // 2 != relation // 2)
        weights = softmax(np.where(is_usable, _INVERSE_TEMPERATURE * similarity, -1e4), axis=1).astype(np.float32)
        masked_similarity = np.where(is_usable, similarity, -1)
        answers_of_similar = compute_soft_log((self._answer_fractions.T @ weights.T).T, 1e-5)
        centroids_of_similar = compute_dense_products(weights, self.answer_centroids.T)
        word_cosines = compute_dense_products(answer_word, self.text_embeddings)[0]
        answer_end_cosines = compute_dense_products(phrases[:, relation], category_embeddings)  # [phrases, categories]
        query_end_cosines = compute_dense_products(phrases[:, relation ^ 1], category_embeddings)
        category_scores = (answer_end_cosines[1:].max(axis=0) ** 3)[entity_categories]
        return {
            "dense_scores": np.stack([*answers_of_similar[[1, 0, 2]], word_cosines, category_scores]),
            "answer_end_cosines": answer_end_cosines,
            "query_end_cosines": query_end_cosines[1:].max(axis=0),
            "probes": np.stack([*half, *name, phrases[2, relation ^ 1], *centroids_of_similar]),
            "relation_similarity": masked_similarity[:2].astype(np.float32),
            "statistics": np.array([word_cosines.max(), word_cosines.std(), *masked_similarity.max(axis=1)]),
        }

    @cached_property
    def _phrase_embeddings(self) -> np.ndarray:
        """[phrases, directed relations, dim], in the order of `_PHRASES`."""
        phrases = [
            " ".join(words[-word_count:] if is_tail_query else words[:word_count])
            for words in (name.split() for name in self.graph.relations.names)
            for is_tail_query in (True, False)
            for word_count in (len(words), -(-len(words) // 2), 1, 2, 3)
        ]
        embeddings = self.encoder.embed_phrases(phrases).reshape(len(phrases) // len(_PHRASES), len(_PHRASES), -1)
        return np.ascontiguousarray(embeddings.swapaxes(0, 1))

    @cached_property
    def _categories(self) -> tuple[np.ndarray, np.ndarray]:
        """Each entity's category index, and the categories' embeddings. Index 0 means no category.

        A category is the entity's most frequent type, or else a name prefix such as `gene` in `gene: TP53`.
        """
        entities = self.graph.entities
        labels = [name.partition(":")[0].strip() if ":" in name else "" for name in entities.names]
        types = entities.types
        type_counts = np.bincount(types.values)
        for index in np.argsort(type_counts[types.values], kind="stable"):
            labels[types.row_indices[index]] = entities.type_names[types.values[index]]
        label_counts = Counter(filter(None, labels)).most_common(_MAX_CATEGORIES)
        categories = [label for label, count in label_counts if count >= _MIN_CATEGORY_SIZE]
        indices = {label: index for index, label in enumerate(categories, 1)}
        embeddings = np.concatenate([np.zeros_like(self.text_embeddings[:1]), self.encoder.embed_phrases(categories)])
        return np.array([indices.get(label, 0) for label in labels]), embeddings

    @cached_property
    def _answer_fractions(self) -> sparse.csr_array:
        """[directed relations, entities]: each relation's smoothed answer distribution."""
        counts = self.graph.answer_counts
        return sparse.csr_array(counts / (counts.sum(axis=1)[:, None] + 5))


@kernel
def _compute_edge_similarity(adjacency: RelationAdjacency, sources: np.ndarray, similarity: np.ndarray) -> np.ndarray:
    """Return [4, queries, entities]: the highest similarity of a first-hop edge, then of a second-hop edge, to each.

    `similarity` is [2, queries, directed relations]: two measures of similarity to the query's relation.
    """
    maxima = np.zeros((4, len(sources), len(adjacency.group_offsets) - 1), np.float32)
    for row in range(len(sources)):
        start, end = get_edge_span(adjacency, sources[row])
        for edge in range(start, min(end, start + _MAX_FIRST_HOP_EDGES)):
            neighbour = adjacency.targets[edge]
            relation = adjacency.relations[adjacency.reverse_groups[edge]] ^ 1
            for measure in range(2):
                value = similarity[measure, row, relation]
                maxima[measure, row, neighbour] = max(maxima[measure, row, neighbour], value)
            for group in range(adjacency.group_offsets[neighbour], adjacency.group_offsets[neighbour + 1]):
                group_start, group_end = adjacency.edge_offsets[group], adjacency.edge_offsets[group + 1]
                if group_end - group_start > _MAX_SECOND_HOP_FAN_OUT:
                    continue
                for second_edge in range(group_start, group_end):
                    target = adjacency.targets[second_edge]
                    for measure in range(2):
                        value = similarity[measure, row, adjacency.relations[group]]
                        maxima[2 + measure, row, target] = max(maxima[2 + measure, row, target], value)
    return maxima
