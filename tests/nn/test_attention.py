"""The half-precision CPU attention kernel, and the scope in which cuDNN attention is disabled."""

import pytest
import torch

from kgc_ray.nn.attention import compute_attention, disable_cudnn_attention


@pytest.mark.parametrize("mask_type", ["none", "keys", "bias"])
def test_half_precision_attention_matches_the_fused_kernel(mask_type):
    torch.manual_seed(0)
    key_mask = torch.arange(9) < torch.tensor([9, 4, 1])[:, None, None, None]
    tensors = torch.randn(4, 3, 2, 9, 8)  # query, key, value and output gradient
    bias = torch.randn(1, 2, 9, 9, requires_grad=True)
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        mask = {"none": None, "keys": key_mask, "bias": bias.masked_fill(~key_mask, -torch.inf)}[mask_type]
        inputs = tensors[:3].to(dtype, copy=True).requires_grad_()
        output = compute_attention(*inputs, mask, 0.0, 0.4)
        gradients = torch.autograd.grad(output, [inputs, bias], tensors[3].to(dtype), materialize_grads=True)
        results.append([output, *gradients])
    torch.testing.assert_close(*results, check_dtype=False, atol=0.05, rtol=0.02)


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_cudnn_attention_is_disabled_only_for_cuda_and_then_restored(device_type):
    with disable_cudnn_attention(torch.device(device_type)):
        assert torch.backends.cuda.cudnn_sdp_enabled() == (device_type == "cpu")
    assert torch.backends.cuda.cudnn_sdp_enabled()
