"""LMI's schema: `inputs`, `parameters` and `stream`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tandem.engine.events import Event, Failure, Token
from tandem.engine.request import Parameters, Request
from tandem.errors import BadRequest, quote
from tandem.schemas.call import ADAPTER_HEADER, JSON, Answer, Call, to_json
from tandem.settings import Settings

log = logging.getLogger(__name__)

MAX_PROMPTS = 1024
_CONTENT_TYPES = {"json": JSON, "jsonlines": "application/jsonlines", "sse": "text/event-stream"}
# What LMI's backends and transformers also call a parameter.
_ALIASES = {
    "best_of": "n",
    "num_return_sequences": "n",
    "ignore_eos_token": "ignore_eos",
    "logprobs": "top_n_tokens",
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop": "stop_sequences",
}
# Each would change the text, so ignoring it would be a wrong answer. Its neutral value is accepted.
_UNSUPPORTED = {
    "bad_sequences": [],
    "bad_words_ids": [],
    "frequency_penalty": 0,
    "num_beams": 1,
    "presence_penalty": 0,
    "typical_p": 1,
}


def parse(body: dict[str, Any], headers: Mapping[str, str], settings: Settings) -> Call:
    inputs, given = body.get("inputs"), body.get("parameters")
    prompts = read_prompts(inputs)
    if not isinstance(given, dict | None):
        raise BadRequest(f"parameters: should be an object (got {quote(given)})")
    values = {name: value for name, value in (given or {}).items() if value is not None}
    values.setdefault("details", body.get("details"))
    framing = _framing(body.get("stream", values.pop("stream", None)), headers, settings)
    parameters = _parameters(values)
    stream = framing != "json"
    requests = [
        Request(prompt, Parameters.parse(vars(parameters)), stream, headers, adapter=adapter)  # each its own to edit
        for prompt, adapter in zip(prompts, _adapters(body.get("adapters"), headers, len(prompts)), strict=True)
    ]
    return Call(requests, _Reply(framing, requests, is_list=isinstance(inputs, list)), stream)


def read_prompts(inputs: Any) -> list[str]:
    if inputs is None:
        raise BadRequest("inputs: is missing, and should be a string or a list of strings")
    if isinstance(inputs, str):
        return [inputs]
    if not isinstance(inputs, list):
        raise BadRequest(f"inputs: should be a string or a list of strings (got {quote(inputs)})")
    if not 1 <= len(inputs) <= MAX_PROMPTS:
        raise BadRequest(f"inputs: should hold from 1 to {MAX_PROMPTS} prompts (got {len(inputs)})")
    for index, prompt in enumerate(inputs):
        if not isinstance(prompt, str):
            raise BadRequest(f"inputs[{index}]: should be a string (got {quote(prompt)})")
    return inputs


def _adapters(given: Any, headers: Mapping[str, str], count: int) -> list[Any]:
    """One for each prompt. Admission checks the names."""
    if not isinstance(given, list):
        return [headers.get(ADAPTER_HEADER) if given is None else given] * count
    if len(given) != count:
        raise BadRequest(f"adapters: should be one name, or one for each of the {count} prompts (got {len(given)})")
    return given


def _framing(stream: Any, headers: Mapping[str, str], settings: Settings) -> str:
    if not isinstance(stream, bool | None):
        raise BadRequest(f"stream: should be true or false (got {quote(stream)})")
    if stream and "text/event-stream" in headers.get("accept", "").lower():
        return "sse"
    if stream is False:
        return "json"
    return settings.output_formatter or ("jsonlines" if stream else "json")


def _parameters(values: dict[str, Any]) -> Parameters:
    known, spelling, unknown = {}, {}, []
    for name, value in values.items():
        field = _ALIASES.get(name, name)
        if field not in Parameters.model_fields:
            if name not in _UNSUPPORTED:
                unknown.append(name)
            elif value != _UNSUPPORTED[name]:
                raise BadRequest(f"parameters.{name}: only {_UNSUPPORTED[name]} is supported (got {quote(value)})")
        elif name == field or field not in values:
            known[field], spelling[field] = value, f"parameters.{name}"
    if "logprobs" in values:  # which asks to see them
        known["details"] = True
        if isinstance(values["logprobs"], bool):
            known["top_n_tokens"] = values.get("top_n_tokens")
    if unknown:  # as LMI does: clients send parameters that only some servers know
        log.warning("ignoring unknown parameters %s", quote(unknown))
    return Parameters.parse(known, spelling)


@dataclass(frozen=True)
class _Reply:
    framing: str
    requests: list[Request]
    is_list: bool

    @property
    def content_type(self) -> str:
        return _CONTENT_TYPES[self.framing]

    def piece(self, index: int, event: Event, answer: Answer | None) -> str:
        line: dict[str, Any] = {"token": _token(event.token)}
        if event.token.alternatives:
            line["top_tokens"] = [_token(token) for token in event.token.alternatives]
        if self.is_list:
            line["index"] = index
        if self.requests[index].parameters.n > 1:
            line["sample"] = event.sample
        if answer:
            line["generated_text"] = answer.text
            if _wants_details(answer):
                line["details"] = _summary(answer) | _about_prompt(answer)
        return self._frame(line)

    def end(self, answers: list[list[Answer]]) -> str:
        if self.framing != "json":
            return ""
        results = [_result(samples) for samples in answers]
        return to_json(results if self.is_list else results[0])

    def interruption(self, failure: Failure) -> str:
        return self._frame(
            {
                "token": {"id": -1, "text": "", "log_prob": -1, "special_token": True},
                "generated_text": "",
                "details": {"finish_reason": "error", "generated_tokens": None, "inputs": None},
                "code": failure.status,
                "error": failure.message,
            }
        )

    def _frame(self, line: dict[str, Any]) -> str:
        return f"data: {to_json(line)}\n\n" if self.framing == "sse" else to_json(line) + "\n"


def _result(samples: list[Answer]) -> dict[str, Any]:
    """The likeliest sample is the answer, and the others are in its details."""
    best, *others = sorted(samples, key=lambda each: -sum(token.log_prob or 0 for token in each.completion.tokens))
    result: dict[str, Any] = {"generated_text": best.text}
    if others or _wants_details(best):
        result["details"] = _summary(best) | _about_prompt(best) | _token_lists(best)
    if others:
        result["details"]["best_of_sequences"] = [
            {"generated_text": other.text} | _summary(other) | _token_lists(other) for other in others
        ]
    return result


def _wants_details(answer: Answer) -> bool:
    parameters = answer.request.parameters
    return parameters.details or parameters.decoder_input_details or parameters.top_n_tokens > 0


def _summary(answer: Answer) -> dict[str, Any]:
    return {"finish_reason": answer.completion.finish_reason, "generated_tokens": len(answer.completion.tokens)}


def _about_prompt(answer: Answer) -> dict[str, Any]:
    prefill = [_token(token) for token in answer.completion.prefill]
    return {"inputs": answer.request.prompt} | ({"prefill": prefill} if prefill else {})


def _token_lists(answer: Answer) -> dict[str, Any]:
    tokens = answer.completion.tokens
    lists: dict[str, Any] = {"tokens": [_token(token) for token in tokens]}
    if answer.request.parameters.top_n_tokens:
        lists["top_tokens"] = [[_token(other) for other in token.alternatives] for token in tokens]
    return lists


def _token(token: Token) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "log_prob": token.log_prob}
