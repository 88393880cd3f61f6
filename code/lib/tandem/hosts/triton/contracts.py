"""Each task's tensors, as the JSON that its workload reads and writes."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tandem.engine.events import Failure
from tandem.errors import BadRequest
from tandem.hosts.triton import wire
from tandem.hosts.workload import Body
from tandem.schemas.call import JSON, respell


class Contract(NamedTuple):
    text_name: str  # what its clients call the inputs
    read: Callable[[Any], dict[str, Any]]  # a request, as a body
    write: Callable[[Any], wire.Tensors]  # an answer, as tensors

    def respond(self, answer: str, refusal: Failure | None) -> Any:
        if refusal:
            return wire.refusal(respell(refusal.message, {"inputs": self.text_name}), refusal.status)
        return wire.response(self.write(json.loads(answer)))


def as_body(fields: dict[str, Any]) -> Body:
    return Body(json.dumps(fields).encode(), {"content-type": JSON})


def _read_prompts(request: Any) -> dict[str, Any]:
    parameters = wire.read_parameters(request)
    for name in ("n", "num_return_sequences"):
        if parameters.get(name, 1) != 1:
            raise BadRequest(f"parameters.{name}: text_output has one text for each of text_input, so repeat the input")
    if "max_output_length" in parameters:
        parameters.setdefault("max_new_tokens", parameters.pop("max_output_length"))
    return {"inputs": wire.read_texts(request, "text_input"), "parameters": parameters, "stream": False}


def _write_texts(results: list[dict[str, Any]]) -> wire.Tensors:
    shape = [len(results)] if len(results) > 1 else []  # clients expect a lone text to have no dimensions
    return {"text_output": wire.text_tensor([result["generated_text"] for result in results], shape)}


def _read_tokens(request: Any) -> dict[str, Any]:
    numbers = {name: wire.read_tensor(request, name).item() for name in ("length", "num_samples")}
    return {
        "text": wire.read_tensor(request, "text").tolist(),
        "seed": wire.read_parameters(request).get("seed"),
        **numbers,
    }


TEXT = Contract("text_input", _read_prompts, _write_texts)
TOKENS = Contract("text", _read_tokens, lambda samples: {"samples": np.array(samples, np.int64)})
SUMMARY = Contract(
    "INPUT0",
    lambda request: {"inputs": wire.read_texts(request, "INPUT0")},
    lambda results: {"SUMMARY": wire.text_tensor([result["summary_text"] for result in results], [-1, 1])},
)
