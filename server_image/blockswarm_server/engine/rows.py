"""Attention in a training pass, where rows are packed end to end and may continue a shared parent.

A row, or a pool of short siblings, attends under a mask of its own. Pools of about one size are padded to one shape and
attend in one call, since on small products a call costs more than its arithmetic.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from blockswarm.protocol import Row
from blockswarm_server.kernels.reference import attention, explicit_attention

POOL_TOKENS = 128  # short children attend together, up to this many tokens, under a mask that keeps them apart
STACK_PAIRS = 1 << 17  # of a query and a key, in the pools that attend in one call
PADDING_PAIRS = 4096  # what a call costs, and so how much padding one more pool in a stack may bring
EXPLICIT_KEYS = 512  # up to here, on a CPU, two plain products beat torch's fused kernel and its backward


class _Pool(NamedTuple):
    rows: list[int]  # whose tokens are the queries
    seen: list[int]  # whose tokens are the keys: the rows, after their parent
    distance: Tensor  # [queries, keys]


class _Stack(NamedTuple):
    pools: list[_Pool]
    distance: Tensor  # [pools, queries, keys]


def first_positions(rows: Sequence[Row]) -> list[int]:
    """Where each row starts in its text: after its parent, if it has one."""
    return [0 if row.parent is None else rows[row.parent].length for row in rows]


class Rows:
    def __init__(self, rows: list[Row], rope_offset: Callable[[int], int], device: torch.device) -> None:
        self._lengths = [row.length for row in rows]
        firsts = first_positions(rows)
        positions = [torch.arange(first, first + row.length) for first, row in zip(firsts, rows, strict=True)]
        longest: dict[int, int] = {}  # by parent
        pooled: list[list[int]] = []
        for index, row in enumerate(rows):
            parent = index if row.parent is None else row.parent
            longest[parent] = max(longest.get(parent, 0), firsts[index] + row.length)
            sibling = row.parent is not None and rows[pooled[-1][-1]].parent == row.parent
            if sibling and sum(self._lengths[member] for member in pooled[-1]) + row.length <= POOL_TOKENS:
                pooled[-1].append(index)
            else:
                pooled.append([index])

        def pool(members: list[int]) -> _Pool:
            parent = rows[members[0]].parent
            seen = members if parent is None else [parent, *members]
            places = torch.cat([positions[index] for index in seen]).int()
            owners = torch.cat([torch.full((self._lengths[index],), index) for index in seen])
            own = firsts[members[0]]  # where the queries start among the keys
            visible = (owners[own:, None] == owners) | (owners == seen[0] if own else False)
            return _Pool(members, seen, torch.where(visible, places[own:, None] - places, -1))

        pools = [pool(members) for members in pooled if any(self._lengths[member] for member in members)]
        self._stacks = [_stack(alike, device) for alike in _by_size(pools)]
        offsets = [rope_offset(longest[index if row.parent is None else row.parent]) for index, row in enumerate(rows)]
        self.positions = torch.cat([own + offset for own, offset in zip(positions, offsets, strict=True)]).to(device)
        ends = list(accumulate(self._lengths, initial=0))
        self._starts = torch.tensor([ends[parent] for parent in longest], device=device)

    @property
    def kept_scores(self) -> int:
        """How many attention weights of each head a block's graph may keep."""
        return sum(stack.distance.numel() for stack in self._stacks)

    def add_at_starts(self, hidden: Tensor, prompt: Tensor) -> Tensor:
        tokens = (self._starts[:, None] + torch.arange(len(prompt), device=hidden.device)).flatten()
        return hidden.index_add(0, tokens, prompt.repeat(len(self._starts), 1).to(hidden.dtype))

    def attend(
        self, window: int, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float, slopes: Tensor | None
    ) -> Tensor:
        queries, keys, values = (x.split(self._lengths) for x in (query, key, value))
        outputs: dict[int, Tensor] = {}  # by each pool's first row
        for pools, distance in self._stacks:
            _, count, length = distance.shape
            plain = query.is_cpu and length <= EXPLICIT_KEYS and query.dtype != torch.float16 and slopes is None
            rows, seen = [pool.rows for pool in pools], [pool.seen for pool in pools]
            tensors = _padded(queries, rows, count), _padded(keys, seen, length), _padded(values, seen, length)
            out = (explicit_attention if plain else attention)(*tensors, distance, scale, window, cap, slopes)
            for pool, own in zip(pools, out, strict=True):
                outputs[pool.rows[0]] = own if len(pool.distance) == count else own[: len(pool.distance)]
        return torch.cat([outputs[first] for first in sorted(outputs)])


def _by_size(pools: list[_Pool]) -> list[list[_Pool]]:
    """Runs of pools that gain from attending in one call, the largest first."""
    runs: list[list[_Pool]] = []
    count = length = 0  # the present run's shape
    for pool in sorted(pools, key=lambda pool: pool.distance.shape[::-1], reverse=True):
        fits = len(pool.distance) <= count and count * length - pool.distance.numel() <= PADDING_PAIRS
        if not fits or count * length * (len(runs[-1]) + 1) > STACK_PAIRS:
            runs.append([])
            count, length = pool.distance.shape
        runs[-1].append(pool)
    return runs


def _stack(pools: list[_Pool], device: torch.device) -> _Stack:
    """Padding is hidden from real queries. Its own queries see every key, so that they stay numbers."""
    count, length = pools[0].distance.shape
    widened = [F.pad(pool.distance, (0, length - pool.distance.shape[1]), value=-1) for pool in pools]
    return _Stack(pools, torch.stack([F.pad(own, (0, 0, 0, count - len(own))) for own in widened]).to(device))


def _padded(rows: tuple[Tensor, ...], pools: list[list[int]], length: int) -> Tensor:
    """[pools, length, heads, dim], from each pool's rows and then zeros."""
    parts = []
    for members in pools:
        parts += [rows[index] for index in members]
        if missing := length - sum(len(rows[index]) for index in members):
            parts.append(rows[0].new_zeros(missing, *rows[0].shape[1:]))
    return torch.cat(parts).unflatten(0, (len(pools), length))
