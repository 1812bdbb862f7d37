"""What a call has received so far, and the request for the rest.

A ledger is all that a call needs in order to go on at any gateway. It also cuts a call of any size into requests.
"""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar, cast

import msgspec
from msgspec.structs import replace

from blockswarm.errors import SwarmError
from blockswarm.native import (
    MAX_CANDIDATES,
    MAX_JOBS,
    Context,
    End,
    Event,
    FinishReason,
    GenerateOptions,
    GenerateRequest,
    Job,
    ScoreRequest,
    Scores,
    Text,
    Token,
    TokenizeRequest,
    Tokens,
)
from blockswarm.protocol import Lora

REQUEST_ITEMS = 1 << 21  # characters and token ids in a request, past which the rest waits for the next

T = TypeVar("T")


@dataclass
class Completion:
    """One continuation. `tokens` ends with the end-of-text token if there was one; `text` does not show it."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # of each token, before temperature and penalties
    finish_reason: FinishReason | None = None


class GenerateLedger:
    def __init__(self, contexts: Any, copies: int, options: GenerateOptions, adapter: str | Lora | None) -> None:
        self._contexts = [context for context in _checked(contexts, list[Context], "contexts") for _ in range(copies)]
        self._options = replace(options, seed=secrets.randbits(63) if options.seed is None else options.seed % 2**63)
        self._adapter = adapter
        self._asked: list[int] = []
        self.completions = [Completion() for _ in self._contexts]
        self.size = len(self.completions)

    def remaining(self) -> GenerateRequest | None:
        unfinished = (index for index, completion in enumerate(self.completions) if not completion.finish_reason)
        self._asked = list(_portion((index, len(self._contexts[index])) for index in unfinished))
        jobs = [Job(context=self._contexts[i], draw=i, received=self.completions[i].tokens) for i in self._asked]
        return GenerateRequest(jobs=jobs, options=self._options, adapter=self._adapter) if jobs else None

    def record(self, event: Event) -> int:
        """Returns how much of `size` the event finished."""
        if isinstance(event, Token | End):
            completion = self.completions[self._asked[event.index]]
            completion.text += event.text
            if isinstance(event, End):
                completion.finish_reason = event.reason
                return 1
            completion.tokens.append(event.id)
            completion.logprobs.append(event.logprob)
        return 0


class ScoreLedger:
    def __init__(self, contexts: Any, candidates: Any, adapter: str | Lora | None) -> None:
        self._contexts, self._candidates = paired(contexts, candidates)
        self._adapter = adapter
        self._asked: list[tuple[int, list[int]]] = []
        self.scores: list[list[float | None]] = [[None] * len(texts) for texts in self._candidates]
        self.size = sum(map(len, self.scores))

    def remaining(self) -> ScoreRequest | None:
        self._asked = list(_portion(self._unscored()))
        contexts = [self._contexts[index] for index, _ in self._asked]
        candidates = [[self._candidates[index][at] for at in missing] for index, missing in self._asked]
        return ScoreRequest(contexts=contexts, candidates=candidates, adapter=self._adapter) if contexts else None

    def record(self, event: Event) -> int:
        assert isinstance(event, Scores)
        index, missing = self._asked[event.index]
        for offset, value in enumerate(event.values):
            self.scores[index][missing[event.start + offset]] = value
        return len(event.values)

    def _unscored(self) -> Iterator[tuple[tuple[int, list[int]], int]]:
        room = MAX_CANDIDATES
        for index, scores in enumerate(self.scores):
            if missing := list(islice((at for at, score in enumerate(scores) if score is None), room)):
                room -= len(missing)
                size = len(self._contexts[index]) + sum(len(self._candidates[index][at]) for at in missing)
                yield (index, missing), size


class TokenizeLedger:
    def __init__(self, texts: Any) -> None:
        self.rows: list[Any] = _checked(texts, list[Context], "texts")
        self._waiting = [i for i, row in enumerate(self.rows) if isinstance(row, str) or set(map(type, row)) - {int}]
        self.size = len(self._waiting)

    def remaining(self) -> TokenizeRequest | None:
        texts = list(_portion((self.rows[index], len(self.rows[index])) for index in self._waiting))
        return TokenizeRequest(texts=texts) if texts else None

    def record(self, event: Event) -> int:
        assert isinstance(event, Tokens)
        for index, row in zip(self._waiting, event.rows, strict=False):
            self.rows[index] = row
        del self._waiting[: len(event.rows)]
        return len(event.rows)


Ledger = GenerateLedger | ScoreLedger | TokenizeLedger


def paired(contexts: Any, candidates: Any) -> tuple[list[Context], list[list[Text]]]:
    contexts = _checked(contexts, list[Context], "contexts")
    candidates = _checked(candidates, list[list[Text]], "candidates")
    if len(contexts) != len(candidates):
        raise SwarmError(f"each context needs a list of candidates, but {len(contexts)} come with {len(candidates)}")
    return contexts, candidates


def _checked(value: Any, kind: Any, name: str) -> list[Any]:
    """Takes tensors, arrays, tuples and ranges wherever a list would do."""
    try:
        plain = msgspec.to_builtins(
            value, enc_hook=lambda item: item.tolist() if hasattr(item, "tolist") else list(item)
        )
        return cast(list[Any], msgspec.convert(plain, kind))
    except (msgspec.ValidationError, TypeError) as error:
        raise SwarmError(f"{name}: {str(error).replace('`$', f'`{name}')}") from None


def _portion(sized: Iterable[tuple[T, int]]) -> Iterator[T]:
    """The first items, as many as one request should hold."""
    total = 0
    for item, size in islice(sized, MAX_JOBS):
        yield item
        if (total := total + size) >= REQUEST_ITEMS:
            return
