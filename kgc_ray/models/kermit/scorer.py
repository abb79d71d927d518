"""KERMIT as a `Scorer`: the cosine of a query and an entity, plus a bonus for entities near the query entity."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from kgc_ray.graph.bfs import find_shortest_paths
from kgc_ray.graph.facts import NEW_ENTITY, Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import Ragged
from kgc_ray.models.kermit.enrichment import Enrichment, PredictedTextIndex
from kgc_ray.models.kermit.inputs import EntityTokens, KermitInputBuilder
from kgc_ray.models.kermit.model import BiEncoder
from kgc_ray.models.kermit.proximity import BoundProximity, Proximity
from kgc_ray.models.kermit.settings import KermitSettings
from kgc_ray.nn.linear import linear
from kgc_ray.nn.tokenizer import Tokenizer
from kgc_ray.nn.vectors import VectorCache
from kgc_ray.score_masks import make_score_index
from kgc_ray.scorer import EvidencePath, Scorer
from kgc_ray.training import hardware
from kgc_ray.training.distributed_context import DistributedContext

SETTINGS_FILE = "settings.json"
_MIN_SELF_LOOP_FRACTION = 0.01  # a relation needs more self-loops than this for the query entity to be a candidate
_QUERY_ENTITY_PENALTY = 3.0  # exceeds the range of a cosine, so that the query entity ranks last


@dataclass(frozen=True, eq=False)
class KermitScorer(Scorer):
    """A trained bi-encoder, bound to the graph of `input_builder`."""

    model: BiEncoder
    input_builder: KermitInputBuilder
    cache: VectorCache  # outputs of the entity encoder
    proximity: Proximity
    uses_predicted_text: bool = True
    generate_texts: Callable[[Queries], list[str]] | None = None  # for queries with no stored predicted text

    @property
    def graph(self) -> Graph:
        """The graph that supplies entity texts, neighbours and hop distances."""
        return self.input_builder.graph

    @property
    def settings(self) -> KermitSettings:
        """The settings that the model was trained with."""
        return self.input_builder.settings

    def bind_graph(self, graph: Graph) -> Self:
        """Return this model on `graph`. `generate_texts` uses entity indices, so another vocabulary drops it."""
        if graph is self.graph:
            return self
        generate_texts = self.generate_texts if graph.entities is self.graph.entities else None
        return replace(self, input_builder=self.input_builder.bind_graph(graph), generate_texts=generate_texts)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the weights on the CPU, since the receiving process may have another device."""
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return state | {"model": hardware.copy_to_cpu(self.model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, model=state["model"].to(hardware.get_default_device()))

    def save(self, directory: Path) -> None:
        """Write the settings, encoders, entity embeddings, proximity bonus and inputs to `directory`."""
        (directory / SETTINGS_FILE).write_text(self.settings.model_dump_json(indent=2), encoding="utf-8")
        self.model.save(directory)
        self.cache.save(directory)
        self.proximity.save(directory)
        self.input_builder.tokenizer.save(directory)
        self.input_builder.enrichment.save(directory)
        self.input_builder.entity_tokens.save(directory)

    @classmethod
    def load(cls, directory: Path, graph: Graph) -> Self:
        """Return the model that `save` wrote to `directory`, bound to its training `graph`."""
        settings = KermitSettings.model_validate_json((directory / SETTINGS_FILE).read_bytes())
        input_builder = KermitInputBuilder(
            graph, Tokenizer.load(directory), settings, Enrichment.load(directory), EntityTokens.load(directory)
        )
        model = BiEncoder.load(directory).to(hardware.get_default_device()).eval()
        return cls(model, input_builder, VectorCache.load(directory), Proximity.load(directory))

    @torch.no_grad()
    def encode_entities(self, context: DistributedContext | None = None) -> torch.Tensor:
        """Return the embeddings [entities, dim] on the CPU, encoding those that the cache lacks.

        With a `context`, every worker must make this call, and each encodes a shard.
        """
        context = context or DistributedContext(0, 1, self.model.device)

        def encode_sharded(sequences: Ragged) -> torch.Tensor:
            return context.map_rows(lambda rows: self.model.entity_encoder(sequences.take(rows)), sequences.lengths)

        entity_inputs = self.input_builder.build_entity_inputs(np.arange(len(self.graph.entities)))
        dtype = hardware.resolve_dtype(self.settings.training.precision, context.device)
        with hardware.autocast(context.device, dtype):
            return self.cache.get_or_encode(entity_inputs, encode_sharded, quiet=not context.is_rank_zero)

    @cached_property
    def entity_vectors(self) -> torch.Tensor:
        """The embeddings [entities, dim], on the model's device."""
        return self.encode_entities().to(self.model.device)

    def get_entity_embeddings(self) -> np.ndarray:
        """Return the L2-normalized embeddings [entities, dim]."""
        return self.entity_vectors.cpu().numpy()

    @torch.no_grad()
    def compute_text_scores(self, queries: Queries) -> torch.Tensor:
        """Return the cosines [queries, entities]. The query entity ranks last, unless the relation has self-loops."""
        predicted_tokens = self.input_builder.tokenize_predicted_texts(self._get_predicted_texts(queries))
        query_inputs = self.input_builder.build_query_inputs(queries, predicted_tokens)
        # Full precision, so that a score does not depend on the other queries in its batch.
        scores = linear(self.model.query_encoder(query_inputs), self.entity_vectors)
        is_reflexive = self.graph.self_loop_fractions[queries.relations // 2] > _MIN_SELF_LOOP_FRACTION
        rows = np.flatnonzero((queries.entities != NEW_ENTITY) & ~is_reflexive)
        scores[make_score_index(scores, rows, queries.entities[rows])] -= _QUERY_ENTITY_PENALTY
        return scores

    def _score_all(self, queries: Queries) -> torch.Tensor:
        return self._bound_proximity.add_bonus(self.compute_text_scores(queries), queries)

    def explain(self, query: Queries, candidates: np.ndarray) -> list[list[EvidencePath]]:
        """Return, for each of `candidates` that has the proximity bonus, a shortest path from the query entity."""
        hops = int(self._bound_proximity.hops[query.relations[0] // 2])
        paths = find_shortest_paths(self.graph, int(query.entities[0]), candidates, hops)
        return [[EvidencePath("proximity", self.graph.facts[np.array(path)])] if path else [] for path in paths]

    def _get_predicted_texts(self, queries: Queries) -> list[str]:
        """Return each query's stored text, else a generated one, else ""."""
        if not (self.uses_predicted_text and len(self.input_builder.enrichment.predicted_texts)):
            return [""] * len(queries)
        texts = self._predicted_text_index(queries)
        missing_rows = np.flatnonzero([not text for text in texts])
        if self.generate_texts and len(missing_rows):
            for row, text in zip(missing_rows, self.generate_texts(queries[missing_rows]), strict=True):
                texts[row] = text
        return texts

    @cached_property
    def _bound_proximity(self) -> BoundProximity:
        return self.proximity.bind_graph(self.graph)

    @cached_property
    def _predicted_text_index(self) -> PredictedTextIndex:
        return PredictedTextIndex(self.input_builder.enrichment.predicted_texts, self.graph)
