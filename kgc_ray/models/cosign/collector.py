"""The collector: a T5 that classifies each path's last fact as "yes" or "no", in one decoder step."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from kgc_ray.graph.facts import Queries
from kgc_ray.models.cosign.contexts import PathBatch
from kgc_ray.models.cosign.examples import MaskedQueries
from kgc_ray.models.cosign.inputs import T5InputBuilder
from kgc_ray.models.cosign.t5 import Decoder
from kgc_ray.models.cosign.t5_module import T5Module, T5ModuleTask
from kgc_ray.training.hardware import copy_to_device

_INITIAL_LOGIT_SCALE = 0.1  # weight of the untrained T5's logit, where it is added to the rules' log-odds


class Collector(T5Module):
    """Scores whether a path ends in an answer. Its scalars are the log scale and the bias of T5's logit."""

    scalar_count = 2

    def compute_logits(self, input_builder: T5InputBuilder, queries: Queries, paths: PathBatch) -> torch.Tensor:
        """Return the logits [queries, paths] of "yes" against "no", and 0 at padding."""
        inputs = input_builder.build_collector_inputs(queries, paths)
        has_path = paths.has_path
        label_tokens = self.t5.to_index_tensor(input_builder.tokenize_texts(["yes", "no"], 1).values)
        logits = torch.zeros(len(inputs), device=self.t5.device)
        for rows in self.split_batches(inputs.lengths):
            hidden_states = Decoder(self.t5, inputs.take(rows)).first_states
            yes_logits, no_logits = self.t5.compute_logits(hidden_states, label_tokens).T
            logits[self.t5.to_index_tensor(rows)] = yes_logits - no_logits
        logits = logits * self.scalars[0].exp() + self.scalars[1]
        if input_builder.settings.collector.corrects_rules:
            logits = _INITIAL_LOGIT_SCALE * logits + copy_to_device(np.log(paths.odds[has_path]), logits.device)
        path_indices = tuple(map(self.t5.to_index_tensor, has_path.nonzero()))
        return logits.new_zeros(has_path.shape).index_put(path_indices, logits)

    def rerank_paths(self, input_builder: T5InputBuilder, queries: Queries, paths: PathBatch) -> PathBatch:
        """Return `paths` sorted by descending logit, with `margins` set to logit - log(odds)."""
        with self.enable_inference(input_builder.settings.collector):
            logits = self.compute_logits(input_builder, queries, paths).cpu().numpy()
        margins = logits - np.log(np.where(paths.has_path, paths.odds, np.float32(1)))
        order = np.argsort(np.where(paths.has_path, -logits, np.inf), axis=1, kind="stable")
        return replace(paths, margins=margins)[np.arange(len(order))[:, None], order]

    def build_task(
        self, input_builder: T5InputBuilder, examples: MaskedQueries, paths: PathBatch, seed: int
    ) -> T5ModuleTask:
        """Return the training task for `examples`, each of which must have at least one path in `paths`."""
        settings = input_builder.settings.collector

        def compute_losses(rows: np.ndarray, epoch: int) -> torch.Tensor:
            draws = np.stack([np.random.default_rng([seed, epoch, row]).random(paths.ends.shape[1]) for row in rows])
            sampled_paths, sampling_rates = _sample_paths(
                paths[rows], examples.answers[rows], draws, settings.negatives
            )
            is_answer = sampled_paths.ends == examples.answers[rows, None]
            is_positive = copy_to_device(is_answer, self.t5.device)
            is_negative = copy_to_device(sampled_paths.has_path & ~is_answer, self.t5.device)
            logits = self.compute_logits(input_builder, examples.queries[rows], sampled_paths)
            # Corrects for the subsampling of negatives, which would otherwise inflate the probability of "yes".
            offsets = copy_to_device(-np.log(sampling_rates), logits.device)
            return compute_collector_losses(logits + offsets[:, None], is_positive, is_negative, settings.sharpness)

        return T5ModuleTask(self, compute_losses, paths.has_path.sum(axis=1), settings, seed)


def compute_collector_losses(
    logits: torch.Tensor, is_positive: torch.Tensor, is_negative: torch.Tensor, sharpness: float
) -> torch.Tensor:
    """Return each query's loss [queries], from three tensors of shape [queries, paths].

    It is the mean binary cross-entropy, plus log(1 + Σ exp(λ(p_negative - p_positive))) over the query's pairs, where
    p is the sigmoid of a logit and λ is `sharpness`. A `sharpness` of 0 omits the second term.
    """
    is_labelled = is_positive | is_negative
    path_losses = functional.softplus(logits.where(is_negative, -logits)) * is_labelled
    losses = path_losses.sum(dim=1) / is_labelled.sum(dim=1)
    if not sharpness:
        return losses
    probabilities = logits.sigmoid()
    differences = sharpness * (probabilities[:, :, None] - probabilities[:, None, :])
    differences = differences.where(is_negative[:, :, None] & is_positive[:, None, :], -torch.inf)
    return losses + functional.pad(differences.flatten(1), (1, 0)).logsumexp(dim=1)


def _sample_paths(
    paths: PathBatch, answers: np.ndarray, draws: np.ndarray, negative_count: int
) -> tuple[PathBatch, np.ndarray]:
    """Return `negative_count` + 1 paths for each query, and the fraction [queries] of its negatives among them.

    The path to the answer is always included. The others are those with the lowest uniform `draws` [queries, paths].
    """
    is_positive = paths.ends == answers[:, None]
    sort_keys = np.where(is_positive, -1, np.where(paths.has_path, draws, 2))
    columns = np.argsort(sort_keys, axis=1)[:, : negative_count + 1]
    sampled_paths = paths[np.arange(len(columns))[:, None], columns]
    total_negatives = (paths.has_path & ~is_positive).sum(axis=1)
    sampled_negatives = sampled_paths.has_path.sum(axis=1) - is_positive.any(axis=1)
    return sampled_paths, (np.maximum(sampled_negatives, 1) / np.maximum(total_negatives, 1)).astype(np.float32)
