"""What every schema turns a body into."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tandem.engine.events import Completion, Event, Failure
from tandem.engine.request import Request

JSON = "application/json"
ADAPTER_HEADER = "x-amzn-sagemaker-adapter-identifier"
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
# Some clients split lines at the first three, and UTF-8 cannot hold the rest.
_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


class Answer(NamedTuple):
    """A finished sample, and its text as `postprocess` left it."""

    request: Request
    completion: Completion
    text: str


class Reply(Protocol):
    """Writes one body's answer. `index` counts the body's prompts."""

    @property
    def content_type(self) -> str: ...

    def piece(self, index: int, event: Event, answer: Answer | None) -> str:
        """In a stream, what to send for this token. `answer` comes with a sample's last."""

    def end(self, answers: list[list[Answer]]) -> str:
        """What to send once everything has finished, given each prompt's samples."""

    def interruption(self, failure: Failure) -> str:
        """What ends a stream that has begun, and whose status can no longer change."""


@dataclass(frozen=True)
class Call:
    requests: list[Request]
    reply: Reply
    stream: bool = False
    edit: Callable[[int, Event], Event] | None = None  # rewrites a prompt's events, before anything else sees them
    spelling: Mapping[str, str] = field(default_factory=dict)  # the client's names for what the engine may refuse


def respell(message: str, spelling: Mapping[str, str]) -> str:
    """An error begins with the field at fault. Give that the name which the client knows."""
    return re.sub(r"^\w+(?=[:\[])", lambda match: spelling.get(match[0], match[0]), message)


def to_json(value: object) -> str:
    text = _encode(value)
    return text if text.isascii() else _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def error_body(failure: Failure) -> str:
    """The form that DJL itself gives an error in a rolling batch."""
    return to_json({"code": failure.status, "error": failure.message})
