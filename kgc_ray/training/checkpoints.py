"""Training checkpoints on shared storage: the latest step, and the weights with the best validation metric."""

import json
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load, save_file

from kgc_ray.errors import ModelError
from kgc_ray.storage import Directory
from kgc_ray.training.curves import Curve

_LATEST_FILE = "latest.safetensors"
_BEST_FILE = "best.safetensors"


class Validation(BaseModel):
    """The result of the validation that followed `step`."""

    step: int
    loss: float  # mean training loss since the previous validation
    metric: float


class RunState(BaseModel):
    """Everything but the weights and the optimizer state that resuming a run needs."""

    total_steps: int
    step: int = 0  # number of completed steps
    loss_sum: float = 0.0  # since the last validation
    validations: list[Validation] = []
    loss_curve: list[tuple[int, float]] = []
    recent_losses: list[float] = []  # since the last point of `loss_curve`
    loss_scaler: dict[str, Any] = {}  # `GradScaler.state_dict()`

    @property
    def curve(self) -> Curve:
        """The loss and validation curves so far."""
        metrics = [(validation.step, validation.metric) for validation in self.validations]
        return Curve(loss=self.loss_curve, validation_mrr=metrics)

    @property
    def best(self) -> Validation:
        """The validation with the highest metric. The latest wins a tie."""
        return max(reversed(self.validations), key=lambda validation: validation.metric)


class CheckpointStore:
    """Saves `model` and `optimizer` to `directory`, and restores them in place."""

    def __init__(self, directory: Directory, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._directory = directory
        self._optimizer = optimizer
        self._weights = dict(model.named_parameters())

    def save_latest(self, state: RunState) -> None:
        """Write the weights, the optimizer state and `state` as one atomic file, and then the curves."""
        optimizer_tensors = {
            f"optimizer/{index}/{name}": tensor
            for index, parameter_state in self._optimizer.state_dict()["state"].items()
            for name, tensor in parameter_state.items()
        }
        state_bytes = torch.frombuffer(bytearray(state.model_dump_json().encode()), dtype=torch.uint8)
        self._write_tensors(_LATEST_FILE, self._weights | optimizer_tensors | {"state": state_bytes})
        state.curve.save(self._directory)

    def restore_latest(self) -> RunState | None:
        """Load the latest weights and optimizer state and return their `RunState`, or None without a checkpoint."""
        if not self._directory.has_file(_LATEST_FILE):
            return None
        tensors = self._restore_weights(_LATEST_FILE)
        optimizer_state: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            if key.startswith("optimizer/"):
                _, index, name = key.split("/")
                optimizer_state.setdefault(int(index), {})[name] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": optimizer_state})
        return RunState(**json.loads(tensors["state"].numpy().tobytes()))

    def save_best(self) -> None:
        """Write the current weights as the best ones."""
        self._write_tensors(_BEST_FILE, self._weights)

    def restore_best(self) -> None:
        """Load the weights that `save_best` last wrote."""
        self._restore_weights(_BEST_FILE)

    def _write_tensors(self, name: str, tensors: dict[str, Any]) -> None:
        with self._directory.write_atomically(name) as temporary_path:
            save_file({key: tensor.detach().contiguous() for key, tensor in tensors.items()}, temporary_path)

    @torch.no_grad()
    def _restore_weights(self, name: str) -> dict[str, torch.Tensor]:
        """Copy the weights in the file `name` into the model, and return all of the file's tensors."""
        try:
            tensors = load(self._directory.read_bytes(name))
        except (OSError, SafetensorError) as error:
            raise ModelError(
                f"{self._directory}/{name} is damaged ({error}). Delete its directory to restart training."
            ) from None
        for key, weight in self._weights.items():
            weight.copy_(tensors[key])
        return tensors


def delete_checkpoints(directory: Directory) -> None:
    """Delete the checkpoint files in `directory`, and keep its curves."""
    for name in (_LATEST_FILE, _BEST_FILE):
        directory.delete_file(name)
