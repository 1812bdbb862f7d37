"""CUDA graphs of one function, a graph for each bucket of batch sizes.

A decode step is hundreds of short kernels, and launching them takes longer than running them. A graph launches them
all at once, but on fixed addresses and shapes. So a batch is copied into fixed inputs and padded to a bucket with table
lines that have no rows, which touch no cache. A graph also holds the address of every weight, cache and adapter tensor
that the function read: capture again after replacing one.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from blockswarm_server.kernels.reference import TABLE_HEADER

Run = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # (hidden, positions, table, slots) -> hidden
Step = Callable[[], Tensor]


def buckets(max_rows: int) -> list[int]:
    return [rows for rows in (1, 2, 4, 8, *range(16, 64, 16), *range(64, max_rows, 32)) if rows < max_rows] + [max_rows]


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # only one, since cuBLAS keeps a workspace for each stream that it has seen


def record(steps: list[Step], device: torch.device) -> list[Step]:
    """Captures the steps into one memory pool. A replay's result is valid until the next replay of any of them.

    Other threads may use the device meanwhile, but not synchronize all of it or draw from its default generator.
    """

    def replay(graph: torch.cuda.CUDAGraph, out: Tensor) -> Tensor:
        graph.replay()
        return out

    pool, stream = torch.cuda.graph_pool_handle(), _capture_stream(device)
    replays: list[Step] = []
    for step in steps:
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            step()  # compiles and loads whatever this size needs, which a capture may not
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            replays.append(partial(replay, graph, step()))
    return replays


class Graphs:
    """Calls `run`, through a graph where one fits. It belongs to one thread."""

    def __init__(
        self,
        run: Run,
        hidden_size: int,
        dtype: torch.dtype,
        device: torch.device,
        max_pages: int,
        max_rows: int,
        record: Callable[[list[Step], torch.device], list[Step]] = record,
    ) -> None:
        self._run, self._record, self._buckets = run, record, buckets(max_rows)
        self._hidden = torch.zeros(max_rows, hidden_size, dtype=dtype, device=device)
        self._positions = torch.zeros(max_rows, dtype=torch.int64, device=device)
        self._table = torch.zeros(max_rows, TABLE_HEADER + max_pages, dtype=torch.int32, device=device)
        self._slots = torch.zeros(max_rows, dtype=torch.int32, device=device)
        self._replays: dict[bool, dict[int, Step]] = {}  # by whether there are slots, then by bucket

    def capture(self, with_slots: bool) -> None:
        """Captures every bucket, in place of any earlier graphs of this kind."""
        self._replays.pop(with_slots, None)
        sizes = self._buckets[::-1]  # the largest first, so that the others fit in its memory
        self._pad(0, 0, sizes[0])
        steps: list[Step] = [partial(self._step, size, with_slots) for size in sizes]
        self._replays[with_slots] = dict(zip(sizes, self._record(steps, self._hidden.device), strict=True))

    def __call__(self, hidden: Tensor, positions: Tensor, table: Tensor, slots: Tensor | None) -> Tensor:
        rows, (lines, columns) = len(hidden), table.shape
        size = next((size for size in self._buckets if size >= max(rows, lines)), 0)
        replay = self._replays.get(slots is not None, {}).get(size)
        if replay is None or columns > self._table.shape[1]:
            return self._run(hidden, positions, table, slots)
        self._hidden[:rows] = hidden
        self._positions[:rows] = positions
        self._table[:lines, :columns] = table
        if slots is not None:
            self._slots[:rows] = slots
        self._pad(rows, lines, size)
        return replay()[:rows].clone()

    def _step(self, size: int, with_slots: bool) -> Tensor:
        slots = self._slots[:size] if with_slots else None
        return self._run(self._hidden[:size], self._positions[:size], self._table[:size], slots)

    def _pad(self, rows: int, lines: int, size: int) -> None:
        """Clears what earlier batches left: their lines would write to pages that are now someone else's."""
        if lines < size:
            self._table[lines:size, :TABLE_HEADER].zero_()
        if rows < size:
            self._hidden[rows:size].zero_()
            self._positions[rows:size].zero_()
            self._slots[rows:size].fill_(-1)
