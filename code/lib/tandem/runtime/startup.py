"""Brings one rank up. Every rank runs the same steps, and they agree after each that can differ."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from tandem.kernels.pages import pages_for
from tandem.models.choose import choose_context, load_model
from tandem.models.description import Description
from tandem.models.fused import FusedModel
from tandem.models.placement import Placement, precision_for
from tandem.runtime import collectives
from tandem.runtime.devices import claim_device
from tandem.runtime.executor import Executor
from tandem.runtime.sizing import count_pages, measure_key_centres, warm_up
from tandem.settings import Settings

_STEP_TOKENS = {"cuda": 4096, "cpu": 512}  # enough to fill the device; more only delays the decodes in the step
_GRAPH_DEVICES = ("cuda",)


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
    placement = Placement(device, precision_for(settings, device))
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

        logits, scratch_bytes = warm_up(model, device, max_tokens if device.type == "cuda" else 2, context)
        centres = None
        if settings.kv_cache_dtype == "fp8":
            centres = measure_key_centres(model, device, context, logits.shape[1])
            warm_up(model, device, 2, context, centres)
        least(0)  # ranks that share a GPU measure it once all have loaded
        num_pages = least(count_pages(model, settings, placement, context, scratch_bytes, logits.shape[1]))
        executor = Executor(model, device, num_pages, broadcast, centres)
        if device.type in _GRAPH_DEVICES and isinstance(model, FusedModel) and not settings.enforce_eager:
            executor.record_graphs(logits, max_sequences, pages_for(context))
        is_paged = model.cache_shape is not None
        yield Rank(executor, placement, num_pages, logits.shape[1], max_sequences, max_tokens, is_paged, overlaps)
