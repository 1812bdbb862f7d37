"""Files that change under a running process: keys, tokens and the assignment."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from msgspec import MsgspecError

log = logging.getLogger(__name__)

T = TypeVar("T")


class WatchedFile(Generic[T]):
    """A small text file, parsed again when it changes. A missing file is an empty one.

    The first content must parse. Later content that does not is logged once, and the last good value stays.
    """

    def __init__(self, path: str, parse: Callable[[str], T]) -> None:
        self._path = Path(path)
        self._parse = parse
        self._content = self._read()
        self._value = self._parsed()

    def current(self) -> T:
        try:
            if (content := self._read()) != self._content:
                self._content = content
                self._value = self._parsed()
        except (OSError, ValueError) as error:
            log.warning("%s; its last good content stays in use", error)
        return self._value

    def _read(self) -> bytes:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return b""

    def _parsed(self) -> T:
        try:
            return self._parse(self._content.decode("utf-8-sig"))
        except (ValueError, MsgspecError) as error:
            raise ValueError(f"{self._path}: {error}") from None


def secrets_in(text: str) -> list[bytes]:
    """One a line."""
    return [line.strip().encode() for line in text.splitlines() if line.strip()]
