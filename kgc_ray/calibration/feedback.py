"""Review decisions, and the correction of log-odds that is fitted to them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import Graph

_COMMON_VARIANCE = 0.12  # prior variance of the offset that all groups share
_GROUP_VARIANCE = 0.15  # prior variance of each group's own offset
_WARM_UP_DECISIONS = 10  # number of decisions at which the prior variances reach half their values
_MAX_LOGIT = 12.0  # bounds the magnitude of a decided fact's log-odds in the fit


@dataclass(frozen=True, eq=False)
class Feedback:
    """What is known about facts that the context lacks.

    Attributes:
        accepted: The facts that are true, with their reverses.
        rejected: The facts that are false, with their reverses.
        sample: The decided facts that correct the probabilities of other facts, oldest first.
        is_accepted: [sample] the verdict on each.
    """

    accepted: Graph
    rejected: Graph
    sample: Facts
    is_accepted: np.ndarray

    @cached_property
    def decided(self) -> Facts:
        """The accepted and the rejected facts."""
        return Facts.concatenate([self.accepted.facts, self.rejected.facts])


def fit_offsets(logits: np.ndarray, groups: np.ndarray, is_accepted: np.ndarray, group_count: int) -> np.ndarray:
    """Return the most probable offset [groups] of the log-odds, given decided facts' `logits`, `groups` and verdicts.

    It is a logistic regression with Gaussian priors, which shrink each group's offset toward a common one.
    """
    logits = logits.clip(-_MAX_LOGIT, _MAX_LOGIT)
    variances = np.append(_COMMON_VARIANCE, np.full(group_count, _GROUP_VARIANCE))
    precisions = (1 + _WARM_UP_DECISIONS / len(logits)) / variances

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        adjusted = logits + weights[0] + weights[1:][groups]
        residuals = expit(adjusted) - is_accepted
        loss = np.logaddexp(0, np.where(is_accepted, -adjusted, adjusted)).sum() + precisions @ weights**2 / 2
        return loss, np.append(residuals.sum(), np.bincount(groups, residuals, group_count)) + precisions * weights

    weights = minimize(compute_loss_and_gradient, np.zeros(len(variances)), jac=True, method="L-BFGS-B").x
    return np.asarray(weights[0] + weights[1:])
