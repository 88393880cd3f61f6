"""Causal attention over the paged cache."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tandem.kernels import native
from tandem.kernels.batch import ForwardBatch
from tandem.kernels.cache import LayerCache
from tandem.kernels.dispatch import uses_triton
from tandem.kernels.pages import PAGE_SIZE, pages_for
from tandem.kernels.quantized import FP8, FP8_MAX

_SHORT = 12  # rows


def store(key: Tensor, value: Tensor, cache: LayerCache, batch: ForwardBatch) -> None:
    """Write the batch's keys and values, both [row, head, dim]."""
    if "cells" not in batch.memo:
        batch.memo["cells"] = (batch.pages.long(), slice(None), (batch.positions % PAGE_SIZE).long())
    keys, values, centre = cache
    if centre is not None:  # as bytes, which every device can index
        key, value = (each.clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8) for each in (key - centre, value))
        keys, values = keys.view(torch.uint8), values.view(torch.uint8)
    keys[batch.memo["cells"]] = key
    values[batch.memo["cells"]] = value


def attend(query: Tensor, cache: LayerCache, batch: ForwardBatch, scale: float, out: Tensor) -> None:
    """`query` and `out` are [row, head, dim], and need be dense in dim only. Heads may share key heads."""
    if uses_triton(query.device):
        from tandem.kernels import attention_triton

        attention_triton.attend(query, cache, batch, scale, out)
    elif kernels := native.library_for(cache.keys):
        # A row at a time is the fastest way for a few rows. A longer chunk is worth gathering its pages.
        num_short = next((span for span, chunk in enumerate(batch.spans) if chunk[1] > _SHORT), len(batch.spans))
        num_rows = sum(length for _, length, _ in batch.spans[:num_short])
        native.attend(kernels, query, cache, batch, scale, out, num_rows)
        _attend_spans(query, cache, batch, scale, out, num_short, num_rows)
    else:
        attend_torch(query, cache, batch, scale, out)


def attend_torch(query: Tensor, cache: LayerCache, batch: ForwardBatch, scale: float, out: Tensor) -> None:
    # A narrower cache would round the scores, so it takes the general route, which accumulates in float32.
    row = len(batch.decode_tiles) if cache.keys.dtype == torch.float32 else 0
    if row:
        out[:row] = _decode(query[:row], cache, batch, scale)
    _attend_spans(query, cache, batch, scale, out, row, row)


def _attend_spans(
    query: Tensor, cache: LayerCache, batch: ForwardBatch, scale: float, out: Tensor, first_span: int, row: int
) -> None:
    for span in range(first_span, len(batch.spans)):
        start, length, _ = batch.spans[span]
        out[row : row + length] = _prefill(query[row : row + length], cache, batch.tables[span], start, scale)
        row += length


def _prefill(query: Tensor, cache: LayerCache, table: Tensor, start: int, scale: float) -> Tensor:
    end = start + len(query)
    keys, values = (
        pages[table[: pages_for(end)]].to(query.dtype).transpose(0, 1).flatten(1, 2)[None, :, :end]
        for pages in (cache.keys, cache.values)
    )
    mask = torch.ones(len(query), end, dtype=torch.bool, device=query.device).tril(start) if start else None
    mixed = functional.scaled_dot_product_attention(
        query.transpose(0, 1)[None], keys.contiguous(), values, mask, is_causal=not start, scale=scale, enable_gqa=True
    )
    return mixed[0].transpose(0, 1)


class _Bags(NamedTuple):
    """Which rows of the cache each decode reads. A block is one head's share of one page."""

    query_rows: Tensor  # [block]
    key_rows: Tensor  # [block, dim]
    places: Tensor  # [block, PAGE_SIZE] cut to the written tokens: where their scores are
    cells: Tensor  # [token]: where each score goes in a rectangle of [decode * head, longest]
    value_rows: Tensor  # [token]
    value_offsets: Tensor  # [decode * head]
    longest: int


def _decode(query: Tensor, cache: LayerCache, batch: ForwardBatch, scale: float) -> Tensor:
    """All decodes at once, without gathering their pages, which would take three times as long.

    `embedding_bag` sums chosen rows of a table, each times a weight. With a page of keys transposed, its rows
    weighted by the query are the page's scores; and rows of values weighted by the softmax are the answer.
    """
    num_decodes, num_heads, dim = query.shape
    shape = (num_heads, cache.keys.shape[1], dim)
    if shape not in batch.memo:
        batch.memo[shape] = _bags(batch, *shape)
    bags: _Bags = batch.memo[shape]

    weights = (query * scale).reshape(-1, dim).index_select(0, bags.query_rows)
    key_table = cache.keys.transpose(2, 3).reshape(-1, PAGE_SIZE)
    scores = functional.embedding_bag(bags.key_rows, key_table, mode="sum", per_sample_weights=weights)
    padded = scores.new_full((num_decodes * num_heads, bags.longest), -torch.inf)
    padded.put_(bags.cells, scores.take(bags.places))
    shares = padded.softmax(1).take(bags.cells)
    value_table = cache.values.view(-1, dim)
    mixed = functional.embedding_bag(
        bags.value_rows, value_table, bags.value_offsets, mode="sum", per_sample_weights=shares
    )
    return mixed.view(query.shape)


def _bags(batch: ForwardBatch, num_heads: int, num_key_heads: int, dim: int) -> _Bags:
    def count(size: int) -> Tensor:
        return torch.arange(size, device=batch.tokens.device)

    num_decodes = len(batch.decode_tiles)
    lengths = (batch.positions[:num_decodes].long() + 1).repeat_interleave(num_heads)  # [decode * head]
    longest = int(lengths.max())
    query_rows, columns = (count(pages_for(longest)) * PAGE_SIZE < lengths[:, None]).nonzero(as_tuple=True)
    key_heads = query_rows % num_heads // (num_heads // num_key_heads)
    blocks = batch.tables[query_rows // num_heads, columns].long() * num_key_heads + key_heads
    positions = columns[:, None] * PAGE_SIZE + count(PAGE_SIZE)
    places = (positions < lengths[query_rows, None]).flatten().nonzero().squeeze(1)
    return _Bags(
        query_rows=query_rows,
        key_rows=blocks[:, None] * dim + count(dim),
        places=places,
        cells=(query_rows[:, None] * longest + positions).take(places),
        value_rows=(blocks[:, None] * PAGE_SIZE + count(PAGE_SIZE)).take(places),
        value_offsets=lengths.cumsum(0) - lengths,
        longest=longest,
    )
