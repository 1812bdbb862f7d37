"""Attention in a training pass, where rows are packed end to end and may continue a shared parent.

A row, or a pool of short siblings, attends under a mask of its own. Pools of about one size are padded to one shape and
attend in one call, since on small products a call costs more than its arithmetic. On a CPU two plain products beat
torch's fused kernel and its backward, so they are used while their scores fit in memory; a long row is then cut into
parts, each of which leaves out the keys after it.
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
PART_TOKENS = 256


class _Pool(NamedTuple):
    parts: list[int]  # whose tokens are the queries
    seen: list[int]  # whose tokens are the keys: the parent's parts, and the rows' own so far
    distance: Tensor  # [queries, keys]


class _Stack(NamedTuple):
    pools: list[_Pool]
    distance: Tensor  # [pools, queries, keys]


def first_positions(rows: Sequence[Row]) -> list[int]:
    """Where each row starts in its text: after its parent, if it has one."""
    return [0 if row.parent is None else rows[row.parent].length for row in rows]


class Rows:
    def __init__(
        self, rows: list[Row], rope_offset: Callable[[int], int], device: torch.device, explicit: bool
    ) -> None:
        """`explicit` has attention's scores written out."""
        self._explicit, lengths = explicit, [row.length for row in rows]
        firsts = first_positions(rows)
        positions = [torch.arange(first, first + row.length) for first, row in zip(firsts, rows, strict=True)]
        longest: dict[int, int] = {}  # by parent
        pooled: list[list[int]] = []
        for index, row in enumerate(rows):
            root = index if row.parent is None else row.parent
            longest[root] = max(longest.get(root, 0), firsts[index] + row.length)
            sibling = row.parent is not None and rows[pooled[-1][-1]].parent == row.parent
            if sibling and sum(lengths[member] for member in pooled[-1]) + row.length <= POOL_TOKENS:
                pooled[-1].append(index)
            else:
                pooled.append([index])

        self._sizes: list[int] = []  # of the parts
        parts: list[range] = []  # by row
        for length in lengths:
            sizes = [min(PART_TOKENS, length - at) for at in range(0, length, PART_TOKENS)] if explicit else [length]
            parts.append(range(len(self._sizes), len(self._sizes) + len(sizes)))
            self._sizes += sizes
        places = torch.cat(positions).int().split(self._sizes)
        owners = torch.arange(len(rows)).repeat_interleave(torch.tensor(lengths)).split(self._sizes)

        def pool(asking: list[int], before: list[int], parent: int | None) -> _Pool:
            seen = [*(() if parent is None else parts[parent]), *before, *asking]
            place, owner = (torch.cat([each[part] for part in seen]) for each in (places, owners))
            own = len(place) - sum(self._sizes[part] for part in asking)  # where the queries start among the keys
            visible = (owner[own:, None] == owner) | (False if parent is None else owner == parent)
            return _Pool(asking, seen, torch.where(visible, place[own:, None] - place, -1))

        pools = []
        for members in pooled:
            own, parent = [part for row in members for part in parts[row] if self._sizes[part]], rows[members[0]].parent
            if len(members) == 1:
                pools += [pool([part], own[:at], parent) for at, part in enumerate(own)]
            elif own:
                pools.append(pool(own, [], parent))
        self._stacks = [_stack(alike, device) for alike in _by_size(pools)]
        offsets = [rope_offset(longest[index if row.parent is None else row.parent]) for index, row in enumerate(rows)]
        self.positions = torch.cat([own + offset for own, offset in zip(positions, offsets, strict=True)]).to(device)
        ends = list(accumulate(lengths, initial=0))
        self._starts = torch.tensor([ends[parent] for parent in longest], device=device)

    def add_at_starts(self, hidden: Tensor, prompt: Tensor) -> Tensor:
        tokens = (self._starts[:, None] + torch.arange(len(prompt), device=hidden.device)).flatten()
        return hidden.index_add(0, tokens, prompt.repeat(len(self._starts), 1).to(hidden.dtype))

    def attend(
        self, window: int, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float, slopes: Tensor | None
    ) -> Tensor:
        queries, keys, values = (x.split(self._sizes) for x in (query, key, value))
        compute = explicit_attention if self._explicit and slopes is None else attention
        outputs: dict[int, Tensor] = {}  # by each pool's first part
        for pools, distance in self._stacks:
            _, count, length = distance.shape
            parts, seen = [pool.parts for pool in pools], [pool.seen for pool in pools]
            tensors = _padded(queries, parts, count), _padded(keys, seen, length), _padded(values, seen, length)
            out = compute(*tensors, distance, scale, window, cap, slopes)
            for pool, own in zip(pools, out, strict=True):
                outputs[pool.parts[0]] = own if len(pool.distance) == count else own[: len(pool.distance)]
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


def _padded(parts: tuple[Tensor, ...], pools: list[list[int]], length: int) -> Tensor:
    """[pools, length, heads, dim], from each pool's parts and then zeros."""
    pieces = []
    for members in pools:
        pieces += [parts[index] for index in members]
        if missing := length - sum(len(parts[index]) for index in members):
            pieces.append(parts[0].new_zeros(missing, *parts[0].shape[1:]))
    return torch.cat(pieces).unflatten(0, (len(pools), length))
