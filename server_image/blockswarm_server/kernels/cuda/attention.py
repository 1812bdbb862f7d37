"""Paged attention: one kernel writes the cache, one attends, and one merges contexts that were split.

A program takes a tile of one line's (token, head) pairs that share a KV head, so it reads each key once for all of
them. Only the device knows how long a line is. The grid is sized for the longest line that the shapes suggest, and
programs stride over a line's tiles, which keeps any other table right as well.
"""

# Triton gives a meaning of its own to annotations on a kernel's parameters.
# mypy: allow-untyped-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockswarm.protocol import PAGE_TOKENS, STEP_TOKENS
from blockswarm_server.kernels.cuda.card import await_inputs, card_of
from blockswarm_server.kernels.reference import TABLE_HEADER

DECODE_TOKENS = 16  # a batch whose lines are no longer than this has its contexts split over programs
MAX_SPLITS = 32

HEADER = tl.constexpr(TABLE_HEADER)
PAGE = tl.constexpr(PAGE_TOKENS)
LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in base 2, whose power is one instruction


@triton.jit
def _key_offsets(line, positions, mask, kv_head, page_stride, DIM: tl.constexpr):
    """Where each position's key starts in the cache. Its value is half a page further on."""
    pages = tl.load(line + HEADER + positions // PAGE, mask, 0)
    return pages.to(tl.int64) * page_stride + (kv_head * PAGE + positions % PAGE) * DIM


@triton.jit(
    do_not_specialize=["key", "value", "table", "key_row", "key_head", "value_row", "value_head", "line_stride"]
)
def _write(
    key, value, cache, table, key_row, key_head, value_row, value_head, page_stride, line_stride,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    await_inputs(launch_pdl)
    line, kv_head = table + tl.program_id(0) * line_stride, tl.program_id(1)
    first, count, position = tl.load(line), tl.load(line + 1), tl.load(line + 2)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    for start in range(tl.program_id(2) * PAGE, count, tl.num_programs(2) * PAGE):
        tokens = start + tl.arange(0, PAGE)
        rows = (first + tokens).to(tl.int64)[:, None]
        mask = (tokens < count)[:, None] & (dims < DIM)
        target = (
            cache + _key_offsets(line, position + tokens, tokens < count, kv_head, page_stride, DIM)[:, None] + dims
        )
        keys = tl.load(key + rows * key_row + kv_head * key_head + dims, mask)
        values = tl.load(value + rows * value_row + kv_head * value_head + dims, mask)
        tl.store(target, keys, mask)
        tl.store(target + KV_HEADS * PAGE * DIM, values, mask)


@triton.jit(
    do_not_specialize=["query", "table", "slopes", "query_row", "query_head", "line_stride", "window", "splits"]
)
def _attend(
    query, cache, table, slopes, out, log_sums, query_row, query_head, page_stride, line_stride, scale, window, splits,
    SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_KEYS: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """Fills `out` [tokens, heads, splits, dim] and, if given, the log of each softmax's denominator."""
    await_inputs(launch_pdl)
    line = table + tl.program_id(0) * line_stride
    kv_head, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    first, count, position = tl.load(line), tl.load(line + 1), tl.load(line + 2)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    cap: tl.constexpr = SOFTCAP * LOG2_E
    for tile in range(tl.program_id(2) * BLOCK_PAIRS, count * GROUP, tl.num_programs(2) * BLOCK_PAIRS):
        pairs = tile + tl.arange(0, BLOCK_PAIRS)
        tokens, heads = pairs // GROUP, kv_head * GROUP + pairs % GROUP
        rows = (first + tokens).to(tl.int64)
        mask = (tokens < count)[:, None] & (dims < DIM)
        queries = tl.load(query + (rows * query_row + heads * query_head)[:, None] + dims, mask, 0.0)
        if slopes is not None:
            slope = tl.load(slopes + heads)[:, None] * LOG2_E

        # The tile sees the keys from `low` up to `high`, and this program takes one share of them.
        earliest = position + tile // GROUP
        low = tl.maximum(earliest - window + 1, 0)
        high = position + tl.minimum((tile + BLOCK_PAIRS - 1) // GROUP + 1, count)
        share = tl.cdiv(high - low, splits * BLOCK_KEYS) * BLOCK_KEYS
        low += split * share
        high = tl.minimum(low + share, high)

        peak = tl.full([BLOCK_PAIRS], -1e30, tl.float32)  # finite, so that a row which sees no key stays free of NaN
        total = tl.zeros([BLOCK_PAIRS], tl.float32)
        mixed = tl.zeros([BLOCK_PAIRS, BLOCK_DIM], tl.float32)
        for start in range(low, high, BLOCK_KEYS):
            positions = start + tl.arange(0, BLOCK_KEYS)
            written = positions < high  # what lies beyond may be NaN, which a weight of zero would not cancel
            source = cache + _key_offsets(line, positions, written, kv_head, page_stride, DIM)[:, None] + dims
            keys = tl.load(source, written[:, None] & (dims < DIM), 0.0)
            values = tl.load(source + KV_HEADS * PAGE * DIM, written[:, None] & (dims < DIM), 0.0)

            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale * LOG2_E)
            if SOFTCAP > 0:
                scores = (2 * tl.sigmoid(scores * (2 / cap)) - 1) * cap  # tanh
            distance = (position + tokens)[:, None] - positions[None, :]
            if slopes is not None:
                scores -= slope * distance
            if start + BLOCK_KEYS > earliest or earliest + BLOCK_PAIRS - start >= window:
                scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
            peak = new_peak

        total = tl.maximum(total, 1e-30)
        index = (rows * (KV_HEADS * GROUP) + heads) * splits + split
        tl.store(out + index[:, None] * DIM + dims, mixed / total[:, None], mask)
        if log_sums is not None:
            tl.store(log_sums + index, peak + tl.log2(total), tokens < count)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts, log_sums, out, splits, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    await_inputs(launch_pdl)
    pair = tl.program_id(0).to(tl.int64)
    split, dims = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    index = pair * splits + split
    logs = tl.load(log_sums + index, split < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    values = tl.load(
        parts + index[:, None] * DIM + dims[None, :], (split < splits)[:, None] & (dims < DIM)[None, :], 0.0
    )
    tl.store(out + pair * DIM + dims, tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0), dims < DIM)


@torch.library.custom_op("blockswarm_cuda::attend", mutates_args=["cache"])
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
    """As `reference.attend`."""
    (tokens, heads, dim), kv_heads, lines = query.shape, key.shape[1], len(table)
    out = query.new_empty(query.shape)
    if not tokens or not lines:
        return out
    card, group = card_of(query.device), heads // kv_heads
    longest = min(max(tokens - lines + 1, 1), STEP_TOKENS)
    block_dim = max(triton.next_power_of_2(dim), 16)
    strides = cache.stride(0), table.stride(0)
    _write[lines, kv_heads, triton.cdiv(longest, PAGE_TOKENS)](
        key, value, cache, table, *key.stride()[:2], *value.stride()[:2], *strides, kv_heads, dim, block_dim,
        launch_pdl=card.launches_early,
    )  # fmt: skip

    decoding, fast = longest <= DECODE_TOKENS, card.has_tensor_cores(query.dtype)
    block_pairs = 64 if fast and not decoding else 16
    block_keys = (64 if block_dim <= 128 else 32) if fast else 16
    splits, parts, log_sums = 1, out, None
    if decoding:
        splits = min(triton.cdiv(card.programs, lines * kv_heads), MAX_SPLITS)
        parts = query.new_empty(tokens, heads, splits, dim, dtype=torch.float32)
        log_sums = query.new_empty(tokens, heads, splits, dtype=torch.float32)
    _attend[lines, kv_heads * splits, triton.cdiv(longest * group, block_pairs)](
        query, cache, table, slopes, parts, log_sums, *query.stride()[:2], *strides, scale, window or 2**31 - 1, splits,
        softcap, kv_heads, group, dim, block_dim, block_pairs, block_keys,
        num_warps=4 if block_dim <= 128 else 8, num_stages=2, launch_pdl=card.launches_early,
    )  # fmt: skip
    if decoding:
        _merge[(tokens * heads,)](
            parts, log_sums, out, splits, dim, block_dim, MAX_SPLITS, launch_pdl=card.launches_early
        )
    return out


@attend.register_fake
def _(query: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.shape)
