"""Attention in a training pass, where rows are packed end to end and may continue a shared parent."""

from collections.abc import Callable
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from blockswarm.protocol import Row
from blockswarm_server.kernels.reference import attention


class Rows:
    """A parent and its children attend as one family, under a mask that hides the children from each other."""

    def __init__(self, rows: list[Row], rope_offset: Callable[[int], int], device: torch.device) -> None:
        bounds = list(pairwise(accumulate((row.length for row in rows), initial=0)))
        families: dict[int, list[int]] = {}
        for index, row in enumerate(rows):
            families.setdefault(index if row.parent is None else row.parent, []).append(index)
        self._starts = torch.tensor([bounds[parent][0] for parent in families], device=device)
        self.positions = torch.empty(bounds[-1][1], dtype=torch.int64, device=device)
        self._distances: list[Tensor] = []
        order: list[int] = []
        for parent, members in families.items():
            tokens = [token for member in members for token in range(*bounds[member])]
            firsts = {member: 0 if member == parent else rows[parent].length for member in members}
            places = [(member, firsts[member] + step) for member in members for step in range(rows[member].length)]
            if places:
                owners, positions = torch.tensor(places, dtype=torch.int32, device=device).unbind(1)
                visible = (owners[:, None] == owners) | (owners == parent)
                self._distances.append(torch.where(visible, positions[:, None] - positions, -1))
                self.positions[tokens] = positions.long() + rope_offset(int(positions.max()) + 1)
                order += tokens
        self._order = None if order == sorted(order) else torch.tensor(order, device=device)

    def add_at_starts(self, hidden: Tensor, prompt: Tensor) -> Tensor:
        tokens = (self._starts[:, None] + torch.arange(len(prompt), device=hidden.device)).flatten()
        return hidden.index_add(0, tokens, prompt.repeat(len(self._starts), 1).to(hidden.dtype))

    def attend(
        self, window: int, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float, slopes: Tensor | None
    ) -> Tensor:
        sizes = [len(distance) for distance in self._distances]
        queries, keys, values = (
            (x if self._order is None else x[self._order]).split(sizes) for x in (query, key, value)
        )
        families = zip(queries, keys, values, self._distances, strict=True)
        out = torch.cat([attention(*family, scale, window, cap, slopes) for family in families])
        return out if self._order is None else out[self._order.argsort()]
