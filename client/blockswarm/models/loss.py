"""transformers' causal loss, a few rows at a time.

The stock function makes four float32 tensors the size of the logits, which on a client's CPU costs more than the
head itself. This one makes only the gradient, in the logits' own dtype.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

IGNORED = -100
CHUNK_ELEMENTS = {"cpu": 1 << 19}  # elsewhere launches cost more than cache misses
LARGE_CHUNK = 1 << 26


def causal_loss(logits: Tensor, labels: Tensor, shifted: Tensor | None, count: Tensor | int | None) -> Tensor:
    """The mean over the labels that count, or with `count`, their sum divided by it."""
    targets = (F.pad(labels[..., 1:], (0, 1), value=IGNORED) if shifted is None else shifted).flatten()
    targets = targets.to(logits.device)
    losses = _CrossEntropy.apply(logits.flatten(0, -2), targets.masked_fill(targets == IGNORED, 0))
    total = losses.where(targets != IGNORED, 0).sum()
    return total / torch.as_tensor((targets != IGNORED).sum() if count is None else count).to(total.device)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.rows = max(1, CHUNK_ELEMENTS.get(logits.device.type, LARGE_CHUNK) // logits.shape[1])
        chunks = zip(logits.split(ctx.rows), targets.split(ctx.rows), strict=True)
        return torch.cat([F.cross_entropy(chunk.float(), wanted, reduction="none") for chunk, wanted in chunks])

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        logits, targets = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        columns = logits, gradient, targets[:, None], weights[:, None]
        for chunk, out, wanted, weight in zip(*(column.split(ctx.rows) for column in columns), strict=True):
            out.copy_(chunk.softmax(1, dtype=torch.float32).mul_(weight).scatter_add_(1, wanted, -weight))
        return gradient, None
