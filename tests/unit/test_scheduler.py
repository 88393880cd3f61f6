"""The scheduler, against a runner whose tokens depend on every cell that it reads through the page tables."""

import math
import zlib
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.tiny import byte_level_tokenizer
from tandem.engine.events import Failure
from tandem.engine.job import Job
from tandem.engine.pool import PagePool
from tandem.engine.request import Parameters
from tandem.engine.scheduler import MAX_SCORED_ROWS, Limits, Scheduler
from tandem.engine.text import Vocabulary
from tandem.kernels.pages import PAGE_SIZE, pages_for
from tandem.runtime.plan import Candidate, Sampling, StepResult

VOCABULARY = Vocabulary(byte_level_tokenizer())
POISON = 499  # a context that holds this token gives NaN


def digest(*values):
    return zlib.crc32(repr(values).encode())


class FakeRunner:
    def __init__(self):
        self.cells, self.latest = {}, []

    def run(self, plan):
        for source, target in plan.copies:
            self.cells |= {(target, at): self.cells.get((source, at)) for at in range(PAGE_SIZE)}
        tokens = list(plan.tokens)
        for row, pick in plan.carried:
            tokens[row] = self.latest[pick]
        rows = [(chunk.pages, at) for chunk in plan.chunks for at in range(chunk.start, chunk.start + chunk.length)]
        written = [(pages[at // PAGE_SIZE], at % PAGE_SIZE) for pages, at in rows]
        assert len(set(written)) == len(written), "two rows write one cell"
        self.cells |= dict(zip(written, tokens, strict=True))

        self.latest, log_probs, candidates = [], [], {}
        for index, pick in enumerate(plan.picks):
            pages, last = rows[plan.logit_rows[pick.logits]]
            context = [self.cells[pages[at // PAGE_SIZE], at % PAGE_SIZE] for at in range(last + 1)]
            allowed = [token for token in range(40) if token not in pick.banned] or [0]
            seen = sorted({*pick.seen, context[-1]}) if pick.seen is not None else None
            counted = sorted([*pick.generated, context[-1]]) if pick.generated is not None else None
            choice = digest(context, pick.draw, seen, counted)
            if count := pick.sampling.num_candidates:
                scores = sorted((digest(choice, token) / 2**30, token) for token in allowed)
                candidates[index] = [Candidate(token, -cost, -cost) for cost, token in scores[:count]]
            # Mostly it follows the prompts' own pattern, so that guesses are often right.
            token = (context[-1] + 7) % 40 if choice % 5 else allowed[choice % len(allowed)]
            token = (token if token in allowed else allowed[0]) if pick.forced is None else pick.forced
            self.latest.append(token)
            log_probs.append(math.nan if POISON in context else -float(digest(context, token) % 99))
        return StepResult(self.latest, log_probs, {}, candidates)


def make_job(prompt, new=5, temperature=0.0, seed=0, least=0, ends=(), penalty=1.0, beams=1, **parameters):
    sampling = Sampling(temperature, repetition_penalty=penalty, frequency_penalty=float(seed == 1))
    if beams > 1:
        sampling = replace(sampling, temperature=0.0, num_candidates=beams * max(2, 1 + len(ends)))
        parameters["n"] = min(beams, parameters.get("n", 1))
    return Job(list(prompt), Parameters(**parameters), sampling, new, least, seed, frozenset(ends), num_beams=beams)


def drive(arrivals, num_pages, limits, overlaps=False, cancellations=()):
    """Run (step, job) pairs to the end. Returns the scheduler and its plans."""
    scheduler, runner, plans, under_way = Scheduler(PagePool(num_pages), limits, VOCABULARY), FakeRunner(), [], []
    for now in range(100_000):
        for job in (job for when, job in arrivals if when == now):
            scheduler.add(job)
        for job in (job for when, job in cancellations if when == now):
            scheduler.end(job, Failure("cancelled"))
        if scheduler.is_idle and not under_way and now >= max(when for when, _ in arrivals):
            assert scheduler.pool.num_free == num_pages
            return scheduler, plans
        step = scheduler.plan()
        assert step or under_way or scheduler.is_idle, "stuck"
        if step:
            assert len(step.plan.tokens) <= limits.max_tokens and len(step.plan.chunks) <= limits.max_sequences
            plans.append(step.plan)
            under_way.append((step, runner.run(step.plan)))
        while len(under_way) > bool(step and overlaps and not scheduler.needs_tokens):
            scheduler.commit(*under_way.pop(0))
    raise AssertionError("never finished")


def completions(job):
    return sorted((event.sample, event.completion) for event in job.events if event.completion)


def alone(description):
    """With room to spare, one token a step, and nothing shared."""
    job = make_job(**description)
    drive([(0, job)], 100, Limits(1, 1000, shares_pages=False))
    return job


descriptions = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda length, first: [(first + 7 * at) % 40 for at in range(length)],
            st.sampled_from([1, 2, 31, 32, 33, 64]) | st.integers(1, 70),
            st.integers(0, 2),
        ),
        "new": st.integers(1, 40),
        "temperature": st.sampled_from([0.0, 1.0]),
        "seed": st.integers(0, 3),
        "least": st.integers(0, 3),
        "ends": st.sampled_from([(), (3,), (3, 4, 5)]),
        "penalty": st.sampled_from([1.0, 1.2]),
        "n": st.sampled_from([1, 1, 2, 5]),
        "beams": st.sampled_from([1, 1, 1, 2, 4]),
        "no_repeat_ngram_size": st.sampled_from([0, 0, 0, 2]),
        "decoder_input_details": st.sampled_from([False, False, True]),
    }
)


@settings(max_examples=400)
@given(
    work=st.lists(st.tuples(st.integers(0, 30), descriptions, st.none() | st.integers(0, 40)), min_size=1, max_size=6),
    spare_pages=st.integers(0, 8),
    max_sequences=st.integers(1, 6),
    spare_tokens=st.integers(0, 60),
    overlaps=st.booleans(),
    caches=st.booleans(),
    guesses=st.booleans(),
)
def test_company_never_changes_an_answer_and_every_job_ends_once(
    work, spare_pages, max_sequences, spare_tokens, overlaps, caches, guesses
):
    jobs = [make_job(**description) for _, description, _ in work]
    arrivals = [(when, job) for (when, _, _), job in zip(work, jobs, strict=True)]
    cancellations = [(when + after, job) for (when, _, after), job in zip(work, jobs, strict=True) if after is not None]
    num_pages = max(pages_for(len(job.prompt) + job.max_new_tokens) for job in jobs) + spare_pages

    limits = Limits(max_sequences, max_sequences + spare_tokens, True, caches, max_sequences * guesses)
    drive(arrivals, num_pages, limits, overlaps, cancellations)

    for (_, description, after), job in zip(work, jobs, strict=True):
        expected = completions(alone(description))
        if isinstance(job.events[-1], Failure):
            assert after is not None
            job.events.pop()
            assert len(completions(job)) < len(expected) and all(each in expected for each in completions(job))
        else:
            assert completions(job) == expected and len(expected) == job.parameters.n


def test_decodes_go_first_and_a_long_prompt_takes_what_is_left():
    _, plans = drive([(0, make_job([1], new=9)), (2, make_job(range(25)))], 10, Limits(4, 11))
    assert [[chunk.length for chunk in plan.chunks] for plan in plans[1:6]] == [[1], [1, 10], [1, 10], [1, 5], [1, 1]]


def test_samples_share_one_prefill_and_copy_only_its_last_page():
    _, plans = drive([(0, make_job(range(40), new=2, temperature=1.0, n=3))], 10, Limits(4, 100))
    assert [len(plan.tokens) for plan in plans] == [40, 3]
    assert len({chunk.pages[0] for chunk in plans[1].chunks}) == 1
    assert len(plans[1].copies) == 2


def test_beams_share_one_prefill_and_its_full_pages():
    _, plans = drive([(0, make_job([at % 40 for at in range(70)], new=9, beams=4))], 10, Limits(4, 100))
    assert [len(plan.tokens) for plan in plans] == [70] + [4] * 8
    assert len({chunk.pages[:2] for plan in plans for chunk in plan.chunks}) == 1


def test_the_meter_counts_each_token_once():
    jobs = [make_job([1, 2, 3], new=4, n=2, temperature=1.0), make_job([1], new=6, beams=2)]
    meter = drive([(0, job) for job in jobs], 10, Limits(4, 100))[0].read_meter()
    assert (meter.prompt_tokens, meter.new_tokens, meter.cache_used) == (4, 14, 0)
    assert (sum(meter.first_token.counts), sum(meter.between_tokens.counts)) == (2, 6)


def test_the_newest_is_set_aside_when_pages_run_out():
    old, new = make_job([1] * 30, new=60), make_job([2] * 30, new=60)
    scheduler, plans = drive([(0, old), (0, new)], 4, Limits(4, 100))
    assert scheduler.num_set_aside == 1
    restarts = [plan.tokens[0] for plan in plans[1:] if plan.chunks[0].start == 0]
    assert restarts == [2]


def test_overlapped_steps_carry_tokens_and_compute_nothing_past_the_limit():
    _, plans = drive([(0, make_job([1, 2], new=3))], 4, Limits(4, 100), overlaps=True)
    assert [list(plan.carried) for plan in plans] == [[], [(0, 0)], [(0, 0)]]


def test_scoring_a_long_prompt_takes_a_bounded_number_of_logit_rows():
    job = make_job([1, 2, 3] * 200, new=1, decoder_input_details=True)
    _, plans = drive([(0, job)], 30, Limits(4, 4096))
    assert max(len(plan.logit_rows) for plan in plans) == MAX_SCORED_ROWS
    assert len(job.events[-1].completion.prefill) == 600


@pytest.mark.parametrize("overlaps", [False, True])
def test_nan_fails_its_own_job_alone(overlaps):
    bad, good = make_job([POISON], n=2), make_job([1])
    drive([(0, bad), (0, good)], 8, Limits(4, 100), overlaps)
    [failure] = bad.events
    assert "not finite" in failure.message
    assert completions(good) == completions(alone({"prompt": [1]}))


def test_a_repeated_prefix_is_computed_once_and_a_changed_start_shares_nothing():
    prefix = [at % 37 for at in range(100)]
    prompts = [prefix, [*prefix, 1, 2], prefix[:96], [39, *prefix[1:]]]
    jobs = [(10 * index, make_job(prompt, new=1)) for index, prompt in enumerate(prompts)]
    _, plans = drive(jobs, 20, Limits(4, 200, caches_prefixes=True))
    assert [(plan.chunks[0].start, len(plan.tokens)) for plan in plans] == [(0, 100), (96, 6), (64, 32), (0, 100)]


PATTERN = {"prompt": [7 * at % 40 for at in range(80)], "new": 60}


@pytest.mark.parametrize("overlaps", [False, True])
def test_guesses_save_steps_and_change_nothing(overlaps):
    job = make_job(**PATTERN, temperature=1.0)
    _, plans = drive([(0, job)], 8, Limits(8, 100, free_rows=8), overlaps)
    assert len(plans) < 50
    assert completions(job) == completions(alone(PATTERN | {"temperature": 1.0}))


def test_nobody_guesses_under_load():
    _, plans = drive([(0, make_job(**PATTERN)) for _ in range(5)], 40, Limits(8, 400, free_rows=8))
    assert [len(plan.tokens) for plan in plans[1:]] == [5] * 59
