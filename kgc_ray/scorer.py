"""`Scorer`: the interface between a trained model and evaluation, inference and serving."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from kgc_ray.errors import ModelError
from kgc_ray.graph.facts import Facts, Queries
from kgc_ray.graph.graph import Graph

_MAX_BATCH_SCORES = 2**25  # queries × entities of one batch
_MAX_BATCH_QUERIES = 1_024

# Maps a query's row and an entity index to the fraction of that answer's score that each signal contributed.
Attributions = Callable[[int, int], dict[str, float]]


@dataclass(frozen=True)
class EvidencePath:
    """A path of the context graph's facts from the query entity to an answer, and the signal that found it."""

    signal: str
    facts: Facts  # empty if the evidence is only `text`
    text: str = ""  # shown instead of the facts' own text


class Scorer(ABC):
    """A trained model, bound to the one graph whose facts it may read."""

    @property
    @abstractmethod
    def graph(self) -> Graph:
        """The context graph."""

    @abstractmethod
    def _score_all(self, queries: Queries) -> torch.Tensor:
        """Return float32 [queries, entities] scores, which the caller may overwrite."""

    @abstractmethod
    def explain(self, query: Queries, candidates: np.ndarray) -> list[list[EvidencePath]]:
        """Return the evidence paths of each entity index in `candidates`, for the single query in `query`."""

    @abstractmethod
    def bind_graph(self, graph: Graph) -> Self:
        """Return a scorer with the same parameters and `graph` as its context. This scorer is unchanged."""

    @abstractmethod
    def save(self, directory: Path) -> None:
        """Write the parameters to the existing `directory`, in formats that hold no code."""

    @classmethod
    @abstractmethod
    def load(cls, directory: Path, graph: Graph) -> Self:
        """Return the scorer saved in `directory`, bound to `graph`, which has the vocabularies used in training."""

    @property
    def signals(self) -> dict[str, "Scorer"]:
        """The components that can score on their own, by name."""
        return {}

    def score_with_attributions(self, queries: Queries) -> tuple[torch.Tensor, Attributions]:
        """Return `score_all(queries)`, and a function that attributes an answer's score to the signals."""
        return self.score_all(queries), lambda row, entity: {}

    @property
    def has_entity_embeddings(self) -> bool:
        """Whether the class implements `get_entity_embeddings`."""
        return type(self).get_entity_embeddings is not Scorer.get_entity_embeddings

    def get_entity_embeddings(self) -> np.ndarray:
        """Return [entities, dim] embeddings."""
        raise NotImplementedError

    def precompute_embeddings(self) -> None:
        """Embed all entities, new ones included, so that `save` stores the text embeddings."""
        for scorer in (*self.signals.values(), self):
            if scorer.has_entity_embeddings:
                scorer.get_entity_embeddings()

    def bind_for_inference(self, full_graph: Graph, training_graph: Graph) -> Self:
        """Return a scorer bound to `full_graph`, which includes the held-out facts.

        `training_graph` is `full_graph` before any update. It indexes parameters that were refitted on all facts.
        """
        return self.bind_graph(full_graph)

    def bind_for_validation(self) -> Self:
        """Return a scorer whose score for a validation query does not depend on that query's answers."""
        return self

    @property
    def batch_size(self) -> int:
        """The number of queries for one call of `score_all`, which bounds the memory of its result."""
        return max(1, min(_MAX_BATCH_QUERIES, _MAX_BATCH_SCORES // len(self.graph.entities)))

    def score_all(self, queries: Queries) -> torch.Tensor:
        """Return finite [queries, entities] scores, where higher is more likely. Known answers are not masked."""
        return check_finite(self._score_all(queries))

    def score_candidates(self, queries: Queries, candidates: np.ndarray) -> torch.Tensor:
        """Return the scores of the entity indices `candidates`. Both are [queries, k]."""
        scores = self.score_all(queries)
        return scores.gather(1, torch.as_tensor(candidates, dtype=torch.int64, device=scores.device))

    def retrieve_top_k(self, queries: Queries, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and the scores of each query's `count` best entities, as `select_top_k` does."""
        return select_top_k(self.score_all(queries), count)


def check_finite(scores: torch.Tensor) -> torch.Tensor:
    """Return `scores`, or raise `ModelError` if one of them is NaN or infinite."""
    if not scores.sum().isfinite():  # one pass: the sum propagates NaN and infinity
        raise ModelError("The model gave a score that is not a finite number. Train it again.")
    return scores


def compute_known_score(log_odds: np.ndarray) -> np.ndarray:
    """Map `log_odds` monotonically into (0, 1), which ranks a known answer above every log-probability."""
    return np.asarray(1 / (1 + np.logaddexp(0, -log_odds)))


def select_top_k(scores: torch.Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the column indices and the values, each [rows, count], of the highest `scores` of each row, best first.

    Ties go to the lower index, so the result for a smaller `count` is a prefix of that for a larger one.
    """
    count = min(count, scores.shape[1])
    index = (scores >= scores.topk(count).values[:, -1:]).nonzero(as_tuple=True)
    rows, columns, values = (tensor.cpu().numpy() for tensor in (*index, scores[index]))
    order = np.lexsort((columns, -values, rows))
    selected = order[np.searchsorted(rows, np.arange(len(scores)))[:, None] + np.arange(count)]
    return columns[selected], values[selected]
