"""The request with which a package is tried, here and on its endpoint."""

import json

_NEW_TOKENS = 8


def trial_body(task: str, prompt: str) -> bytes:
    if task == "tokens":  # it takes ids, and may have no tokenizer
        return json.dumps({"text": [1], "length": _NEW_TOKENS, "num_samples": 1}).encode()
    generation = {"parameters": {"max_new_tokens": _NEW_TOKENS}, "stream": False}
    return json.dumps({"inputs": prompt} | ({} if task in ("summarize", "embed") else generation)).encode()
