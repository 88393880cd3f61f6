"""Matrix products, by the fastest route for a device and a precision."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tandem.kernels import native
from tandem.models.placement import Placement

Linear = Callable[[Tensor], Tensor]


def make_linear(weight: Tensor, bias: Tensor | None, placement: Placement) -> Linear:
    """`weight` is [out, in], of any type. It may be kept, so it should not be a view of something larger."""
    weights, arithmetic = placement.precision
    if bias is not None:
        bias = bias.to(placement.device, arithmetic, copy=True)
    is_cpu_float = placement.device.type == "cpu" and arithmetic == torch.float32 and weight.numel()
    if is_cpu_float and (kernels := native.library()):
        return native.Product(kernels, weight, bias, weights)
    if is_cpu_float and weights != arithmetic:
        # fbgemm reads half the bytes and multiplies in float32. Its packing truncates, so round first.
        packed = torch.ops.quantized.linear_prepack_fp16(weight.to(weights).float().contiguous(), bias)
        product = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda x: product(x, packed)
    kept = weight.to(placement.device, arithmetic).contiguous()
    return lambda x: functional.linear(x, kept, bias)
