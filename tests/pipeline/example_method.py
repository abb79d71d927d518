"""A complete method outside the package: it ranks entities by how often they answer the query's relation."""

import json
from dataclasses import dataclass, replace

import numpy as np
import torch
from pydantic import Field

from kgc_ray.graph.graph import Graph
from kgc_ray.models.base import Method
from kgc_ray.scorer import Scorer
from kgc_ray.settings import Settings


class FrequencySettings(Settings):
    smoothing: float = Field(default=1.0, gt=0, description="Pseudo-count that is added to every answer count.")
    # Also the end of `kermit.margin`, which must stay unambiguous for KERMIT.
    margin: float = Field(default=0.0, description="Constant that is added to every score.")


@dataclass(frozen=True, eq=False)
class FrequencyScorer(Scorer):
    context_graph: Graph
    settings: FrequencySettings

    @property
    def graph(self):
        return self.context_graph

    def _score_all(self, queries):
        known_queries, answers = self.graph.facts.to_queries()
        counts = np.zeros((2 * len(self.graph.relations), len(self.graph.entities)), np.float32)
        np.add.at(counts, (known_queries.relations, answers), 1)
        return torch.from_numpy(np.log(counts[queries.relations] + self.settings.smoothing) + self.settings.margin)

    def explain(self, query, candidates):
        return [[] for _ in candidates]

    def bind_graph(self, graph):
        return replace(self, context_graph=graph)

    def save(self, directory):
        (directory / "settings.json").write_text(self.settings.model_dump_json())

    @classmethod
    def load(cls, directory, graph):
        return cls(graph, FrequencySettings(**json.loads((directory / "settings.json").read_text())))


class FrequencyMethod(Method[FrequencyScorer]):
    description = "Settings of the answer-frequency baseline."
    settings_key = "frequency"
    settings_class = FrequencySettings

    def get_scorer_class(self):
        return FrequencyScorer

    def train(self, context):
        scorer = FrequencyScorer(context.graph.train, context.recipe.get_group(FrequencySettings))
        visible_fact_count = max(len(graph.facts) for graph in (context.graph.full_graph, context.encoding_graph))
        record = {"visible_facts": visible_fact_count, "has_refit_graph": context.refit_graph is not None}
        context.finalizer.finalize_model(scorer, record)
