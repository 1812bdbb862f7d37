"""Turns a generation's tokens into text as they come, and sees where it ends.

Text that has been handed out is never taken back: the bytes of an unfinished character wait, and so does anything that
may yet become a stop string. Streamed and whole answers both come from here, so they are equal.
"""

from codecs import getincrementaldecoder

from blockswarm.native import FinishReason, Options
from blockswarm_server.gateway.api.vocabulary import Vocabulary


class Transcript:
    def __init__(self, vocabulary: Vocabulary, options: Options, limit: int) -> None:
        self.left = limit  # tokens that may still come
        self.reason: FinishReason | None = None if limit else "length"
        self._vocabulary = vocabulary
        self._eos = frozenset() if options.ignore_eos else vocabulary.eos
        self._stops = [options.stop] if isinstance(options.stop, str) else options.stop
        self._decoder = getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def add(self, token: int) -> str:
        """Returns the text that is now certain."""
        self.left -= 1
        if token in self._eos:
            self.reason = "stop"
            return ""
        if not self.left:
            self.reason = "length"
        if token in self._vocabulary.special:  # never shown, but a stop string may name one
            if self._stops and self._vocabulary.bytes_of(token).decode() in self._stops:
                self.reason = "stop"
            return ""
        text = self._decoder.decode(self._vocabulary.bytes_of(token))
        return self._screen(self._held + text) if self._stops else text

    def flush(self) -> str:
        """The text that still waits when the generation has ended."""
        return self._held + self._decoder.decode(b"", final=True)

    def _screen(self, text: str) -> str:
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.reason, self._held = "stop", ""
            self._decoder.reset()
            return text[: min(found)]
        certain = min(_possible_start(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` begins with starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
