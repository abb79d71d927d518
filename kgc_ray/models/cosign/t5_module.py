"""The base class of the collector, the organizer and the generator, and their task for the training loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from kgc_ray.models.cosign.settings import CosignSettings, T5ModuleSettings
from kgc_ray.models.cosign.t5 import T5
from kgc_ray.nn.pretrained import fetch_pretrained
from kgc_ray.training import hardware
from kgc_ray.training.distributed_context import DistributedContext
from kgc_ray.training.loop import TrainingTask
from kgc_ray.training.settings import Precision

SCALARS_FILE = "dials.safetensors"
_SCALARS_KEY = "dials"
_SCALAR_MULTIPLIER = 10  # raises the scalars' effective learning rate: they must move further than any T5 weight
_BATCH_TOKENS = {"cpu": 4_096, "cuda": 65_536}  # approximate upper bound of the tokens in one forward pass


def get_training_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the dtype that a T5 trains in. It overflows in float16, so that becomes float32."""
    dtype = hardware.resolve_dtype(precision, device)
    return torch.float32 if dtype == torch.float16 else dtype


def get_inference_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the dtype that a T5 infers in: that of training on a GPU, and float32 on a CPU."""
    return get_training_dtype(precision, device) if device.type == "cuda" else torch.float32


class T5Module(nn.Module):
    """A T5 and `scalar_count` learned scalars, whose meaning a subclass defines."""

    scalar_count = 0

    def __init__(self, t5: T5) -> None:
        super().__init__()
        self.t5 = t5
        # The parameter behind `scalars`. Its name is a key in training checkpoints.
        self._dials = nn.Parameter(torch.zeros(self.scalar_count), requires_grad=self.scalar_count > 0)

    @classmethod
    def from_pretrained(cls, settings: CosignSettings, layers: int | None = None) -> Self:
        """Return an untrained module from the checkpoint `settings.t5`, with at most `layers` in each stack."""
        return cls(T5.from_pretrained(fetch_pretrained(settings.t5), settings.t5_dropout, layers))

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Return the module that `save` wrote to `directory`, on the default device and in evaluation mode."""
        module = cls(T5.from_pretrained(directory))
        module.scalar_parameter.data = load_file(directory / SCALARS_FILE)[_SCALARS_KEY]
        return module.to(hardware.get_default_device()).eval()

    def save(self, directory: Path) -> None:
        """Write the T5 and the scalars to `directory`."""
        self.t5.save(directory)
        save_file({_SCALARS_KEY: self.scalar_parameter.detach()}, directory / SCALARS_FILE)

    @property
    def scalar_parameter(self) -> nn.Parameter:
        """The parameter [scalar_count] that an optimizer updates. `scalars` is a multiple of it."""
        return self._dials

    @property
    def scalars(self) -> torch.Tensor:
        """The scalars [scalar_count], which start at 0 and are trained with T5's weights."""
        return self.scalar_parameter * _SCALAR_MULTIPLIER

    @contextmanager
    def enable_inference(self, settings: T5ModuleSettings) -> Iterator[None]:
        """Within the block, no gradients are tracked and T5 computes in its inference dtype."""
        device = self.t5.device
        with torch.no_grad(), hardware.autocast(device, get_inference_dtype(settings.precision, device)):
            yield

    def split_batches(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Split the indices of `lengths` into batches of similar length, within the device's token budget."""
        order = np.argsort(lengths, kind="stable")
        batch_indices = (np.cumsum(lengths[order]) - 1) // _BATCH_TOKENS[self.t5.device.type]
        return np.split(order, np.flatnonzero(np.diff(batch_indices)) + 1) if len(order) else []


class T5ModuleTask(TrainingTask):
    """Trains `module` for epochs over shuffled examples.

    `compute_losses(rows, epoch)` returns the loss [rows] of each of those examples. `costs` [examples] are their
    relative sizes, by which a batch is balanced across workers. `validate` returns the validation metric.
    """

    out_of_memory_hint = "Lower batch_size or input_tokens of the T5 that was training, and add --force."

    def __init__(
        self,
        module: T5Module,
        compute_losses: Callable[[np.ndarray, int], torch.Tensor],
        costs: np.ndarray,
        settings: T5ModuleSettings,
        seed: int,
        validate: Callable[[], float] | None = None,
    ) -> None:
        super().__init__()
        self.add_module("part", module)  # this name prefixes the keys of training checkpoints
        self.steps_per_epoch = -(-len(costs) // settings.batch_size)
        self._compute_losses = compute_losses
        self._costs = costs
        self._seed = seed
        self._validate = validate
        self._context = DistributedContext.from_process_group()
        self._epoch = -1
        self._batches: list[np.ndarray] = []  # of `_epoch`

    def forward(self, step: int) -> torch.Tensor:
        """Return this worker's loss at `step`. Its mean over workers is the mean loss of the batch."""
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            order = np.random.default_rng([self._seed, epoch]).permutation(len(self._costs))
            self._batches = np.array_split(order, self.steps_per_epoch)
            self._epoch = epoch
        batch = self._batches[batch_index]
        local_indices, is_local = self._context.shard_rows(self._costs[batch])
        losses = self._compute_losses(batch[local_indices], epoch)
        return (losses * hardware.copy_to_device(is_local, losses.device)).sum() * self._context.world_size / len(batch)

    def compute_validation_metric(self) -> float:
        """Return the result of `validate`, which must have been given."""
        assert self._validate
        return self._validate()
