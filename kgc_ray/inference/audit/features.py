"""The features of facts that are absent from a context graph."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize

from kgc_ray.graph.facts import Facts, Queries, encode_node_keys
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import Ragged, find_sorted
from kgc_ray.inference.audit.attributes import (
    EntityAttributes,
    build_binary_matrix,
    reduce_dimension,
    weight_attributes,
)
from kgc_ray.inference.audit.kernels import compare_attributes, find_nearest_peers, list_path_keys

# The leading features, which evidence quotes: the number of paths of one or two edges from the head to the tail, and
# the similarity of the head, and of the tail, to its peers.
PATH_COUNT_FEATURE, PEER_SIMILARITY_FEATURES = 0, (1, 2)
_STRUCTURE_DIM = 96  # maximum dimension of the embeddings that are fitted on the context's edges
_RIDGE_PENALTY = 1.0  # of the regression from a query entity's embedding to its answers
_MAX_TIME_GAP = 2**16  # days or steps; the gap of a fact with no other fact to compare


@dataclass(frozen=True)
class FactFeatures:
    """The features of some facts."""

    values: np.ndarray  # float32 [facts, features]
    path_keys: Ragged  # a row for each fact, of `list_path_keys`


class FeatureExtractor:
    """Indexes a context graph and fits embeddings on it. It never sees the facts that it is asked to describe."""

    def __init__(self, context: Graph, attributes: EntityAttributes) -> None:
        self.context = context
        self._attributes = attributes
        self._adjacency = adjacency = context.relation_adjacency
        entity_count = len(context.entities)
        self._group_entities = adjacency.group_entities
        self._group_keys = self._group_entities * 2 * len(context.relations) + adjacency.relations
        self._group_sizes = np.append(adjacency.group_sizes, 0)  # the last is that of group -1
        self._groups_by_relation = Ragged(
            np.argsort(adjacency.relations, kind="stable"),
            np.bincount(adjacency.relations, minlength=2 * len(context.relations)),
        )
        self._answers = sparse.csr_array(
            (np.ones(len(adjacency.targets), np.float32), adjacency.targets, adjacency.edge_offsets),
            (len(adjacency.relations), entity_count),
        )
        sources = np.repeat(self._group_entities, adjacency.group_sizes)
        edges = weight_attributes(build_binary_matrix(sources, adjacency.reverse_groups, entity_count))
        neighbours = weight_attributes(
            build_binary_matrix(sources, adjacency.targets, entity_count, entity_count) + sparse.eye_array(entity_count)
        )
        relations = build_binary_matrix(self._group_entities, adjacency.relations, entity_count)
        profiles = weight_attributes(sparse.hstack([relations, attributes.categories], "csr"))
        self._matrices = [edges, neighbours, profiles, attributes.words]
        is_shared = np.bincount(edges.indices, minlength=edges.shape[1]) > 1
        structure = sparse.hstack([edges[:, is_shared], neighbours, 0.5 * profiles], "csr")
        self._embeddings = [
            attributes.embeddings,
            reduce_dimension(structure, _STRUCTURE_DIM),
            normalize(neighbours @ attributes.embeddings),
        ]
        self._path_edges = self._index_path_edges()

    def compute_features(self, facts: Facts) -> FactFeatures:
        """Return the features of `facts`, none of which may be in the context."""
        path_keys, key_counts, path_statistics = list_path_keys(*self._path_edges, facts.table)
        query_features = self._compute_query_features(*facts.to_queries())
        heads, tails = facts.heads, facts.tails
        attributes = self._attributes
        text, structure, neighbourhood = self._embeddings
        embedding_pairs = [(text, text), (structure, structure), (neighbourhood, neighbourhood)]
        embedding_pairs += [(text, neighbourhood), (neighbourhood, text)]
        names, words = attributes.name_words, attributes.words
        matrix_pairs = [(names, names), (words, words), (names.power(2), words.sign()), (words.sign(), names.power(2))]
        matrix_pairs += [(matrix, matrix) for matrix in self._matrices[:3]]
        columns = [
            path_statistics[:, 0] + path_statistics[:, 1],
            query_features[: len(facts), 0],
            query_features[len(facts) :, 0],
            query_features[: len(facts), 1:],
            query_features[len(facts) :, 1:],
            path_statistics[:, [0, 2]],
            heads == tails,
            self.context.self_loop_fractions[facts.relations],
            attributes.quantiles[heads] - attributes.quantiles[tails],
            *(np.einsum("ij,ij->i", first[heads], second[tails]) for first, second in embedding_pairs),
            *(first[heads].multiply(second[tails]).sum(axis=1) for first, second in matrix_pairs),
        ]
        return FactFeatures(np.column_stack(columns).astype(np.float32), Ragged(path_keys, key_counts))

    def retrieve_answers(self, queries: Queries, limit: int) -> Ragged:
        """Return a row for each query, of at most `limit` likely answers."""
        offsets, targets, _ = self._path_edges
        text = self._embeddings[0]
        rows: list[list[int]] = [[] for _ in range(len(queries))]
        for relation in np.unique(queries.relations):
            groups = self._groups_by_relation[relation ^ 1]
            answers = self._group_entities[groups]
            regressions = [self._fit_regression(embeddings, relation) for embeddings in self._embeddings[:2]]
            for index in np.flatnonzero(queries.relations == relation):
                entity = queries.entities[index]
                similarities = text @ text[entity]
                similarities[targets[offsets[entity] : offsets[entity + 1]]] += 1  # neighbours and mentions come first
                rankings = [self._group_sizes[groups], similarities[answers]]
                for embeddings, (mean, weights, _) in zip(self._embeddings, regressions, strict=False):
                    rankings.append(weights @ (embeddings[entity] - mean))
                count = limit // (len(rankings) + 1)
                best = [answers[_select_top(scores, count)] for scores in rankings] + [_select_top(similarities, count)]
                rows[index] = np.unique(np.concatenate(best)).tolist()
        return Ragged.from_lists(rows)

    def _compute_query_features(self, queries: Queries, answers: np.ndarray) -> np.ndarray:
        """Return [queries, features]: how typical each query's entity is of the entities that have its answer."""
        peer_groups = self._find_groups(answers, queries.relations ^ 1)
        order = np.lexsort((peer_groups, queries.relations))
        blocks = []
        for rows in np.split(order, np.flatnonzero(np.diff(queries.relations[order])) + 1):
            blocks.append(
                self._compare_with_peers(queries.relations[rows[0]], queries.entities[rows], peer_groups[rows])
            )
        columns = [
            np.concatenate(blocks)[np.argsort(order)],
            self._group_sizes[peer_groups],
            self.context.degrees[answers],
            self._group_sizes[peer_groups] / (self.context.relation_sizes[queries.relations // 2] + 1),
            self.context.relation_statistics[queries.relations],
        ]
        if self.context.is_temporal:
            columns += self._compute_time_gaps(queries, answers)
        return np.column_stack(columns).astype(np.float32)

    def _compare_with_peers(self, relation: int, entities: np.ndarray, peer_groups: np.ndarray) -> np.ndarray:
        """Return [pairs, features] for pairs of one directed `relation`, sorted by `peer_groups`."""
        adjacency = self._adjacency
        query_entities = self._group_entities[self._groups_by_relation[relation]].astype(np.int32)
        columns = [
            compare_attributes(
                adjacency,
                (matrix.indptr.astype(np.int64, copy=False), matrix.indices.astype(np.int32, copy=False), matrix.data),
                matrix.shape[1],
                query_entities,
                entities,
                peer_groups,
            )
            for matrix in self._matrices
        ]
        has_peers = peer_groups >= 0
        similarities = np.zeros(len(entities), np.float32)
        answer_rows = np.searchsorted(self._groups_by_relation[relation ^ 1], peer_groups[has_peers])
        for embeddings in self._embeddings:
            mean, weights, centroids = self._fit_regression(embeddings, relation)
            centered = embeddings[entities[has_peers]] - mean
            scores = np.zeros((len(entities), 3), np.float32)
            scores[has_peers, 0] = np.einsum("ij,ij->i", centered, weights[answer_rows])
            scores[:, 1] = scores[:, 0] * len(query_entities) / np.maximum(self._group_sizes[peer_groups], 1)
            scores[has_peers, 2] = np.einsum("ij,ij->i", centered, centroids[answer_rows])
            similarities += scores[:, 2]
            nearest = find_nearest_peers(adjacency, embeddings, entities, peer_groups)
            columns += [scores, nearest, embeddings[entities] @ mean]
        return np.column_stack([similarities, *columns])

    def _fit_regression(self, embeddings: np.ndarray, relation: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Fit a ridge regression from the embeddings of the query entities of `relation` to each of its answers.

        Returns the mean embedding [dim], and for each answer its weights and its peers' L2-normalized centroid.
        """
        inputs = embeddings[self._group_entities[self._groups_by_relation[relation]]]
        mean = inputs.sum(axis=0) / np.float32(max(len(inputs), 1))
        inputs = inputs - mean
        groups = self._groups_by_relation[relation ^ 1]
        sums = self._answers[groups] @ embeddings - self._group_sizes[groups, None].astype(np.float32) * mean
        covariance = inputs.T @ inputs + _RIDGE_PENALTY * np.eye(len(mean), dtype=np.float32)
        centroids = sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-3)
        return mean, sums @ np.linalg.inv(covariance), centroids

    def _compute_time_gaps(self, queries: Queries, answers: np.ndarray) -> list[np.ndarray]:
        """Return the time from each query to the nearest fact of its entity, its entity and relation, and its pair."""
        known_queries, known_answers = self.context.facts.to_queries()
        entities = np.concatenate([known_queries.entities, queries.entities]).astype(np.int64)
        times = np.concatenate([known_queries.times, queries.times])
        relations = np.concatenate([known_queries.relations, queries.relations])
        gaps = []
        for second_key in (0, relations, np.concatenate([known_answers, answers])):
            keys = encode_node_keys(np.unique(entities << 32 | second_key, return_inverse=True)[1] * 2, times)
            known_keys, keys = np.sort(keys[: len(known_queries)]), keys[len(known_queries) :]
            positions = np.clip(np.searchsorted(known_keys, keys) - np.arange(2)[:, None], 0, len(known_keys) - 1)
            gaps.append(np.minimum(np.abs(known_keys[positions] - keys).min(axis=0), _MAX_TIME_GAP))
        return gaps

    def _find_groups(self, entities: np.ndarray, relations: np.ndarray) -> np.ndarray:
        return find_sorted(self._group_keys, entities.astype(np.int64) * 2 * len(self.context.relations) + relations)

    def _index_path_edges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the CSR offsets, targets and directed relations of the context's edges and of mentions in text."""
        mentions = np.pad(self._attributes.mentions, [(0, 0), (0, 1)])
        mentions[:, 1] += len(self.context.relations)
        queries, targets = Facts.concatenate([self.context.facts.drop_times(), Facts(mentions)]).to_queries()
        order = np.argsort(queries.entities.astype(np.int64) << 32 | targets, kind="stable")
        offsets = np.searchsorted(queries.entities[order], np.arange(len(self.context.entities) + 1))
        return offsets, targets[order], queries.relations[order]


def _select_top(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest `scores`, in any order."""
    return np.argpartition(-scores, count)[:count] if count < len(scores) else np.arange(len(scores))
