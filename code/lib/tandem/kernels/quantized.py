"""Matrix products with 8-bit weights, each output with its own scale. The CPU's fast int8 route is in `native`."""

from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.dispatch import uses_triton

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
_ROWS_AT_ONCE = 1024  # of weights, which the twins expand to float32


class Quantized(NamedTuple):
    weight: Tensor  # [out, in], int8 or fp8
    scales: Tensor  # [out], float32
    bias: Tensor  # [out], float32


def quantize_rows(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Values and scales. A row that is not finite gets a scale that is not, so that the fault is not hidden."""
    scales = rows.abs().amax(1).float().clamp(min=1e-12) / (127 if dtype == torch.int8 else FP8_MAX)
    values = torch.empty_like(rows, dtype=dtype, memory_format=torch.contiguous_format)
    for part, scale, target in zip(*(each.split(_ROWS_AT_ONCE) for each in (rows, scales, values)), strict=True):
        scaled = part / scale[:, None]
        target.copy_(scaled.round() if dtype == torch.int8 else scaled.clamp(-FP8_MAX, FP8_MAX))
    return values, scales


def multiply(x: Tensor, layer: Quantized, out: Tensor) -> None:
    """`x` is dense and `out` has dense rows. With fp8 weights, each row of `x` is rounded to fp8 too."""
    if uses_triton(x.device):
        from tandem.kernels import quantized_triton

        quantized_triton.multiply(x, layer, out)
    else:
        multiply_torch(x, layer, out)


def multiply_torch(x: Tensor, layer: Quantized, out: Tensor) -> None:
    if layer.weight.dtype == FP8:
        values, scales = quantize_rows(x, FP8)
        x = values.float() * scales[:, None]
    for first in range(0, len(layer.weight), _ROWS_AT_ONCE):
        weight, scales, bias = (each[first : first + _ROWS_AT_ONCE] for each in layer)
        out[:, first : first + _ROWS_AT_ONCE] = x.float() @ weight.float().T * scales + bias
