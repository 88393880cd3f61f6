"""What a parallel block does between its two matrix products, attention aside."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tandem.kernels import native
from tandem.kernels.attention import store
from tandem.kernels.batch import ForwardBatch
from tandem.kernels.cache import LayerCache
from tandem.kernels.dispatch import uses_triton

Gelu = Literal["none", "tanh"]  # torch's names for the exact function and its approximation


class Norm(NamedTuple):
    weight: Tensor  # float32
    bias: Tensor
    epsilon: float


def add_norm(residual: Tensor, update: Tensor, norm: Norm) -> Tensor:
    """Add `update` to the float32 `residual` in place, and return its layer norm in the type of `update`."""
    if uses_triton(residual.device):
        from tandem.kernels import block_triton

        return block_triton.add_norm(residual, update, *norm)
    return add_norm_torch(residual, update, norm)


def add_norm_torch(residual: Tensor, update: Tensor, norm: Norm) -> Tensor:
    residual += update
    return functional.layer_norm(residual, norm.weight.shape, *norm).to(update.dtype)


def split(fused: Tensor, turns: Tensor, cache: LayerCache, batch: ForwardBatch, gelu: Gelu, mlp_out: Tensor) -> Tensor:
    """Take apart the first product, [row, Q | K | V | MLP], which may be overwritten.

    Rotates Q and K by `turns`, [row, pair, (cos, sin)]; caches K and V; writes the MLP's GELU to `mlp_out`;
    and returns Q as [row, head, dim].
    """
    if uses_triton(fused.device):
        from tandem.kernels import block_triton

        return block_triton.split(fused, turns, cache, batch, gelu == "tanh", mlp_out)
    if kernels := native.library_for(cache.keys):
        _, num_heads, _, dim = cache.keys.shape
        native.rotate_and_store(kernels, fused, turns, cache, batch)
        torch.ops.aten.gelu.out(fused[:, 3 * num_heads * dim :], approximate=gelu, out=mlp_out)
        return fused.as_strided((fused.shape[0], num_heads, dim), (fused.stride(0), dim, 1))
    return split_torch(fused, turns, cache, batch, gelu, mlp_out)


def split_torch(
    fused: Tensor, turns: Tensor, cache: LayerCache, batch: ForwardBatch, gelu: Gelu, mlp_out: Tensor
) -> Tensor:
    _, num_heads, _, dim = cache.keys.shape
    attention, mlp = fused.split([3 * num_heads * dim, mlp_out.shape[1]], 1)
    heads = attention.unflatten(1, (3 * num_heads, dim))
    pairs = heads[:, : 2 * num_heads, : 2 * turns.shape[1]].unflatten(2, (-1, 2))
    turned = torch.view_as_complex(pairs.float().contiguous()) * torch.view_as_complex(turns)[:, None]
    pairs.copy_(torch.view_as_real(turned))
    query: Tensor
    query, key, value = heads.chunk(3, 1)
    store(key, value, cache, batch)
    mlp_out.copy_(functional.gelu(mlp.contiguous(), approximate=gelu))
    return query
