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


@pytest.fixture(autouse=True)
def true_fp8_rounding(device, monkeypatch):
    """Rounding up to fp8, the interpreter loses the carry into the exponent. A GPU rounds as torch does."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def corrected(values, source, target, mode):
        if str(target) != "fp8e4nv":
            return convert(values, source, target, mode)
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", corrected)
