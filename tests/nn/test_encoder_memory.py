"""The activation budget bounds the chunk size and the tensors that are saved for the backward pass."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel

from kgc_ray.graph.ragged import Ragged
from kgc_ray.models.kermit.enrichment import Enrichment
from kgc_ray.models.kermit.fit import build_task
from kgc_ray.models.kermit.settings import KermitSettings
from kgc_ray.nn import encoder as encoder_module
from kgc_ray.nn.encoder import TextEncoder
from kgc_ray.training.distributed_context import DistributedContext
from tests.pretrained_models import TINY_BERT


@pytest.mark.parametrize(
    ("memory_gib", "budget_gib", "training_tokens", "inference_tokens"),
    [
        (79, None, 32_768, 32_768),
        (16, None, 9_320, 32_768),
        (4, None, 2_330, 27_962),
        (79, 1, 1_456, 17_476),
        (79, 0, 512, 512),
    ],
)
def test_gpu_chunks_of_bert_base_follow_the_budget(
    monkeypatch, memory_gib, budget_gib, training_tokens, inference_tokens
):
    properties = SimpleNamespace(total_memory=memory_gib * 2**30)
    with torch.device("meta"):
        encoder = TextEncoder(AutoModel.from_config(AutoConfig.for_model("bert")))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    encoder.activation_bytes = None if budget_gib is None else budget_gib * 2**30
    assert encoder.compute_chunk_tokens(torch.device("cuda")) == training_tokens
    with torch.no_grad():
        assert encoder.compute_chunk_tokens(torch.device("cuda")) == inference_tokens


def test_budget_bounds_live_activations_and_keeps_the_gradients(europe, monkeypatch):
    """A GPU's chunk limits on the CPU. A chunk is live from its forward pass until its gradient is complete."""
    monkeypatch.setitem(encoder_module._MAX_CHUNK_TOKENS, "cpu", 32_768)
    monkeypatch.setattr(encoder_module, "_MIN_BUDGET_TOKENS", {"cpu": 64})
    monkeypatch.setattr(TextEncoder, "_count_threads", lambda self, chunk_count: 1)
    encode_packed = TextEncoder._encode_packed
    checkpoint = encoder_module.checkpoint
    budget_tokens = 200
    state = SimpleNamespace(is_discarded=False, changes=[])

    def record_chunk(self, input_embeddings, *arguments):
        if not state.is_discarded:
            state.changes.append(len(input_embeddings))
        if state.is_discarded or not state.is_backward:
            token_count = len(input_embeddings)
            input_embeddings.register_hook(lambda gradient: state.changes.append(-token_count))
        return encode_packed(self, input_embeddings, *arguments)

    def record_checkpoint(*arguments, **options):
        state.is_discarded = True
        result = checkpoint(*arguments, **options)
        state.is_discarded = False
        return result

    def run_step(activation_gib):
        settings = KermitSettings(encoder=TINY_BERT, training={"activation_gib": activation_gib})
        task = build_task(europe, Enrichment.empty(), settings, 0, DistributedContext(0, 1, torch.device("cpu")))
        state.changes, state.is_backward = [], False
        loss = task(0)
        state.is_backward = True
        loss.backward()
        return torch.cat([weight.grad.flatten() for weight in task.parameters()]), max(np.cumsum(state.changes))

    monkeypatch.setattr(TextEncoder, "_encode_packed", record_chunk)
    monkeypatch.setattr(encoder_module, "checkpoint", record_checkpoint)
    expected, unbounded_tokens = run_step(4)
    actual, peak_tokens = run_step(budget_tokens * 80 * 128 * 2 / 2**30)
    assert unbounded_tokens > 3 * budget_tokens
    assert peak_tokens <= budget_tokens + 50  # a chunk ends with a whole sequence
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("tracks_gradients", [True, False])
def test_embeddings_are_looked_up_for_one_chunk_at_a_time(monkeypatch, tracks_gradients):
    monkeypatch.setitem(encoder_module._MAX_CHUNK_TOKENS, "cpu", 40)
    monkeypatch.setattr(TextEncoder, "_count_threads", lambda self, chunk_count: 1)
    config = AutoConfig.for_model("bert", vocab_size=50, hidden_size=12, num_hidden_layers=1, intermediate_size=16)
    encoder = TextEncoder(AutoModel.from_config(config))
    lookup_sizes = []
    token_embedding = encoder.transformer.get_input_embeddings()
    token_embedding.register_forward_hook(lambda module, inputs, output: lookup_sizes.append(len(output)))
    with torch.set_grad_enabled(tracks_gradients):
        encoder(Ragged.from_lists([range(10)] * 20), 0 if tracks_gradients else None)
    assert lookup_sizes == [40] * 5
