"""The packed, chunked and multi-threaded encoder equals a plain transformers forward pass."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.attention import varlen
from transformers import AutoConfig, AutoModel

from kgc_ray.graph.ragged import Ragged
from kgc_ray.nn import attention
from kgc_ray.nn import encoder as encoder_module
from kgc_ray.nn.encoder import TextEncoder
from kgc_ray.nn.pretrained import fetch_pretrained
from kgc_ray.nn.tokenizer import Tokenizer
from kgc_ray.training import hardware
from tests.pretrained_models import TINY_BERT

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


@pytest.fixture
def sequences(monkeypatch):
    """Random token sequences that span several chunks."""
    monkeypatch.setitem(encoder_module._MAX_CHUNK_TOKENS, "cpu", 40)
    random = np.random.default_rng(0)
    return Ragged.from_lists([random.integers(5, 50, length) for length in random.integers(2, 12, 25)])


def build_transformer(model_type):
    return AutoModel.from_config(AutoConfig.for_model(model_type, **SMALL))


def compute_gradients(encoder, embeddings):
    encoder.zero_grad()
    (embeddings @ embeddings.T).square().sum().backward()
    return [parameter.grad for parameter in encoder.parameters()]


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet"])
def test_embeddings_and_gradients_match_transformers(model_type, sequences, matmul_backend):
    torch.manual_seed(0)
    encoder = TextEncoder(build_transformer(model_type)).eval()
    states = [encoder.transformer(torch.tensor(sequences[row][None]).long())[0] for row in range(len(sequences))]
    expected = functional.normalize(torch.cat([state.mean(dim=1) for state in states]))
    actual = encoder(sequences)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        compute_gradients(encoder, actual), compute_gradients(encoder, expected), atol=1e-3, rtol=1e-3
    )


def test_unpacked_model_runs_without_cudnn_attention(sequences, monkeypatch):
    monkeypatch.setattr(
        encoder_module,
        "disable_cudnn_attention",
        lambda device: attention.disable_cudnn_attention(torch.device("cuda")),
    )
    encoder = TextEncoder(build_transformer("distilbert"))
    cudnn_states = set()
    encoder.transformer.register_forward_hook(lambda *_: cudnn_states.add(torch.backends.cuda.cudnn_sdp_enabled()))
    encoder(sequences)
    assert cudnn_states == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "mpnet"])
def test_attention_dropout_applies_only_to_attention_weights(model_type, tmp_path):
    build_transformer(model_type).save_pretrained(tmp_path)
    encoder = TextEncoder.from_pretrained(tmp_path, dropout=0.2, attention_dropout=0.3)
    rates = [module.p for module in encoder.modules() if isinstance(module, torch.nn.Dropout)]
    assert rates.count(0.3) == SMALL["num_hidden_layers"]
    assert set(rates) == {0.2, 0.3}


def test_variable_length_attention_matches_padded_attention(sequences, monkeypatch):
    """The kernel exists only on a GPU. On a CPU it validates the arguments, and a mock computes the output."""
    device = hardware.get_default_device()
    kernel = varlen.varlen_attn

    def mock_varlen_attn(*arguments):
        query, key, value, cu_seqlens, _, max_length, _ = arguments
        meta_arguments = (argument.to("meta") if torch.is_tensor(argument) else argument for argument in arguments)
        assert kernel(*meta_arguments).shape == query.shape
        lengths = cu_seqlens.diff().tolist()
        assert (cu_seqlens.dtype, max_length) == (torch.int32, max(lengths))
        inputs = zip(*(packed.transpose(0, 1).split(lengths, dim=1) for packed in (query, key, value)), strict=True)
        return torch.cat([functional.scaled_dot_product_attention(*tensors) for tensors in inputs], 1).transpose(0, 1)

    def compute_flat_gradient(embeddings):
        return torch.cat([gradient.flatten() for gradient in compute_gradients(encoder, embeddings)])

    encoder = TextEncoder.from_pretrained(fetch_pretrained(TINY_BERT)).to(device)
    expected = encoder(sequences)
    expected_gradient = compute_flat_gradient(expected)
    if device.type != "cuda":
        monkeypatch.setattr(varlen, "varlen_attn", mock_varlen_attn)
        monkeypatch.setattr("kgc_ray.nn.packed._has_flash_attention", lambda query: True)
    with hardware.autocast(device, torch.bfloat16 if device.type == "cuda" else torch.float32):
        actual = encoder(sequences)
    tolerance = 0.05 if device.type == "cuda" else 1e-4
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    assert (compute_flat_gradient(actual) - expected_gradient).norm() < tolerance * expected_gradient.norm()


@pytest.mark.parametrize("max_retained_tokens", [0, 70])
def test_gradient_caching_saves_memory_and_keeps_gradients_under_dropout(sequences, max_retained_tokens):
    encoder = TextEncoder.from_pretrained(fetch_pretrained(TINY_BERT), dropout=0.2).train()

    def run_step(token_limit):
        activation_sizes = []

        def record_saved_tensor(tensor):
            if tensor.grad_fn:
                activation_sizes.append(tensor.numel())
            return tensor

        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
            embeddings = encoder(sequences, token_limit)
        return compute_gradients(encoder, embeddings), sum(activation_sizes)

    expected, uncached_size = run_step(None)
    actual, cached_size = run_step(max_retained_tokens)
    torch.testing.assert_close(actual, expected)
    assert cached_size < 0.6 * uncached_size


@pytest.mark.parametrize("max_retained_tokens", [None, 70])
def test_threads_match_one_thread_deterministically_and_inherit_autocast(sequences, max_retained_tokens, monkeypatch):
    encoder = TextEncoder.from_pretrained(fetch_pretrained(TINY_BERT)).train()
    results = []
    for thread_count in (1, 3, 3):
        monkeypatch.setattr(encoder, "_count_threads", lambda chunk_count, thread_count=thread_count: thread_count)
        embeddings = encoder(sequences, max_retained_tokens)
        results.append([embeddings, *compute_gradients(encoder, embeddings)])
    torch.testing.assert_close(results[1], results[0], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(results[1], results[2], atol=0, rtol=0)
    with torch.no_grad(), hardware.autocast(torch.device("cpu"), torch.bfloat16):
        assert 1e-5 < (encoder(sequences) - embeddings).abs().max() < 0.05


def test_hub_kernels_are_disabled():
    assert not TextEncoder.from_pretrained(fetch_pretrained(TINY_BERT)).train().transformer.use_kernels


def test_special_tokens_in_text_are_tokenized_as_text(tmp_path):
    Tokenizer.from_pretrained(fetch_pretrained(TINY_BERT)).save(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    tokens = tokenizer(["a [SEP] b [CLS]", "", "word " * 100_000], 20)
    assert not {tokenizer.start_id, tokenizer.separator_id} & set(tokens.values)
    assert tokens.lengths[1:].tolist() == [0, 20]
