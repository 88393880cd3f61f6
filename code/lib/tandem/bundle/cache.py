"""Folders that are slow to make, kept between commands."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def cached_folder(kind: str, key: object, fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` made for this key. One that was cut short is never seen."""
    root = Path(os.environ.get("TANDEM_CACHE") or Path.home() / ".cache" / "tandem").absolute() / kind
    folder = root / fingerprint(key)[:24]
    if not folder.is_dir():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            (fresh := Path(scratch) / "new").mkdir()
            fill(fresh)
            try:
                fresh.rename(folder)
            except OSError:
                if not folder.is_dir():  # else another command finished first
                    raise
    return folder
