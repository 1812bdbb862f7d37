"""The head on a client, whose logits and their gradient use the same memory at every training step.

malloc gives a block of that size back to the system when it is freed, and the page faults of the next one can cost more
than the head's product does. A GPU has torch's caching allocator for this.
"""

import weakref
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from blockswarm.checkpoint import Checkpoint
from blockswarm.ends import Head

KEPT_BUFFERS, LARGEST_KEPT = 2, 512 << 20


class Recycler:
    """Memory comes back here once no tensor uses it."""

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=KEPT_BUFFERS)

    def empty(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        size = torch.Size(shape).numel() * like.itemsize
        if not like.is_cpu or not 0 < size <= LARGEST_KEPT:
            return like.new_empty(shape)
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = None
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=torch.uint8).numpy()
        weakref.finalize(lent := buffer[:size], self._free.append, buffer)
        return like.new_empty(0).set_(torch.from_numpy(lent).untyped_storage(), 0, shape)


class ClientHead(Head):
    def __init__(self, checkpoint: Checkpoint, skeleton: Any, device: torch.device) -> None:
        super().__init__(checkpoint, skeleton, device)
        self.memory = Recycler()
        self.linear = _Linear(self.linear.weight, self.memory)


class _Linear(nn.Linear):
    def __init__(self, weight: nn.Parameter, memory: Recycler) -> None:
        super().__init__(weight.shape[1], len(weight), bias=False, device="meta")
        self.weight, self._memory = weight, memory

    def forward(self, input: Tensor) -> Tensor:
        plain = self.weight.requires_grad or not input.is_cpu or torch.is_autocast_enabled("cpu")
        if plain or not input.requires_grad:
            return super().forward(input)
        return _Product.apply(input, self.weight, self._memory)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, memory: Recycler) -> Tensor:
        ctx.save_for_backward(weight)
        logits = memory.empty(hidden, (*hidden.shape[:-1], len(weight)))
        torch.mm(hidden.reshape(-1, weight.shape[1]), weight.T, out=logits.view(-1, len(weight)))
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.saved_tensors[0], None, None
