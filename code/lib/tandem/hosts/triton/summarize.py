"""`summarize`, a dynamic batch at a time."""

from collections.abc import Mapping
from typing import Any

from tandem.hosts.exchange import Hooks
from tandem.hosts.triton import wire
from tandem.hosts.triton.config import configure
from tandem.hosts.triton.contracts import SUMMARY
from tandem.hosts.workload import start_workload


class Summarize:
    def initialize(self, args: Mapping[str, str]) -> None:
        self._workload = start_workload(configure(args, "summarize"))

    def execute(self, requests: list[Any]) -> list[Any]:
        responses, bodies = {}, {}
        for index, request in enumerate(requests):
            try:
                bodies[index] = SUMMARY.body(request)
            except Exception as error:
                responses[index] = wire.failure(error)
        for index, exchange in zip(bodies, self._workload.open(list(bodies.values()), Hooks()), strict=True):
            answer = "".join(self._workload.pieces(exchange))
            responses[index] = SUMMARY.respond(answer, exchange.refusal)
        return [responses[index] for index in range(len(requests))]
