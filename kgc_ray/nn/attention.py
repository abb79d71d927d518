"""Scaled dot-product attention over padded sequences, with the fastest kernel for each device and dtype."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.nn import functional

from kgc_ray.process_settings import share_across_threads


def disable_cudnn_attention(device: torch.device) -> AbstractContextManager[None]:
    """Return a context manager within which attention uses torch's own kernels. It has no effect off CUDA.

    cuDNN attention builds a plan for every new input shape, and batches of text rarely repeat a shape.
    """
    return _disable_cudnn_sdp() if device.type == "cuda" else nullcontext()


@share_across_threads
@contextmanager
def _disable_cudnn_sdp() -> Iterator[None]:
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def compute_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    scale: float,
) -> torch.Tensor:
    """Return the attention output, in the shape of `query`.

    `query`, `key` and `value` are [sequences, heads, length, head_dim]. `mask` broadcasts to
    [sequences, heads, query length, key length], and is either boolean (true = attend) or an additive bias.
    """
    if query.device.type != "cpu" or query.dtype == torch.float32:
        with disable_cudnn_attention(query.device):
            return functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
    # In half precision, the backward pass of torch's fused CPU kernel takes five to ten times as long as this one's.
    logits = (query @ key.mT).mul_(scale)
    if mask is not None:
        logits += torch.where(mask, 0.0, -torch.inf).to(logits) if mask.dtype == torch.bool else mask.to(logits)
    return functional.dropout(logits.softmax(dim=-1), dropout) @ value
