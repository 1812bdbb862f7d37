"""Reads request bodies. An OpenAI option is honoured or refused by name, and never ignored."""

import asyncio
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta

from blockswarm.deadline import TIMEOUT
from blockswarm.errors import SwarmError
from blockswarm.native import SLOWEST_UPLOAD, ChatMessage, Options, Seconds, Strict, parse
from blockswarm.protocol import MAX_TOP, Count

BODY_SECONDS = 30  # beyond what the slowest upload takes; a stalled one would hold its memory for ever

# What OpenAI has and we lack, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "parallel_tool_calls": (True, False),
    "prediction": (),
    "prompt_cache_options": (),
    "prompt_cache_retention": ("in_memory",),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": (),
    "web_search_options": (),
}
LABELS = {"metadata", "prompt_cache_key", "safety_identifier", "user"}  # they say who asks, and change no answer

Alternatives = Annotated[int, Meta(ge=0, le=MAX_TOP)]


class StreamOptions(Strict, frozen=True, kw_only=True):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Body(Options, frozen=True, kw_only=True):
    model: str
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    timeout: Seconds = TIMEOUT

    def __post_init__(self) -> None:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream: true")


class CompletionBody(Body, frozen=True, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    max_tokens: Count = 16
    logprobs: Alternatives | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        """Each is a text or a list of token ids."""
        kinds = set() if isinstance(self.prompt, str) else set(map(type, self.prompt))
        if kinds <= {int}:
            return [self.prompt]
        if int in kinds:
            raise SwarmError("prompt must be a text, a list of token ids, or a list of those")
        return list(self.prompt)


class ChatBody(Body, frozen=True, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        if self.max_tokens and self.max_completion_tokens and self.max_tokens != self.max_completion_tokens:
            raise ValueError("max_tokens and max_completion_tokens differ; give one of them")


B = TypeVar("B", bound=Body)


async def read_fields(request: web.Request) -> dict[str, Any]:
    if (request.content_length or 0) > request.client_max_size:
        raise SwarmError(f"the body is larger than the limit of {request.client_max_size >> 20} MiB", "too_large")
    patience = BODY_SECONDS + (request.content_length or request.client_max_size) / SLOWEST_UPLOAD
    try:
        async with asyncio.timeout(patience):
            return msgspec.json.decode(await request.read(), type=dict[str, Any])
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the body was not complete after {patience:.0f} s") from None
    except web.RequestPayloadError:
        raise SwarmError("the body is not encoded as its headers say") from None
    except (ValueError, RecursionError) as error:
        raise SwarmError(f"the body is not a JSON object: {error}") from None


async def read_openai(request: web.Request, kind: type[B]) -> B:
    fields = await read_fields(request)
    for name in fields.keys() & UNSUPPORTED.keys():
        if fields.pop(name) not in (None, *UNSUPPORTED[name]):
            raise SwarmError(f"the option {name!r} is not supported")
    if isinstance(messages := fields.get("messages"), list):
        fields["messages"] = [_without_blanks(message) for message in messages]
    return parse({name: value for name, value in fields.items() if name not in LABELS}, kind)


def _without_blanks(message: Any) -> Any:
    """An answer that is sent back as a message brings empty fields with it, such as `tool_calls`."""
    if not isinstance(message, dict):
        return message
    return {name: value for name, value in message.items() if value not in (None, [])}
