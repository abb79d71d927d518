"""Matmuls on both CPU back ends, and row padding for oneDNN."""

import pytest
import torch

from kgc_ray.nn.linear import linear, pad_rows_for_matmul


@pytest.mark.parametrize("shape", [(70, 24), (5, 7, 24)])
@pytest.mark.parametrize(
    "requires_grad",  # of the inputs, the weight and the bias; None omits the bias
    [(True, True, True), (True, False, False), (False, True, True), (True, True, None)],
)
def test_both_back_ends_have_float32_precision_on_strided_tensors(shape, requires_grad, matmul_backend):
    torch.manual_seed(0)
    tensors = (torch.randn(*shape[:-1], 48), torch.randn(24, 66).T, torch.randn(66))
    results = []
    for dtype in (torch.float32, torch.float64):
        inputs, weight, bias = (
            tensor.to(dtype, copy=True).requires_grad_(bool(flag))
            for tensor, flag in zip(tensors, requires_grad, strict=True)
        )
        output = linear(inputs[..., ::2], weight[::2], None if requires_grad[2] is None else bias[::2])
        output.mT.sin().sum().backward()
        results.append([output, *(tensor.grad for tensor in (inputs, weight, bias) if tensor.grad is not None)])
    torch.testing.assert_close(*results, check_dtype=False, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("uses_onednn", "row_count", "expected_count"),
    [(True, 513, 576), (True, 576, 576), (True, 511, 511), (False, 513, 513)],
)
def test_only_large_onednn_matrices_are_padded(monkeypatch, uses_onednn, row_count, expected_count):
    monkeypatch.setattr("kgc_ray.nn.linear._PREFERS_ONEDNN", uses_onednn)
    matrix, values = pad_rows_for_matmul(torch.ones(row_count, 2), torch.ones(row_count), fill_value=-1)
    padding_count = expected_count - row_count
    assert matrix.tolist() == [[1, 1]] * row_count + [[0, 0]] * padding_count
    assert values.tolist() == [1] * row_count + [-1] * padding_count
