"""Each row's own LoRA adapter. Rows are gathered by adapter into tiles, so one read of its weights serves several."""

from functools import partial

import torch
from torch import Tensor

from blockswarm_server.kernels.cpu import op
from blockswarm_server.kernels.cpu.ir import Value, Variable, cases, loop, minimum, parallel, when
from blockswarm_server.kernels.cpu.machine import host
from blockswarm_server.kernels.cpu.vectors import LANES, Multiplier, Pointer, zero, zero_tile

LOOKAHEAD = 256  # elements


def adapt(x: Tensor, down: Tensor, up: Tensor, bounds: list[int], slots: Tensor) -> Tensor:
    count, parts, rank, width = down.shape
    if {down.dtype, up.dtype} != {x.dtype} or slots.dtype != torch.int32:
        raise ValueError("adapters need the dtype of their input, and int32 slots")
    if x.shape != (slots.shape[0], width) or up.shape != (count, rank, bounds[-1]):
        raise ValueError(f"adapters {down.shape} and {up.shape} do not fit rows {x.shape} and columns {bounds}")
    if len(bounds) != parts + 1 or bounds[0] or list(bounds) != sorted(bounds):
        raise ValueError(f"{bounds} do not divide the columns into {parts} parts")
    return _op(x.dtype)(*map(op.unit_stride, (x, down, up, slots)), bounds)


@op.once
def _op(dtype: torch.dtype) -> op.Op:
    return op.define(
        f"adapt_{op.name_of(dtype)}",
        "(Tensor x, Tensor down, Tensor up, Tensor slots, int[] bounds) -> Tensor",
        partial(kernel, Multiplier.best(host(), dtype)),
        lambda x, down, up, slots, bounds: x.new_empty(x.shape[0], up.shape[2]),
    )


def kernel(multiplier: Multiplier, frame: op.Frame) -> None:
    dtype, side = multiplier.dtype, 2 * multiplier.tile[1]  # both products use square tiles
    x, down, up = frame.tensor(dtype, 2), frame.tensor(dtype, 4), frame.tensor(dtype, 3)
    slots = frame.tensor(torch.int32, 1).data
    rows, (count, parts, rank, _), outputs = x.shape[0], down.shape, up.shape[2]
    bounds = frame.integers(parts + 1)
    out = frame.result(dtype, rows, outputs)

    for row in loop(0, rows):
        frame.refuse(slots[row] >= count, "a row names an adapter slot that does not exist")
        with when(slots[row] < 0):
            for column in loop(0, outputs, LANES):
                (out.at(row) + column).store(multiplier.narrow(zero(), dtype), outputs - column)

    tiles, used = frame.scratch(torch.int64, rows, 1 + side), Variable(0)  # a tile's height, then its rows
    for slot in loop(0, count):
        filled = Variable(side)
        for row in loop(0, rows):
            with when(slots[row].equals(slot)):
                with when(filled.equals(side)):
                    used.set(used + 1)
                    filled.set(0)
                filled.set(filled + 1)
                tiles.at(used - 1)[0], tiles.at(used - 1)[filled] = filled, row

    tasks = used * parts
    threads = minimum(frame.threads(), tasks)
    hidden = frame.scratch(torch.float32, threads, side, rank + LANES)
    for thread in parallel(threads):
        for task in loop(thread * tasks // threads, (thread + 1) * tasks // threads):
            tile, part = tiles.at(task // parts), task % parts
            slot = slots[tile[1]]
            for height in cases(tile[0], side):
                members = [tile[1 + index] for index in range(height)]
                between = [hidden.at(thread, index) for index in range(height)]
                for first in loop(0, rank, side):
                    ranks = [minimum(first + index, rank - 1) for index in range(side)]
                    lines = [down.at(slot, part, index) for index in ranks]
                    products = _dots(
                        multiplier, [x.at(row) for row in members], lines, x.shape[1], side * down.strides[2]
                    )
                    for place, values in zip(between, products, strict=True):
                        for index, value in zip(ranks, values, strict=True):
                            place[index] = value
                places = [out.at(row) for row in members]
                _expand(
                    multiplier, between, up.at(slot), up.strides[1], rank, bounds[part], bounds[part + 1], places, side
                )


def _dots(
    multiplier: Multiplier, left: list[Pointer], right: list[Pointer], width: Value, ahead: Value
) -> list[list[Value]]:
    """The dot product of each left row with each right row. Prefetches the right rows that lie `ahead`."""
    sums, size = zero_tile(len(left), len(right)), LANES * multiplier.depth

    def step(index: Value, count: Value | None) -> None:
        a, b = ([multiplier.convert((row + index).load(size, count)) for row in rows] for rows in (left, right))
        for row in right:
            (row + index + ahead).prefetch()
        for totals, first in zip(sums, a, strict=True):
            for total, second in zip(totals, b, strict=True):
                multiplier.multiply_add(total, first, second)

    whole = width // size * size
    for index in loop(0, whole, size):
        step(index, None)
    with when(whole < width):
        step(whole, width - whole)
    return [[total.fold(Value.__add__) for total in totals] for totals in sums]


def _expand(
    multiplier: Multiplier,
    hidden: list[Pointer],
    up: Pointer,
    stride: Value,
    rank: Value,
    start: Value,
    end: Value,
    out: list[Pointer],
    vectors: int,
) -> None:
    """`out[row][start:end] = hidden[row] @ up[:, start:end]`."""

    def step(column: Value, vectors: int, count: Value | None) -> None:
        sums = zero_tile(len(hidden), vectors)
        for index in loop(0, rank):
            line = up + index * stride + column
            (line + LOOKAHEAD).prefetch(vectors * LANES * up.dtype.itemsize)
            right = [(line + vector * LANES).floats(count=count) for vector in range(vectors)]
            for totals, row in zip(sums, hidden, strict=True):
                for total, operand in zip(totals, right, strict=True):
                    total.set(total + operand * row[index])
        for totals, row in zip(sums, out, strict=True):
            for vector, total in enumerate(totals):
                (row + column + vector * LANES).store(multiplier.narrow(total, row.dtype), count)

    whole = end - (end - start) % (vectors * LANES)
    for column in loop(start, whole, vectors * LANES):
        step(column, vectors, None)
    for column in loop(whole, end, LANES):
        step(column, 1, end - column)
