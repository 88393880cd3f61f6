"""Keeps a bundle running and gives it requests, as DJL's Java half does."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from tandem.engine.events import Failure
from tandem.errors import TandemError, quote
from tandem.hosts.local.batching import Batcher, Ticket
from tandem.hosts.local.process import Worker, WorkerLost, entry_point, start_worker
from tandem.settings import Settings

log = logging.getLogger(__name__)


class Frontend:
    def __init__(self, folder: Path, options: Mapping[str, str]) -> None:
        """Refuses bad settings at once, without starting anything."""
        self.folder, self._options = folder, options
        self._settings = Settings.from_options(options)
        entry_point(folder, options)
        self._delay_s = self._number("max_batch_delay", 100) / 1000
        self._queue: asyncio.Queue[Ticket] = asyncio.Queue(self._number("job_queue_size", 1000))
        self.ready = asyncio.Event()

    def submit(self, body: bytes, headers: Mapping[str, str]) -> Ticket:
        """A request that comes while the model loads waits for it."""
        ticket = Ticket(body, {**headers, "requestId": str(uuid.uuid4())})
        try:
            self._queue.put_nowait(ticket)
        except asyncio.QueueFull:
            ticket.fail(Failure(f"{self._queue.maxsize} requests are waiting already (job_queue_size)", 503))
        return ticket

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enters once the model is loaded. A load that fails, then or after a restart, raises out of the block."""
        try:
            async with asyncio.TaskGroup() as group:
                supervisor = group.create_task(self._supervise())
                await self.ready.wait()
                yield
                supervisor.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _supervise(self) -> None:
        try:
            while True:
                async with start_worker(self.folder, self._options) as worker:
                    await self._feed(worker)
                log.error("the model's process ended with status %s: restarting it", worker.process.returncode)
        finally:
            while not self._queue.empty():
                self._queue.get_nowait().fail(Failure("the server is stopping", 503))

    async def _feed(self, worker: Worker) -> None:
        """Until the process ends."""
        settings, batcher = self._settings, Batcher(worker, self._queue)
        if settings.is_rolling:
            feeding = asyncio.create_task(batcher.run_rolling(settings.max_rolling_batch_size))
        else:
            feeding = asyncio.create_task(batcher.run_whole(settings.batch_size, self._delay_s))
        ending = asyncio.create_task(worker.process.wait())
        self.ready.set()
        try:
            await asyncio.wait([feeding, ending], return_when=asyncio.FIRST_COMPLETED)
            if feeding.done():
                with contextlib.suppress(WorkerLost):
                    feeding.result()
        finally:
            self.ready.clear()
            feeding.cancel()
            ending.cancel()
            for ticket in batcher.batch:
                ticket.fail(Failure(str(WorkerLost()), 503))

    def _number(self, key: str, default: int) -> int:
        text = self._options.get(key, str(default))
        if not text.isdecimal():
            raise TandemError(f"{key}: should be a whole number (got {quote(text)})")
        return int(text)
