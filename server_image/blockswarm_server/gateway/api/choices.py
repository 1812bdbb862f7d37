"""Gives a generation's updates the shapes of OpenAI's choices. A whole choice is its streamed chunks, joined."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from blockswarm.native import End, FinishReason, Start, Token, Top
from blockswarm_server.gateway.api.generation import Update
from blockswarm_server.gateway.api.vocabulary import Vocabulary

Json = dict[str, Any]
Logprobs = dict[str, list[Any]]


class Delta(NamedTuple):
    choice: int
    text: str
    logprobs: Logprobs | None = None
    reason: FinishReason | None = None
    opens: bool = False


class Echo(NamedTuple):
    text: str
    tokens: list[int]


class Choices(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, vocabulary: Vocabulary, logprobs: bool) -> None:
        self._vocabulary = vocabulary
        self._logprobs = logprobs
        self._opened = 0

    def delta(self, update: Update) -> Delta | None:
        if isinstance(update, Token):
            return Delta(update.index, update.text, self._describe(update) if self._logprobs else None)
        if isinstance(update, End):
            return Delta(update.index, update.text, reason=update.reason)
        return self._opening(update)

    def whole(self, deltas: list[Delta]) -> Json:
        logprobs: Logprobs = defaultdict(list)
        for delta in deltas:
            for name, values in (delta.logprobs or {}).items():
                logprobs[name] += values
        return {
            "index": deltas[0].choice,
            **self._whole_text("".join(delta.text for delta in deltas)),
            "logprobs": dict(logprobs) or None,
            "finish_reason": deltas[-1].reason,
        }

    def chunks(self, delta: Delta) -> list[Json]:
        """OpenAI's client lists a chat's choices as they open, so an opening brings those before it."""
        if not delta.opens:
            return [self._chunk(delta)]
        first, self._opened = self._opened, max(self._opened, delta.choice + 1)
        return [self._chunk(delta._replace(choice=choice)) for choice in range(first, self._opened)]

    def _chunk(self, delta: Delta) -> Json:
        text = self._chunk_text(delta)
        return {"index": delta.choice, **text, "logprobs": delta.logprobs, "finish_reason": delta.reason}

    def _name(self, token: int) -> str:
        spelling = self._vocabulary.bytes_of(token)
        try:
            return spelling.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    @abstractmethod
    def _opening(self, start: Start) -> Delta | None: ...

    @abstractmethod
    def _describe(self, token: Token) -> Logprobs: ...

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta) -> Json: ...


class TextChoices(Choices):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, vocabulary: Vocabulary, logprobs: bool, echoes: list[Echo] | None) -> None:
        super().__init__(vocabulary, logprobs)
        self._echoes = echoes
        self._offsets: Counter[int] = Counter()

    def _opening(self, start: Start) -> Delta | None:
        if not self._echoes:
            return None
        text, tokens = self._echoes[start.index]
        logprobs = None
        if self._logprobs:
            tops = start.top or [[] for _ in tokens[1:]]
            logprobs = self._table(start.index, tokens, [None, *(start.logprobs or ())], [None, *tops])
            logprobs["text_offset"] = [min(offset, len(text)) for offset in logprobs["text_offset"]]
            self._offsets[start.index] = len(text)
        return Delta(start.index, text, logprobs)

    def _describe(self, token: Token) -> Logprobs:
        return self._table(token.index, [token.id], [token.logprob], [token.top])

    def _table(self, choice: int, tokens: list[int], logprobs: list[float | None], tops: list[Top | None]) -> Logprobs:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[choice])
            if token not in self._vocabulary.special:
                self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in self._vocabulary.bytes_of(token))
        alternatives = [
            None if logprob is None else {self._name(id): value for id, value in [*(top or ()), (token, logprob)]}
            for token, logprob, top in zip(tokens, logprobs, tops, strict=True)
        ]
        names = [self._name(token) for token in tokens]
        return {"tokens": names, "token_logprobs": logprobs, "top_logprobs": alternatives, "text_offset": offsets}

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _chunk_text(self, delta: Delta) -> Json:
        return {"text": delta.text}


class ChatChoices(Choices):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _opening(self, start: Start) -> Delta:
        return Delta(start.index, "", opens=True)

    def _describe(self, token: Token) -> Logprobs:
        if token.id in self._vocabulary.eos and not token.text:  # not part of the message
            return {"content": []}
        alternatives = [self._entry(*alternative) for alternative in token.top or ()]
        return {"content": [{**self._entry(token.id, token.logprob), "top_logprobs": alternatives}]}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._vocabulary.bytes_of(token))}

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, delta: Delta) -> Json:
        if delta.opens:
            return {"delta": {"role": "assistant", "content": ""}}
        return {"delta": {"content": delta.text} if delta.text or not delta.reason else {}}
