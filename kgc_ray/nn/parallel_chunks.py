"""Runs independent chunks of a differentiable CPU computation on one thread each, in both passes.

This is faster than intra-op parallelism, which synchronizes after every operation and leaves small ones on one core.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kgc_ray.threads import map_on_threads

ChunkFunction = Callable[[int, torch.Tensor], torch.Tensor]  # maps a chunk's index and input to its output


def map_parallel_chunks(
    function: ChunkFunction, inputs: Sequence[torch.Tensor], parameters: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Return the concatenation of `function(index, inputs[index])` over all indices.

    Gradients flow to `inputs` and `parameters` only. `function` must draw no random numbers.
    """
    return torch.as_tensor(_ParallelChunks.apply(function, len(inputs), *inputs, *parameters))


class _ParallelChunks(torch.autograd.Function):
    """Builds a separate autograd graph for each chunk, so that the backward passes also run in parallel."""

    @staticmethod
    def forward(context: Any, function: ChunkFunction, chunk_count: int, *tensors: torch.Tensor) -> torch.Tensor:
        context.inputs = [tensor.detach().requires_grad_() for tensor in tensors[:chunk_count]]
        context.parameters = tensors[chunk_count:]
        # Gradient mode and autocast are thread-local, so each thread must set them.
        tracks_gradients = any(context.needs_input_grad[2 : 2 + chunk_count])
        autocast_dtype = torch.get_autocast_dtype("cpu")
        is_autocast_enabled = torch.is_autocast_enabled("cpu")

        def run_forward(index: int) -> torch.Tensor:
            with torch.set_grad_enabled(tracks_gradients), torch.autocast("cpu", autocast_dtype, is_autocast_enabled):
                return function(index, context.inputs[index])

        context.outputs = map_on_threads(run_forward, range(chunk_count))
        return torch.cat(context.outputs)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        output_gradients = gradient.split([len(output) for output in context.outputs])

        def run_backward(index: int) -> tuple[torch.Tensor, ...]:
            leaves = (context.inputs[index], *context.parameters)
            return torch.autograd.grad(context.outputs[index], leaves, output_gradients[index], materialize_grads=True)

        gradients_by_chunk = map_on_threads(run_backward, range(len(output_gradients)))
        input_gradients, *parameter_gradients = zip(*gradients_by_chunk, strict=True)
        return None, None, *input_gradients, *(sum(others, first) for first, *others in parameter_gradients)
