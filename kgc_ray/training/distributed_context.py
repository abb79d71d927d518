"""Collectives over the processes that train one model. A single process is the case `world_size == 1`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import distributed

from kgc_ray.training.hardware import copy_to_device, get_default_device


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and device in a process group of `world_size` workers."""

    rank: int
    world_size: int
    device: torch.device

    @classmethod
    def from_process_group(cls) -> "DistributedContext":
        """Return the context of the default process group, or of a single process if there is none."""
        if distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size(), get_default_device())
        return cls(0, 1, get_default_device())

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the worker that logs and writes checkpoints."""
        return self.rank == 0

    def shard_rows(self, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Assign rows to workers round-robin, in ascending order of `costs` [rows].

        Returns this worker's row indices [shard_size], and a mask [shard_size] that is False for padding. All shards
        have the same size, so a short one is padded with a row of another worker.
        """
        shard_size = -(-len(costs) // self.world_size)
        positions = np.arange(self.rank, shard_size * self.world_size, self.world_size)
        return np.argsort(costs, kind="stable")[positions % len(costs)], positions < len(costs)

    def map_rows(self, compute: Callable[[np.ndarray], torch.Tensor], costs: np.ndarray) -> torch.Tensor:
        """Return `compute(arange(rows))` [rows, ...] on every worker, with each computing only its shard.

        `costs` [rows] balances the shards. Gradients flow back to the worker that computed a row.
        """
        if self.world_size == 1:
            return compute(np.arange(len(costs)))
        row_indices, _ = self.shard_rows(costs)
        outputs_by_cost = _AllGather.apply(compute(row_indices)).transpose(0, 1).flatten(0, 1)
        cost_ranks = np.argsort(np.argsort(costs, kind="stable"))
        return outputs_by_cost.index_select(0, copy_to_device(cost_ranks, outputs_by_cost.device))

    def all_reduce_sum(self, value: torch.Tensor | float) -> float:
        """Return the sum of the scalar `value` over all workers."""
        total = torch.as_tensor(value, dtype=torch.float64, device=self.device).clone()
        if self.world_size > 1:
            distributed.all_reduce(total)
        return float(total)

    def broadcast_object[T](self, value: T) -> T:
        """Return rank 0's `value` on every worker."""
        objects = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects)
        return objects[0]


# torch 2.16 deprecates `torch.distributed.nn.functional.all_gather`, and older supported versions lack its successor.
class _AllGather(torch.autograd.Function):
    """Differentiable all-gather from [rows, ...] to [world_size, rows, ...]. Gradients are summed over workers."""

    @staticmethod
    def forward(context: Any, shard: torch.Tensor) -> torch.Tensor:
        shards = [torch.empty_like(shard) for _ in range(distributed.get_world_size())]
        distributed.all_gather(shards, shard.contiguous())
        return torch.stack(shards)

    @staticmethod
    def backward(context: Any, gradients: torch.Tensor) -> torch.Tensor:
        summed_gradients = gradients.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(summed_gradients)
        return summed_gradients[distributed.get_rank()]
