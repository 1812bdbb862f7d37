"""A server's capacity: a cost model from a short benchmark, scaled by predicted over observed time.

Tokens served would not do. Less traffic makes smaller batches, which look slower, and so would earn less traffic yet.
"""

import math
from collections.abc import Callable

import numpy as np

from blockswarm_operator.control import Speed
from blockswarm_server.engine.layout import Line, scratch_lines

MEMORY_SECONDS = 4.0  # how quickly the scale follows what is observed
FULL_BATCH = 32  # the rows at which capacity is stated
PROBE = scratch_lines(16, 1)


def _reads(lines: list[Line]) -> float:
    """Cached tokens that attention reads. The rows of one line share most of their reading."""
    return sum((line.position + line.rows / 2) * (1 + (line.rows - 1) / 8) for line in lines)


class Meter:
    def __init__(self, time_block: Callable[[list[Line]], float], head_blocks: float, context: int) -> None:
        """`time_block` gives the seconds that one block takes for some lines."""
        shapes = [scratch_lines(1, 1), PROBE, scratch_lines(8, 8), scratch_lines(16, 16)]
        self._rows = [sum(line.rows for line in lines) for lines in shapes]
        self._seconds = [time_block(lines) for lines in shapes]
        far = scratch_lines(16, 1, min(1024, context) - 1)
        self._read_seconds = max(0.0, time_block(far) - self._seconds[1]) / _reads(far)
        self._head_blocks, self._scale = head_blocks, 1.0

    @property
    def speed(self) -> Speed:
        capacity = FULL_BATCH / self._block_seconds(FULL_BATCH) * self._scale
        return Speed(capacity, self._block_seconds(1) / self._scale, self._head_blocks)

    def predict(self, lines: list[Line], blocks: float, head_rows: int = 0) -> float:
        each = self._block_seconds(sum(line.rows for line in lines)) + self._read_seconds * _reads(lines)
        return blocks * each + (self._head_blocks * self._block_seconds(head_rows) if head_rows else 0)

    def observe(self, predicted: float, observed: float, weight_seconds: float) -> None:
        self._scale += (predicted / observed - self._scale) * -math.expm1(-weight_seconds / MEMORY_SECONDS)

    def _block_seconds(self, rows: int) -> float:
        return float(np.interp(rows, self._rows, self._seconds)) * max(1, rows / self._rows[-1])
