"""Decode steps as CUDA graphs, one for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.batch import ForwardBatch, PackedBatch, upload
from tandem.kernels.cache import PagedCache
from tandem.models.placement import Model
from tandem.runtime.plan import Chunk, StepPlan


def bucket_sizes(largest: int) -> list[int]:
    """Up to 128 rows, a product costs what reading its weights costs, so padding to the next size is nearly free."""
    return [size for size in (1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, largest, 32)) if size < largest] + [largest]


class _Bucket(NamedTuple):
    buffer: Tensor
    batch: ForwardBatch  # views of the buffer
    replay: Callable[[], object]


class DecodeGraphs:
    """Inputs and logits live at fixed addresses. On a CPU all but the capture runs, which is how it is tested."""

    def __init__(
        self, model: Model, cache: PagedCache, like_logits: Tensor, max_sequences: int, table_width: int
    ) -> None:
        self._model, self._cache, self._table_width = model, cache, table_width
        self._logits = like_logits.new_empty(max_sequences, like_logits.shape[1])
        self._device = like_logits.device
        self._pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        self._sizes = bucket_sizes(max_sequences)
        # Largest first, so that the others fit in the memory that it leaves in the pool.
        self._buckets = {size: self._record(size) for size in reversed(self._sizes)}

    @staticmethod
    def covers(plan: StepPlan) -> bool:
        return len(plan.tokens) == len(plan.chunks) == len(plan.logit_rows)

    def stage(self, plan: StepPlan) -> tuple[ForwardBatch, Callable[[], Tensor]]:
        """Load the plan into its bucket. The function runs it, and its logits last until the next run."""
        size = self._sizes[bisect_left(self._sizes, len(plan.chunks))]
        bucket = self._buckets[size]
        bucket.buffer.copy_(upload(self._pack(plan, size).array, self._device))

        def run() -> Tensor:
            bucket.replay()
            return self._logits[: len(plan.chunks)]

        return bucket.batch, run

    def _pack(self, plan: StepPlan, size: int) -> PackedBatch:
        unused = size - len(plan.chunks)
        chunks = [*plan.chunks, *[Chunk(0, 1, (self._cache.spare_page,))] * unused]
        adapters = [*plan.adapters, *[0] * (size - len(plan.adapters))]
        return PackedBatch(chunks, [*plan.tokens, *[0] * unused], range(size), adapters, self._table_width)

    def _record(self, size: int) -> _Bucket:
        packed = self._pack(StepPlan((), (), (), (), 0), size)
        buffer = upload(packed.array, self._device)

        def step() -> None:
            self._logits[:size] = self._model(packed.view(buffer), self._cache)

        step()  # compiles the kernels and lets cuBLAS and NCCL allocate, none of which a capture allows
        if self._device.type != "cuda":
            return _Bucket(buffer, packed.view(buffer), step)
        graph = torch.cuda.CUDAGraph()
        # thread_local: NCCL's watchdog thread makes CUDA calls of its own meanwhile.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            step()
        return _Bucket(buffer, packed.view(buffer), graph.replay)
