"""Full-batch optimization and importance sampling for the calibration fits."""

from collections.abc import Callable, Iterable

import numpy as np
import torch


def minimize_loss(
    parameters: Iterable[torch.Tensor], compute_loss: Callable[[], torch.Tensor], steps: int = 100
) -> None:
    """Update `parameters` in place with up to `steps` L-BFGS iterations, to minimize `compute_loss()`."""
    optimizer = torch.optim.LBFGS(list(parameters), max_iter=steps, history_size=20, line_search_fn="strong_wolfe")

    def compute_gradients() -> torch.Tensor:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss

    with torch.enable_grad():
        optimizer.step(compute_gradients)


def sample_systematically(
    sampling_weights: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Sample up to `count` indices without replacement, with probability proportional to `sampling_weights` [items].

    Returns the sorted indices, and every item's inclusion probability [items], whose inverse is its importance weight.
    Equal steps along the cumulative probabilities give a lower variance than an independent draw per item.
    """
    probabilities = np.minimum(count * sampling_weights / max(sampling_weights.sum(), 1e-9), 1)
    order = np.lexsort((rng.random(len(probabilities)), probabilities))
    increments = np.diff(np.floor(probabilities[order].cumsum(dtype=float) + rng.random()), prepend=0)
    return np.sort(order[increments > 0]), probabilities
