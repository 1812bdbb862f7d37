"""The product of a matrix with one row, which is all that a lone stream asks for.

It is bound by memory only if a weight costs very few instructions, so it uses no tensor cores and no shared memory.
A thread reads a run of 16 bytes from each of a few outputs, and applies the run's scale once, to its sum.
"""

# Triton gives a meaning of its own to annotations on a kernel's parameters.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockswarm_server.kernels.cuda.card import await_inputs, card_of

RUN_BYTES = 16


@triton.jit
def _words(starts, first, STRIDE: tl.constexpr, RUNS: tl.constexpr, BLOCK_RUNS: tl.constexpr):
    """Four words of each run from `first` on, as four tensors: what stays in one thread is summed with no shuffles."""
    index = tl.arange(0, 4 * BLOCK_RUNS)[None, :]
    runs = first + index // 4
    words = tl.load(starts + (runs * STRIDE + index % 4), runs < RUNS, 0)
    even, odd = tl.split(tl.reshape(words, [words.shape[0], BLOCK_RUNS, 2, 2]))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def _take(source, indices):
    """Loaded flat, the values come to the threads that hold their indices, and not by way of shared memory."""
    return tl.reshape(tl.load(source + tl.reshape(indices, [indices.numel])), indices.shape)


@triton.jit
def _half(word, PLACE: tl.constexpr, DTYPE: tl.constexpr):
    if DTYPE.is_bf16():
        return (word & ~0xFFFF if PLACE else word << 16).to(tl.float32, bitcast=True)
    return (word >> PLACE).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)


@triton.jit
def _product(word, x, levels, FORMAT: tl.constexpr, BITS: tl.constexpr, PLACE: tl.constexpr, DTYPE: tl.constexpr):
    """`x` times the code at bit `PLACE`. An integer code counts from its lowest value, and comes out over 2**85."""
    if FORMAT == "none":
        value = _half(word, PLACE, DTYPE)
    elif FORMAT == "nf4":
        value = _take(levels, (word >> PLACE) & 15)
    elif FORMAT == "fp8":  # moved into a float32, the bits read as the value over 2**120
        value = ((word << (24 - PLACE) >> 4) & ~0x780FFFFF).to(tl.float32, bitcast=True) * 2.0**120
    else:
        # A field that is masked where it lies reads as a subnormal float32: itself, times a power of two that `x` makes
        # up for. So a weight costs one logical instruction and one multiply-add.
        fields = (word ^ (~0x77777777 if BITS == 4 else ~0x7F7F7F7F)) >> (PLACE & 16)
        value = (fields & (((1 << BITS) - 1) << (PLACE & 15))).to(tl.float32, bitcast=True)
        x *= 2.0 ** (64 - (PLACE & 15))
    return value * x


@triton.jit
def _weights(
    codes, scales, zeros, outputs, first, WIDTH: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
):  # fmt: skip
    count: tl.constexpr = WIDTH // RUN
    runs = tl.minimum(first + tl.arange(0, BLOCK_RUNS), count - 1)
    groups = outputs * ((WIDTH + GROUP - 1) // GROUP) + runs * RUN // GROUP
    scale = 1.0 if scales is None else _take(scales, groups)
    zero = 0 if zeros is None else _take(zeros, groups).to(tl.int32)
    return _words(codes + outputs * (4 * count), first, 4, count, BLOCK_RUNS), scale, zero


@triton.jit
def _vector(
    x, out, codes, scales, zeros, levels, height,
    FORMAT: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_OUT: tl.constexpr, BLOCK_RUNS: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    run: tl.constexpr = 128 // BITS
    dtype: tl.constexpr = out.dtype.element_ty
    wanted = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    outputs = tl.minimum(wanted, height - 1)[:, None]
    coming = _weights(codes, scales, zeros, outputs, 0, WIDTH, GROUP, run, BLOCK_RUNS)
    await_inputs(launch_pdl)
    totals = tl.zeros([BLOCK_OUT, BLOCK_RUNS], tl.float32)
    for first in range(0, WIDTH // run, BLOCK_RUNS):
        words, scale, zero = coming
        coming = _weights(codes, scales, zeros, outputs, first + BLOCK_RUNS, WIDTH, GROUP, run, BLOCK_RUNS)
        sums, plain = tl.zeros_like(totals), tl.zeros([1, BLOCK_RUNS], tl.float32)
        for column in tl.static_range(run):
            if column % 8 == 0:
                pairs = _words(x + column // 2, first, run // 2, WIDTH // run, BLOCK_RUNS)
            value = _half(pairs[column % 8 // 2], column % 2 * 16, dtype)
            sums += _product(words[column * BITS // 32], value, levels, FORMAT, BITS, column * BITS % 32, dtype)
            plain += value
        if FORMAT == "int4" or FORMAT == "int8":
            sums = sums * 2.0**85 - (zero + (1 << (BITS - 1))) * plain
        totals += sums * scale
    tl.store(out + wanted, tl.sum(totals, 1), wanted < height)


def takes(x: Tensor, codes: Tensor, group: int) -> bool:
    """Whether `x` is one row, and the matrix is of whole runs that each lie in one group."""
    (rows, width), row_bytes = x.shape, codes.shape[1] * codes.itemsize
    if rows != 1 or row_bytes % RUN_BYTES or width % codes.shape[1] or x.itemsize != 2 or codes.nbytes >> 33:
        return False
    return group >= width or group % (RUN_BYTES * width // row_bytes) == 0


def multiply_row(
    x: Tensor, codes: Tensor, scales: Tensor | None, zeros: Tensor | None, levels: Tensor, format: str, group: int
) -> Tensor:
    height, width, words = len(codes), x.shape[1], codes.view(torch.int32)
    out, (block_out, warps) = x.new_empty(1, height), (1, 8) if scales is None else (4, 4)
    warps = min(warps, triton.next_power_of_2(triton.cdiv(words.shape[1], 4 * 32)))
    bits, pairs = 32 * words.shape[1] // width, x.contiguous().view(torch.int32)
    _vector[(triton.cdiv(height, block_out),)](
        pairs, out, words, scales, zeros, levels, height, format, bits, width, group or width, block_out, 32 * warps,
        num_warps=warps, launch_pdl=card_of(x.device).launches_early,
    )  # fmt: skip
    return out
