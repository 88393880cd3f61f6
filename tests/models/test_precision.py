"""Lower precisions stay close to float32."""

import pytest
import torch

from support.engines import open_engine
from support.oracle import oracle_for
from support.small_gptj import small_gptj
from support.tiny import CORPUS


def score(model, text, **settings):
    """Our log-probability of each token after the first, transformers' in float32, and a few decoded tokens."""
    with open_engine(model, **settings) as engine:
        completion = engine.generate(text, max_new_tokens=8, ignore_eos=True, decoder_input_details=True)
    tokens = [*completion.prefill, *completion.tokens]
    ids = [token.id for token in tokens]
    theirs = oracle_for(model).log_probs(ids)[range(len(ids) - 1), ids[1:]]
    return torch.tensor([token.log_prob for token in tokens[1:]]), theirs


@pytest.mark.parametrize("runtime", ["fused", "deepspeed"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("fp16", 0.02), ("auto", 0.02), ("bf16", 0.15)])
def test_log_probabilities(tiny, runtime, dtype, tolerance):
    ours, theirs = score(tiny(), CORPUS, dtype=dtype, runtime=runtime)
    error = (ours - theirs).abs().mean()
    assert error < tolerance
    assert dtype == "fp32" or error > 1e-4, "it ran in float32"


@pytest.mark.hub
def test_the_default_precision_keeps_a_trained_models_perplexity():
    ours, theirs = score(small_gptj(), CORPUS, dtype="auto")
    assert (theirs.mean() - ours.mean()).exp() == pytest.approx(1, abs=0.03)
