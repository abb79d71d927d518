"""KERMIT's supervised contrastive loss."""

import torch
from torch.nn.functional import softplus


def compute_contrastive_loss(
    cosines: torch.Tensor, positive_mask: torch.Tensor, answer_mask: torch.Tensor, margin: float, temperature: float
) -> torch.Tensor:
    """Return each query's loss [queries]: the mean over its positives of InfoNCE against the negatives alone.

    The three tensors are [queries, entities]. Negatives are the entities outside `answer_mask`. `margin` is
    subtracted from the cosines of positives.
    """
    logits = cosines / temperature
    # The fill value is finite, so that a query with no negative has a loss and gradient of 0.
    negative_logsumexp = logits.masked_fill(answer_mask, torch.finfo(logits.dtype).min).logsumexp(dim=1, keepdim=True)
    losses = softplus(negative_logsumexp - (logits - margin / temperature))
    return (losses * positive_mask).sum(dim=1) / positive_mask.sum(dim=1)
