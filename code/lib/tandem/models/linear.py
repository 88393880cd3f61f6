"""Matrix products, by the fastest route for a device and a precision."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tandem.kernels import native
from tandem.kernels.dispatch import uses_triton
from tandem.kernels.quantized import FP8, Quantized, multiply, quantize_rows
from tandem.models.placement import Placement

Linear = Callable[[Tensor], Tensor]
_FP8_MULTIPLE = 16  # of both sizes, for cuBLAS


def make_linear(weight: Tensor, bias: Tensor | None, placement: Placement, fp8_from: int | None = None) -> Linear:
    """`weight` is [out, in], of any type. It may be kept, so it should not be a view of something larger.

    Under `quantize=fp8`, only the outputs from `fp8_from` on are fp8, and the rest are int8 with unrounded inputs.
    Queries, keys and logits are small differences of large sums, and three bits of mantissa ruin them.
    """
    (weights, arithmetic, quantize), device = placement.precision, placement.device
    if bias is not None:
        bias = bias.to(device, torch.float32 if quantize else arithmetic, copy=True)
    if not weight.numel():  # AutoTP can leave a rank no heads
        kept, bias = weight.to(device, arithmetic), None if bias is None else bias.to(arithmetic)
        return lambda x: functional.linear(x, kept, bias)
    if (
        quantize != "fp8"
        or fp8_from is None
        or (len(weight) - fp8_from) % _FP8_MULTIPLE
        or weight.shape[1] % _FP8_MULTIPLE
    ):
        fp8_from = len(weight)

    is_cpu_float = not uses_triton(device) and arithmetic == torch.float32
    if is_cpu_float and fp8_from == len(weight) and (kernels := native.library()):
        return native.Product(kernels, weight, bias, torch.int8 if quantize else weights)
    if quantize:
        return _EightBit(weight.to(device), torch.zeros(len(weight), device=device) if bias is None else bias, fp8_from)
    if is_cpu_float and weights != arithmetic:
        # fbgemm reads half the bytes and multiplies in float32. Its packing truncates, so round first.
        packed = torch.ops.quantized.linear_prepack_fp16(weight.to(weights).float().contiguous(), bias)
        product = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda x: product(x, packed)
    kept = weight.to(device, arithmetic).contiguous()
    return lambda x: functional.linear(x, kept, bias)


class _EightBit:
    def __init__(self, weight: Tensor, bias: Tensor, fp8_from: int) -> None:
        self._outputs = len(weight)
        self._parts = [
            (outputs, Quantized(*quantize_rows(weight[outputs], dtype), bias[outputs].clone()))
            for outputs, dtype in ((slice(0, fp8_from), torch.int8), (slice(fp8_from, len(weight)), FP8))
            if outputs.start < outputs.stop
        ]

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out = rows.new_empty(len(rows), self._outputs)
        for outputs, layer in self._parts:
            multiply(rows, layer, out[:, outputs])
        return out.view(*x.shape[:-1], self._outputs)
