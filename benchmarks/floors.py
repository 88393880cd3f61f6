"""The least time that this machine could take, from its measured memory speed and its measured arithmetic."""

import time

import torch

from tandem.kernels import native
from tandem.kernels.quantized import FP8


def best_seconds(work, device, rounds=7):
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


class Floor:
    def __init__(self, config, device):
        self._device = device
        width = config.n_embd
        self._layer_weights, self._head_weights = 12 * width * width * config.n_layer, width * config.vocab_size
        self._cached_values = 2 * width * config.n_layer  # a token
        data = torch.rand(2**30 if device == "cuda" else 2**27, device=device)
        reads = [data.sum]
        if device == "cpu" and native.library():  # torch's sum does not fetch ahead, and reads more slowly
            product, row = native.Product(native.library(), data.view(-1, 4096), None, torch.float32), data[None, :4096]
            reads.append(lambda: product(row))
        self.bytes_per_s = data.nbytes / min(best_seconds(read, device) for read in reads)

    def _flops(self, quantize):
        """Of one large product, by the fastest route."""
        rows, size = (8192, 8192) if self._device == "cuda" else (192, 2048)
        x, weight = torch.randn(rows, size, device=self._device), torch.randn(size, size, device=self._device)
        routes = []
        if self._device == "cpu":
            routes.append(lambda: x @ weight.T)
            if native.library():
                product = native.Product(native.library(), weight, None, torch.int8 if quantize else torch.float16)
                routes.append(lambda: product(x))
        elif quantize == "fp8":
            x, weight, one = x.to(FP8), weight.to(FP8), torch.ones((), device="cuda")
            routes.append(lambda: torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.float16))
        else:
            x, weight = x.half(), weight.half()
            routes.append(lambda: x @ weight.T)
        return 2 * rows * size * size / min(best_seconds(route, self._device, 100) for route in routes)

    def seconds(self, batch, num_in, num_out, quantize=None, kv_cache_dtype=None):
        """Each step takes the longer of reading its weights and multiplying by them, and then reads the cache."""
        weights, flops = self._layer_weights + self._head_weights, self._flops(quantize)
        reading = weights * (1 if quantize else 2) / self.bytes_per_s
        value_bytes = 1 if kv_cache_dtype else 2 if self._device == "cuda" else 4
        cache = batch * (num_in + num_out / 2) * self._cached_values * value_bytes / self.bytes_per_s
        prefill = max(reading, 2 * batch * (num_in * self._layer_weights + self._head_weights) / flops)
        return prefill + (num_out - 1) * (max(reading, 2 * batch * weights / flops) + cache)
