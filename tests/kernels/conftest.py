"""These need a GPU, or TRITON_INTERPRET=1 from the start of the process, which `make test` sets for this folder."""

import pytest
import torch

from tandem.kernels.dispatch import uses_triton


@pytest.fixture(autouse=True)
def device():
    chosen = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not uses_triton(chosen):
        pytest.skip("needs a GPU or TRITON_INTERPRET=1")
    pytest.importorskip("triton")
    torch.manual_seed(0)
    return chosen
