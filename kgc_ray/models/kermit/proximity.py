"""A score bonus for candidates within a few hops of the query entity, tuned for each relation on validation facts."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Self

import numpy as np
import torch
from pydantic import BaseModel

from kgc_ray.evaluation.ranks import rank_batch
from kgc_ray.graph.bfs import compute_hop_distances
from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.models.kermit.settings import KermitSettings
from kgc_ray.query_batches import iterate_batches

_PROXIMITY_FILE = "proximity.json"
_HOP_GRID = (1, 2, 3, 4, 5)  # maximum hop distances that `choose_proximity` tries
_BONUS_GRID = (0.0, 0.05, 0.1, 0.2, 0.4)  # score bonuses that it tries
_MIN_OVERRIDE_QUERIES = 30  # validation queries that a relation needs to override the default
_MIN_OVERRIDE_STANDARD_ERRORS = 2.5  # the MRR gain that it needs
_MAX_BATCH_SIZE = 64  # queries whose scores and hop distances are in memory together


class Proximity(BaseModel):
    """The tuned (hops, bonus) pairs. The field names are the keys of the stored file."""

    usual: tuple[int, float] = (0, 0.0)  # the default for all relations
    by_relation: dict[str, tuple[int, float]] = {}  # overrides, by relation id

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Return what `save` wrote to `directory`."""
        return cls.model_validate_json((directory / _PROXIMITY_FILE).read_bytes())

    def save(self, directory: Path) -> None:
        """Write the pairs to `directory`, as JSON."""
        (directory / _PROXIMITY_FILE).write_text(self.model_dump_json(indent=2), encoding="utf-8")

    def bind_graph(self, graph: Graph) -> "BoundProximity":
        """Return the pairs as arrays over the relations of `graph`."""
        hops, bonuses = np.array([self.by_relation.get(id_, self.usual) for id_ in graph.relations.ids]).T
        return BoundProximity(graph, np.where(bonuses > 0, hops, 0).astype(np.int64), bonuses.astype(np.float32))


@dataclass(frozen=True)
class BoundProximity:
    """The proximity bonus on one graph."""

    graph: Graph
    hops: np.ndarray  # [relations]; 0 where the bonus is 0
    bonuses: np.ndarray  # [relations]

    def add_bonus(self, scores: torch.Tensor, queries: Queries) -> torch.Tensor:
        """Add the bonus to `scores` [queries, entities] in place, and return them."""
        relations = queries.relations // 2
        hops = self.hops[relations]
        if not hops.any():
            return scores
        is_near = compute_hop_distances(self.graph, queries.entities, hops) <= hops[:, None].astype(np.uint8)
        bonuses = self.bonuses[relations, None]
        return scores.addcmul_(*(torch.from_numpy(array).to(scores.device) for array in (is_near, bonuses)))


def choose_proximity(
    compute_scores: Callable[[Queries], torch.Tensor], batch_size: int, graph: SplitGraph, settings: KermitSettings
) -> Proximity:
    """Grid-search `hops` and `hop_bonus` by validation MRR, where `settings` leaves them unset.

    `compute_scores` maps at most `batch_size` queries to their scores [queries, entities] without a bonus.
    """
    hop_grid = _HOP_GRID if settings.hops is None else (settings.hops,)
    bonus_grid = _BONUS_GRID if settings.hop_bonus is None else (settings.hop_bonus,)
    pairs = ((hops, bonus) if hops and bonus else (0, 0.0) for hops, bonus in product(hop_grid, bonus_grid))
    grid = list(dict.fromkeys(pairs))
    if len(grid) == 1:
        return Proximity(usual=grid[0])

    queries, answers = graph.valid.sample(settings.training.validation_facts).to_queries()
    reciprocal_ranks = np.empty((len(grid), len(queries)))
    for batch in iterate_batches(queries, answers, graph.full_graph, min(batch_size, _MAX_BATCH_SIZE)):
        scores = compute_scores(batch.queries)
        distances = compute_hop_distances(graph.train, batch.queries.entities, max(hop_grid))
        for index, (hops, bonus) in enumerate(grid):
            is_near = torch.from_numpy(distances <= hops).to(scores.device)
            reciprocal_ranks[index, batch.input_indices] = 1 / rank_batch(scores.add(is_near, alpha=bonus), batch)

    default_index = reciprocal_ranks.mean(axis=1).argmax()
    overrides = {}
    for relation in np.unique(queries.relations // 2):
        relation_ranks = reciprocal_ranks[:, queries.relations // 2 == relation]
        best_index = relation_ranks.mean(axis=1).argmax()
        gains = relation_ranks[best_index] - relation_ranks[default_index]
        min_gain = _MIN_OVERRIDE_STANDARD_ERRORS * gains.std() / np.sqrt(len(gains))
        if len(gains) >= _MIN_OVERRIDE_QUERIES and gains.mean() > min_gain:
            overrides[graph.relations.ids[relation]] = grid[best_index]
    return Proximity(usual=grid[default_index], by_relation=overrides)
