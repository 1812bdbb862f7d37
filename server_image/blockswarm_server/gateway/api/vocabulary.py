"""A model version's text: its tokenizer, its chat template and the tokens that end an answer.

transformers reads the files, so text becomes the tokens that it would become locally. Anything long runs on a thread.
"""

import asyncio
import hashlib
import json
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from blockswarm.errors import SwarmError
from blockswarm.native import ChatMessage, Context, Text
from blockswarm.protocol import ModelInfo

INLINE_CHARACTERS = 512  # up to here, tokenizing is quicker than handing it to a thread
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Vocabulary:
    """Loading takes a second or so: construct it on a thread."""

    def __init__(self, info: ModelInfo, folder: Path) -> None:
        self._info = info
        self._tokenizer: Any = None
        self._bytes: dict[int, bytes] = {}
        self.special: frozenset[int] = frozenset()
        self.fingerprint = ""  # equal for versions that turn text into the same tokens
        if any((folder / name).is_file() for name in TOKENIZER_FILES):
            self._load(folder)
        self.eos = frozenset(self._configured(folder, "eos_token_id"))
        self.document_start = (self._configured(folder, "bos_token_id") or sorted(self.eos))[:1]

    def _load(self, folder: Path) -> None:
        from transformers import AutoTokenizer
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            source = self._tokenizer.backend_tokenizer.to_str()
        except Exception as error:
            raise SwarmError(f"the tokenizer of {self._info.name} cannot be loaded: {error}", "internal") from error
        # transformers changes its backend's settings from call to call; threads share this copy, which never changes.
        self._backend = type(self._tokenizer.backend_tokenizer).from_str(source)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._templating = threading.Lock()
        self._longest = max(map(len, self._backend.get_vocab()))
        self._anchor = self._backend.encode("a", add_special_tokens=False).ids
        self._letters = {letter: byte for byte, letter in bytes_to_unicode().items()}
        self.special = frozenset(id for id, token in self._backend.get_added_tokens_decoder().items() if token.special)
        self.fingerprint = hashlib.sha256(f"{source}{self._tokenizer.chat_template}".encode()).hexdigest()

    def _configured(self, folder: Path, key: str) -> list[int]:
        for path in (folder / "generation_config.json", folder / "config.json"):
            if path.is_file() and (value := json.loads(path.read_bytes()).get(key)) is not None:
                return value if isinstance(value, list) else [value]
        value = getattr(self._tokenizer, key, None)
        return [] if value is None else [value]

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer and self._tokenizer.chat_template)

    async def encode(self, contexts: Sequence[Context | Text], special: bool = False) -> list[list[int]]:
        """The tokens of texts, of conversations that await the assistant, or of token ids, which are checked."""
        if sum(map(len, contexts)) + len(contexts) <= INLINE_CHARACTERS and not any(map(_is_chat, contexts)):
            return self._encode(contexts, special)
        return await asyncio.to_thread(self._encode, contexts, special)

    def decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False) if self._tokenizer else ""

    def bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._spell(token) if self._tokenizer else b""
        return known

    def check(self, tokens: Sequence[int]) -> None:
        size = self._info.vocab_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            wrong = next(token for token in tokens if not 0 <= token < size)
            raise SwarmError(f"token id {wrong} is outside the model's vocabulary of {size}")

    def _encode(self, contexts: Sequence[Context | Text], special: bool) -> list[list[int]]:
        texts = list({context for context in contexts if isinstance(context, str)})
        for text in texts:
            self._admit(len(text))
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=special) if texts else []
        known = {text: encoding.ids for text, encoding in zip(texts, encodings, strict=True)}
        rows = []
        for context in contexts:
            if isinstance(context, str):
                rows.append(known[context])
            elif _is_chat(context):
                rows.append(self._chat(cast(list[ChatMessage], context)))
            elif ChatMessage in map(type, context):
                raise SwarmError("a context holds token ids or chat messages, not both")
            else:
                rows.append(cast(list[int], context))
            self.check(rows[-1])
        return rows

    def _chat(self, messages: list[ChatMessage]) -> list[int]:
        """Control tokens typed in a message stay text, so a message cannot pose as another role's."""
        if not self.has_chat_template:
            raise SwarmError(f"{self._info.name} has no chat template; send it plain text")
        conversation = [_plain(message) for message in messages]
        self._admit(sum(1 + len(message["content"]) + len(message.get("name", "")) for message in conversation))
        try:
            with self._templating:
                return self._tokenizer.apply_chat_template(
                    conversation,
                    add_generation_prompt=True,
                    sanitize_control_tokens=True,
                    return_dict=False,
                    tokenizer_kwargs={"verbose": False},
                )
        except Exception as error:  # a template is the model's own program, and may raise anything
            raise SwarmError(f"the model's chat template refused the messages: {error}") from error

    def _admit(self, characters: int) -> None:
        if not self._tokenizer:
            raise SwarmError(f"{self._info.name} has no tokenizer; send it token ids")
        if characters > self._longest * self._info.max_context:
            raise SwarmError(
                f"a text of {characters} characters cannot fit the model's context of {self._info.max_context} tokens"
            )

    def _spell(self, token: int) -> bytes:
        text = self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :]  # alone, it could lose its space
        if "\ufffd" in text:
            name = self._backend.id_to_token(token)
            if fallback := re.fullmatch("<0x([0-9A-F]{2})>", name):
                return bytes.fromhex(fallback[1])
            if all(letter in self._letters for letter in name):
                return bytes(self._letters[letter] for letter in name)
        return text.encode()


def _is_chat(context: Context | Text) -> bool:
    return bool(context) and all(isinstance(item, ChatMessage) for item in context)


def _plain(message: ChatMessage) -> dict[str, str]:
    """A template may ask whether a message has a name, so one that was left out stays out."""
    content = message.content if isinstance(message.content, str) else "\n".join(part.text for part in message.content)
    plain = {"role": "system" if message.role == "developer" else message.role, "content": content}
    return plain if message.name is None else plain | {"name": message.name}
