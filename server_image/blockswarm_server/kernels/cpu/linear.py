"""The matrix product, for every weight format and row count: one register-tiled microkernel.

Rows are cut into blocks, and a block into tiles. Each thread takes an equal run of (block, panel) pairs, so few rows
divide the weights among the threads and many rows divide themselves. Codes are decoded in registers, and a group's
scale is applied to its sums. While a thread's tiles pass over one panel they prefetch the next, each its share, so
memory and arithmetic overlap at every row count.
"""

from functools import partial

import torch
from torch import Tensor, nn

from blockswarm_server.kernels.cpu import op
from blockswarm_server.kernels.cpu.ir import (
    Value,
    Variable,
    cases,
    ceil_div,
    loop,
    maximum,
    minimum,
    parallel,
    select,
    when,
)
from blockswarm_server.kernels.cpu.machine import host
from blockswarm_server.kernels.cpu.panels import UNIT, Layout
from blockswarm_server.kernels.cpu.vectors import LANES, Multiplier, Pointer, zero_tile
from blockswarm_server.kernels.matrix import Matrix

BLOCK_ROWS = 96
LOOKAHEAD = 4096  # bytes that a lone tile prefetches ahead of itself
CHAINS = 8  # independent sums that it takes to hide a multiply-add's latency


class Packed(nn.Module):
    panels: Tensor

    def __init__(self, matrix: Matrix, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.layout = Layout(Multiplier.best(host(), dtype), matrix.format, matrix.zeros is not None)
        self.out, self.width = matrix.codes.shape
        self.group = matrix.group if 0 < matrix.group < self.width else self.width + -self.width % UNIT
        if self.group % UNIT:
            raise ValueError(f"a group of {self.group} weights is not a multiple of {UNIT}")
        self.register_buffer("panels", self.layout.pack(matrix, self.group).to(device).contiguous())

    def dense(self) -> Tensor:
        return self.layout.unpack(self.panels, self.out, self.width, self.group).dense(self.layout.multiplier.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != self.layout.multiplier.dtype or x.shape[1:] != (self.width,):
            raise ValueError(f"expected {self.layout.multiplier.dtype} [rows, {self.width}], not {x.dtype} {x.shape}")
        return _op(self.layout)(op.unit_stride(x), self.panels, self.out, self.group)


@op.once
def _op(layout: Layout) -> op.Op:
    return op.define(
        f"linear_{op.name_of(layout.multiplier.dtype)}_{layout.format}{'_asymmetric' * layout.asymmetric}",
        "(Tensor x, Tensor panels, int out, int group) -> Tensor",
        partial(kernel, layout),
        lambda x, panels, out, group: x.new_empty(x.shape[0], out),
    )


def kernel(layout: Layout, frame: op.Frame) -> None:
    multiplier, (tile_rows, vectors) = layout.multiplier, layout.multiplier.tile
    x, weight = frame.tensor(multiplier.dtype, 2), frame.tensor(torch.uint8, 2)
    outputs, group_units = frame.integer(), frame.integer() // UNIT
    (rows, width), (panels, panel_bytes) = x.shape, weight.shape
    units, blocks = ceil_div(width, UNIT), ceil_div(rows, BLOCK_ROWS)
    threads = minimum(frame.threads(), blocks * panels)
    out = frame.result(multiplier.dtype, rows, outputs)
    copies = frame.scratch(multiplier.operand_dtype, threads, minimum(rows, BLOCK_ROWS), ceil_div(units, 4) * 4 * UNIT)

    for thread in parallel(threads):
        totals = Pointer.on_stack(torch.float32, tile_rows * layout.columns)
        start, stop = _share(thread, threads, blocks * panels)
        for block in loop(start // panels, ceil_div(stop, panels)):
            top, bottom = _share(block, blocks, rows)
            tiles = ceil_div(bottom - top, tile_rows)
            for tile in loop(0, tiles):
                first, end = _share(tile, tiles, bottom - top)
                for row in loop(first, end):
                    copy = copies.at(thread, first) + (row - first) * UNIT
                    _copy_row(multiplier, x.at(top + row), width, copy, (end - first) * UNIT)

            for panel in loop(maximum(start - block * panels, 0), minimum(stop - block * panels, panels)):
                for tile in loop(0, tiles):
                    first, end = _share(tile, tiles, bottom - top)
                    ahead = select(tiles > 1, panel_bytes + panel_bytes * tile // tiles, LOOKAHEAD)
                    for height in cases(end - first, tile_rows):
                        left, right = copies.at(thread, first), weight.at(panel)
                        _multiply(layout, height, left, right, units, group_units, right + ahead, tiles, totals)
                    for row in loop(first, end):
                        for vector in range(vectors):
                            column = panel * layout.columns + vector * LANES
                            total = (totals + (row - first) * layout.columns + vector * LANES).load()
                            (out.at(top + row) + column).store(
                                multiplier.narrow(total, out.data.dtype), outputs - column
                            )


def _share(index: Value, parts: Value, total: Value) -> tuple[Value, Value]:
    return index * total // parts, (index + 1) * total // parts


def _copy_row(multiplier: Multiplier, row: Pointer, width: Value, copy: Pointer, stride: Value) -> None:
    """A tile's rows are interleaved unit by unit, so that the microkernel reads them as one stream."""
    whole = width // UNIT
    for unit in loop(0, whole):
        (copy + unit * stride).store(multiplier.convert((row + unit * UNIT).load(UNIT)))
    with when(width % UNIT > 0):
        (copy + whole * stride).store(multiplier.convert((row + whole * UNIT).load(UNIT, width % UNIT)))


def _multiply(
    layout: Layout,
    height: int,
    left: Pointer,
    panel: Pointer,
    units: Value,
    group_units: Value,
    ahead: Pointer,
    tiles: Value,
    totals: Pointer,
) -> None:
    """The microkernel: `height` rows times a panel, into `totals`. It prefetches a `tiles`th of a panel from `ahead`."""
    multiplier, vectors = layout.multiplier, range(layout.multiplier.tile[1])
    chains = max(1, min(4, CHAINS // (height * 2)))
    read, fetched = Variable(0), Variable(0)
    unit_pace, header_pace = (ceil_div(tiles * 0 + size, tiles) for size in (layout.unit_bytes, layout.header_bytes))

    def take(size: int, pace: Value) -> Pointer:
        (ahead + fetched).prefetch(size)
        here = panel + read
        read.set(read + size)
        fetched.set(fetched + pace)
        return here

    for first in loop(0, units, group_units):
        header = take(layout.header_bytes, header_pace)
        zeros = [layout.zeros(header, vector) for vector in vectors]
        sums = [zero_tile(height, len(vectors)) for _ in range(chains)]
        for unit in loop(first, minimum(first + group_units, units)):
            codes, inputs = take(layout.unit_bytes, unit_pace), left + unit * (height * UNIT)
            operands = zip(*(layout.decode(codes, vector, zeros[vector]) for vector in vectors), strict=True)
            for step, right in enumerate(operands):
                multiplier.accumulate(sums[step % chains], inputs + step * multiplier.depth, UNIT, right)
        for vector in vectors:
            scales = layout.scales(header, vector) if layout.header_bytes else None
            for row in range(height):
                total = sum((chain[row][vector] for chain in sums[1:]), start=sums[0][row][vector].get())
                place = totals + (row * layout.columns + vector * LANES)
                place.store(total if scales is None else total * scales + select(first > 0, place.load(), 0.0))
