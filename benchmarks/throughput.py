"""Tokens a second through `handle`, beside peers in the same run. Prefill, sampling and text are included.

python -m benchmarks.throughput cpu [PLOT.png]
python -m benchmarks.throughput gpu
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import GPTJConfig

from benchmarks import contenders
from benchmarks.floors import Floor
from benchmarks.gptj_shape import write_shape
from support.small_gptj import small_gptj

PLAIN = {"prompt_lookup": "false"}


def seconds(generate, prompts, count):
    started = time.perf_counter()
    generate(prompts, count)
    return time.perf_counter() - started


def on_cpu(plot_path=None, rounds=3):
    """The small GPT-J, 128 tokens in and 64 out. Contenders take turns, so that a slow spell slows them all."""
    folder = small_gptj()
    prompts, floor = contenders.Prompts(folder), Floor(GPTJConfig.from_pretrained(folder), "cpu")
    entries = {
        "transformers": (contenders.transformers(folder), None),
        "CTranslate2": (contenders.ctranslate2(folder, "float32"), None),
        "Tandem": (contenders.tandem(folder, device="cpu", **PLAIN), {}),
        "CTranslate2 int8": (contenders.ctranslate2(folder, "int8"), None),
        "Tandem int8": (contenders.tandem(folder, device="cpu", quantize="int8", **PLAIN), {"quantize": "int8"}),
    }
    times = {(name, batch): [] for batch in (1, 16) for name in entries}
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(entry) for name, (entry, _) in entries.items()}
        for generate in running.values():
            generate(prompts.draw(2, 128), 4)
        for _ in range(rounds):
            for name, batch in times:
                times[name, batch].append(seconds(running[name], prompts.draw(batch, 128), 64))

    instructions = torch.backends.cpu.get_cpu_capability()
    print(f"{torch.get_num_threads()} threads, {instructions}, {floor.bytes_per_s / 1e9:.0f} GB/s")
    print("| Engine | Batch | Tokens/s | To transformers | Of the floor |\n|---|---|---|---|---|")
    for (name, batch), ours in times.items():
        ratio = statistics.median(theirs / own for theirs, own in zip(times["transformers", batch], ours, strict=True))
        median, settings = statistics.median(ours), entries[name][1]
        share = "" if settings is None else f"{floor.seconds(batch, 128, 64, **settings) / median:.0%}"
        print(f"| {name} | {batch} | {batch * 64 / median:.0f} | {ratio:.2f}x | {share} |")
    if plot_path:
        plot({key: key[1] * 64 / statistics.median(value) for key, value in times.items()}, plot_path)


def plot(rates, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, size in zip(figure.subplots(1, 2, sharey=True), (1, 16), strict=True):
        shown = {name: rate for (name, batch), rate in reversed(rates.items()) if batch == size}
        colours = ["#1f6feb" if name.startswith("Tandem") else "#9aa4af" for name in shown]
        axes.bar_label(axes.barh(list(shown), list(shown.values()), color=colours), fmt="%.0f", padding=3)
        axes.set(title=f"Small GPT-J on a CPU, batch {size}", xlabel="tokens/s")
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def on_gpu(device="cuda", shape=write_shape, batches=(1, 128, 256, 512, 960)):
    """GPT-J-6B's shape with random weights, 128 tokens in and 128 out. One contender holds the GPU at a time."""

    def median_seconds(generate, batch, num_in, num_out):
        generate(prompts.draw(batch, num_in), 2)
        return statistics.median(seconds(generate, prompts.draw(batch, num_in), num_out) for _ in range(3))

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        floor, prompts = Floor(shape(folder), device), contenders.Prompts(folder)
        print(f"{torch.cuda.get_device_name() if device == 'cuda' else device}, {floor.bytes_per_s / 1e9:.0f} GB/s")
        print("| Engine | Batch | Tokens/s | To transformers | Of the floor |\n|---|---|---|---|---|")
        with contenders.transformers(folder, device) as generate:
            theirs = {batch: batch * 128 / median_seconds(generate, batch, 128, 128) for batch in batches[:2]}
        for batch, rate in theirs.items():
            print(f"| transformers | {batch} | {rate:.0f} | | |", flush=True)

        cases = {"fp16": {}, "int8": {"quantize": "int8"}}
        if device == "cpu" or torch.cuda.get_device_capability() >= (8, 9):
            cases |= {"fp8": {"quantize": "fp8"}, "fp8, fp8 cache": {"quantize": "fp8", "kv_cache_dtype": "fp8"}}
        notes = []
        for name, settings in cases.items():
            torch.cuda.empty_cache()
            started, sizes = (
                time.perf_counter(),
                {"max_rolling_batch_size": batches[-1], "gpu_memory_utilization": 0.95},
            )
            with contenders.tandem(folder, load_format="dummy", **PLAIN, **sizes, **settings) as generate:
                ready = time.perf_counter() - started
                for batch in batches:
                    taken = median_seconds(generate, batch, 128, 128)
                    rate, share = batch * 128 / taken, floor.seconds(batch, 128, 128, **settings) / taken
                    ratio = rate / theirs.get(batch, max(theirs.values()))
                    print(f"| Tandem {name} | {batch} | {rate:.0f} | {ratio:.1f}x | {share:.0%} |", flush=True)
                first = [1000 * median_seconds(generate, 1, length, 1) for length in (128, 1920)]
            notes.append(f"| {name} | {first[0]:.1f} | {first[1]:.1f} | {ready:.0f} |")
        print("\n| Tandem | First token of 128, ms | of 1,920 | Ready, s |\n|---|---|---|---|", *notes, sep="\n")


if __name__ == "__main__":
    {"cpu": on_cpu, "gpu": on_gpu}[sys.argv[1]](*sys.argv[2:])
