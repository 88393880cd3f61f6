"""Tandem and its peers, each behind one call that continues a batch of prompts by an exact number of greedy tokens."""

import asyncio
import contextlib
import json
import random
import re
import threading
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPTJConfig

from benchmarks import ROOT
from tandem.bundle.folder import Bundle
from tandem.hosts.local.frontend import Frontend
from tandem.hosts.monitor import QUIET


class Prompts:
    """Random whole words, each one token. No two prompts begin alike, so no cached prefix helps."""

    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        words = sorted(word for word in self.tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{4,}", word))
        self._words = [" " + word[1:] for word in words]
        self._random = random.Random(0)

    def draw(self, count, length):
        prompts = ["".join(self._random.choices(self._words, k=length)) for _ in range(count)]
        assert all(len(ids) == length for ids in self.tokenizer(prompts).input_ids)
        return prompts


@contextlib.contextmanager
def tandem(folder, **options):
    """The repository's own `handle`, in its own process, driven as DJL drives a rolling batch."""
    bundle = Bundle.open(ROOT, str(folder), None, [f"option.{name}={value}" for name, value in options.items()])
    frontend = Frontend(bundle.folder, QUIET | bundle.options | {"job_queue_size": "100000"})
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    async def ask(prompt, count, sampling):
        parameters = {"max_new_tokens": count, "ignore_eos": True, "details": True, **sampling}
        ticket = frontend.submit(json.dumps({"inputs": prompt, "parameters": parameters}).encode(), {})
        answer = json.loads(b"".join([chunk async for chunk in ticket.chunks()]))
        assert answer.get("details", {}).get("generated_tokens") == count, answer
        return answer["generated_text"]

    async def ask_all(prompts, count, sampling):
        return await asyncio.gather(*(ask(prompt, count, sampling) for prompt in prompts))

    started, stop = threading.Event(), asyncio.Event()

    async def keep_running():
        async with frontend.running():
            started.set()
            await stop.wait()

    running = asyncio.run_coroutine_threadsafe(keep_running(), loop)
    while not started.wait(0.01):
        if running.done():
            running.result()
    try:
        yield lambda prompts, count, **sampling: run(ask_all(prompts, count, sampling))
    finally:
        loop.call_soon_threadsafe(stop.set)
        running.result()
        loop.call_soon_threadsafe(loop.stop)


@contextlib.contextmanager
def transformers(folder, device="cpu"):
    """On a CPU in float32, its fastest type there, and on a GPU in fp16. A folder with no weights gets random ones."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    dtype = torch.float32 if device == "cpu" else torch.float16
    if any(folder.glob("*.safetensors")):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).eval()
    else:
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(GPTJConfig.from_pretrained(folder), dtype=dtype).eval()
    model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(prompts, count):
        ids = torch.tensor(tokenizer(prompts).input_ids, device=device)
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        assert out.shape[1] == ids.shape[1] + count
        return tokenizer.batch_decode(out[:, ids.shape[1] :])

    yield generate
    model.to("meta")
    if device != "cpu":
        torch.cuda.empty_cache()


@contextlib.contextmanager
def ctranslate2(folder, compute_type):
    import ctranslate2

    tokenizer, target = AutoTokenizer.from_pretrained(folder), Path(f"{folder}-ctranslate2")
    if not target.exists():

        class Converter(ctranslate2.converters.TransformersConverter):
            def load_tokenizer(self, *_, **__):
                """It wants a token for every row of the model."""
                padded = AutoTokenizer.from_pretrained(folder)
                spare = GPTJConfig.from_pretrained(folder).vocab_size - len(padded)
                padded.add_tokens([f"<spare{index}>" for index in range(spare)])
                return padded

        Converter(str(folder)).convert(str(target))
    engine = ctranslate2.Generator(str(target), compute_type=compute_type, intra_threads=torch.get_num_threads())

    def generate(prompts, count):
        pieces = [tokenizer.tokenize(prompt) for prompt in prompts]
        results = engine.generate_batch(pieces, max_length=count, end_token=[], include_prompt_in_result=False)
        assert all(len(result.sequences_ids[0]) == count for result in results)
        return tokenizer.batch_decode([result.sequences_ids[0] for result in results])

    yield generate
