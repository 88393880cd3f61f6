"""Adapters, against PEFT."""

import json
import shutil

import peft
import pytest
import torch

from support.engines import open_engine
from support.oracle import Oracle
from support.servers import ROOT, flags_for, local_server
from support.tiny import CORPUS, tiny_model
from tandem import BadRequest, TandemError

PROMPT = CORPUS[:170]  # more than a page, so that it is cached
CONFIGS = {
    "all": {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"},
    "some": {"r": 2, "use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"v_proj": 5}},
}


def add_adapter(base, folder, **config):
    """Saves a random adapter, and returns PEFT's oracle for it."""
    oracle = Oracle(base)
    torch.manual_seed(1)
    oracle.model = peft.get_peft_model(oracle.model, peft.LoraConfig(init_lora_weights=False, **config)).eval()
    oracle.model.save_pretrained(folder)
    return oracle


def with_adapters(base, folder):
    shutil.copytree(base, folder)
    oracles = {name: add_adapter(base, folder / "adapters" / name, **config) for name, config in CONFIGS.items()}
    return oracles | {None: Oracle(base)}


def mixed_batch(engine, adapters, count):
    loop = engine._loop
    jobs = [engine._admit(PROMPT, {"adapter": adapter, "max_new_tokens": count}) for adapter in adapters]
    loop.submit(jobs)
    return [[event.token.id for event in loop.events(job)] for job in jobs]


@pytest.mark.filterwarnings("ignore:The following (rank|alpha)_pattern")
@pytest.mark.parametrize(
    ("kind", "degree"), [("gptj", 1), ("gpt_neox", 1), pytest.param("gpt_neox", 2, marks=pytest.mark.slow)]
)
def test_two_adapters_and_the_base_share_a_batch_but_no_prefix(tiny, tmp_path, kind, degree):
    oracles = with_adapters(tiny(kind), tmp_path / "model")
    expected = [oracle.tokens(PROMPT, 20) for oracle in oracles.values()]
    assert len(set(map(tuple, expected))) == 3
    with open_engine(tmp_path / "model", degree) as engine:
        assert engine.generate(PROMPT, max_new_tokens=20).token_ids == expected[-1]  # now its prefix is cached
        for _ in range(2):
            assert mixed_batch(engine, oracles, 20) == expected
        with pytest.raises(BadRequest, match="there is no adapter 'other'; this model has all, some"):
            engine.generate("a", adapter="other")


def test_requests_choose_adapters_as_in_lmi_on_two_ranks(tiny, tmp_path):
    oracles = with_adapters(tiny(), tmp_path / "model")
    texts = {name: oracle.text(PROMPT, 30) for name, oracle in oracles.items()}
    options = {"option.dtype": "fp32", "option.device": "cpu", "option.cpu_all_reduce": "gloo"}
    with local_server(ROOT, "--model", tmp_path / "model", "--tensor-parallel", 2, *flags_for(options)) as server:
        answers = server.post({"inputs": [PROMPT] * 3, "adapters": ["all", "some", ""]}).json()
        assert [answer["generated_text"] for answer in answers] == list(texts.values())
        assert server.post({"inputs": PROMPT, "adapters": "some"}).json()["generated_text"] == texts["some"]
        header = {"X-Amzn-SageMaker-Adapter-Identifier": "all"}
        assert server.post({"inputs": PROMPT}, headers=header).json()["generated_text"] == texts["all"]
        assert [server.post({"inputs": "a", "adapters": bad}).status for bad in (["all"] * 2, 7, "../all")] == [400] * 3


def test_adapters_work_on_quantised_weights(tiny, tmp_path):
    oracles = with_adapters(tiny(), tmp_path / "model")
    with open_engine(tmp_path / "model", quantize="int8") as engine:
        tokens = engine.generate(PROMPT, adapter="all", max_new_tokens=1, decoder_input_details=True).prefill
    ids, ours = [token.id for token in tokens], torch.tensor([token.log_prob for token in tokens[1:]])
    error = {
        name: (ours - oracles[name].log_probs(ids)[range(len(ours)), ids[1:]]).abs().mean() for name in ("all", None)
    }
    assert error["all"] < 0.1 < error[None] / 3


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "uses use_dora"),
        ({"modules_to_save": ["ln_f"]}, "also replaces transformer.ln_f"),
        ({"target_modules": ["lm_head"]}, "merge it with `tandem import`"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_cannot_share_a_base_is_refused(tiny, tmp_path, config, message):
    add_adapter(tiny(), shutil.copytree(tiny(), tmp_path / "model") / "adapters" / "x", **config)
    with pytest.raises(TandemError, match=message):
        open_engine(tmp_path / "model")


def test_an_adapter_for_another_base_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model") / "adapters" / "x"
    peft.get_peft_model(tiny_model("gptj", n_embd=64), peft.LoraConfig()).save_pretrained(folder)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    with pytest.raises(TandemError, match=r"the adapter x is for another base model.*\[64, 64\].*\[96, 96\]"):
        open_engine(tmp_path / "model")
