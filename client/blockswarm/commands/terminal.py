"""What a model writes stays text on a terminal."""

import sys
from collections.abc import Iterable

_CONTROLS = {code: None for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """Without control characters, which could move the cursor or reprogram the terminal."""
    return text.translate(_CONTROLS)


def echo(pieces: Iterable[str], shown: list[str]) -> None:
    """Prints the pieces as they come, and ends the line. `shown` gathers them, so an interrupt loses none."""
    on_terminal = sys.stdout.isatty()
    try:
        for piece in pieces:
            shown.append(piece)
            print(printable(piece) if on_terminal else piece, end="", flush=True)
    finally:
        if shown and not shown[-1].endswith("\n"):
            print(flush=True)
