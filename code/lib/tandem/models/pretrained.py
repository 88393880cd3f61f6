"""The deepspeed runtime's weights: a transformers model, sharded by AutoTP, with our matrix products swapped in."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tandem.errors import TandemError, one_line
from tandem.models.checkpoint import check_names
from tandem.models.description import Description
from tandem.models.fused import STALE_BUFFER
from tandem.models.linear import Linear, make_linear
from tandem.models.placement import Placement

MakeLinear = Callable[[Tensor, Tensor | None, Placement], Linear]


def load_pretrained(
    description: Description, is_random: bool, placement: Placement, auto_class: str = "AutoModelForCausalLM"
) -> Any:
    """Every rank loads the whole model into host memory, and AutoTP then keeps its share."""
    auto = getattr(transformers, auto_class)
    options = {"dtype": placement.precision.arithmetic, "trust_remote_code": description.trust_remote_code}
    if is_random:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # the same on every rank
            model = auto.from_config(description.config, **options)
    else:
        model = _read(auto, description, options)
    model.eval().requires_grad_(False)
    if placement.degree > 1:
        _shard(model, placement)
    return model.to(placement.device)


def _read(auto: Any, description: Description, options: dict[str, Any]) -> Any:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        model, report = auto.from_pretrained(
            description.folder,
            config=description.config,
            generation_config=transformers.GenerationConfig(),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the error below can name them
            **options,
        )
    except Exception as error:
        raise TandemError(f"cannot load the model in {description.folder}: {one_line(error)}") from error
    unknown = [name for name in report["unexpected_keys"] if not STALE_BUFFER.fullmatch(name)]
    missing = report["missing_keys"]
    if auto is transformers.AutoModel:  # an encoder alone: a checkpoint may have any head, and no pooler
        missing, unknown = [name for name in missing if not name.startswith("pooler.")], []
    check_names(description.folder, missing, unknown)
    if report["mismatched_keys"]:
        name, found, implied = min(report["mismatched_keys"])
        raise TandemError(
            f"the checkpoint in {description.folder} has {name} as {list(found)},"
            f" and config.json implies {list(implied)}"
        )
    return model


def _shard(model: Any, placement: Placement) -> None:
    import deepspeed

    deepspeed.InferenceEngine.inference_mp_group = None  # cached from an earlier engine of this process
    # The head stays whole: it is often the embedding table, which AutoTP would copy in order to split.
    head, model.lm_head = model.lm_head, nn.Identity()
    with contextlib.redirect_stdout(None):
        dtype = placement.precision.arithmetic
        deepspeed.init_inference(model, tensor_parallel={"tp_size": placement.degree}, dtype=dtype)
    model.lm_head = head


class _Product(nn.Module):
    def __init__(self, linear: Linear, finish: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self._linear, self._finish = linear, finish

    def forward(self, x: Tensor) -> Tensor:
        y = self._linear(x)
        return self._finish(y) if self._finish else y


def swap_products(model: Any, placement: Placement, make: MakeLinear = make_linear) -> None:
    """`make` serves every layer but a language model's head, whose rounding costs the most."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            kind = type(child).__name__  # by name, since one rank does not import DeepSpeed
            if kind in ("Linear", "LinearLayer", "LinearAllreduce", "Conv1D"):
                weight = child.weight.data.T if kind == "Conv1D" else child.weight.data  # GPT-2's is [in, out]
                is_partial = kind == "LinearAllreduce"
                bias = None if is_partial and placement.rank else child.bias
                linear = (make_linear if name in ("lm_head", "embed_out") else make)(weight, bias, placement)
                setattr(parent, name, _Product(linear, placement.all_reduce if is_partial else None))
