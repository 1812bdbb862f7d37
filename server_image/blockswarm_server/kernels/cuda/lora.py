"""LoRA for a batch whose rows use different adapters.

Every row is multiplied by all slots' `down`, side by side, where each slot fills columns of its own. A kernel then
takes each tile of rows through the `up` of just the slots that occur in it. It selects a row's result, and never masks
by multiplying, so NaN in one slot reaches no other. The zeros that pad an adapter's rank leave its sums as they are.
"""

# Triton gives a meaning of its own to annotations on a kernel's parameters.
# mypy: allow-untyped-defs

from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockswarm_server.kernels.cuda.linear import multiply_bank

BLOCK_ROWS, BLOCK_RANK, BLOCK_OUT = 16, 16, 128


@triton.jit(do_not_specialize=["low", "slots", "count", "low_row", "rank", "part", "parts"])
def _expand(
    low, up, slots, base, out, count, low_row, rank, part, parts, start, end, width,
    BLOCK_ROWS: tl.constexpr, BLOCK_RANK: tl.constexpr, BLOCK_OUT: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    outputs = start + tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    chosen = tl.load(slots + rows, rows < count, -1)
    result = tl.zeros([BLOCK_ROWS, BLOCK_OUT], tl.float32)
    slot = tl.max(chosen, 0)
    while slot >= 0:
        mine = (chosen == slot)[:, None]
        lows = low + rows[:, None] * low_row + (slot * parts + part) * rank
        ups = up + slot.to(tl.int64) * rank * width + outputs
        sums = tl.zeros([BLOCK_ROWS, BLOCK_OUT], tl.float32)
        for first in range(0, rank, BLOCK_RANK):
            ranks = first + tl.arange(0, BLOCK_RANK)
            left = tl.load(lows + ranks[None, :], mine & (ranks < rank)[None, :], 0.0)
            right = tl.load(ups + ranks[:, None] * width, (ranks < rank)[:, None] & (outputs < end), 0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        result = tl.where(mine, sums, result)
        slot = tl.max(tl.where(chosen < slot, chosen, -1), 0)
    places, mask = rows[:, None] * width + outputs, (rows < count)[:, None] & (outputs < end)
    before = tl.load(base + places, mask).to(tl.float32)
    tl.store(out + places, tl.where((chosen >= 0)[:, None], before + result, before), mask)


@torch.library.custom_op("blockswarm_cuda::adapt", mutates_args=())
def adapt(x: Tensor, base: Tensor, down: Tensor, up: Tensor, bounds: list[int], slots: Tensor) -> Tensor:
    """As `reference.adapt`."""
    rows, (_, parts, rank, _), width = len(x), down.shape, up.shape[-1]
    low, out = multiply_bank(x, down.flatten(0, 2)), x.new_empty(rows, width)
    up, slots, base = up.contiguous(), slots.contiguous(), base.contiguous()
    for part, (start, end) in enumerate(pairwise(bounds)):
        _expand[triton.cdiv(rows, BLOCK_ROWS), triton.cdiv(end - start, BLOCK_OUT)](
            low, up, slots, base, out, rows, low.stride(0), rank, part, parts, start, end, width,
            BLOCK_ROWS, BLOCK_RANK, BLOCK_OUT,
        )  # fmt: skip
    return out


@adapt.register_fake
def _(x: Tensor, base: Tensor, *_: object) -> Tensor:
    return x.new_empty(base.shape)
