"""OpenAI's endpoints: models, completions and chat completions."""

import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from secrets import token_hex

from aiohttp import web
from msgspec.json import encode

from blockswarm.errors import SwarmError
from blockswarm.native import MAX_JOBS, ChatMessage, Request, Start, Token
from blockswarm_server.gateway.api.bodies import Body, ChatBody, CompletionBody, read_openai
from blockswarm_server.gateway.api.choices import ChatChoices, Choices, Delta, Echo, Json, TextChoices
from blockswarm_server.gateway.api.generation import Generation, Prompt, Update
from blockswarm_server.gateway.api.streaming import batches, stream
from blockswarm_server.gateway.api.target import Backend, Target
from blockswarm_server.gateway.errors import error_body


class OpenAI:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._created = int(time.time())

    async def models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._card(name) for name in self._names()]})

    async def model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in self._names():
            raise self._unknown(name)
        return web.json_response(self._card(name))

    async def completions(self, request: web.Request) -> web.StreamResponse:
        body = await read_openai(request, CompletionBody)
        given = body.prompts
        if len(given) * body.n > MAX_JOBS:
            raise SwarmError(f"{len(given) * body.n} choices are more than the limit of {MAX_JOBS}", "too_large")
        target = await self._target(body)
        vocabulary = target.vocabulary
        rows = [row or vocabulary.document_start for row in await vocabulary.encode(given, special=True)]
        logprobs = body.logprobs is not None
        generation = Generation(
            target, _prompts(rows, body.n), body, body.max_tokens, body.logprobs, body.echo and logprobs
        )
        echoes = None
        if body.echo:
            texts = [prompt if isinstance(prompt, str) else vocabulary.decode(prompt) for prompt in given]
            echoes = [Echo(text, row) for text, row in zip(texts, rows, strict=True) for _ in range(body.n)]
        return await Answer(body, rows, TextChoices(vocabulary, logprobs, echoes)).send(request, generation)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = await read_openai(request, ChatBody)
        target = await self._target(body)
        conversation: list[int | ChatMessage] = [*body.messages]
        rows = await target.vocabulary.encode([conversation])
        limit = body.max_completion_tokens or body.max_tokens
        generation = Generation(
            target, _prompts(rows, body.n), body, limit, body.top_logprobs if body.logprobs else None
        )
        return await Answer(body, rows, ChatChoices(target.vocabulary, body.logprobs)).send(request, generation)

    async def _target(self, body: Body) -> Target:
        adapter = None
        if body.model not in self._base_names():
            adapter = body.model
            reports = self._backend.fleet.reports
            is_known = any(adapter in report.adapters or adapter in report.adapter_errors for report in reports)
            if not is_known and any(report.serving.size for report in reports):  # adapters load before blocks
                raise self._unknown(adapter)
        return await self._backend.target(Request(adapter=adapter, timeout=body.timeout))

    def _base_names(self) -> list[str]:
        settings, info = self._backend.settings, self._backend.fleet.info
        return list(dict.fromkeys([settings.swarm, settings.model, *([info.name] if info else [])]))

    def _names(self) -> list[str]:
        return [*self._base_names(), *sorted(self._backend.fleet.adapters)]

    def _card(self, name: str) -> Json:
        info = self._backend.fleet.info
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "blockswarm"}
        return card | {"max_model_len": info.max_context if info else None}

    def _unknown(self, name: str) -> SwarmError:
        return SwarmError(f"there is no model {name[:200]!r}; this swarm has {', '.join(self._names())}", "not_found")


class Answer:
    """The reply to one request, whole or as server-sent events."""

    def __init__(self, body: Body, prompts: list[list[int]], choices: Choices) -> None:
        self._body = body
        self._choices = choices
        self._prompt_tokens = sum(map(len, prompts))
        self._completion_tokens = self._cached_tokens = 0
        self._head = {
            "id": f"{choices.id_prefix}-{token_hex(12)}",
            "object": choices.chunk_object if body.stream else choices.whole_object,
            "created": int(time.time()),
            "model": body.model,
        }

    async def send(self, request: web.Request, generation: Generation) -> web.StreamResponse:
        if self._body.stream:
            return await stream(
                request, "text/event-stream", self._events(generation), lambda error: _event(error_body(error))
            )
        deltas: dict[int, list[Delta]] = defaultdict(list)

        def gather(update: Update) -> None:
            if delta := self._delta(update):
                deltas[delta.choice].append(delta)

        await generation.run(gather)
        choices = [self._choices.whole(deltas[index]) for index in sorted(deltas)]
        answer = {**self._head, "choices": choices, "usage": self._usage()}
        return web.Response(body=encode(answer), content_type="application/json")

    async def _events(self, generation: Generation) -> AsyncGenerator[bytes, None]:
        with_usage = self._body.stream_options and self._body.stream_options.include_usage
        head = {**self._head, "usage": None} if with_usage else self._head
        async with aclosing(batches(generation.run)) as updates:
            async for batch in updates:
                deltas = [delta for update in batch if (delta := self._delta(update))]
                if chunks := [chunk for delta in deltas for chunk in self._choices.chunks(delta)]:
                    yield b"".join([_event({**head, "choices": [chunk]}) for chunk in chunks])
        usage = _event({**head, "choices": [], "usage": self._usage()}) if with_usage else b""
        yield usage + b"data: [DONE]\n\n"

    def _delta(self, update: Update) -> Delta | None:
        if isinstance(update, Token):
            self._completion_tokens += 1
        elif isinstance(update, Start) and update.index % self._body.n == 0:  # a prompt counts once
            self._cached_tokens += update.cached
        return self._choices.delta(update)

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def _prompts(rows: list[list[int]], n: int) -> list[Prompt]:
    return [Prompt(row, index * n + draw) for index, row in enumerate(rows) for draw in range(n)]


def _event(data: Json) -> bytes:
    return b"data: " + encode(data) + b"\n\n"
