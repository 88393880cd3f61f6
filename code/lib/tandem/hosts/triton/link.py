"""How the streaming model reaches its sibling's engine, so that the weights are loaded once.

Triton lets a model either stream or answer ordinary requests, and gives each its own process. So the streaming one
opens a connection for each request, sends the body and reads LMI's JSON lines. Hanging up cancels the request.
"""

import contextlib
import hashlib
import os
import random
import select
import socket
import threading

from tandem.engine.events import Failure
from tandem.hosts.triton.pump import Pump
from tandem.hosts.workload import Body
from tandem.runtime.ranks import socket_folder
from tandem.schemas.call import JSON, error_body

_STALL_S = 10  # the other end only relays, so a longer wait means that it is stuck


def _stem(model_name: str) -> str:
    """Both processes are children of the same server."""
    return f"triton-{os.getppid()}-{hashlib.sha256(model_name.encode()).hexdigest()[:16]}"


def connect(model_name: str) -> socket.socket | None:
    """To any instance of the model. None if it is not loaded."""
    paths = list(socket_folder().glob(f"{_stem(model_name)}-*.sock"))
    for path in random.sample(paths, len(paths)):
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(str(path)) == 0:
            return connection
        connection.close()
    return None


class Listener:
    def __init__(self, model_name: str, pump: Pump) -> None:
        self._pump, self._path = pump, socket_folder() / f"{_stem(model_name)}-{os.getpid()}.sock"
        self._path.unlink(missing_ok=True)
        self._socket = socket.create_server(str(self._path), family=socket.AF_UNIX, backlog=1024)
        threading.Thread(target=self._accept, name="tandem-link", daemon=True).start()

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._socket.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while self._path.exists():
            with contextlib.suppress(OSError):
                connection, _ = self._socket.accept()
                connection.settimeout(_STALL_S)
                with connection.makefile("rb") as lines:
                    body = lines.readline()
                self._pump.add(Body(body, {"content-type": JSON}), _Relay(connection))


class _Relay:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._hang_up = select.poll()
        self._hang_up.register(connection, select.POLLIN)  # it has nothing more to say

    def has_left(self) -> bool:
        return bool(self._hang_up.poll(0))

    def send(self, piece: str) -> None:
        with contextlib.suppress(ConnectionError):  # `has_left` will notice
            self._connection.sendall(piece.encode())

    def end(self, refusal: Failure | None) -> None:
        with self._connection:
            if refusal:
                self.send(error_body(refusal) + "\n")
