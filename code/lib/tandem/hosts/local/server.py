"""DJL's HTTP routes, on aiohttp."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from tandem.engine.events import Failure
from tandem.errors import TandemError, quote
from tandem.hosts.local import sagemaker
from tandem.hosts.local.frontend import Frontend
from tandem.schemas.call import JSON, error_body

MAX_BODY_BYTES = 64 * 2**20  # DJL's
_DRAIN_S = 25  # SageMaker kills a container 30 s after asking it to stop
_FRONTEND = web.AppKey("frontend", Frontend)


async def serve(frontend: Frontend, host: str, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM, and then let open requests finish. `on_ready` gets the address."""
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors_as_json])
    app[_FRONTEND] = frontend
    app.add_routes(
        [web.get("/ping", _ping), web.post("/invocations", _invoke), web.post("/predictions/{name}", _invoke)]
    )
    app.add_routes(sagemaker.routes(frontend, _properties))
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=_DRAIN_S)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()  # before the model loads, so that a busy port fails at once
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise TandemError(f"cannot listen on {host}:{port}: {cause}; choose another --host or --port") from None

    stop, this_task = asyncio.Event(), asyncio.current_task()
    assert this_task is not None

    def on_signal() -> None:
        """While the model loads, or at a second signal, stop without waiting."""
        if stop.is_set() or not frontend.ready.is_set():
            this_task.cancel()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    with contextlib.suppress(asyncio.CancelledError):
        async with frontend.running():
            on_ready(f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}")
            await stop.wait()
            await runner.cleanup()


def _error(status: int, message: str) -> web.Response:
    return web.Response(status=status, body=error_body(Failure(message, status)).encode(), content_type=JSON)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        return _error(413, f"the body is larger than {MAX_BODY_BYTES} bytes")
    except web.HTTPClientError as error:
        routes = "GET /ping, POST /invocations and POST /predictions/NAME"
        return _error(error.status, f"{error.reason}: the routes are {routes}")


async def _ping(request: web.Request) -> web.Response:
    if request.app[_FRONTEND].ready.is_set():
        return web.json_response({"status": "Healthy"})
    return _error(503, "the model is loading")


async def _invoke(request: web.Request) -> web.StreamResponse:
    frontend = request.app[_FRONTEND]
    # DJL names a model after its folder, which on SageMaker is `model`.
    if (name := request.match_info.get("name", "model")) not in ("model", frontend.folder.name):
        return _error(404, f"there is no model {quote(name)}: this one is 'model', or {quote(frontend.folder.name)}")
    properties = _properties(request)
    if "handler" in properties:
        return _error(400, "a request may not choose the handler")

    ticket = frontend.submit(await request.read(), properties)
    try:
        chunks = ticket.chunks()
        first = await anext(chunks, b"")
        headers = ticket.headers | {"x-request-id": ticket.properties["requestId"]}
        if ticket.is_done:
            body = b"".join([first, *[chunk async for chunk in chunks]])
            return web.Response(status=ticket.status, headers=headers, body=body)
        response = web.StreamResponse(status=ticket.status, headers=headers)
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await response.write(first)
            async for chunk in chunks:
                await response.write(chunk)
        return response
    finally:
        ticket.is_abandoned = True


def _properties(request: web.Request) -> dict[str, str]:
    """The headers, with SageMaker's custom attributes, `a=1;b=2`, spread among them."""
    properties = {}
    for name, value in request.headers.items():
        if name.lower() == "x-amzn-sagemaker-custom-attributes":
            pairs = (pair.partition("=") for pair in value.split(";"))
            properties.update({key.strip(): text.strip() for key, equals, text in pairs if equals})
        else:
            properties[str(name)] = value
    return properties
