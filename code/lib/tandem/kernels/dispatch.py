"""Which twin runs."""

import os

import torch

_IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def uses_triton(device: torch.device) -> bool:
    """On a GPU; and on a CPU under Triton's interpreter, which is how the kernels are tested without one."""
    return device.type == "cuda" or _IS_INTERPRETED
