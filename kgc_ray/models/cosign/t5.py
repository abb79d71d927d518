"""T5's forward pass over the weights of a transformers model.

Linear layers run on packed sequences, without padding, and all beams of a query use one KV cache.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from kgc_ray.errors import SettingsError
from kgc_ray.graph.ragged import Ragged
from kgc_ray.nn.attention import compute_attention
from kgc_ray.nn.linear import linear, use_fast_matmul
from kgc_ray.nn.packed import Packing
from kgc_ray.nn.pretrained import load_config, load_weights
from kgc_ray.training.hardware import copy_to_device


def load_t5_config(directory: Path, layers: int | None = None) -> Any:
    """Return the config in `directory`, with at most `layers` in each stack. Raises `SettingsError` if it is no T5."""
    config = load_config(directory)
    if config.model_type != "t5":
        raise SettingsError(f"COSIGN needs a T5, such as google-t5/t5-small, and this is a {config.model_type} model.")
    if layers:
        config.num_layers = min(layers, config.num_layers)
        config.num_decoder_layers = min(layers, config.num_decoder_layers)
    return config


@dataclass(frozen=True)
class TokenFlops:
    """The floating-point operations of a forward pass, for one token."""

    per_input_token: int  # the encoder, and the keys and values of cross-attention
    per_output_token: int  # the decoder, without the LM head
    lm_head: int  # logits over the whole vocabulary

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Return the counts for the T5 that the transformers `config` describes."""
        projection = 2 * config.d_model * config.num_heads * config.d_kv
        feed_forward = 2 * config.d_model * config.d_ff * (2 + config.is_gated_act)
        encoder = config.num_layers * (4 * projection + feed_forward)
        return cls(
            per_input_token=encoder + config.num_decoder_layers * 2 * projection,
            per_output_token=config.num_decoder_layers * (6 * projection + feed_forward),
            lm_head=2 * config.d_model * config.vocab_size,
        )


class T5(nn.Module):
    """A transformers `T5ForConditionalGeneration` whose embeddings and LM head are frozen."""

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer
        use_fast_matmul(transformer)
        # A dense gradient over the vocabulary would cost as much as all layers of a small model.
        embeddings = [module for module in transformer.modules() if isinstance(module, nn.Embedding)]
        for module in (*embeddings, transformer.lm_head):
            module.requires_grad_(False)

    @classmethod
    def from_pretrained(cls, directory: Path, dropout: float = 0.0, layers: int | None = None) -> Self:
        """Return the checkpoint in `directory` in evaluation mode, with only the first `layers` of each stack."""
        from transformers import T5ForConditionalGeneration

        config = load_t5_config(directory, layers)
        config.dropout_rate = dropout
        return cls(load_weights(T5ForConditionalGeneration, directory, config=config, dtype=torch.float32)).eval()

    def save(self, directory: Path) -> None:
        """Write the checkpoint to `directory`, in the format of transformers."""
        self.transformer.save_pretrained(directory)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return torch.device(self.transformer.device)

    def to_index_tensor(self, array: np.ndarray) -> torch.Tensor:
        """Return `array` as int64 on this model's device."""
        return copy_to_device(array.astype(np.int64), self.device)

    def compute_logits(self, hidden_states: torch.Tensor, tokens: torch.Tensor | None = None) -> torch.Tensor:
        """Map decoder `hidden_states` [rows, d_model] to float32 logits [rows, tokens], by default of all tokens."""
        weight = self.transformer.lm_head.weight
        config = self.transformer.config
        scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
        return linear(hidden_states * scale, weight if tokens is None else weight[tokens]).float()

    def encode(self, sequences: Ragged) -> tuple[torch.Tensor, Packing]:
        """Return the packed encoder hidden states [tokens, d_model] of `sequences`, and their packing."""
        stack = self.transformer.encoder
        packing = Packing.from_sequences(sequences, self.device)
        hidden_states = stack.dropout(stack.embed_tokens(self.to_index_tensor(sequences.values)))
        max_length = packing.attention_mask.shape[1]
        position_bias = stack.block[0].layer[0].SelfAttention.compute_bias(max_length, max_length)
        position_bias = position_bias.masked_fill(~packing.attention_mask[:, None, None, :], -torch.inf)
        for block in stack.block:
            self_layer, feed_forward = block.layer
            normalized = self_layer.layer_norm(hidden_states)
            keys_values = _project_keys_values(self_layer.SelfAttention, normalized, packing)
            output = _apply_attention(self_layer.SelfAttention, normalized, packing, keys_values, position_bias)
            hidden_states = feed_forward(hidden_states + self_layer.dropout(output))
        return stack.dropout(stack.final_layer_norm(hidden_states)), packing


class Decoder:
    """The decoding state of a batch of queries. The constructor encodes `sequences` and decodes the start token.

    Each query has one append-only KV cache, in which every decoded token of every beam takes a slot. A beam is a
    boolean mask over the slots of its prefix, so beams fork and end without any copying of the cache.
    """

    def __init__(self, t5: T5, sequences: Ragged) -> None:
        self.t5 = t5
        self.query_count = len(sequences)
        self.slot_count = 0
        self._stack = t5.transformer.decoder
        encoder_hidden_states, packing = t5.encode(sequences)
        self._encoder_mask = packing.attention_mask[:, None, None, :]
        # Both caches have [2, queries, heads, input tokens or slots, head_dim] for each layer.
        self._cross_attention_cache = [
            _project_keys_values(block.layer[1].EncDecAttention, encoder_hidden_states, packing)
            for block in self._stack.block
        ]
        self._kv_cache: list[torch.Tensor] = []
        start_tokens = t5.to_index_tensor(np.full(self.query_count, t5.transformer.config.decoder_start_token_id))
        empty_mask = torch.zeros(self.query_count, 0, dtype=torch.bool, device=t5.device)
        # The hidden states [queries, d_model] and the prefix mask [queries, 1] after the start token.
        self.first_states, self.start_mask = self.decode_step(
            start_tokens, np.ones(self.query_count, np.int64), empty_mask
        )

    def decode_step(
        self, tokens: torch.Tensor, beam_counts: np.ndarray, prefix_mask: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Append `tokens` [beams] to the beams, and return hidden states [beams, d_model] and the new prefix mask.

        Beams are sorted by query, with `beam_counts` [queries] for each. `prefix_mask` is bool [beams, slots].
        """
        packing = Packing.from_sequences(Ragged.from_constant(0, beam_counts), self.t5.device)
        new_slot_mask = functional.one_hot(packing.positions, int(beam_counts.max())).bool()
        prefix_mask = torch.cat([prefix_mask, new_slot_mask], dim=1)
        return self._decode_tokens(tokens, packing, prefix_mask), prefix_mask

    def decode_teacher_forced(self, continuations: Ragged) -> torch.Tensor:
        """Return the hidden state [tokens, d_model] after each token of `continuations`.

        Each row follows the start token. Rows are sorted by query, and every query has equally many.
        """
        tokens_by_query = Ragged(continuations.values, continuations.lengths.reshape(self.query_count, -1).sum(axis=1))
        # Slots are numbered from the first new one. A token attends to the start token and to its row up to itself.
        slots = np.arange(-self.slot_count, tokens_by_query.lengths.max())
        token_slots = tokens_by_query.positions[:, None]
        row_start_slots = token_slots - continuations.positions[:, None]
        prefix_mask = (slots == -self.slot_count) | ((slots >= row_start_slots) & (slots <= token_slots))
        tokens = self.t5.to_index_tensor(tokens_by_query.values)
        packing = Packing.from_sequences(tokens_by_query, self.t5.device)
        return self._decode_tokens(tokens, packing, copy_to_device(prefix_mask, self.t5.device))

    def _decode_tokens(self, tokens: torch.Tensor, packing: Packing, prefix_mask: torch.Tensor) -> torch.Tensor:
        """Run the decoder on `tokens` [tokens], which `packing` groups by query, and extend the KV cache."""
        stack = self._stack
        padded_mask = packing.pad(prefix_mask)  # [queries, new tokens, slots]
        self.slot_count = padded_mask.shape[2]
        # A slot's relative position is the number of later slots in the same prefix.
        distances = padded_mask.sum(dim=2, keepdim=True) - padded_mask.cumsum(dim=2)
        bias_by_distance = stack.block[0].layer[0].SelfAttention.compute_bias(self.slot_count, 1)[0, :, :, 0]
        position_bias = bias_by_distance[:, distances].masked_fill(~padded_mask, -torch.inf).transpose(0, 1)
        hidden_states = stack.dropout(stack.embed_tokens(tokens))
        previous_cache = self._kv_cache
        self._kv_cache = []
        for index, block in enumerate(stack.block):
            self_layer, cross_layer, feed_forward = block.layer
            normalized = self_layer.layer_norm(hidden_states)
            keys_values = _project_keys_values(self_layer.SelfAttention, normalized, packing)
            if previous_cache:
                keys_values = torch.cat([previous_cache[index], keys_values], dim=3)
            self._kv_cache.append(keys_values)
            output = _apply_attention(self_layer.SelfAttention, normalized, packing, keys_values, position_bias)
            hidden_states = hidden_states + self_layer.dropout(output)

            normalized = cross_layer.layer_norm(hidden_states)
            keys_values = self._cross_attention_cache[index]
            output = _apply_attention(cross_layer.EncDecAttention, normalized, packing, keys_values, self._encoder_mask)
            hidden_states = feed_forward(hidden_states + cross_layer.dropout(output))
        return torch.as_tensor(stack.dropout(stack.final_layer_norm(hidden_states)))


def _split_heads(attention: Any, packed: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Map [tokens, heads × head_dim] to [sequences, heads, max_length, head_dim]."""
    return packing.pad(packed).unflatten(-1, (attention.n_heads, -1)).transpose(1, 2)


def _project_keys_values(attention: Any, hidden_states: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Map `hidden_states` [tokens, d_model] to keys and values [2, sequences, heads, max_length, head_dim]."""
    projections = (attention.k, attention.v)
    return torch.stack([_split_heads(attention, projection(hidden_states), packing) for projection in projections])


def _apply_attention(
    attention: Any, hidden_states: torch.Tensor, packing: Packing, keys_values: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """Return the output [tokens, d_model] of the `attention` module for `hidden_states` over `keys_values`."""
    query = _split_heads(attention, attention.q(hidden_states), packing)
    dropout = attention.dropout * attention.training
    output = compute_attention(query, keys_values[0], keys_values[1], mask, dropout, scale=1.0)
    return torch.as_tensor(attention.o(packing.pack(output.transpose(1, 2).flatten(2))))
