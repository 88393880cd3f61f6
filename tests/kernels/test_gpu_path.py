"""The whole step as a GPU runs it: Triton kernels, static buffers and overlap. Only a GPU captures the graphs."""

import pytest

from support.engines import open_engine, staggered
from support.oracle import oracle_for
from support.tiny import CORPUS
from tandem.runtime import graphs, startup

PROMPTS = [CORPUS[:150], "Hello world!", CORPUS[200:290]]


@pytest.fixture
def replays(monkeypatch):
    """The batch size of each step that went through a bucket."""
    sizes, stage = [], graphs.DecodeGraphs.stage
    monkeypatch.setattr(startup, "_GRAPH_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(
        graphs.DecodeGraphs, "stage", lambda self, plan: sizes.append(len(plan.chunks)) or stage(self, plan)
    )
    return sizes


@pytest.mark.parametrize("degree", [1, pytest.param(2, marks=pytest.mark.gpu)])
def test_fused_tokens_are_transformers(tiny, oracle, replays, degree):
    with open_engine(tiny(), degree, overlap_steps=True, max_rolling_batch_size=4) as engine:
        together = engine.generate(PROMPTS, max_new_tokens=6, repetition_penalty=1.3)
        apart = staggered(engine, PROMPTS, max_new_tokens=5)
    assert [each.token_ids for each in together] == [oracle.tokens(p, 6, repetition_penalty=1.3) for p in PROMPTS]
    assert apart == [oracle.tokens(prompt, 5) for prompt in PROMPTS]
    assert 3 in replays, "no step had a row of padding"


def test_a_transformers_model_on_the_kernels(tiny):
    with open_engine(tiny("llama"), overlap_steps=True) as engine:
        ours = [each.token_ids for each in engine.generate(PROMPTS, max_new_tokens=5)]
    assert ours == [oracle_for(tiny("llama")).tokens(prompt, 5) for prompt in PROMPTS]


@pytest.mark.gpu
def test_graphs_change_nothing_in_fp16(tiny, replays):
    results = []
    for enforce_eager in (True, False):
        with open_engine(tiny(), dtype="fp16", enforce_eager=enforce_eager) as engine:
            results.append(engine.generate(PROMPTS[0], max_new_tokens=70, seed=1, top_k=50, ignore_eos=True))
        assert bool(replays) != enforce_eager
    assert results[0].token_ids == results[1].token_ids
