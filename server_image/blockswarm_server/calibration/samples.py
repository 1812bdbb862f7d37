"""Draws the samples from a data set. They depend on the seed, and not on the number of workers.

A sample is a conversation, a short text or a window of a long one. It keeps its own length: nothing is padded.
"""

import heapq
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from blockswarm.errors import SwarmError
from blockswarm_operator.control import CalibrationSettings
from blockswarm_server.calibration.ahead import ahead
from blockswarm_server.calibration.documents import Document, read_documents

MOST_HELD_OUT = 32
PIECE_CHARACTERS_A_TOKEN = 32  # a long text is drawn from in pieces of several windows, and never tokenized whole


@dataclass(frozen=True)
class Samples:
    calibration: list[Tensor]
    held_out: list[Tensor]


def draw_samples(settings: CalibrationSettings, tokenizer: Any, length: int) -> Samples:
    """Fewer than were asked for, if the data has no more."""
    to_hold = min(math.ceil(settings.samples / 16), MOST_HELD_OUT)
    wanted, chance = settings.samples + to_hold, random.Random(settings.seed)
    pieces = _pieces(read_documents(settings), length * PIECE_CHARACTERS_A_TOKEN)
    drawn = heapq.nsmallest(wanted, pieces, key=lambda _: chance.random())  # a uniform draw, in one pass
    start = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]

    def windows(document: Document) -> list[Tensor]:
        if not isinstance(document, str):
            return [torch.tensor(_encode(tokenizer, _chat(tokenizer, document))[:length], dtype=torch.int32)]
        tokens, room = _encode(tokenizer, document), length - len(start)
        firsts = range(0, max(len(tokens) - room // 2, 1), room)  # a long text's short tail is left out
        return [torch.tensor(start + tokens[first : first + room], dtype=torch.int32) for first in firsts]

    found = [window for some in ahead(windows, drawn, settings.workers) for window in some if len(window) > 1]
    if not found:
        raise SwarmError(f"{settings.dataset} holds no text to calibrate on")
    chance.shuffle(found)
    found.sort(key=lambda window: len(window) < length)  # full windows first
    found = found[:wanted]
    chance.shuffle(found)
    share = math.ceil((len(found) - 2) / 16)  # of too little data; two samples can spare none
    held = max(len(found) - settings.samples, min(to_hold, share))
    return Samples(found[held:], found[:held])


def _pieces(documents: Iterable[Document], size: int) -> Iterator[Document]:
    for document in documents:
        if not isinstance(document, str):
            yield document
            continue
        start = 0
        while len(document) - start > size:
            space = document.rfind(" ", start + size // 2, start + size)
            end = space if space > 0 else start + size
            yield document[start:end]
            start = end
        yield document[start:]


def _chat(tokenizer: Any, conversation: Document) -> str:
    if not tokenizer.chat_template:
        raise SwarmError("the data holds conversations, but the model has no chat template; give it texts")
    try:
        return tokenizer.apply_chat_template(conversation, tokenize=False)
    except (TemplateError, TypeError) as error:
        raise SwarmError(f"the model's chat template refuses a conversation in the data: {error}") from None


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)
