"""Attention in a training pass, where rows are packed end to end and may continue a shared parent."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from blockswarm.protocol import Row
from blockswarm_server.kernels.reference import attention, explicit_attention

POOL_TOKENS = 128  # short children attend together, up to this many tokens, under a mask that keeps them apart
EXPLICIT_KEYS = 512  # up to here, on a CPU, two plain products beat torch's fused kernel and its backward


class _Group(NamedTuple):
    rows: list[int]  # whose tokens are the queries
    seen: list[int]  # whose tokens are the keys: the rows, after their parent
    distance: Tensor


class Rows:
    def __init__(self, rows: list[Row], rope_offset: Callable[[int], int], device: torch.device) -> None:
        self._lengths = [row.length for row in rows]
        firsts = [0 if row.parent is None else rows[row.parent].length for row in rows]
        positions = [torch.arange(first, first + row.length) for first, row in zip(firsts, rows, strict=True)]
        longest: dict[int, int] = {}  # by parent
        pools: list[list[int]] = []
        for index, row in enumerate(rows):
            parent = index if row.parent is None else row.parent
            longest[parent] = max(longest.get(parent, 0), firsts[index] + row.length)
            sibling = row.parent is not None and rows[pools[-1][-1]].parent == row.parent
            if sibling and sum(self._lengths[member] for member in pools[-1]) + row.length <= POOL_TOKENS:
                pools[-1].append(index)
            else:
                pools.append([index])

        def group(members: list[int]) -> _Group:
            parent = rows[members[0]].parent
            seen = members if parent is None else [parent, *members]
            places = torch.cat([positions[index] for index in seen]).int()
            owners = torch.cat([torch.full((self._lengths[index],), index) for index in seen])
            own = firsts[members[0]]  # where the queries start among the keys
            visible = (owners[own:, None] == owners) | (owners == seen[0] if own else False)
            return _Group(members, seen, torch.where(visible, places[own:, None] - places, -1).to(device))

        self._groups = [group(members) for members in pools if any(self._lengths[member] for member in members)]
        offsets = [rope_offset(longest[index if row.parent is None else row.parent]) for index, row in enumerate(rows)]
        self.positions = torch.cat([own + offset for own, offset in zip(positions, offsets, strict=True)]).to(device)
        self._starts = torch.tensor([sum(self._lengths[:parent]) for parent in longest], device=device)

    @property
    def kept_scores(self) -> int:
        """How many attention weights of each head a block's graph may keep."""
        return sum(group.distance.numel() for group in self._groups)

    def add_at_starts(self, hidden: Tensor, prompt: Tensor) -> Tensor:
        tokens = (self._starts[:, None] + torch.arange(len(prompt), device=hidden.device)).flatten()
        return hidden.index_add(0, tokens, prompt.repeat(len(self._starts), 1).to(hidden.dtype))

    def attend(
        self, window: int, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float, slopes: Tensor | None
    ) -> Tensor:
        queries, keys, values = (x.split(self._lengths) for x in (query, key, value))
        outputs = []
        for rows, seen, distance in self._groups:
            tensors = _joined(queries, rows), _joined(keys, seen), _joined(values, seen)
            if query.is_cpu and distance.shape[1] <= EXPLICIT_KEYS and query.dtype != torch.float16 and slopes is None:
                outputs.append(explicit_attention(*tensors, distance, scale, window, cap, slopes))
            else:
                outputs.append(attention(*tensors, distance, scale, window, cap, slopes))
        return torch.cat(outputs)


def _joined(pieces: tuple[Tensor, ...], indices: list[int]) -> Tensor:
    return pieces[indices[0]] if len(indices) == 1 else torch.cat([pieces[index] for index in indices])
