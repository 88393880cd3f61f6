"""One thread that carries every open request's output to its client, so that `execute` need not wait for any."""

import logging
import threading
import time
from typing import Protocol

from tandem.engine.events import Failure
from tandem.hosts.exchange import Exchange, Hooks
from tandem.hosts.workload import Body, Workload

log = logging.getLogger(__name__)

_MAX_OPEN = 4096  # Triton's own queue is always empty, and so limits nothing
_POLL_S = 0.05  # between asking whether clients have left


class Client(Protocol):
    def has_left(self) -> bool: ...

    def send(self, piece: str) -> None: ...

    def end(self, refusal: Failure | None) -> None:
        """Called exactly once."""


class Pump:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._open: dict[Exchange, Client] = {}
        self._changed = threading.Condition()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="tandem-pump", daemon=True)
        self._thread.start()

    def add(self, body: Body, client: Client) -> None:
        if len(self._open) >= _MAX_OPEN:
            client.end(Failure(f"{_MAX_OPEN} requests are open already", 503))
            return
        [exchange] = self._workload.open([body], Hooks())
        if exchange.is_done:
            client.end(exchange.refusal)
            return
        with self._changed:
            self._open[exchange] = client
            self._changed.notify()

    def close(self) -> None:
        """Open requests fail, and their clients are told."""
        self._workload.close()
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join(10)

    def _run(self) -> None:
        next_poll = 0.0
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._open or self._is_closing) or not self._open:
                    return
            self._workload.wait(lambda: any(exchange.has_news for exchange in list(self._open)), _POLL_S)
            if must_poll := time.monotonic() >= next_poll:
                next_poll = time.monotonic() + _POLL_S
            for exchange, client in list(self._open.items()):
                try:
                    self._serve(exchange, client, must_poll)
                except Exception:
                    log.exception("a response could not be sent")
                    exchange.cancel()
                    self._open.pop(exchange, None)

    def _serve(self, exchange: Exchange, client: Client, must_poll: bool) -> None:
        if must_poll and client.has_left():
            exchange.cancel()
        if piece := exchange.take():
            client.send(piece)
        if exchange.is_done:
            del self._open[exchange]
            client.end(exchange.refusal)
