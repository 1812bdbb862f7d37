"""Sends an answer while it is being made."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from aiohttp import web

from blockswarm.errors import SwarmError
from blockswarm.native import HEARTBEAT_SECONDS

T = TypeVar("T")
Producer = Callable[[Callable[[T], None]], Coroutine[Any, Any, None]]


async def stream(
    request: web.Request, content_type: str, chunks: AsyncGenerator[bytes, None], spell: Callable[[SwarmError], bytes]
) -> web.StreamResponse:
    """The status waits for the first chunk, so an error before it is an HTTP error. A later one ends the body."""
    headers = {"Content-Type": content_type, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
    async with aclosing(chunks):
        first = await anext(chunks, b"")
        with suppress(ConnectionError):  # the client has left
            await response.prepare(request)
            await response.write(first)
            try:
                async for chunk in chunks:
                    await response.write(chunk)
            except SwarmError as error:
                await response.write(spell(error))
    return response


async def batches(produce: Producer[T]) -> AsyncGenerator[list[T], None]:
    """Runs `produce(emit)` as a task, and yields what it has emitted since the last time, or nothing as a heartbeat.

    The producer never waits for the consumer, so a slow reader holds no cache. The consumer wakes a turn of the loop
    late: by then the next steps of all streams have left in one frame, and answers are written while servers compute.
    Closing the generator cancels the producer.
    """
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    items: list[T] = []
    timer: asyncio.TimerHandle

    def emit(item: T) -> None:
        if not items:
            loop.call_soon(ready.set)
        items.append(item)

    def beat() -> None:
        nonlocal timer
        timer = loop.call_later(HEARTBEAT_SECONDS, beat)
        ready.set()

    timer = loop.call_later(HEARTBEAT_SECONDS, beat)
    task = loop.create_task(produce(emit))
    task.add_done_callback(lambda _: ready.set())
    try:
        while items or not task.done():
            await ready.wait()
            ready.clear()
            batch, items = items, []
            if batch or not task.done():
                yield batch
        task.result()
    finally:
        timer.cancel()
        if not task.cancel() and not task.cancelled():
            task.exception()  # a failure that nobody is left to read is not worth a log entry
