"""Rewrites a pickled checkpoint as safetensors. Packaging runs it as `python -m tandem.models.convert FROM TO`."""

import json
import sys
from pathlib import Path

from safetensors.torch import save_file

from tandem.errors import TandemError
from tandem.models.checkpoint import read_checkpoint
from tandem.models.fused import STALE_BUFFER

_SHARD_BYTES = 2 * 2**30  # about what is in memory at a time


def convert(source: Path, target: Path, shard_bytes: int = _SHARD_BYTES) -> None:
    tensors = {name: tensor for name, tensor in read_checkpoint(source).items() if not STALE_BUFFER.fullmatch(name)}
    shards: dict[int, list[str]] = {}
    total = 0
    for name in sorted(tensors):
        shards.setdefault(total // shard_bytes, []).append(name)
        total += tensors[name].nbytes
    files: dict[str, str] = {}
    for number, names in enumerate(shards.values(), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        # Copied, since safetensors refuses tensors that share memory, as tied weights do.
        save_file({name: tensors[name].contiguous().clone() for name in names}, target / file, {"format": "pt"})
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (target / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


if __name__ == "__main__":
    try:
        convert(Path(sys.argv[1]), Path(sys.argv[2]))
    except TandemError as error:
        sys.exit(str(error))
