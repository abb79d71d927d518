"""COSIGN as a `Scorer`. A score is a log-probability, except that a known answer's is above 0."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.models.cosign.collector import Collector
from kgc_ray.models.cosign.contexts import PADDING_INDEX, PathBatch
from kgc_ray.models.cosign.decoding import MASKED_LOG_PROB
from kgc_ray.models.cosign.examples import MaskedQueries
from kgc_ray.models.cosign.generator import Generator, GeneratorContext, GeneratorInputs
from kgc_ray.models.cosign.inputs import T5InputBuilder
from kgc_ray.models.cosign.llm_reranker import LlmReranker
from kgc_ray.models.cosign.organizer import Organizer
from kgc_ray.models.cosign.paths import PathFinder
from kgc_ray.models.cosign.settings import CosignSettings
from kgc_ray.models.cosign.t5_module import T5Module
from kgc_ray.nn.tokenizer import Tokenizer
from kgc_ray.scorer import EvidencePath, Scorer, compute_known_score
from kgc_ray.training import hardware

_SETTINGS_FILE = "settings.json"
_MAX_BATCH_SIZE = {"cpu": 128, "cuda": 1_024}  # queries
_MIN_REMAINING_PROBABILITY = 1e-6  # lower bound of the total probability of the entities outside the beam
_MIN_BEAM_GAP = 1e-3  # lower bound of the score difference between the beam's last entity and any outside it


@dataclass(frozen=True, eq=False)
class CosignScorer(Scorer):
    """Runs path collection, the collector, the organizer and the answerer.

    The answerer returns only a few entities. All others follow in the fallback order: by the odds from rules,
    closeness in time and the entity prior.
    """

    context: GeneratorContext
    collector: Collector | None
    organizer: Organizer | None
    answerer: Generator | LlmReranker | None  # with None, every entity is in the fallback order

    @property
    def graph(self) -> Graph:
        """The graph that paths are collected from."""
        return self.context.finder.graph

    @property
    def settings(self) -> CosignSettings:
        """The settings that the model was trained with."""
        return self.context.input_builder.settings

    @property
    def signals(self) -> dict[str, Scorer]:
        """The fallback order as a scorer of its own."""
        return {"fallback": replace(self, answerer=None)}

    @property
    def batch_size(self) -> int:
        """The maximum number of queries to score in one call."""
        return min(super().batch_size, _MAX_BATCH_SIZE[hardware.get_default_device().type])

    def bind_graph(self, graph: Graph) -> Self:
        """Return this model with its paths and entity labels taken from `graph`."""
        if graph is self.graph:
            return self
        input_builder = replace(self.context.input_builder, graph=graph)
        return replace(self, context=GeneratorContext(self.context.finder.bind_graph(graph), input_builder))

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the weights on the CPU, since the receiving process may have another device."""
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            name: hardware.copy_to_cpu(value) if isinstance(value, T5Module) else value for name, value in state.items()
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for module in self._t5_modules.values():
            module.to(hardware.get_default_device())

    def save(self, directory: Path) -> None:
        """Write the settings, rules and tokenizer to `directory`, and each T5 to a subdirectory."""
        (directory / _SETTINGS_FILE).write_text(self.settings.model_dump_json(indent=2), encoding="utf-8")
        self.context.finder.save(directory)
        self.context.input_builder.tokenizer.save(directory)
        for name, module in self._t5_modules.items():
            module.save(directory / name)

    @classmethod
    def load(cls, directory: Path, graph: Graph) -> Self:
        """Return the model that `save` wrote to `directory`, bound to its training `graph`."""
        settings = CosignSettings.model_validate_json((directory / _SETTINGS_FILE).read_bytes())
        return cls(
            GeneratorContext(
                PathFinder.load(directory, graph, settings.paths),
                T5InputBuilder(graph, graph, Tokenizer.load(directory), settings),
            ),
            Collector.load(directory / "collector") if (directory / "collector").is_dir() else None,
            Organizer.load(directory / "organizer") if (directory / "organizer").is_dir() else None,
            Generator.load(directory / "generator") if settings.answerer == "t5" else LlmReranker(),
        )

    def explain(self, query: Queries, candidates: np.ndarray) -> list[list[EvidencePath]]:
        """Return, for each of `candidates`, the collected path of `query` that ends in it, if there is one."""
        paths = self._find_paths(MaskedQueries.from_queries(query))
        return [
            [
                EvidencePath("context", self.graph.facts[fact_indices[fact_indices != PADDING_INDEX]])
                for fact_indices in paths.facts[paths.ends == candidate]
            ]
            for candidate in candidates
        ]

    def score_candidates(self, queries: Queries, candidates: np.ndarray) -> torch.Tensor:
        """Return the scores of `candidates` [queries, k]. A generator also scores those that its beam would miss."""
        if not isinstance(self.answerer, Generator):
            return super().score_candidates(queries, candidates)
        examples = MaskedQueries.from_queries(queries)
        paths, log_odds = self._compute_fallback(examples)
        inputs = self._build_generator_inputs(examples, paths)
        with self.answerer.enable_inference(self.settings.generator):
            log_probs = self.answerer.score_candidates(self.context, inputs, candidates).cpu().numpy()
        known_scores = self._fill_known_scores(np.zeros_like(log_odds), log_odds, queries)
        known_scores = np.take_along_axis(known_scores, candidates, 1)
        return torch.from_numpy(np.where(known_scores > 0, known_scores, log_probs))

    def _score_all(self, queries: Queries) -> torch.Tensor:
        examples = MaskedQueries.from_queries(queries)
        paths, log_odds = self._compute_fallback(examples)
        entities = np.zeros((len(queries), 0), np.int64)
        log_probs = np.zeros((len(queries), 0), np.float32)
        if self.answerer:
            inputs = self._build_generator_inputs(examples, paths)
            entities, log_probs = self.answerer.search_answers(self.context, inputs)
        is_entity = entities != PADDING_INDEX
        beam_indices = (is_entity.nonzero()[0], entities[is_entity])
        known_answers = self.graph.get_answers(queries)
        scores = log_odds.copy()
        scores[beam_indices] = scores[known_answers.row_indices, known_answers.values] = MASKED_LOG_PROB
        # Normalize the other entities' odds to the probability that the beam leaves, but keep them all below the beam.
        remaining_log_prob = np.log(np.maximum(1 - np.exp(log_probs).sum(axis=1), _MIN_REMAINING_PROBABILITY))
        normalizing_shift = remaining_log_prob - torch.from_numpy(scores).logsumexp(dim=1).numpy()
        max_shift = log_probs.min(axis=1, initial=0, where=is_entity) - _MIN_BEAM_GAP - scores.max(axis=1)
        scores += np.minimum(normalizing_shift, max_shift)[:, None]
        scores[beam_indices] = np.minimum(log_probs[is_entity], 0)
        return torch.from_numpy(self._fill_known_scores(scores, log_odds, queries))

    def _fill_known_scores(self, scores: np.ndarray, log_odds: np.ndarray, queries: Queries) -> np.ndarray:
        """Set the `scores` [queries, entities] of known answers in place, from their `log_odds`, and return them."""
        known_answers = self.graph.get_answers(queries)
        indices = (known_answers.row_indices, known_answers.values)
        scores[indices] = compute_known_score(log_odds[indices])
        return scores

    def _compute_fallback(self, examples: MaskedQueries) -> tuple[PathBatch, np.ndarray]:
        """Return the paths, and the log-odds [queries, entities] that define the fallback order."""
        odds = np.zeros((len(examples), len(self.graph.entities)), np.float32)
        paths = self._find_paths(examples, odds)
        return paths, np.log(odds + self.context.finder.compute_prior_odds(examples))

    def _find_paths(self, examples: MaskedQueries, all_odds: np.ndarray | None = None) -> PathBatch:
        """Return the paths of `examples`, and write the rules' odds to `all_odds` [queries, entities] if given."""
        if self.settings.context == "none":
            return PathBatch.empty(len(examples), 1, 1)
        return self.context.finder(examples, all_odds)

    def _build_generator_inputs(self, examples: MaskedQueries, paths: PathBatch) -> GeneratorInputs:
        input_builder = self.context.input_builder
        if self.collector:
            paths = self.collector.rerank_paths(input_builder, examples.queries, paths)
        passages = self.organizer.generate_passages(input_builder, examples.queries, paths) if self.organizer else None
        return GeneratorInputs(examples, paths, passages)

    @property
    def _t5_modules(self) -> dict[str, T5Module]:
        modules = {"collector": self.collector, "organizer": self.organizer, "generator": self.answerer}
        return {name: module for name, module in modules.items() if isinstance(module, T5Module)}
