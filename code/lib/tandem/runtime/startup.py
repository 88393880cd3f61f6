"""Brings one rank up. Every rank runs the same steps, and they agree after each that can differ."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from tandem.errors import TandemError
from tandem.kernels.pages import PAGE_SIZE, pages_for
from tandem.models.choose import choose_context, load_model
from tandem.models.description import Description
from tandem.models.fused import FusedModel
from tandem.models.placement import Model, Placement, choose_precision
from tandem.runtime import collectives
from tandem.runtime.devices import claim_device
from tandem.runtime.executor import Executor
from tandem.runtime.plan import Chunk, Pick, Sampling, StepPlan
from tandem.settings import Settings

_STEP_TOKENS = {"cuda": 4096, "cpu": 512}  # enough to fill the device; more only delays the decodes in the step
_GRAPH_DEVICES = ("cuda",)
_CPU_CACHE_SHARE = 0.1  # of the machine's memory. Kept prefixes fill it in time
_SAMPLER_BYTES = 40  # of scratch for each logit, when every row is sorted
_GPU_MARGIN_BYTES = 512 * 2**20  # for the graphs' pool, and for workspaces allocated later


@dataclass(frozen=True)
class Assignment:
    """What rank 0 tells each rank."""

    settings: Settings
    folder: Path
    rank: int
    degree: int
    scratch: Path | None


class Rank(NamedTuple):
    executor: Executor
    placement: Placement
    num_pages: int
    num_rows: int  # token ids
    max_sequences: int
    max_tokens: int
    is_paged: bool
    overlaps: bool


@contextlib.contextmanager
def start_rank(assignment: Assignment, least: Callable[[int], int]) -> Iterator[Rank]:
    """`least` waits for every rank to give a number, and returns the smallest."""
    settings, rank, degree = assignment.settings, assignment.rank, assignment.degree
    description = Description.read(assignment.folder, settings.trust_remote_code)
    device = claim_device(settings, rank, degree)
    placement = Placement(device, choose_precision(settings.dtype, device))
    overlaps = device.type == "cuda" if settings.overlap_steps is None else settings.overlap_steps
    broadcast = None
    with contextlib.ExitStack() as stack:
        if assignment.scratch:
            is_able = collectives.prepare(device, degree, settings.cpu_all_reduce == "auto")
            group = collectives.Collectives(
                rank, degree, device, assignment.scratch, bool(least(is_able)), settings.ranks_share_gpu
            )
            if rank == 0:  # a follower just exits
                stack.callback(group.close)
            else:  # AutoTP picks its GPU by this
                os.environ["LOCAL_RANK"] = str(device.index or 0)
            placement = Placement(device, placement.precision, rank, degree, group.all_reduce)
            broadcast = group.broadcast if overlaps else None

        with torch.no_grad():
            model = load_model(description, settings, placement)
        least(0)  # a rank that failed to load is reported here, and not waited for inside a collective
        stack.enter_context(torch.inference_mode())
        context = choose_context(description, settings)
        max_sequences = settings.max_rolling_batch_size if model.cache_shape else 1
        max_tokens = max(max_sequences, settings.max_rolling_batch_prefill_tokens or _STEP_TOKENS[device.type])

        logits, scratch_bytes = _warm_up(model, device, max_tokens if device.type == "cuda" else 2, context)
        scratch_bytes += _SAMPLER_BYTES * logits.shape[1] * max(max_sequences, 256)
        least(0)  # ranks that share a GPU measure it once all have loaded
        num_pages = least(_count_pages(model, settings, placement, context, scratch_bytes))
        executor = Executor(model, device, num_pages, broadcast)
        if device.type in _GRAPH_DEVICES and isinstance(model, FusedModel) and not settings.enforce_eager:
            executor.record_graphs(logits, max_sequences, pages_for(context))
        is_paged = model.cache_shape is not None
        yield Rank(executor, placement, num_pages, logits.shape[1], max_sequences, max_tokens, is_paged, overlaps)


def _warm_up(model: Model, device: torch.device, num_tokens: int, context: int) -> tuple[torch.Tensor, int]:
    """Run a decode, a prompt of `num_tokens` and the sampler. Returns some logits, and the GPU memory it took."""
    length = min(num_tokens, context)
    # The prompts all write the same pages, which is harmless: nothing reads the result.
    pages = tuple(range(pages_for(length)))
    executor = Executor(model, device, len(pages))
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    prompts = [Chunk(0, length, pages)] * (max(1, num_tokens // length) if model.cache_shape else 1)
    executor.forward(StepPlan(prompts, [0] * (length * len(prompts)), [0], (), 0))
    picks = [Pick(0, Sampling(1.0, top_k=1, top_p=0.5), banned=[0]), Pick(0, Sampling(1.0, top_p=0.5))]
    decode = StepPlan([Chunk(0, 1, pages)], [0], [0], picks, len(picks))
    executor.launch(decode)()
    logits, _ = executor.forward(decode)
    return logits, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() if device.type == "cuda" else 0


def _count_pages(model: Model, settings: Settings, placement: Placement, context: int, scratch_bytes: int) -> int:
    if model.cache_shape is None:
        return pages_for(context)
    useful = settings.max_rolling_batch_size * pages_for(context)
    wanted = pages_for(settings.max_cache_tokens) if settings.max_cache_tokens else None
    page_bytes = model.cache_shape.page_bytes
    if not page_bytes:
        return wanted or useful
    if placement.device.type == "cpu":
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return wanted or max(1, min(useful, int(memory * _CPU_CACHE_SHARE) // placement.degree // page_bytes))

    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    sharers = placement.degree if settings.ranks_share_gpu else 1
    room = int(free - total * (1 - settings.gpu_memory_utilization)) // sharers - scratch_bytes - _GPU_MARGIN_BYTES
    fitting = room // page_bytes - 1
    if fitting < (wanted or 1):
        asked = f"option.max_cache_tokens={settings.max_cache_tokens}" if wanted else "any cache"
        raise TandemError(
            f"the GPU has room for {max(0, fitting) * PAGE_SIZE} cached tokens beside the weights, too few for {asked}:"
            " raise option.gpu_memory_utilization or option.tensor_parallel_degree,"
            " or lower option.max_rolling_batch_size or option.max_rolling_batch_prefill_tokens"
        )
    return wanted or min(useful, fitting)
