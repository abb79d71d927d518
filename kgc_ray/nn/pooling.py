"""Pooling of hidden states into one L2-normalized embedding for each sequence."""

from pathlib import Path
from typing import Literal, Self

import torch
from pydantic import BaseModel, PositiveInt, ValidationError
from safetensors.torch import load_file, load_model, save_model
from torch import nn

from kgc_ray.errors import ModelError
from kgc_ray.nn import sentence_config
from kgc_ray.nn.pretrained import translate_load_errors
from kgc_ray.nn.sentence_config import Role
from kgc_ray.nn.tokenizer import Tokenizer
from kgc_ray.settings import format_validation_error

PoolingMode = Literal["mean", "cls", "max", "lasttoken", "mean_sqrt_len_tokens", "weightedmean"]

_CONFIG_FILE = "pooling.json"
_WEIGHTS_FILE = "pooling.safetensors"


class DenseConfig(BaseModel):
    """A linear layer and its activation, a class of `torch.nn`."""

    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation: Literal["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"]


class PoolingConfig(BaseModel):
    """How hidden states become an embedding. The defaults are mean pooling over all tokens."""

    modes: list[PoolingMode] = ["mean"]  # concatenated
    excluded_token_counts: dict[Role, int] = {}  # leading tokens that are not pooled, if `include_prompt` is false
    layers: list[DenseConfig | None] = []  # applied after pooling; None is L2 normalization
    truncate_dim: PositiveInt | None = None


class Pooling(nn.Module):
    """Pools states of `hidden_size` dimensions as `config` specifies, into embeddings of `output_dim` dimensions."""

    def __init__(self, hidden_size: int, config: PoolingConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or PoolingConfig()
        self.layers = nn.ModuleList()
        dim = hidden_size * len(config.modes)
        for dense in config.layers:
            self.layers.append(_build_dense_layer(dim, dense) if dense else _Normalize())
            dim = dense.out_features if dense else dim
        self.output_dim = min(dim, config.truncate_dim or dim)

    @classmethod
    def from_pretrained(cls, directory: Path, hidden_size: int, default_mode: PoolingMode) -> Self:
        """Return the pooling that the model in `directory` declares, or `default_mode` if it has no modules.json."""
        with translate_load_errors(directory):
            sentence_config.check_modules(directory)
            if not (modules := sentence_config.read_modules(directory)):
                return cls(hidden_size, PoolingConfig(modes=[default_mode]))
            layer_modules = modules[2:]
            while layer_modules and layer_modules[-1].class_name == "Normalize":  # `forward` always normalizes
                layer_modules.pop()
            pooling = cls(hidden_size, _read_pooling_config(directory, modules[1], layer_modules))
            for layer, module in zip(pooling.layers, layer_modules, strict=True):
                if module.class_name == "Dense":
                    layer.load_state_dict(load_file(directory / module.path / "model.safetensors"))
            return pooling

    @classmethod
    def load(cls, directory: Path, hidden_size: int) -> Self:
        """Return what `save` wrote to `directory`. A model that was stored without it is mean-pooled."""
        if not (directory / _CONFIG_FILE).exists():
            return cls(hidden_size)
        with translate_load_errors(directory):
            pooling = cls(hidden_size, PoolingConfig.model_validate_json((directory / _CONFIG_FILE).read_bytes()))
            if pooling.layers:
                load_model(pooling, directory / _WEIGHTS_FILE)
        return pooling

    def save(self, directory: Path) -> None:
        """Write the configuration and any Dense weights to `directory`."""
        (directory / _CONFIG_FILE).write_text(self.config.model_dump_json(indent=2), encoding="utf-8")
        if self.layers:
            save_model(self, str(directory / _WEIGHTS_FILE))

    def forward(self, states: torch.Tensor, mask: torch.Tensor, role: Role) -> torch.Tensor:
        """Map right-padded `states` [sequences, length, hidden_size] and their `mask` to [sequences, output_dim]."""
        config = self.config
        states = states.float()
        if excluded_count := config.excluded_token_counts.get(role):
            first_indices = (mask.sum(dim=1, keepdim=True) - 1).clamp(max=excluded_count)  # one token always remains
            mask = mask & (torch.arange(mask.shape[1], device=mask.device) >= first_indices)
        if config.modes == ["mean"] and not self.layers:
            embeddings = (states * mask[..., None]).sum(dim=1)  # normalization cancels the division by the length
        else:
            embeddings = torch.cat([_pool_states(states, mask, mode) for mode in config.modes], dim=1)
            for layer in self.layers:
                embeddings = layer(embeddings).float()
        return nn.functional.normalize(embeddings[:, : self.output_dim], dim=1)


class _Normalize(nn.Module):
    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(embeddings, dim=1)


def _build_dense_layer(input_dim: int, config: DenseConfig) -> nn.Module:
    if config.in_features != input_dim:
        raise ValueError(f"a Dense module has in_features={config.in_features}, but its input has {input_dim}")
    layer = nn.Sequential()
    layer.add_module("linear", nn.Linear(input_dim, config.out_features, config.bias))
    layer.add_module("activation", getattr(nn, config.activation)())
    return layer


def _pool_states(states: torch.Tensor, mask: torch.Tensor, mode: PoolingMode) -> torch.Tensor:
    if mode == "max":
        return states.masked_fill(~mask[..., None], -torch.inf).amax(dim=1)
    weights = mask.float()
    if mode == "cls":
        weights = weights * (mask.cumsum(dim=1) == 1)
    elif mode == "lasttoken":
        weights = weights * (mask.cumsum(dim=1) == mask.sum(dim=1, keepdim=True))
    elif mode == "weightedmean":
        weights = weights * torch.arange(1, mask.shape[1] + 1, device=mask.device)
    totals = weights.sum(dim=1, keepdim=True)
    return (states * weights[..., None]).sum(dim=1) / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)


def _read_pooling_config(
    directory: Path, pooling_module: sentence_config.SentenceModule, layer_modules: list[sentence_config.SentenceModule]
) -> PoolingConfig:
    def read_dense_config(module: sentence_config.SentenceModule) -> dict[str, object]:
        config = sentence_config.read_module_config(directory, module)
        class_path = config.get("activation_function", "torch.nn.Tanh")
        return config | {"activation": class_path.rpartition(".")[2] if class_path.startswith("torch.") else class_path}

    config = sentence_config.read_module_config(directory, pooling_module)
    includes_prompt = config.get("include_prompt", True)
    values = {
        "modes": config["pooling_mode"],
        "excluded_token_counts": {} if includes_prompt else Tokenizer.from_pretrained(directory).count_prefix_tokens(),
        "layers": [read_dense_config(module) if module.class_name == "Dense" else None for module in layer_modules],
        "truncate_dim": sentence_config.read_truncate_dim(directory),
    }
    try:
        return PoolingConfig.model_validate(values)
    except ValidationError as error:
        invalid_values = ", ".join(repr(problem["input"]) for problem in error.errors())
        raise ModelError(
            f"The pooling of the encoder {directory} has the unsupported value {invalid_values} "
            f"({format_validation_error(error)}). Choose another encoder."
        ) from None
