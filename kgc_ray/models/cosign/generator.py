"""The generator: a T5 that reads a query with its paths or passage, and decodes the label of an answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch

from kgc_ray.calibration.optimize import minimize_loss
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import Ragged
from kgc_ray.models.cosign.beam_search import run_beam_search
from kgc_ray.models.cosign.contexts import PADDING_INDEX, PathBatch
from kgc_ray.models.cosign.decoding import ConstrainedDecoding, FreeDecoding, GuidedDecoding
from kgc_ray.models.cosign.examples import MaskedQueries
from kgc_ray.models.cosign.inputs import T5InputBuilder
from kgc_ray.models.cosign.paths import PathFinder
from kgc_ray.models.cosign.t5 import Decoder
from kgc_ray.models.cosign.t5_module import T5Module, T5ModuleTask
from kgc_ray.models.cosign.trie import LabelTrie
from kgc_ray.training import hardware
from kgc_ray.training.distributed_context import DistributedContext

_INITIAL_LOGIT_SCALE = 0.5  # weight of the untrained T5's logits in guided decoding
_MAX_ODDS_FIT_EXAMPLES = 1_024  # examples on which the odds' scalars are fitted before T5 trains
_ODDS_FIT_STEPS = 30  # optimizer steps of that fit
_MIN_ODDS = 1e-12  # lower bound of a path's odds, to keep their log finite
_MAX_LOG_ODDS = 10  # upper bound of a path's corrected log-odds
# For batch sizes, memory is counted in input tokens.
_ENTITIES_PER_TOKEN = 4_096  # columns of a [queries, entities] array that take the memory of one token
_TOKENS_PER_CANDIDATE = 4  # decoder tokens of one teacher-forced candidate


@dataclass(frozen=True, eq=False)
class GeneratorInputs:
    """Queries with the outputs of the stages before the generator."""

    examples: MaskedQueries
    paths: PathBatch
    passages: Ragged | None = None  # the organizer's tokens for each query, if there is an organizer

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, rows: np.ndarray) -> Self:
        passages = None if self.passages is None else self.passages.take(rows)
        return type(self)(self.examples[rows], self.paths[rows], passages)


@dataclass(frozen=True, eq=False)
class GeneratorContext:
    """What the generator needs of one graph: its paths, its tokens and its label trie."""

    finder: PathFinder
    input_builder: T5InputBuilder

    def __reduce__(self) -> tuple[type, tuple[PathFinder, T5InputBuilder]]:
        return GeneratorContext, (self.finder, self.input_builder)  # each process builds the trie for its own device

    @cached_property
    def trie(self) -> LabelTrie:
        """The trie of all entity labels, whose root is the mask token."""
        return LabelTrie.from_labels(self.input_builder.labels, self.input_builder.mask_id)

    def build_encoder_inputs(self, inputs: GeneratorInputs) -> Ragged:
        """Return the generator's input tokens: each query with its passage, or with its paths if there are none."""
        input_builder = self.input_builder
        queries = inputs.examples.queries
        evidence = input_builder.tokenize_paths(queries, inputs.paths) if inputs.passages is None else inputs.passages
        return input_builder.build_inputs(queries, evidence, input_builder.settings.generator.input_tokens)


class Generator(T5Module):
    """Ranks entities by the probability of their labels.

    Only guided decoding uses the scalars. In order, they are the log scales of T5's logits, of the entity prior and
    of the rules' log-odds, and the weight of the collector's margin.
    """

    scalar_count = 4

    def search_answers(self, context: GeneratorContext, inputs: GeneratorInputs) -> tuple[np.ndarray, np.ndarray]:
        """Return the beam search's entities and log-probabilities, each [queries, beam], as `run_beam_search` does.

        Guided and constrained decoding exclude known answers.
        """
        settings = context.input_builder.settings
        entities = np.empty((len(inputs), settings.beam), np.int64)
        log_probs = np.empty((len(inputs), settings.beam), np.float32)
        with self.enable_inference(settings.generator):
            for rows, decoder, decoding in self._iterate_batches(context, inputs, settings.beam):
                entities[rows], log_probs[rows] = run_beam_search(decoder, decoding, settings.beam)
        return entities, log_probs

    def score_candidates(
        self, context: GeneratorContext, inputs: GeneratorInputs, candidates: np.ndarray
    ) -> torch.Tensor:
        """Return the log-probabilities [queries, k] of the entities `candidates` [queries, k], by teacher forcing."""
        log_probs = torch.zeros(candidates.shape, device=self.t5.device)
        output_tokens = _TOKENS_PER_CANDIDATE * candidates.shape[1]
        for rows, decoder, decoding in self._iterate_batches(context, inputs, output_tokens):
            log_probs[self.t5.to_index_tensor(rows)] = decoding.score_candidates(decoder, candidates[rows])
        return log_probs

    def build_task(
        self,
        context: GeneratorContext,
        train_inputs: GeneratorInputs,
        valid_inputs: GeneratorInputs,
        valid_answers: np.ndarray,
        full_graph: Graph,
        seed: int,
    ) -> T5ModuleTask:
        """Return the task that maximizes the likelihood of each training example's answer.

        It validates by the MRR of `valid_answers` [validation queries], filtered by the answers in `full_graph`.
        For guided decoding, this call first fits the scalars of the odds.
        """
        settings = context.input_builder.settings
        self.scalar_parameter.requires_grad_(settings.decoding == "guided")
        if settings.decoding == "guided":
            self._fit_odds(context, train_inputs[np.arange(min(len(train_inputs), _MAX_ODDS_FIT_EXAMPLES))])

        def compute_losses(rows: np.ndarray, epoch: int) -> torch.Tensor:
            return -self.score_candidates(context, train_inputs[rows], train_inputs.examples.answers[rows, None])[:, 0]

        def compute_valid_mrr() -> float:
            return self._compute_beam_mrr(context, valid_inputs, valid_answers, full_graph)

        edge_counts = (context.input_builder.select_paths(train_inputs.paths).facts != PADDING_INDEX).sum(axis=(1, 2))
        return T5ModuleTask(self, compute_losses, edge_counts, settings.generator, seed, compute_valid_mrr)

    def _compute_beam_mrr(
        self, context: GeneratorContext, inputs: GeneratorInputs, answers: np.ndarray, full_graph: Graph
    ) -> float:
        """Return the filtered MRR, where an answer outside the beam counts 0. Every worker must call this."""
        distributed_context = DistributedContext.from_process_group()
        rows = np.arange(distributed_context.rank, len(inputs), distributed_context.world_size)
        true_answers = full_graph.get_answers(inputs.examples.queries[rows])
        reciprocal_rank_sum = 0.0
        for index, entities in enumerate(self.search_answers(context, inputs[rows])[0] if len(rows) else ()):
            is_target = entities == answers[rows[index]]
            if is_target.any():
                is_ranked = is_target | ~np.isin(entities, true_answers[index])
                reciprocal_rank_sum += 1 / (is_target[is_ranked].argmax() + 1)
        return distributed_context.all_reduce_sum(reciprocal_rank_sum) / len(inputs)

    def _iterate_batches(
        self, context: GeneratorContext, inputs: GeneratorInputs, output_tokens: int
    ) -> Iterator[tuple[np.ndarray, Decoder, ConstrainedDecoding]]:
        """Yield each batch's rows, decoder and decoding, reserving memory for `output_tokens` for each query."""
        encoder_inputs = context.build_encoder_inputs(inputs)
        overhead_tokens = output_tokens + len(context.finder.graph.entities) // _ENTITIES_PER_TOKEN
        for rows in self.split_batches(encoder_inputs.lengths + overhead_tokens):
            yield rows, Decoder(self.t5, encoder_inputs.take(rows)), self._build_decoding(context, inputs[rows])

    def _build_decoding(self, context: GeneratorContext, inputs: GeneratorInputs) -> ConstrainedDecoding:
        """Return the decoding that the settings name, in which known answers are not allowed."""
        settings = context.input_builder.settings
        graph = context.finder.graph
        t5 = self.t5
        known_answers = inputs.examples.get_known_answers(graph)
        known_indices = (t5.to_index_tensor(known_answers.row_indices), t5.to_index_tensor(known_answers.values))
        is_allowed = torch.ones(len(inputs), len(graph.entities), dtype=torch.bool, device=t5.device)
        is_allowed[known_indices] = is_allowed.new_zeros(())
        if settings.decoding == "constrained":
            return ConstrainedDecoding(t5, context.trie, is_allowed)
        if settings.decoding == "free":
            return FreeDecoding(t5, context.trie, is_allowed, settings.beam, context.input_builder.end_id)
        paths = inputs.paths
        prior_odds = hardware.copy_to_device(context.finder.compute_prior_odds(inputs.examples), t5.device)
        prior_odds = prior_odds * self._prior_weight
        rows, columns, ends = map(t5.to_index_tensor, (*paths.has_path.nonzero(), paths.ends[paths.has_path]))
        odds = prior_odds.index_put((rows, ends), self._compute_path_odds(paths)[rows, columns], accumulate=True)
        return GuidedDecoding(t5, context.trie, is_allowed, odds, _INITIAL_LOGIT_SCALE * self.scalars[0].exp())

    @property
    def _prior_weight(self) -> torch.Tensor:
        return self.scalars[1].exp()

    def _compute_path_odds(self, paths: PathBatch) -> torch.Tensor:
        """Return the odds [queries, paths] of each path's end, from the rules' odds and the collector's margin."""
        odds, margins = (hardware.copy_to_device(array, self.t5.device) for array in (paths.odds, paths.margins))
        log_odds = self.scalars[2].exp() * odds.clamp_min(_MIN_ODDS).log() + self.scalars[3] * margins
        return log_odds.clamp_max(_MAX_LOG_ODDS).exp() * (odds > 0)

    def _fit_odds(self, context: GeneratorContext, inputs: GeneratorInputs) -> None:
        """Fit the scalars by L2-regularized maximum likelihood without T5, which then only learns the residual."""
        examples = inputs.examples
        priors = []
        for row, answer in enumerate(examples.answers):
            prior_odds = context.finder.compute_prior_odds(examples[row : row + 1])[0]
            priors.append((prior_odds[answer], prior_odds.sum()))
        answer_priors, total_priors = torch.tensor(np.array(priors)).T
        is_answer = torch.from_numpy(inputs.paths.ends == examples.answers[:, None])

        def compute_loss() -> torch.Tensor:
            path_odds = self._compute_path_odds(inputs.paths)
            prior_weight = self._prior_weight
            answer_odds = (path_odds * is_answer).sum(dim=1) + prior_weight * answer_priors
            probabilities = answer_odds / (path_odds.sum(dim=1) + prior_weight * total_priors)
            return (self.scalars.square().sum() - probabilities.log().sum()) / len(examples)

        minimize_loss([self.scalar_parameter], compute_loss, steps=_ODDS_FIT_STEPS)
        self.scalar_parameter.grad = None
