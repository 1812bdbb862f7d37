"""transformers' causal loss, a few rows at a time.

The stock function makes four float32 tensors the size of the logits, which on a client's CPU costs more than the
head itself. This one makes only the gradient, in the logits' own dtype.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from blockswarm.models.logits import Recycler

IGNORED = -100
CHUNK_ELEMENTS = {"cpu": 1 << 20}  # elsewhere launches cost more than cache misses
LARGE_CHUNK = 1 << 26


def causal_loss(
    logits: Tensor, labels: Tensor, shifted: Tensor | None, count: Tensor | int | None, memory: Recycler
) -> Tensor:
    """The mean over the labels that count, or with `count`, their sum divided by it."""
    targets = (F.pad(labels[..., 1:], (0, 1), value=IGNORED) if shifted is None else shifted).flatten()
    targets = targets.to(logits.device)
    losses = _CrossEntropy.apply(logits.flatten(0, -2), targets.masked_fill(targets == IGNORED, 0), memory)
    total = losses.where(targets != IGNORED, 0).sum()
    return total / torch.as_tensor((targets != IGNORED).sum() if count is None else count).to(total.device)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, memory: Recycler) -> Tensor:
        ctx.memory = memory
        ctx.save_for_backward(logits, targets)
        chosen = logits.new_empty(len(logits), 1, dtype=torch.float32)
        for rows, chunk in _in_float32(logits):
            torch.gather(torch.log_softmax(chunk, 1, out=chunk), 1, targets[rows, None], out=chosen[rows])
        return -chosen[:, 0]

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None, None]:
        logits, targets = ctx.saved_tensors
        gradient = ctx.memory.empty(logits, logits.shape)
        for rows, chunk in _in_float32(logits):
            weight = weights[rows, None]
            gradient[rows] = (
                torch.softmax(chunk, 1, out=chunk).mul_(weight).scatter_add_(1, targets[rows, None], -weight)
            )
        return gradient, None, None


def _in_float32(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Chunks of rows, each copied over the last: fresh memory would cost more in page faults than the softmax does."""
    step = max(1, CHUNK_ELEMENTS.get(logits.device.type, LARGE_CHUNK) // logits.shape[1])
    buffer = torch.empty_like(logits[:step], dtype=torch.float32, memory_format=torch.contiguous_format)
    for start in range(0, len(logits), step):
        chunk = logits[start : start + step]
        yield slice(start, start + step), buffer[: len(chunk)].copy_(chunk)
