"""The torch twin, which is what a CPU runs."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from support.batches import dense_attention, relative_error, scattered
from tandem.kernels.attention import attend_torch


@given(
    st.lists(st.tuples(st.integers(0, 70), st.just(1) | st.integers(1, 40)), min_size=1, max_size=5),
    st.sampled_from([(3, 3), (4, 2), (2, 1)]),
)
def test_it_is_causal_attention_and_reads_nothing_unwritten(spans, heads):
    torch.manual_seed(0)
    batch, cache = scattered(spans, heads[1], 8, torch.float32, torch.device("cpu"))
    query = torch.randn(len(batch.tokens), heads[0], 8)
    out = torch.full_like(query, torch.nan)
    attend_torch(query, cache, batch, 0.4, out)
    assert relative_error(out, dense_attention(query, cache, batch, 0.4)) < 1e-5
