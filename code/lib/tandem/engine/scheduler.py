"""Decides each step, on rank 0, for every rank."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from tandem.engine.events import Failure
from tandem.engine.job import Job
from tandem.engine.pool import PagePool
from tandem.engine.sequence import Sequence
from tandem.engine.text import Vocabulary
from tandem.kernels.pages import PAGE_SIZE, pages_for
from tandem.runtime.plan import Chunk, Pick, Sampling, StepPlan, StepResult

MAX_SCORED_ROWS = 256  # prompt tokens scored in a step: each needs a row of logits
_NOT_FINITE = Failure("the model's logits are not finite; if its weights overflow fp16, try option.dtype=fp32")


@dataclass(frozen=True)
class Limits:
    max_sequences: int  # in a step
    max_tokens: int  # in a step, and at least `max_sequences`
    shares_pages: bool = True


class Step(NamedTuple):
    plan: StepPlan
    owners: list[Sequence]  # of each pick


class Scheduler:
    """`plan` may run one step ahead of `commit`.

    Steps run in order on the device, so a page can be handed on as soon as the last step that uses it is planned.
    """

    def __init__(self, pool: PagePool, limits: Limits, vocabulary: Vocabulary) -> None:
        self.pool = pool
        self.num_set_aside = 0
        self._limits, self._vocabulary = limits, vocabulary
        # Both oldest first, and all that run are older than all that wait.
        self._running: list[Sequence] = []
        self._waiting: deque[Sequence] = deque()
        self._open: dict[Job, list[Sequence]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._open

    @property
    def needs_tokens(self) -> bool:
        """Whether the next plan depends on the tokens of the step under way."""
        return any(sequence.ngrams for sequence in self._running)

    def add(self, job: Job) -> None:
        prompt_log_probs: list[float] = []
        samples = [Sequence(job, index, self._vocabulary, prompt_log_probs) for index in range(job.parameters.n)]
        self._open[job] = samples
        if self._limits.shares_pages:
            samples[0].forks = samples[1:]
            self._waiting.append(samples[0])
        else:
            self._waiting.extend(samples)

    def end(self, job: Job, failure: Failure) -> None:
        """End a job early. One that has ended already is left alone."""
        if job in self._open:
            for sequence in self._open.pop(job):
                self._finish(sequence)
            job.events.append(failure)

    def end_all(self, failure: Failure) -> None:
        for job in list(self._open):
            self.end(job, failure)

    def plan(self) -> Step | None:
        self._running = [sequence for sequence in self._running if not sequence.is_finished]
        due = [sequence for sequence in self._running if sequence.length < sequence.max_length]
        del due[self._limits.max_sequences :]
        # Every sequence is sure of one token, which is all that a decode needs. Prompts share the rest.
        draft = _Draft(self._limits.max_tokens - len(due))
        num_running = len(self._running)
        for sequence in due:
            if sequence.pages:  # else it has just been set aside
                draft.spare_tokens += 1
                self._schedule(sequence, draft)
        if len(self._running) == num_running:
            self._admit(draft)
        return self._seal(draft) if draft.work else None

    def commit(self, step: Step, result: StepResult) -> None:
        for index, (sequence, pick) in enumerate(zip(step.owners, step.plan.picks, strict=True)):
            if sequence.is_finished:  # it ended while this step was under way
                continue
            job, log_prob = sequence.job, result.log_probs[index]
            if not math.isfinite(log_prob):
                self.end(job, _NOT_FINITE)
            elif pick.forced is not None:
                sequence.prompt_log_probs.append(log_prob)
            else:
                event = sequence.append(result.tokens[index], log_prob, result.alternatives.get(index))
                if event.completion:
                    self._finish(sequence)
                    if all(sample.is_finished for sample in self._open[job]):
                        del self._open[job]
                job.events.append(event)

    def _admit(self, draft: "_Draft") -> None:
        while self._waiting and draft.spare_tokens and len(self._running) < self._limits.max_sequences:
            sequence = self._waiting[0]
            if not sequence.is_finished:
                # A page to spare for each that runs, so that the newcomer is not set aside at once.
                if pages_for(sequence.length) + len(self._running) > self.pool.num_free:
                    return
                sequence.pages = tuple(self.pool.take() for _ in range(pages_for(sequence.length)))
                self._running.append(sequence)
                self._schedule(sequence, draft)
            self._waiting.popleft()

    def _schedule(self, sequence: Sequence, draft: "_Draft") -> None:
        count = min(sequence.length - sequence.num_cached, draft.spare_tokens)
        if sequence.unscored:
            count = min(count, max(1, draft.spare_scores))
            draft.spare_scores -= count
        if self._own_next_page(sequence, draft):
            draft.spare_tokens -= count
            draft.work.append((sequence, count))

    def _own_next_page(self, sequence: Sequence, draft: "_Draft") -> bool:
        """Make the page that the sequence writes next its own. False if it had to be set aside itself."""
        index = sequence.num_cached // PAGE_SIZE
        while index == len(sequence.pages) or self.pool.is_shared(sequence.pages[index]):
            if self.pool.num_free:
                page, shared = self.pool.take(), sequence.pages[index:]
                if shared:
                    draft.copies.append((shared[0], page))
                    self.pool.release(shared)
                sequence.pages = (*sequence.pages[:index], page)
            elif self._set_aside_newest() is sequence:
                return False
        return True

    def _set_aside_newest(self) -> Sequence:
        """Its tokens and its random stream are kept, so it will carry on with the same text."""
        sequence = self._running.pop()
        self._release(sequence)
        self._waiting.appendleft(sequence)
        self.num_set_aside += 1
        return sequence

    def _seal(self, draft: "_Draft") -> Step:
        chunks: list[Chunk] = []
        tokens: list[int] = []
        carried: list[tuple[int, int]] = []
        rows: list[int] = []
        picks: list[Pick] = []
        owners: list[Sequence] = []
        for sequence, count in sorted(draft.work, key=lambda item: item[1] > 1):
            start, end = sequence.num_cached, sequence.num_cached + count
            chunks.append(Chunk(start, count, sequence.pages))
            if start < len(sequence.tokens):
                tokens += sequence.tokens[start:end]
            else:
                carried.append((len(tokens), sequence.latest_pick))
                tokens.append(0)
            sequence.num_cached = end
            if sequence.unscored:
                for position in range(sequence.unscored.start, min(end, sequence.unscored.stop)):
                    picks.append(Pick(len(rows), Sampling(), forced=sequence.tokens[position + 1]))
                    owners.append(sequence)
                    rows.append(len(tokens) - end + position)
                    sequence.unscored = sequence.unscored[1:]
            if end == sequence.length:
                for sample in (sequence, *self._fork(sequence)):
                    picks.append(sample.next_pick(len(rows), len(picks)))
                    owners.append(sample)
                rows.append(len(tokens) - 1)
        return Step(StepPlan(chunks, tokens, rows, picks, len(picks), carried, draft.copies), owners)

    def _fork(self, sequence: Sequence) -> list[Sequence]:
        """Start the job's other samples on the pages of the prompt that has just been cached."""
        forks = sequence.forks
        if forks:
            sequence.forks = []
            for fork in forks:
                fork.pages, fork.num_cached = sequence.pages, sequence.num_cached
                self.pool.share(fork.pages)
            after = self._running.index(sequence) + 1
            self._running[after:after] = forks
        return forks

    def _finish(self, sequence: Sequence) -> None:
        """The queues drop it when they next meet it."""
        sequence.is_finished = True
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.num_cached = (), 0


class _Draft:
    """A step while it is being filled."""

    def __init__(self, spare_tokens: int) -> None:
        self.spare_tokens, self.spare_scores = spare_tokens, MAX_SCORED_ROWS
        self.work: list[tuple[Sequence, int]] = []
        self.copies: list[tuple[int, int]] = []
