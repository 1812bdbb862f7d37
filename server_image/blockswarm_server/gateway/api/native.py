"""The endpoints behind `Swarm`. `blockswarm.native` has their bodies and events."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from itertools import chain, islice
from typing import TypeVar

from aiohttp import web
from msgspec.json import Encoder

from blockswarm.errors import SwarmError
from blockswarm.native import (
    MAX_BODY_BYTES,
    MAX_CANDIDATES,
    MAX_JOBS,
    Error,
    Event,
    GenerateRequest,
    Model,
    Pinned,
    Request,
    ScoreRequest,
    TokenizeRequest,
    Tokens,
    parse,
)
from blockswarm_server.gateway.api.bodies import read_fields
from blockswarm_server.gateway.api.generation import Generation, Prompt
from blockswarm_server.gateway.api.scoring import Scoring
from blockswarm_server.gateway.api.streaming import Producer, batches, stream
from blockswarm_server.gateway.api.target import Backend, Target

R = TypeVar("R", bound=Request)
Emit = Callable[[Event], None]


class Native:
    """All work follows the reading of the body inside the answer, where heartbeats show that the gateway lives."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._encoder = Encoder()

    async def generate(self, request: web.Request) -> web.StreamResponse:
        body = await _read(request, GenerateRequest)
        _check_count(len(body.jobs), MAX_JOBS, "jobs")

        async def produce(emit: Emit) -> None:
            target, options = await self._backend.target(body), body.options
            rows = await target.vocabulary.encode([job.context for job in body.jobs], options.add_special_tokens)
            prompts = [Prompt(row, job.draw, job.received) for row, job in zip(rows, body.jobs, strict=True)]
            await Generation(target, prompts, options, options.max_new_tokens).run(_announcing(target, emit))

        return await self._send(request, produce)

    async def score(self, request: web.Request) -> web.StreamResponse:
        body = await _read(request, ScoreRequest)
        if len(body.contexts) != len(body.candidates):
            raise SwarmError(f"{len(body.contexts)} contexts come with {len(body.candidates)} lists of candidates")
        _check_count(len(body.contexts), MAX_JOBS, "contexts")
        _check_count(sum(map(len, body.candidates)), MAX_CANDIDATES, "candidates")

        async def produce(emit: Emit) -> None:
            target = await self._backend.target(body, bulk=True)
            contexts = await target.vocabulary.encode(body.contexts)
            rows = iter(await target.vocabulary.encode(list(chain(*body.candidates))))
            candidates = [list(islice(rows, len(texts))) for texts in body.candidates]
            await Scoring(target, contexts, candidates).run(_announcing(target, emit))

        return await self._send(request, produce)

    async def tokenize(self, request: web.Request) -> web.StreamResponse:
        body = await _read(request, TokenizeRequest)
        _check_count(len(body.texts), MAX_JOBS, "texts")

        async def produce(emit: Emit) -> None:
            emit(Tokens(await (await self._backend.target(body)).vocabulary.encode(body.texts)))

        return await self._send(request, produce)

    async def describe(self, request: web.Request) -> web.StreamResponse:
        body = await _read(request, Request)

        async def produce(emit: Emit) -> None:
            target = await self._backend.target(body)
            config = await self._backend.fleet.folder(target.info, body.timeout) / "config.json"
            emit(Model(target.info, target.vocabulary.has_chat_template, config.read_text("utf-8")))

        return await self._send(request, produce)

    async def _send(self, request: web.Request, produce: Producer[Event]) -> web.StreamResponse:
        async def lines() -> AsyncGenerator[bytes, None]:
            async with aclosing(batches(produce)) as events:
                async for batch in events:
                    yield self._encoder.encode_lines(batch) or b"\n"

        def spell(error: SwarmError) -> bytes:
            return self._encoder.encode_lines([Error(str(error), error.code)])

        return await stream(request, "application/x-ndjson", lines(), spell)


async def _read(request: web.Request, kind: type[R]) -> R:
    return parse(await read_fields(request.clone(client_max_size=MAX_BODY_BYTES)), kind)


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise SwarmError(f"{count} {what} are more than the {limit} that one request may hold", "too_large")


def _announcing(target: Target, emit: Emit) -> Emit:
    """Puts the pin before the first result, so that a caller who has any result can resume with the same weights."""
    announced = False

    def announce(event: Event) -> None:
        nonlocal announced
        if not announced and target.pin:
            announced = True
            emit(Pinned(target.pin))
        emit(event)

    return announce
