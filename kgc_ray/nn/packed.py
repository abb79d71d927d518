"""A BERT-style forward pass over packed (concatenated) sequences, so that no linear layer computes on padding."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self, cast

import numpy as np
import torch

from kgc_ray.graph.ragged import Ragged
from kgc_ray.nn.attention import compute_attention
from kgc_ray.nn.linear import pad_rows_for_matmul
from kgc_ray.training.hardware import copy_to_device

# The supported model types, and whether each numbers its positions from `pad_token_id + 1` instead of 0.
_HAS_POSITION_OFFSET = {"bert": False, "roberta": True, "xlm-roberta": True}


@dataclass(frozen=True)
class Packing:
    """The mapping between the packed layout [tokens, ...] and the padded layout [sequences, max_length, ...]."""

    positions: torch.Tensor  # [tokens]: each token's position in its sequence
    attention_mask: torch.Tensor  # bool [sequences, max_length]: false at padding
    pad_indices: torch.Tensor  # [sequences × max_length]: the packed index of each padded element; 0 at padding
    pack_indices: torch.Tensor  # [tokens]: the flat padded index of each token
    cu_seqlens: torch.Tensor  # int32 [sequences + 1]: cumulative sequence lengths, from 0
    has_equal_lengths: bool

    @classmethod
    def from_sequences(cls, sequences: Ragged, device: torch.device) -> Self:
        """Return the packing of `sequences`, with its tensors on `device`."""
        columns = np.arange(sequences.lengths.max())
        attention_mask = columns < sequences.lengths[:, None]
        pad_indices = ((sequences.starts[:, None] + columns) * attention_mask).ravel()
        cu_seqlens = np.append(sequences.starts, len(sequences.values)).astype(np.int32)
        return cls(
            positions=copy_to_device(sequences.positions, device),
            attention_mask=copy_to_device(attention_mask, device),
            pad_indices=copy_to_device(pad_indices, device),
            pack_indices=copy_to_device(np.flatnonzero(attention_mask), device),
            cu_seqlens=copy_to_device(cu_seqlens, device),
            has_equal_lengths=bool(attention_mask.all()),
        )

    def pad(self, packed: torch.Tensor) -> torch.Tensor:
        """Map [tokens, ...] to [sequences, max_length, ...]. Padding holds arbitrary values, so it must be masked."""
        flat = packed[: len(self.pad_indices)] if self.has_equal_lengths else packed.index_select(0, self.pad_indices)
        return flat.unflatten(0, self.attention_mask.shape)

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        """Map [sequences, max_length, ...] to [tokens, ...]."""
        flat = padded.flatten(0, 1)
        if self.has_equal_lengths and len(flat) == len(self.positions):
            return flat
        return flat.index_select(0, self.pack_indices)


def can_pack(config: Any) -> bool:
    """Return whether `run_packed_encoder` supports the transformers model that `config` describes."""
    return config.model_type in _HAS_POSITION_OFFSET and not config.is_decoder


def run_packed_encoder(
    model: Any, input_embeddings: torch.Tensor, packing: Packing, *, compiled: bool = False
) -> torch.Tensor:
    """Map `input_embeddings` [tokens, hidden_size] to the last hidden states of the transformers `model`.

    With `compiled`, the part of each layer after attention runs under `torch.compile` in training.
    """
    config = model.config
    embeddings = model.embeddings
    token_count = len(input_embeddings)
    # The extra rows belong to no sequence, so no real token attends to them.
    input_embeddings, positions, pack_indices = pad_rows_for_matmul(
        input_embeddings, packing.positions, packing.pack_indices
    )
    packing = replace(packing, positions=positions, pack_indices=pack_indices)
    position_offset = config.pad_token_id + 1 if _HAS_POSITION_OFFSET[config.model_type] else 0
    hidden_states = input_embeddings + embeddings.position_embeddings(positions + position_offset)
    hidden_states = embeddings.dropout(embeddings.LayerNorm(hidden_states + embeddings.token_type_embeddings.weight[0]))
    apply_output_layers = _compile_output_layers() if compiled and model.training else _apply_output_layers
    for layer in model.encoder.layer:
        attention = layer.attention.self
        query, key, value = (
            projection(hidden_states).unflatten(-1, (config.num_attention_heads, -1))
            for projection in (attention.query, attention.key, attention.value)
        )
        attention_output = _compute_packed_attention(query, key, value, packing, attention.dropout.p * model.training)
        hidden_states = apply_output_layers(layer, attention_output.flatten(1), hidden_states)
    return cast(torch.Tensor, hidden_states[:token_count])


def _compute_packed_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, packing: Packing, dropout: float
) -> torch.Tensor:
    """Return self-attention within each sequence. Inputs and output are [tokens, heads, head_dim]."""
    if not dropout and _has_flash_attention(query):  # the variable-length kernel has no dropout
        from torch.nn.attention.varlen import varlen_attn

        cu_seqlens = packing.cu_seqlens
        max_length = packing.attention_mask.shape[1]
        return cast(torch.Tensor, varlen_attn(query, key, value, cu_seqlens, cu_seqlens, max_length, max_length))
    query, key, value = (packing.pad(packed).transpose(1, 2) for packed in (query, key, value))
    mask = None if packing.has_equal_lengths else packing.attention_mask[:, None, None, :]
    return packing.pack(compute_attention(query, key, value, mask, dropout, query.shape[-1] ** -0.5).transpose(1, 2))


def _has_flash_attention(query: torch.Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype != torch.float32
        and query.shape[-1] % 8 == 0
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _apply_output_layers(layer: Any, attention_output: torch.Tensor, residual: torch.Tensor) -> Any:
    """Apply the attention output projection and the feed-forward block of `layer`."""
    hidden_states = layer.attention.output(attention_output, residual)
    return layer.output(layer.intermediate(hidden_states), hidden_states)


@cache
def _compile_output_layers() -> Any:
    """Only the token count varies, so every layer and batch shares one compiled graph."""
    return torch.compile(_apply_output_layers, dynamic=True)
