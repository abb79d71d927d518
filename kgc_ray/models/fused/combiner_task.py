"""Training the combiner on the examples of `FeatureExtractionStage`."""

import numpy as np
import torch
from torch.nn import functional

from kgc_ray.models.fused.combiner import MEMBER_COUNT, Combiner
from kgc_ray.models.fused.shortlist import MASKED_LOG_PROB
from kgc_ray.signals.base import Arrays
from kgc_ray.storage import Directory
from kgc_ray.training import loop
from kgc_ray.training.settings import TrainingSettings

_EPOCHS = 4
_BATCH_SIZE = 32  # queries for each member
_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 0.1
_RELATION_DROPOUT = 0.2  # probability that a training query's relation is treated as one with no facts
_MAX_QUERY_WEIGHT = 16  # bounds the sum of a query's labels in the loss
_MAX_STATISTICS_QUERIES = 4_000  # sampled to estimate each feature's mean and scale
_MAX_DEVIATION = 12  # bounds a feature's absolute deviation from its mean in that sample, after scaling

FLOPS_PER_EXAMPLE = _EPOCHS * 5e7


class CombinerTask(loop.TrainingTask):
    """A softmax loss over each shortlist and its remainder, with a separate stream of queries for each member."""

    def __init__(self, examples: Arrays, relation_count: int, seed: int) -> None:
        super().__init__()
        self._examples = {name: torch.from_numpy(array) for name, array in examples.items()}
        self._seed = seed
        features = self._examples["features"]
        self.combiner = Combiner(features.shape[2], relation_count, seed)
        sample = features[:: -(-len(features) // _MAX_STATISTICS_QUERIES)].flatten(0, 1).float()
        self.combiner.means = sample.mean(dim=0)
        stds = sample.std(dim=0, correction=0)
        # A sparse feature has a small standard deviation, and scaling by that alone would clip all its nonzero values.
        max_deviations = (sample - self.combiner.means).abs().amax(dim=0)
        self.combiner.scales = torch.where(stds > 1e-6, 1 / stds.maximum(max_deviations / _MAX_DEVIATION), 0)

        all_rows = np.arange(len(features))
        member_rows = (all_rows[examples["held_out_member"] != member] for member in range(MEMBER_COUNT))
        self._member_rows = [rows if len(rows) else all_rows for rows in member_rows]
        self.steps_per_epoch = -(-max(map(len, self._member_rows)) // _BATCH_SIZE)
        self._epoch = -1
        self._epoch_rows = all_rows

    def sample_rows(self, step: int) -> np.ndarray:
        """Return the example indices of `step`, [members, batch size]."""
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            generator = np.random.default_rng([self._seed, epoch])
            length = self.steps_per_epoch * _BATCH_SIZE
            self._epoch_rows = np.stack([np.resize(generator.permutation(rows), length) for rows in self._member_rows])
            self._epoch = epoch
        return self._epoch_rows[:, batch_index * _BATCH_SIZE :][:, :_BATCH_SIZE]

    def forward(self, step: int) -> torch.Tensor:
        rows = self.sample_rows(step)
        labels = self._gather_column("labels", rows)
        log_weights = self._gather_column("sample_weights", rows).log().clamp_min(MASKED_LOG_PROB)
        logits = self.compute_logits(rows) + log_weights
        log_probs = logits.log_softmax(dim=2)
        labels = labels * (_MAX_QUERY_WEIGHT / labels.sum(dim=2, keepdim=True)).clamp_max(1)
        log_likelihoods = (log_probs * labels).sum(dim=2)
        is_negative = self._gather_column("is_negative", rows) > 0
        if is_negative.any():  # the probability that the answer is any candidate but the false ones, or the remainder
            is_false = functional.pad(labels[..., :-1] > 0, (0, 1))
            complements = log_probs.masked_fill(is_false, MASKED_LOG_PROB).logsumexp(dim=2)
            log_likelihoods = complements.where(is_negative, log_likelihoods)
        return -log_likelihoods.mean()

    def compute_logits(self, rows: np.ndarray) -> torch.Tensor:
        """Return [members, queries, k + 1] logits for the example indices `rows`, [members, queries]."""
        relations = self._gather_column("relation", rows)
        if self.training:
            relations = relations.where(torch.rand(rows.shape, device=relations.device) > _RELATION_DROPOUT, -1)
        features = self.combiner.standardize(self._gather_column("features", rows))
        return torch.as_tensor(self._gather_column("log_probs", rows) + self.combiner(features, relations))

    def _gather_column(self, name: str, rows: np.ndarray) -> torch.Tensor:
        values = self._examples[name].index_select(0, torch.from_numpy(rows.ravel())).unflatten(0, rows.shape)
        return values.to(self.combiner.means.device)


def compute_shortlist_ranks(logits: torch.Tensor, negative_weights: torch.Tensor) -> torch.Tensor:
    """Return each candidate's filtered rank. `negative_weights` counts the negatives that each one represents.

    All three are [queries, k].
    """
    return 1 + ((logits[:, None] > logits[..., None]) * negative_weights[:, None]).sum(dim=2)


def fit_combiner(examples: Arrays, relation_count: int, seed: int, directory: Directory) -> Combiner:
    """Return the trained combiner. Checkpoints go to `directory`."""
    task = CombinerTask(examples, relation_count, seed)
    step_count = _EPOCHS * task.steps_per_epoch
    settings = TrainingSettings.from_step_count(step_count, _BATCH_SIZE, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    loop.train_component(task, settings, seed, directory, "combiner")
    return task.combiner.cpu().requires_grad_(False)
