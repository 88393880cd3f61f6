"""The tasks that run on the engine. `execute` returns at once, so a request joins the batch that is under way."""

import logging
from collections.abc import Mapping
from typing import Any

from tandem.engine.events import Failure
from tandem.hosts.triton import wire
from tandem.hosts.triton.config import configure
from tandem.hosts.triton.contracts import TEXT, TOKENS, Contract, as_body
from tandem.hosts.triton.link import Listener
from tandem.hosts.triton.pump import Pump
from tandem.hosts.workload import start_workload

log = logging.getLogger(__name__)


class Generate:
    _task, _contract = "generate", TEXT

    def initialize(self, args: Mapping[str, str]) -> None:
        self._pump = Pump(start_workload(configure(args, self._task), self._fail))
        self._listener = Listener(args["model_name"], self._pump)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                body = as_body(self._contract.read(request))
            except Exception as error:
                wire.finish(sender, wire.failure(error))
            else:
                self._pump.add(body, _Caller(sender, self._contract))

    def finalize(self) -> None:
        self._listener.close()
        self._pump.close()

    def _fail(self, reason: str) -> None:
        log.error("every request will get 503 until the model is loaded again: %s", reason)


class Answer(Generate):
    _task = "answer"


class Tokens(Generate):
    _task, _contract = "tokens", TOKENS


class _Caller:
    """A client of Triton's that waits for one response."""

    def __init__(self, sender: Any, contract: Contract) -> None:
        self._sender, self._contract, self._answer = sender, contract, ""

    def has_left(self) -> bool:
        return bool(self._sender.is_cancelled())

    def send(self, piece: str) -> None:
        self._answer += piece

    def end(self, refusal: Failure | None) -> None:
        wire.finish(self._sender, self._contract.respond(self._answer, refusal))
