"""The calibration parameters, and the functions that map scores to log-odds."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import softplus

from kgc_ray.calibration.missing_count import MissingCountModel

VALIDATION_FRACTION = 0.5  # assumed fraction of missing facts in the validation split, as with a test split of its size
_FILE_NAME = "calibration.safetensors"
_UNIT_SLOPE_OFFSET = float(np.log(np.e - 1))  # softplus(0 + offset) = 1, so a zero parameter gives a slope of 1
_MASKED_LOG_PROB = -1e4  # finite replacement for the log-probability of a masked entity


class Calibration(nn.Module):
    """A softmax over the entities that are not known answers, corrected by the query's expected missing-answer count.

    The attribute names are the tensor keys of the stored file.

    Attributes:
        demand: Predicts a query's log expected number of validation answers.
        log_temperature: Log of the softmax temperature.
        asked: Three slopes and a bias for `compute_conditional_logits`.
        unasked: Three slopes and a bias for `compute_logits`.
        merged: A slope and a bias for `merge_directions`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.demand = MissingCountModel()
        self.log_temperature = nn.Parameter(torch.zeros(()))
        self.asked = nn.Parameter(torch.zeros(4))
        self.unasked = nn.Parameter(torch.zeros(4))
        self.merged = nn.Parameter(torch.zeros(2))

    @classmethod
    def load(cls, directory: Path) -> "Calibration":
        """Return the calibration that `save` wrote to `directory`, with gradients disabled."""
        calibration = cls().requires_grad_(False)
        calibration.load_state_dict(migrate_direction_merging(load_file(directory / _FILE_NAME)))
        return calibration

    def save(self, directory: Path) -> None:
        """Write the parameters to one safetensors file in `directory`."""
        save_file(self.state_dict(), directory / _FILE_NAME)

    def compute_log_probs(self, masked_scores: torch.Tensor) -> torch.Tensor:
        """Return the tempered log-softmax of `masked_scores` [queries, entities], in which known answers are -inf."""
        log_probs = (masked_scores / self.log_temperature.exp().item()).log_softmax(dim=1)
        return log_probs.nan_to_num_(_MASKED_LOG_PROB, neginf=_MASKED_LOG_PROB)

    def compute_conditional_logits(self, log_probs: torch.Tensor, log_missing_counts: torch.Tensor) -> torch.Tensor:
        """Return the log-odds that each candidate is a missing answer, given that its query is missing at least one.

        The result has the shape of `log_probs`, to which `log_missing_counts` must broadcast.
        """
        return _apply_beta_calibration(self.asked, log_probs, softplus(log_missing_counts))

    def compute_logits(self, log_probs: torch.Tensor, log_missing_counts: torch.Tensor) -> torch.Tensor:
        """Return the unconditional log-odds that each candidate is a missing answer, in the shape of `log_probs`."""
        return _apply_beta_calibration(self.unasked, log_probs, log_missing_counts - np.log(VALIDATION_FRACTION))

    def merge_directions(self, logits: torch.Tensor) -> torch.Tensor:
        """Combine the tail-query and head-query `logits` [2, facts] into one log-odds per fact [facts].

        The directions carry partly independent evidence, so their plain mean would be underconfident.
        """
        return softplus(self.merged[0] + _UNIT_SLOPE_OFFSET) * logits.mean(dim=0) + self.merged[1]


def migrate_direction_merging(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the stored `tensors` in the current layout.

    The earliest models of format version 1 have no `merged` tensor: they take the plain mean of a fact's two
    directions. Zeros give a slope of 1 and a bias of 0, which reproduces their probabilities.
    """
    return tensors if "merged" in tensors else tensors | {"merged": torch.zeros(2)}


def _apply_beta_calibration(
    parameters: torch.Tensor, log_probs: torch.Tensor, count_feature: torch.Tensor
) -> torch.Tensor:
    """Return a·log(p) - b·log(1 - p) + c·`count_feature` + d. Positive slopes keep this increasing in p."""
    slopes = softplus(parameters[:3] + _UNIT_SLOPE_OFFSET)
    log_complements = (1.001 - log_probs.exp()).log()  # the 0.001 keeps it finite at p = 1
    return slopes[0] * log_probs - slopes[1] * log_complements + slopes[2] * count_feature + parameters[3]
