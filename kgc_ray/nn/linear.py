"""Large matrix multiplications, dispatched to the faster of torch's CPU back ends (MKL or oneDNN)."""

import torch
from torch import nn
from torch.nn import functional

_CPU = torch.cpu.get_capabilities()
# In float32 torch calls MKL, which leaves AMD's AVX-512 unused. oneDNN is over twice as fast there, and as exact.
_PREFERS_ONEDNN = (
    "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f", False) and torch.backends.mkldnn.is_available()
)
_MIN_ONEDNN_MULTIPLICATIONS = 4_000_000  # in a smaller matmul, oneDNN's layout conversions cost more than it saves
_ROW_MULTIPLE = 64  # padded row counts are a multiple of this
_MIN_PADDED_ROWS = 512  # a matrix with fewer rows is not padded


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Return `inputs` [..., in_dim] @ `weight`.T [in_dim, out_dim] + `bias` [out_dim], as `functional.linear` does."""
    if (
        _PREFERS_ONEDNN
        and inputs.is_cpu
        and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
        and inputs.dtype == torch.float32
        and inputs.numel() * len(weight) >= _MIN_ONEDNN_MULTIPLICATIONS
    ):
        bias = None if bias is None else bias.contiguous()  # oneDNN ignores the stride of a bias
        return functional.linear(inputs.to_mkldnn(), weight.contiguous(), bias).to_dense()
    return functional.linear(inputs, weight, bias)


def pad_rows_for_matmul(
    matrix: torch.Tensor, *row_values: torch.Tensor, fill_value: float = 0
) -> tuple[torch.Tensor, ...]:
    """Return `matrix` [rows, dim] and each of `row_values` [rows], padded to one row count.

    oneDNN, which also serves bf16 on a CPU, compiles a kernel for every new shape, so padding to a multiple of
    `_ROW_MULTIPLE` bounds the number of kernels. `matrix` is padded with zeros and `row_values` with `fill_value`.
    The arguments are returned unchanged if the matmul will not use oneDNN, or if `matrix` is small.
    """
    uses_onednn = matrix.is_cpu and (_PREFERS_ONEDNN or torch.is_autocast_enabled("cpu"))
    padding_count = -len(matrix) % _ROW_MULTIPLE
    if not (uses_onednn and padding_count and len(matrix) >= _MIN_PADDED_ROWS):
        return matrix, *row_values
    padded_values = (functional.pad(values, (0, padding_count), value=fill_value) for values in row_values)
    return functional.pad(matrix, (0, 0, 0, padding_count)), *padded_values


class _FastLinear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias)


def use_fast_matmul(model: nn.Module) -> None:
    """Make every `nn.Linear` in `model` call `linear`. Parameter names and values do not change."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _FastLinear
