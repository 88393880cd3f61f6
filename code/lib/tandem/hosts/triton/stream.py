"""`NAME_stream`, which streams from the engine of `NAME`. It holds no model, and imports no torch."""

import json
import socket
import threading
from collections.abc import Mapping
from typing import Any

from tandem.engine.events import Failure
from tandem.errors import BadRequest
from tandem.hosts.manifest import STREAM_SUFFIX
from tandem.hosts.triton import link, wire
from tandem.hosts.triton.contracts import TEXT, as_body

_POLL_S = 0.05  # between asking whether a client has left


class Stream:
    def initialize(self, args: Mapping[str, str]) -> None:
        wire.prepare_process()
        self._sibling = args["model_name"].removesuffix(STREAM_SUFFIX)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                fields = TEXT.read(request)
                if len(fields["inputs"]) > 1 or fields["parameters"].get("best_of", 1) != 1:
                    raise BadRequest("text_input: a stream takes one text, and gives one sample")
                body = as_body(fields | {"stream": True}).data
                threading.Thread(target=self._answer, args=(body, sender), daemon=True).start()
            except Exception as error:
                wire.finish(sender, wire.failure(error))

    def _answer(self, body: bytes, sender: Any) -> None:
        failure: Failure | None = Failure(f"this model streams from {self._sibling}, which is not loaded", 503)
        try:
            if connection := link.connect(self._sibling):
                with connection:
                    connection.sendall(body + b"\n")
                    failure = _relay(connection, sender)
        except Exception as error:
            wire.finish(sender, wire.failure(error))
        else:
            wire.finish(sender, TEXT.respond("", failure) if failure else None)


def _relay(connection: socket.socket, sender: Any) -> Failure | None:
    connection.settimeout(_POLL_S)
    unread, has_sent = b"", False
    while not sender.is_cancelled():
        try:
            received = connection.recv(2**16)
        except TimeoutError:
            continue
        if not received:
            return Failure("the model stopped before the answer was complete", 503)
        *lines, unread = (unread + received).split(b"\n")
        for line in map(json.loads, lines):
            if "error" in line:
                return Failure(line["error"], line["code"])
            is_last = "generated_text" in line
            if line["token"]["text"] or (is_last and not has_sent):  # an empty answer is still one response
                sender.send(wire.response({"text_output": wire.text_tensor([line["token"]["text"]], [])}))
                has_sent = True
            if is_last:
                return None
    return Failure("the request was cancelled", 499)
