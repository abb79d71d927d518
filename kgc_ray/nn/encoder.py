"""A transformer that maps token sequences to L2-normalized embeddings, in chunks that fit a memory budget."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from kgc_ray.errors import ModelError
from kgc_ray.graph.ragged import Ragged
from kgc_ray.nn.attention import disable_cudnn_attention
from kgc_ray.nn.linear import use_fast_matmul
from kgc_ray.nn.packed import Packing, can_pack, run_packed_encoder
from kgc_ray.nn.parallel_chunks import map_parallel_chunks
from kgc_ray.nn.pooling import Pooling
from kgc_ray.nn.pretrained import check_builtin_architecture, load_config, load_weights
from kgc_ray.nn.sentence_config import Role
from kgc_ray.training import hardware
from kgc_ray.training.hardware import copy_to_device

# Upper bound of a chunk: enough tokens for full-speed matmuls, and on a CPU few enough to stay in its cache.
_MAX_CHUNK_TOKENS = {"cpu": 1_536, "cuda": 32_768}
# Lower bound of the tokens in progress, whatever the budget. A CPU's single-threaded chunks never shrink.
_MIN_BUDGET_TOKENS = {"cpu": 1_536, "cuda": 512}
_MIN_THREAD_CHUNK_TOKENS = 128  # lower bound of a chunk when threads divide the budget
_ACTIVATION_BYTES_PER_DIM = 4 * 20  # a layer saves about 20 float32 values for each token and hidden dimension


class TextEncoder(nn.Module):
    """A transformers encoder and its `pooling`, which defaults to the mean over tokens."""

    def __init__(self, transformer: Any, pooling: Pooling | None = None) -> None:
        super().__init__()
        self.transformer = transformer
        self.pooling = pooling or Pooling(transformer.config.hidden_size)
        self.is_compiled = False  # whether training uses `torch.compile`
        self.role: Role = "document"  # whose prompt the inputs have, unless `forward` is given another
        self.activation_bytes: int | None = None  # bounds the chunk size; None follows the GPU's memory
        use_fast_matmul(transformer)
        if hasattr(transformer, "pooler"):
            transformer.pooler = None  # DistributedDataParallel would wait for the gradients of its unused weights

    @classmethod
    def from_pretrained(cls, directory: Path, dropout: float = 0.0, attention_dropout: float = 0.0) -> Self:
        """Return the checkpoint in `directory` with the pooling that it declares, or raise `ModelError`."""
        config = load_config(directory)
        check_builtin_architecture(directory, config)
        if getattr(config, "is_encoder_decoder", False):
            raise ModelError(
                f"{directory} is an encoder-decoder ({config.model_type}). Choose an encoder such as BERT."
            )
        transformer = _load_transformer(directory, config)
        architecture = (config.architectures or [""])[0]
        is_causal = architecture.endswith("ForCausalLM") and getattr(config, "is_causal", True)
        pooling = Pooling.from_pretrained(directory, config.hidden_size, "lasttoken" if is_causal else "mean")
        return cls(transformer, pooling)._set_dropout(dropout, attention_dropout)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Return the encoder that `save` wrote to `directory`, without dropout."""
        transformer = _load_transformer(directory, load_config(directory))
        return cls(transformer, Pooling.load(directory, transformer.config.hidden_size))._set_dropout(0.0, 0.0)

    def _set_dropout(self, dropout: float, attention_dropout: float) -> Self:
        for name, module in self.named_modules():
            # An attention block has two dropouts. The one on its output shares a module with a LayerNorm.
            is_on_attention_weights = "attention" in name and not hasattr(module, "LayerNorm")
            for child in module.children():
                if isinstance(child, nn.Dropout):
                    child.p = attention_dropout if is_on_attention_weights else dropout
        return self

    def save(self, directory: Path) -> None:
        """Write the transformer and its pooling to `directory`."""
        self.transformer.save_pretrained(directory)
        self.pooling.save(directory)

    @property
    def output_dim(self) -> int:
        """The dimension of an embedding."""
        return self.pooling.output_dim

    @property
    def max_tokens(self) -> int:
        """The maximum length of a sequence, including special tokens."""
        return int(self.transformer.config.max_position_embeddings) - 2  # RoBERTa skips two positions

    @property
    def flops_per_token(self) -> int:
        """The floating-point operations of a forward pass, for one token."""
        return 2 * int(self.transformer.num_parameters(exclude_embeddings=True))

    @property
    def activation_bytes_per_token(self) -> int:
        """The approximate memory that a float32 forward pass saves for its backward pass, for one token."""
        return self._layer_bytes_per_token * int(self.transformer.config.num_hidden_layers)

    @property
    def _layer_bytes_per_token(self) -> int:
        return _ACTIVATION_BYTES_PER_DIM * int(self.transformer.config.hidden_size)

    def forward(
        self, sequences: Ragged, max_retained_tokens: int | None = None, role: Role | None = None
    ) -> torch.Tensor:
        """Return the embeddings [sequences, output_dim] of `sequences`, which are rows of token ids.

        Sequences are sorted by length and encoded in chunks; on a CPU, each thread takes its own chunks.

        Gradient caching: only the last `max_retained_tokens` tokens retain their activations. Each earlier chunk is
        recomputed in the backward pass, after those activations are freed. The gradients are the same either way.
        """
        device = self.transformer.device
        token_embedding = self.transformer.get_input_embeddings()
        order = np.argsort(sequences.lengths, kind="stable")
        sorted_sequences = sequences.take(order)
        token_count = len(sequences.values)
        thread_count = self._count_threads(-(-token_count // self.compute_chunk_tokens(device)))
        chunk_count = -(-token_count // self.compute_chunk_tokens(device, thread_count))
        chunks_by_thread = [
            _split_by_tokens(shard, -(-chunk_count // thread_count))
            for shard in _split_by_tokens(sorted_sequences, thread_count)
        ]
        retained_per_thread = token_count if max_retained_tokens is None else max_retained_tokens / thread_count

        def encode_chunk(inputs: torch.Tensor, packing: Packing) -> torch.Tensor:
            """`inputs` are token ids [tokens] or their embeddings [tokens, hidden_size]."""
            input_embeddings = inputs if inputs.is_floating_point() else token_embedding(inputs)
            return self._encode_packed(input_embeddings, packing, role or self.role)

        def encode_shard(thread_index: int, inputs: torch.Tensor) -> torch.Tensor:
            chunks = chunks_by_thread[thread_index]
            sizes = [len(chunk.values) for chunk in chunks]
            recomputed_count = int((np.cumsum(sizes[::-1]) > retained_per_thread).sum())
            chunk_inputs = list(inputs.split(sizes))
            outputs = []
            for index, chunk in enumerate(chunks):
                packing = Packing.from_sequences(chunk, device)
                if index < recomputed_count:
                    outputs.append(checkpoint(encode_chunk, chunk_inputs[index], packing, use_reentrant=False))
                    continue
                if index == recomputed_count and thread_count == 1 and torch.is_grad_enabled():
                    # One lookup for all retained chunks, since each lookup's gradient is as large as the whole table.
                    chunk_inputs[index:] = token_embedding(inputs[sum(sizes[:index]) :]).split(sizes[index:])
                outputs.append(encode_chunk(chunk_inputs[index], packing))
            return torch.cat(outputs)

        token_ids = copy_to_device(sorted_sequences.values, device)
        if thread_count == 1:
            embeddings = encode_shard(0, token_ids)
        else:  # one lookup, or each thread would hold a gradient of the whole table
            shard_sizes = [sum(len(chunk.values) for chunk in chunks) for chunks in chunks_by_thread]
            parameters = [parameter for parameter in self.parameters() if parameter is not token_embedding.weight]
            embeddings = map_parallel_chunks(encode_shard, token_embedding(token_ids).split(shard_sizes), parameters)
        return embeddings.index_select(0, copy_to_device(np.argsort(order), device))

    def compute_chunk_tokens(self, device: torch.device, thread_count: int = 1) -> int:
        """Return the tokens in a chunk on `device`, so that `thread_count` concurrent chunks fit the budget."""
        device_type = "cuda" if device.type == "cuda" else "cpu"
        budget_bytes = self.activation_bytes
        tracks_gradients = torch.is_grad_enabled()
        if device_type == "cpu" and (budget_bytes is None or not tracks_gradients):
            return _MAX_CHUNK_TOKENS["cpu"]
        if budget_bytes is None:
            budget_bytes = hardware.get_activation_budget(device, 1)
        # Without gradients, only one layer's activations exist at a time.
        token_bytes = self.activation_bytes_per_token if tracks_gradients else self._layer_bytes_per_token
        budget_tokens = max(budget_bytes // token_bytes, _MIN_BUDGET_TOKENS[device_type])
        return min(max(budget_tokens // thread_count, _MIN_THREAD_CHUNK_TOKENS), _MAX_CHUNK_TOKENS[device_type])

    def _count_threads(self, chunk_count: int) -> int:
        """Return one thread per CPU core if each gets a chunk, else 1. Dropout in threads is not repeatable."""
        core_count = torch.get_num_threads()
        if chunk_count < core_count or self.transformer.device.type != "cpu" or self.is_compiled:
            return 1
        has_dropout = self.training and any(module.p for module in self.modules() if isinstance(module, nn.Dropout))
        return 1 if has_dropout else core_count

    def _encode_packed(self, input_embeddings: torch.Tensor, packing: Packing, role: Role) -> torch.Tensor:
        """Map packed `input_embeddings` [tokens, hidden_size] to embeddings [sequences, output_dim]."""
        if can_pack(self.transformer.config):
            packed_states = run_packed_encoder(self.transformer, input_embeddings, packing, compiled=self.is_compiled)
            hidden_states = packing.pad(packed_states)
        else:
            with disable_cudnn_attention(input_embeddings.device):
                hidden_states = self.transformer(
                    inputs_embeds=packing.pad(input_embeddings), attention_mask=packing.attention_mask.long()
                )[0]
        return torch.as_tensor(self.pooling(hidden_states, packing.attention_mask, role))


def _load_transformer(directory: Path, config: Any) -> Any:
    from transformers import AutoModel

    return load_weights(AutoModel, directory, config=config, dtype=torch.float32)


def _split_by_tokens(sequences: Ragged, max_parts: int) -> list[Ragged]:
    """Split `sequences` into at most `max_parts` consecutive parts of about equal token counts."""
    last_rows = np.flatnonzero(np.diff(sequences.starts * max_parts // len(sequences.values)))
    return [sequences.take(rows) for rows in np.split(np.arange(len(sequences)), last_rows + 1)]
