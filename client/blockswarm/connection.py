"""A client's `Transport`: one WebSocket to a gateway, which carries all of its routes.

An address that has never answered fails at once, as it is probably wrong. One that has is dialled again until the
caller's deadline. The gateway keeps the deadlines of calls, and a gateway that falls silent loses its routes.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import count
from time import monotonic
from typing import Any

import aiohttp

from blockswarm import wire
from blockswarm.errors import SwarmError
from blockswarm.protocol import Failure, Pin, Result, Route, RouteRequest, Work
from blockswarm.relayed import RELAY_PATH, Answer, Free, Leaving, Open, Run

PATIENCE_SECONDS = 5.0
DIAL_SECONDS = 10.0
REDIAL_SECONDS = 0.2


class Connection:
    """Belongs to one event loop. `url` may be a function, which is asked at each dial."""

    def __init__(self, url: str | Callable[[], Awaitable[str]], token: str, *, verify: bool = True) -> None:
        self._url = url
        self._verify = verify
        self._token = token.strip()
        self._channel: _Channel | None = None
        self._dialling: asyncio.Task[_Channel | SwarmError] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closed = False

    async def open(self, request: RouteRequest, timeout: float) -> Route:
        deadline = monotonic() + timeout
        while True:
            try:
                channel = await self._connect(deadline)
                return await channel.open(request, max(deadline - monotonic(), 0))
            except SwarmError as error:
                if error.code != "lost":
                    raise
                if self._channel is None or monotonic() + REDIAL_SECONDS >= deadline:
                    raise SwarmError(str(error), "unavailable") from None
            await asyncio.sleep(REDIAL_SECONDS)

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _connect(self, deadline: float) -> "_Channel":
        if self._closed:
            raise SwarmError("the connection to the swarm is closed")
        if self._channel is not None and self._channel.link.is_open:
            return self._channel
        dialling = self._redial()
        await asyncio.wait([dialling], timeout=max(deadline - monotonic(), 1))
        if not dialling.done() or dialling.cancelled():
            raise SwarmError("the gateway did not answer in time", "lost")
        if isinstance(outcome := dialling.result(), SwarmError):
            raise SwarmError(str(outcome), outcome.code)
        return outcome

    def _redial(self) -> "asyncio.Task[_Channel | SwarmError]":
        """Starts a dial, unless one is under way. Its channel replaces the present one."""
        if self._dialling is None or self._dialling.done():
            self._dialling = self._keep(asyncio.create_task(self._dial()))
        return self._dialling

    async def _dial(self) -> "_Channel | SwarmError":
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=self._verify))
        try:
            url = self._url if isinstance(self._url, str) else await self._url()
            socket = await _reach(session, url.rstrip("/"), self._token)
        except BaseException as error:
            await session.close()
            if isinstance(error, SwarmError):
                return error
            raise
        if self._channel is not None:
            self._channel.link.close("it is shutting down")
        self._channel = _Channel(on_leaving=self._redial)
        self._keep(asyncio.create_task(self._channel.serve(session, socket)))
        return self._channel

    def _keep(self, task: asyncio.Task[Any]) -> asyncio.Task[Any]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


async def _reach(session: aiohttp.ClientSession, url: str, token: str) -> aiohttp.ClientWebSocketResponse:
    """Fails as "lost" where another try may succeed."""
    if not token.isprintable():
        raise SwarmError("the token holds a line break or another control character", "unauthorized")
    try:
        async with asyncio.timeout(DIAL_SECONDS):
            return await wire.dial(session, url + RELAY_PATH, headers={"Authorization": f"Bearer {token}"})
    except aiohttp.WSServerHandshakeError as error:
        if error.status == 401:
            raise SwarmError(f"the gateway at {url} refused the token", "unauthorized") from None
        raise SwarmError(f"{url} answered HTTP {error.status}, not as a swarm's gateway would", "lost") from None
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
        raise SwarmError(f"{url!r} is not a gateway's address, such as http://127.0.0.1:8000") from None
    except (aiohttp.ClientError, OSError) as error:
        raise SwarmError(f"cannot reach the gateway at {url}: {str(error) or 'no answer'}", "lost") from None


class _Channel:
    """The life of one socket. Its routes end with it."""

    def __init__(self, on_leaving: Callable[[], object]) -> None:
        self.link = wire.Link()
        self.ids = count()
        self._on_leaving = on_leaving
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._reason = "the connection closed"

    async def serve(self, session: aiohttp.ClientSession, socket: aiohttp.ClientWebSocketResponse) -> None:
        parser: wire.Parser[Answer | Leaving] = wire.Parser(Answer | Leaving)
        async with session:
            try:
                self._reason = await self.link.serve(socket, parser, self._receive, patience=PATIENCE_SECONDS)
            finally:
                self._receive([Answer(request, self._lost()) for request in self._waiting])

    async def open(self, request: RouteRequest, timeout: float) -> Route:
        route = next(self.ids)
        try:
            return _RelayedRoute(self, route, (await self.ask(Open(route, request, timeout))).pin)
        except asyncio.CancelledError:
            self.link.send(Free(route))
            raise

    async def ask(self, request: Open | Run) -> Any:
        outcome = self._lost()
        if self.link.is_open:
            self.link.send(request)
            self._waiting[request.id] = asyncio.get_running_loop().create_future()
            try:
                outcome = await self._waiting[request.id]
            finally:
                del self._waiting[request.id]
        if isinstance(outcome, Failure):
            raise SwarmError(outcome.message, outcome.code)
        return outcome

    def _receive(self, messages: Sequence[Answer | Leaving]) -> None:
        for message in messages:
            if isinstance(message, Leaving):
                self._on_leaving()
            else:
                with suppress(KeyError, asyncio.InvalidStateError):  # the caller has given up
                    self._waiting[message.id].set_result(message.outcome)

    def _lost(self) -> Failure:
        return Failure(f"the gateway was lost: {self._reason}", "lost")


class _RelayedRoute:
    def __init__(self, channel: _Channel, route: int, pin: Pin) -> None:
        self._channel = channel
        self._route = route
        self.pin = pin

    async def run(self, works: Sequence[Work], timeout: float) -> list[Result]:
        return (await self._channel.ask(Run(next(self._channel.ids), self._route, list(works), timeout))).results

    def release(self, sequences: Sequence[int]) -> None:
        self._channel.link.send(Free(self._route, list(sequences)))

    def close(self) -> None:
        self._channel.link.send(Free(self._route))
