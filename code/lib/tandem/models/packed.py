"""Float32 products for models that must not be rounded."""

import torch
from torch import Tensor

from tandem.models.linear import Linear, make_linear
from tandem.models.placement import Placement


def packed_linear(weight: Tensor, bias: Tensor | None, placement: Placement) -> Linear:
    """On the CPU, oneDNN lays the weight out once, where `functional.linear` does so at every call."""
    is_float32 = placement.precision.weights == torch.float32
    if placement.device.type != "cpu" or not is_float32 or not torch.backends.mkldnn.is_available():
        return make_linear(weight, bias, placement)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, packed, bias, "none", [], "")
