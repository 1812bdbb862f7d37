"""Draws the JSON that `benchmarks.compare` writes, as an SVG with a panel of bars for each kind of work."""

import json
from argparse import ArgumentParser
from collections.abc import Iterator
from html import escape
from itertools import groupby
from pathlib import Path

from benchmarks.compare import LIMIT, OURS, START, UNSPLIT, number

WIDTH, LABELS, BARS, LINE = 720, 230, 420, 22  # in pixels
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #24292f } .title { font-weight: 600 }
.page { fill: #fff } .ours { fill: #0969da } .peer { fill: #8c959f } .limit { fill: none; stroke: #8c959f }
"""


def lines(rows: list[dict]) -> Iterator[str]:
    """Each is drawn with its baseline at zero."""
    shown = [row for row in rows if row["work"] != START.name and row["system"] != UNSPLIT]
    for (work, unit), group in groupby(shown, key=lambda row: (row["work"], row["unit"])):
        bars = list(group)
        longest = max(bar["median"] for bar in bars)
        yield f'<text class="title">{escape(work)}, {unit} ({"less" if unit == "s" else "more"} is better)</text>'
        for bar in bars:
            length, kind = BARS * bar["median"] / longest, {OURS: "ours", LIMIT: "limit"}.get(bar["system"], "peer")
            yield (
                f"<text>{escape(bar['system'])}</text>"
                f'<rect class="{kind}" x="{LABELS}" y="-12" width="{length:.0f}" height="15"/>'
                f'<text x="{LABELS + length + 6:.0f}">{number(bar["median"])}</text>'
            )
        yield ""


def draw(rows: list[dict]) -> str:
    placed = [f'<g transform="translate(16 {LINE * at})">{line}</g>' for at, line in enumerate(lines(rows), 1)]
    size = f'width="{WIDTH}" height="{LINE * len(placed)}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size}><style>{STYLE}</style><rect class="page" {size}/>'
    return "\n".join([start, *placed, "</svg>\n"])


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    args = parser.parse_args()
    args.svg.write_text(draw(json.loads(args.json.read_bytes())["rows"]))


if __name__ == "__main__":
    main()
