"""LoRA adapters as PEFT saves them."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tandem.errors import TandemError, quote
from tandem.models.checkpoint import read_file
from tandem.models.download import read_json

Pairs = dict[str, tuple[Tensor, Tensor]]
_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# Variants whose effect is not W + B A, or is that only on a base that was itself changed.
_VARIANTS = ("use_dora", "use_qalora", "lora_bias", "layer_replication", "alora_invocation_tokens", "target_parameters")
_CHANGING_INITS = ("pissa", "olora", "corda", "loftq")


def read_adapter(folder: Path) -> Pairs:
    """For an adapter that is its low-rank pairs and nothing more."""
    pairs, whole, _ = read_adapter_parts(folder)
    if whole:
        raise TandemError(
            f"the adapter in {folder} also replaces {min(whole)}, so it cannot share a base model:"
            " merge it with `tandem import`"
        )
    return pairs


def read_adapter_parts(folder: Path) -> tuple[Pairs, dict[str, Tensor], dict[str, Any]]:
    """The pairs, the tensors that it replaces whole, and its configuration, by the base checkpoint's names.

    A pair is float32 (A, B) with the scaling in B, so that the module's stored weight becomes W + B @ A.
    """
    config = read_json(folder / "adapter_config.json")
    _check_kind(folder, config)
    path = next((folder / name for name in _FILES if (folder / name).is_file()), None)
    if path is None:
        raise TandemError(f"{folder} has no {' or '.join(_FILES)}")
    factors: dict[str, dict[str, Tensor]] = {}
    whole, transposed = {}, set()
    for key, tensor in read_file(path).items():
        name = key.removeprefix("base_model.model.")
        if match := _FACTOR.fullmatch(name):
            factors.setdefault(match[1], {})[match[2] or match[3]] = tensor.to(torch.float32, copy=True)
            # An embedding, like GPT-2's linear layers, is stored as [in, out].
            if match[3] or (config.get("fan_in_fan_out") and not match[1].endswith("lm_head")):
                transposed.add(match[1])
        else:
            whole[name.replace(".base_layer.", ".").replace(".modules_to_save.", ".")] = tensor

    pairs = {}
    for module, found in factors.items():
        down, up = found.get("A"), found.get("B")
        if down is None or up is None or down.ndim != 2 or up.ndim != 2 or not 0 < len(down) == up.shape[1]:
            raise TandemError(f"{path}: {module} should have a lora_A and a lora_B of the same rank")
        up *= _alpha(folder, config, module) / (math.sqrt(len(down)) if config.get("use_rslora") else len(down))
        pairs[module] = (up.T, down.T) if module in transposed else (down, up)
    if not pairs:
        raise TandemError(f"{path} has no LoRA weights")
    return pairs, whole, config


def _check_kind(folder: Path, config: dict[str, Any]) -> None:
    if str(config.get("peft_type")).upper() != "LORA":
        raise TandemError(f"the adapter in {folder} is {quote(config.get('peft_type'))}, and Tandem reads LORA")
    used = [name for name in (*_VARIANTS, "trainable_token_indices") if config.get(name)]
    if str(config.get("init_lora_weights")).startswith(_CHANGING_INITS):
        used.append(f"init_lora_weights={config['init_lora_weights']}")
    if used:
        raise TandemError(f"the adapter in {folder} uses {used[0]}: merge it with PEFT's merge_and_unload instead")


def _alpha(folder: Path, config: dict[str, Any], module: str) -> float:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return float(next(matching, config["lora_alpha"]))
    except (AttributeError, KeyError, TypeError, ValueError, re.error):
        raise TandemError(
            f"{folder}/adapter_config.json: lora_alpha or alpha_pattern is missing or malformed"
        ) from None
