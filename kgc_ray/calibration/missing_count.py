"""A model of how many answers a query is missing. Scores cannot tell, since they only compare a query's candidates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn

from kgc_ray.calibration.optimize import minimize_loss, sample_systematically
from kgc_ray.graph.facts import TIME_BITS, Queries, encode_node_keys
from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.graph.ragged import find_sorted

_FEATURE_COUNT = 18  # columns that `QueryFeaturizer` returns
_HIDDEN_DIM = 24  # units of the hidden layer
_MAX_LOG_COUNT = 12  # upper bound on the predicted log count, so that its exponential stays finite
_L2_PENALTY = 2.0  # coefficient of the squared weights in the loss
_MAX_ITERATIONS = 120  # L-BFGS iterations of the fit
_MAX_STRATUM_QUERIES = 20_000  # sampled queries in each of the two strata that have answers
_MAX_PROPOSED_QUERIES = 400_000  # random queries from which the stratum without answers is resampled
_MAX_UNANSWERED_QUERIES = 25_000  # sampled queries in the stratum without answers


@dataclass(frozen=True)
class QuerySample:
    """A weighted sample of all possible queries."""

    queries: Queries
    sample_weights: np.ndarray  # [queries] number of possible queries that each one represents
    missing_counts: np.ndarray  # [queries] number of validation answers


class MissingCountModel(nn.Module):
    """A Poisson regression of a query's number of validation answers: one hidden layer, plus a linear term."""

    def __init__(self) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.hidden = nn.Parameter(torch.randn(_FEATURE_COUNT, _HIDDEN_DIM, generator=generator) * 0.2)
        self.biases = nn.Parameter(torch.randn(_HIDDEN_DIM, generator=generator) * 0.2)
        self.last = nn.Parameter(torch.zeros(_HIDDEN_DIM + _FEATURE_COUNT))  # output weights
        self.level = nn.Parameter(torch.zeros(()))  # output bias

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Map `features` [queries, features] to log expected counts [queries]."""
        hidden = torch.addmm(self.biases, features, self.hidden).tanh()
        log_counts = hidden @ self.last[:_HIDDEN_DIM] + features @ self.last[_HIDDEN_DIM:] + self.level
        return log_counts.clamp_max(_MAX_LOG_COUNT)

    def fit(self, featurizer: "QueryFeaturizer", sample: QuerySample) -> None:
        """Fit the parameters to `sample` by weighted, penalized maximum likelihood, then freeze them."""
        features = featurizer(sample.queries)
        weights = torch.as_tensor(sample.sample_weights, dtype=torch.float32)
        counts = torch.as_tensor(sample.missing_counts, dtype=torch.float32)
        self.level.data.fill_(float((counts @ weights / weights.sum()).log()))

        def compute_loss() -> torch.Tensor:
            log_counts = self(features)
            penalty = self.hidden.square().sum() + self.last.square().sum()
            return ((log_counts.exp() - counts * log_counts) @ weights + _L2_PENALTY * penalty) / (counts @ weights)

        minimize_loss(self.parameters(), compute_loss, _MAX_ITERATIONS)
        self.requires_grad_(False)


@dataclass(frozen=True, eq=False)
class QueryFeaturizer:
    """Computes the input of `MissingCountModel` from the statistics of `graph`."""

    graph: Graph

    def __call__(self, queries: Queries) -> torch.Tensor:
        """Return float32 features [queries, features]. The divisors scale each to about unit range."""
        graph, entities, relations = self.graph, queries.entities, queries.relations
        compatibilities, is_absent = self._score_compatibilities(queries)
        _, known_counts = graph.get_answer_spans(Queries(entities, relations, queries.times))
        _, inverse_counts = graph.get_answer_spans(Queries(entities, relations ^ 1, queries.times))
        all_time_counts = graph.answer_counts[relations ^ 1, np.maximum(entities, 0)] * (entities >= 0)
        degrees = graph.degrees[entities] * (entities >= 0)
        counts = [known_counts, inverse_counts, np.maximum(inverse_counts - known_counts, 0), all_time_counts, degrees]
        features = [
            *compatibilities / 3,
            *np.log1p(counts) / 2,
            known_counts == 0,
            all_time_counts == 0,
            is_absent,
            *(graph.relation_statistics[relations] / [5, 2, 1]).T,
            self._symmetry[relations // 2],
        ]
        return torch.from_numpy(np.stack(features, axis=1, dtype=np.float32))

    def compute_shortfalls(self, queries: Queries) -> np.ndarray:
        """Return [queries]: the lowest fraction that lack its relation, of the entities with a shared feature."""
        return np.asarray(-np.expm1(self._score_compatibilities(queries)[0][1]))

    def _score_compatibilities(self, queries: Queries) -> tuple[np.ndarray, np.ndarray]:
        """Return co-occurrence scores [6, queries], and a mask [queries] of the queries whose node is not in the graph.

        Three scores relate the relation to the query entity, and three to its (entity, time) node on a temporal graph.
        """
        sources = [(self.graph.entity_cooccurrence, queries.entities)]
        if self.graph.is_temporal:
            node_keys, cooccurrence = self.graph.temporal_cooccurrence
            sources.append((cooccurrence, find_sorted(node_keys, encode_node_keys(queries.entities, queries.times))))
        scores = np.zeros((6, len(queries)))
        order = queries.argsort_by_relation()
        for rows in np.split(order, np.flatnonzero(np.diff(queries.relations[order])) + 1):
            relation = queries.relations[rows[0]]
            for index, (cooccurrence, nodes) in enumerate(sources):
                scores[3 * index : 3 * index + 3, rows] = cooccurrence.score_compatibility(relation, nodes[rows])
        return scores, sources[-1][1] < 0

    @cached_property
    def _symmetry(self) -> np.ndarray:
        """[relations] overlap between each relation's multisets of heads and tails, from 0 to 1."""
        counts = self.graph.answer_counts
        return np.asarray(counts[::2].minimum(counts[1::2]).sum(axis=1) / np.maximum(self.graph.relation_sizes, 1))

    def list_query_subjects(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the entities and times that discovery queries: every entity, or every (entity, time) node."""
        if not self.graph.is_temporal:
            return np.arange(len(self.graph.entities)), np.zeros(len(self.graph.entities), np.int64)
        return np.divmod(self.graph.temporal_cooccurrence[0], 2**TIME_BITS)


def sample_queries(graph: SplitGraph, featurizer: QueryFeaturizer) -> QuerySample:
    """Sample three strata of queries: with validation answers, with only training answers, and with no answer."""
    rng = np.random.default_rng(0)
    relation_count = len(graph.relations)
    valid_queries, query_indices = graph.valid.to_queries()[0].deduplicate()
    valid_keys = valid_queries.encode_keys(relation_count)
    train_queries = graph.train.facts.to_queries()[0].deduplicate()[0]
    train_queries = train_queries[~np.isin(train_queries.encode_keys(relation_count), valid_keys)]

    unanswered_queries, unanswered_weights = _sample_unanswered_queries(graph, featurizer, valid_keys, rng)
    valid_rows, valid_weights = _sample_uniformly(len(valid_queries), rng)
    train_rows, train_weights = _sample_uniformly(len(train_queries), rng)
    return QuerySample(
        Queries.concatenate([valid_queries[valid_rows], train_queries[train_rows], unanswered_queries]),
        np.concatenate([valid_weights, train_weights, unanswered_weights]),
        np.concatenate([np.bincount(query_indices)[valid_rows], np.zeros(len(train_rows) + len(unanswered_queries))]),
    )


def _sample_uniformly(stratum_size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return random indices into a stratum, and their sample weights."""
    rows = rng.permutation(stratum_size)[:_MAX_STRATUM_QUERIES]
    return rows, np.full(len(rows), stratum_size / max(len(rows), 1))


def _sample_unanswered_queries(
    graph: SplitGraph, featurizer: QueryFeaturizer, valid_keys: np.ndarray, rng: np.random.Generator
) -> tuple[Queries, np.ndarray]:
    """Return an importance sample of the queries with no training or validation answer, and its sample weights."""
    train = graph.train
    days = np.unique(graph.full_graph.facts.times)
    # Each proposal distribution is half uniform and half proportional to frequency.
    entity_probs, relation_probs = (
        (sizes + sizes.mean()) / (2 * sizes.sum()) for sizes in (train.degrees, train.relation_sizes.repeat(2))
    )
    count = min(_MAX_PROPOSED_QUERIES, 4 * len(entity_probs) * len(relation_probs) * len(days))
    entities = rng.choice(len(entity_probs), count, p=entity_probs)
    relations = rng.choice(len(relation_probs), count, p=relation_probs)
    proposals = Queries(entities, relations, rng.choice(days, count))
    proposal_weights = len(days) / (count * entity_probs[entities] * relation_probs[relations])

    has_valid_answer = np.isin(proposals.encode_keys(len(graph.relations)), valid_keys)
    is_unanswered = (train.get_answer_spans(proposals)[1] == 0) & ~has_valid_answer
    # Feature 0 is log(compatibility of entity and relation) / 3, so the weight is sqrt(compatibility).
    sampling_weights = is_unanswered * np.exp(1.5 * featurizer(proposals)[:, 0].numpy())
    rows, inclusion_probs = sample_systematically(sampling_weights, _MAX_UNANSWERED_QUERIES, rng)
    return proposals[rows], proposal_weights[rows] / inclusion_probs[rows]
