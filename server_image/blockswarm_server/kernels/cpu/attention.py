"""Paged attention as two small matrix products around a running softmax, for decoding and prompts alike.

A task is one KV head and one tile of queries: (token, head) pairs that share it. A step that has a single tile is
also cut along its context, and whichever segment ends last merges them. Threads draw tasks from a counter.
A page is laid out as the right-hand operand of each product: keys as [dim, token] and values as [token, dim], with
pairs along the first of the two side by side where the CPU multiplies pairs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from blockswarm.protocol import PAGE_TOKENS
from blockswarm_server.kernels.cpu import ir, op
from blockswarm_server.kernels.cpu.ir import Value, Variable, cases, ceil_div, loop, maximum, minimum, select, when
from blockswarm_server.kernels.cpu.machine import Cpu, host
from blockswarm_server.kernels.cpu.vectors import LANES, LOG2_E, Multiplier, Pointer, exp2, tanh, zero, zero_tile
from blockswarm_server.kernels.reference import TABLE_HEADER

CHUNK_PAGES = 16  # scored between two updates of the softmax
CHUNK = CHUNK_PAGES * PAGE_TOKENS
SEGMENT_PAGES = 32
LOWEST = -1e30  # a softmax's maximum before it has seen a score; finite, so that it can be subtracted


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    table: Tensor,
    scale: float,
    window: int,
    softcap: float,
    slopes: Tensor | None,
) -> Tensor:
    (rows, heads, dim), kv_heads = query.shape, cache.shape[2]
    if {key.dtype, value.dtype, cache.dtype} != {query.dtype} or table.dtype != torch.int32:
        raise ValueError("attention needs one dtype for queries, keys, values and cache, and an int32 table")
    if key.shape != (rows, kv_heads, dim) or value.shape != key.shape or heads % kv_heads:
        raise ValueError(f"queries {query.shape}, keys {key.shape} and values {value.shape} do not fit {cache.shape}")
    if cache.shape[3:] != (PAGE_TOKENS, dim) or not cache.is_contiguous():
        raise ValueError(f"the cache must be contiguous pages of {PAGE_TOKENS} by {dim}, not {cache.shape}")
    inputs = (*map(op.unit_stride, (query, key, value)), cache, op.unit_stride(table), scale, window, softcap)
    extra = () if slopes is None else (slopes.float().contiguous(),)
    return _op(query.dtype, int(dim), bool(softcap), slopes is not None)(*inputs, *extra)


@op.once
def _op(dtype: torch.dtype, dim: int, capped: bool, sloped: bool) -> op.Op:
    return op.define(
        f"attend_{op.name_of(dtype)}_{dim}{'_capped' * capped}{'_sloped' * sloped}",
        "(Tensor query, Tensor key, Tensor value, Tensor(a!) cache, Tensor table, float scale, int window,"
        f" float softcap{', Tensor slopes' * sloped}) -> Tensor",
        lambda frame: Kernel(host(), dtype, dim, capped, sloped, frame).run(),
        lambda query, *others: query.new_empty(query.shape),
    )


@dataclass(frozen=True)
class Step:
    """A line of the table, and how it is cut into tasks for each KV head."""

    first: Value
    count: Value
    position: Value
    pages: Pointer
    tiles: Value
    segments: Value


@dataclass(frozen=True)
class Tile:
    """Queries `start` to `start + height` of a step and KV head, numbered by token and then by head."""

    step: Step
    kv_head: Value
    start: Value
    height: Value


class Kernel:
    """A query's running state is a row of floats: its weighted values, a vector of partial sums, its highest score."""

    def __init__(self, cpu: Cpu, dtype: torch.dtype, dim: int, capped: bool, sloped: bool, frame: op.Frame) -> None:
        multiplier = Multiplier.best(cpu, dtype)
        self.multiplier = replace(multiplier, depth=1) if dim % 2 else multiplier
        self.frame, self.dtype, self.dim, self.capped = frame, dtype, dim, capped
        self.depth, (self.tile_rows, self.vectors) = self.multiplier.depth, multiplier.tile
        self.sum_at = dim + -dim % LANES
        self.highest_at, self.state_size = self.sum_at + LANES, self.sum_at + 2 * LANES

        self.query, self.key, self.value = (frame.tensor(dtype, 3) for _ in range(3))
        self.cache, self.table = frame.tensor(dtype, 5), frame.tensor(torch.int32, 2)
        self.scale, window, self.softcap = frame.real(), frame.integer(), frame.real()
        self.slopes = frame.tensor(torch.float32, 1).data if sloped else None
        self.window = select((window > 0) & (window < 2**30), window, 2**30)
        self.kv_heads = self.key.shape[1]
        self.group = self.query.shape[1] // self.kv_heads
        self.out = frame.result(dtype, *self.query.shape)

    def run(self) -> None:
        lines = self.table.shape[0]
        # For each line: its first task, its first saved state, and the segments that each KV head has finished.
        plan = self.frame.scratch(torch.int64, lines + 1, 2 + self.kv_heads)
        tasks, states = Variable(0), Variable(0)
        for line in loop(0, lines):
            step = self._step(line)
            self._check(step)
            plan.at(line)[0], plan.at(line)[1] = tasks, states
            for kv_head in loop(0, self.kv_heads):
                plan.at(line)[2 + kv_head] = 0
            tasks.set(tasks + self.kv_heads * step.tiles * step.segments)
            states.set(states + select(step.segments > 1, self.query.shape[1] * step.count * step.segments, 0))
        total, next_task = tasks.get(), plan.at(lines) + 1
        plan.at(lines)[0], next_task[0] = total, 0
        saved = self.frame.scratch(torch.float32, states.get(), self.state_size)

        writes = lines * self.kv_heads
        for write in ir.parallel(writes, grain=select(self.key.shape[0] > 4, 1, writes)):
            self._write(self._step(write // self.kv_heads), write % self.kv_heads)

        for _ in ir.parallel(minimum(self.frame.threads(), total)):
            line, task = Variable(0), Variable(next_task.increment())
            with ir.repeat_while(lambda: task < total):
                with ir.repeat_while(lambda: task >= plan.at(line + 1)[0]):
                    line.set(line + 1)
                entry = plan.at(line)
                self._task(self._step(line), task - entry[0], saved.at(entry[1]), entry + 2)
                task.set(next_task.increment())

    def _step(self, line: Value) -> Step:
        entries = self.table.at(line)
        first, count, position = (entries[column] for column in range(TABLE_HEADER))
        tiles = ceil_div(count * self.group, self.tile_rows)
        pages = ceil_div(position + count, PAGE_TOKENS) - self._first_page(position)
        segments = select(tiles.equals(1), ceil_div(pages, SEGMENT_PAGES), 1)
        return Step(first, count, position, entries + TABLE_HEADER, tiles, segments)

    def _first_page(self, position: Value) -> Value:
        return maximum(position - self.window + 1, 0) // PAGE_TOKENS

    def _check(self, step: Step) -> None:
        with when(step.count.equals(0).equals(0)):
            pages = ceil_div(step.position + step.count, PAGE_TOKENS)
            bad = ((step.first | step.count | step.position) < 0) | (step.first + step.count > self.query.shape[0])
            self.frame.refuse(bad, "a line of the attention table names rows that do not exist")
            self.frame.refuse(TABLE_HEADER + pages > self.table.shape[1], "the attention table has too few pages")
            for page in loop(self._first_page(step.position), pages):
                known = step.pages[page].is_index_below(self.cache.shape[0])
                self.frame.refuse(known.equals(0), "the attention table names a page outside the cache")

    def _write(self, step: Step, kv_head: Value) -> None:
        depth = self.depth
        for token in loop(0, step.count):
            page, slot = step.pages[(step.position + token) // PAGE_TOKENS], (step.position + token) % PAGE_TOKENS
            key, value = self.key.at(step.first + token, kv_head), self.value.at(step.first + token, kv_head)
            keys = self.cache.at(page, 0, kv_head) + slot * depth
            values = self.cache.at(page, 1, kv_head) + slot // depth * (self.dim * depth) + slot % depth
            for index in loop(0, self.dim, depth):
                (keys + index * PAGE_TOKENS).store((key + index).load(depth))
                for offset in range(depth):
                    values[(index + offset) * depth] = value[index + offset]

    def _task(self, step: Step, task: Value, saved: Pointer, finished: Pointer) -> None:
        per_head, queries = step.tiles * step.segments, step.count * self.group
        kv_head, segment = task // per_head, task % step.segments
        index = step.tiles - 1 - task % per_head // step.segments  # the longest first
        start = index * queries // step.tiles
        tile = Tile(step, kv_head, start, (index + 1) * queries // step.tiles - start)
        first = self._first_page(self._position(tile, 0))
        pages = self._position(tile, tile.height - 1) // PAGE_TOKENS + 1 - first

        size = tile.height * self.state_size
        own = Pointer.on_stack(torch.float32, self.tile_rows * self.state_size)
        states = own.unless(step.segments > 1, saved + kv_head * step.segments * size)
        begin, end = (first + (segment + offset) * pages // step.segments for offset in (0, 1))
        self._attend(tile, begin, end, states + segment * size)
        done = Variable(1)
        with when(step.segments > 1):
            done.set((finished + kv_head).increment() + 1)
        with when(done.equals(step.segments)):
            for row in loop(0, tile.height):
                self._finish(states + row * self.state_size, step.segments, size, self.out.at(*self._query(tile, row)))

    def _position(self, tile: Tile, row: Value | int) -> Value:
        return tile.step.position + (tile.start + row) // self.group

    def _query(self, tile: Tile, row: Value) -> tuple[Value, Value]:
        """Its token's row and its head."""
        index = tile.start + row
        return tile.step.first + index // self.group, tile.kv_head * self.group + index % self.group

    def _attend(self, tile: Tile, begin: Value, end: Value, states: Pointer) -> None:
        """Runs over pages `begin` to `end`. Scoring prefetches a chunk's values, and weighing the next one's keys."""
        multiplier, depth, dim = self.multiplier, self.depth, self.dim
        queries = Pointer.on_stack(multiplier.operand_dtype, self.tile_rows * self.sum_at)
        scores = Pointer.on_stack(torch.float32, self.tile_rows * CHUNK)
        weights = Pointer.on_stack(multiplier.operand_dtype, self.tile_rows * CHUNK)

        def page_at(page: Value, half: int) -> Pointer:
            return self.cache.at(tile.step.pages[minimum(page, end - 1)], half, tile.kv_head)

        with when(tile.step.tiles.equals(1)):
            for page in loop(begin, minimum(begin + CHUNK_PAGES, end)):
                page_at(page, 0).prefetch(PAGE_TOKENS * dim * self.dtype.itemsize)
        for row in loop(0, tile.height):
            query, state = self.query.at(*self._query(tile, row)), states + row * self.state_size
            for index in range(0, dim, LANES):
                (queries + row * self.sum_at + index).store(multiplier.convert((query + index).load(count=dim - index)))
            for index in range(0, self.highest_at, LANES):
                (state + index).store(zero())
            state[self.highest_at] = LOWEST

        for chunk in loop(begin, end, CHUNK_PAGES):
            pages = minimum(end - chunk, CHUNK_PAGES)
            for height in cases(tile.height, self.tile_rows):
                for page in loop(0, pages, self.vectors):
                    keys, values = ([page_at(chunk + page + v, half) for v in range(self.vectors)] for half in (0, 1))
                    sums = zero_tile(height, self.vectors)
                    for index in loop(0, dim, depth):
                        for ahead in values:
                            (ahead + index * PAGE_TOKENS).prefetch()
                        right = [multiplier.operand(key + index * PAGE_TOKENS) for key in keys]
                        multiplier.accumulate(sums, queries + index, self.sum_at, right)
                    for offset, total in _places(sums, CHUNK):
                        (scores + page * PAGE_TOKENS + offset).store(total)

            for row in loop(0, tile.height):
                state = states + row * self.state_size
                self._softmax(tile, row, chunk, pages, scores + row * CHUNK, weights + row * CHUNK, state)

            last, cleaned = self._position(tile, tile.height - 1), Pointer.on_stack(self.dtype, PAGE_TOKENS * dim)
            with when((chunk + pages) * PAGE_TOKENS > last):
                self._copy_values(page_at(end - 1, 1), last % PAGE_TOKENS, cleaned)
            for height in cases(tile.height, self.tile_rows):
                for column, lanes in self._slabs():
                    sums = zero_tile(height, len(lanes))
                    for offset, total in _places(sums, self.state_size):
                        total.set((states + column + offset).load())
                    for page in loop(0, pages):
                        index = chunk + page
                        source = page_at(index, 1).unless(index.equals(last // PAGE_TOKENS), cleaned)
                        ahead = page_at(index + CHUNK_PAGES, 0)
                        for token in loop(0, PAGE_TOKENS, depth):
                            places = [token * dim + (column + v * LANES) * depth for v in range(len(lanes))]
                            for place in places:
                                (ahead + place).prefetch()
                            right = [multiplier.operand(source + at, n) for at, n in zip(places, lanes, strict=True)]
                            multiplier.accumulate(sums, weights + page * PAGE_TOKENS + token, CHUNK, right)
                    for offset, total in _places(sums, self.state_size):
                        (states + column + offset).store(total)

    def _slabs(self) -> Iterator[tuple[Value | int, list[int]]]:
        """Cuts a head into tiles' widths: the first column of each, and the lanes of its vectors."""
        width = self.vectors * LANES
        whole = self.dim // width * width
        if whole:
            for column in loop(0, whole, width):
                yield column, [LANES] * self.vectors
        if whole < self.dim:
            yield whole, [min(LANES, self.dim - column) for column in range(whole, self.dim, LANES)]

    def _copy_values(self, page: Pointer, last: Value, copy: Pointer) -> None:
        """With zeros after token `last`: a weight of zero would not hide a stale NaN."""
        size = self.dim * self.depth
        for token in loop(0, PAGE_TOKENS, self.depth):
            keep = ir.vector([lane % self.depth for lane in range(LANES)]) <= (last - token).to("i32")
            for index in range(0, size, LANES):
                values = (page + token * self.dim + index).load(count=size - index)
                (copy + token * self.dim + index).store(select(keep, values, 0), size - index)

    def _softmax(
        self, tile: Tile, row: Value, chunk: Value, pages: Value, scores: Pointer, weights: Pointer, state: Pointer
    ) -> None:
        """Turns one query's scores in a chunk into weights, and rescales its state to match. In base 2."""
        distances = (self._position(tile, row) - chunk * PAGE_TOKENS).to("i32") - ir.vector(range(LANES))
        slope = None if self.slopes is None else self.slopes[self._query(tile, row)[1]] * LOG2_E
        before = state[self.highest_at]
        highs = Variable(before.splat(LANES))
        for token in loop(0, pages * PAGE_TOKENS, LANES):
            score, distance = (scores + token).load(), distances - token.to("i32")
            if self.capped:
                score = tanh(score * (self.scale / self.softcap)) * (self.softcap * LOG2_E)
            else:
                score *= self.scale * LOG2_E
            if slope is not None:
                score -= slope * distance.to("float")
            score = select(distance.is_index_below(self.window.to("i32")), score, -torch.inf)
            (scores + token).store(score)
            highs.set(maximum(highs, score))

        state[self.highest_at] = highest = highs.fold(maximum)
        shrink = exp2(before - highest)
        for index in range(0, self.sum_at, LANES):
            (state + index).store((state + index).load() * shrink)
        total = Variable((state + self.sum_at).load() * shrink)
        for token in loop(0, pages * PAGE_TOKENS, LANES):
            weight = exp2((scores + token).load() - highest, degree=6 if self.dtype == torch.float32 else 4)
            (weights + token).store(self.multiplier.narrow(weight, weights.dtype))
            total.set(total + weight)
        (state + self.sum_at).store(total)

    def _finish(self, first: Pointer, segments: Value, stride: Value, out: Pointer) -> None:
        """Merges one query's states, `stride` apart, into its output."""
        highest = Variable(LOWEST)
        for segment in loop(0, segments):
            highest.set(maximum(highest, first[segment * stride + self.highest_at]))
        (merged,) = zero_tile(1, self.highest_at // LANES)
        for segment in loop(0, segments):
            state = first + segment * stride
            shrink = exp2(state[self.highest_at] - highest)
            for index, total in enumerate(merged):
                total.set(total + (state + index * LANES).load() * shrink)
        inverse = 1.0 / merged.pop().fold(Value.__add__)
        for index, total in enumerate(merged):
            (out + index * LANES).store(self.multiplier.narrow(total * inverse, self.dtype), self.dim - index * LANES)


def _places(sums: list[list[Variable]], stride: int) -> list[tuple[int, Variable]]:
    return [
        (row * stride + index * LANES, total) for row, totals in enumerate(sums) for index, total in enumerate(totals)
    ]
