"""Imports a bundle's entry point and calls its handler, one call at a time, as DJL's Python engine does.

Arguments: the descriptors of a socket for calls and of a pipe that closes with the front end, and the entry point.
A call is a pickle of (properties, items). An answer is one of (status, properties, items); for a stream, items
is None, and the chunks and a last None follow.
"""

import importlib.util
import json
import logging
import os
import pickle
import signal
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


def main(channel: socket.socket, entry_point: str) -> None:
    from djl_python import Input

    def send(message: object) -> None:
        data = pickle.dumps(message)
        channel.sendall(struct.pack(">I", len(data)) + data)

    module, calls = _import(entry_point), channel.makefile("rb")
    while calls.peek(1):
        inputs = Input()
        inputs.properties, items = pickle.load(calls)
        inputs.properties["model_dir"] = os.getcwd()
        for key, value in items:
            inputs.content.add(key, bytearray(value))
        output = _call(getattr(module, inputs.properties["handler"]), inputs)
        properties = {key: str(value) for key, value in output.properties.items()}
        if output.stream_content is None:
            content = output.content
            send(
                (output.code, properties, list(zip(content.get_keys(), map(bytes, content.get_values()), strict=True)))
            )
        else:
            send((output.code, properties, None))
            for chunk in _chunks(output):
                send(chunk)
            send(None)


def _import(path: str) -> ModuleType:
    """As DJL does: by file, under a name of its own and with no package."""
    spec = importlib.util.spec_from_file_location("bundle_entry_point", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _call(handler: Callable[[Any], Any], inputs: Any) -> Any:
    from djl_python import Output

    try:
        output = handler(inputs)
    except Exception as error:
        if type(error).__name__ != "TandemError":  # whose message is all there is to say
            logging.exception("the handler raised")
        return Output().error(str(error))
    if output is None:
        return Output(204, "No content")
    return output if isinstance(output, Output) else Output().error(f"the handler returned a {type(output).__name__}")


def _chunks(output: Any) -> Iterator[bytes]:
    try:
        for item in output.stream_content:
            chunk = output.stream_output_formatter(item) if output.stream_output_formatter else item
            if not isinstance(chunk, bytes | bytearray):
                chunk = (chunk if isinstance(chunk, str) else json.dumps(chunk)).encode()
            yield bytes(chunk)
    except Exception as error:
        logging.exception("the handler's stream raised")
        yield str(error).encode()


def _exit_with_front_end(lifeline: int) -> None:
    os.read(lifeline, 1)
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the front end's to handle
    # The bundle goes on the path, as under DJL. This folder goes last, so that a real djl_python wins.
    sys.path[:] = [os.getcwd(), *sys.path[1:], sys.path[0]]
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    for chatty in ("httpx", "httpx2"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    threading.Thread(target=_exit_with_front_end, args=(int(sys.argv[2]),), daemon=True).start()
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[3])
