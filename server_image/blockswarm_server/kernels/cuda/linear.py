"""Products with a weight matrix. Activations keep their dtype in every format.

One row goes to `vector`. Few rows are bound by memory too, so a kernel decodes each tile of weights in registers and
multiplies it there. Many rows are bound by arithmetic, so the matrix is decoded into scratch memory and cuBLAS
multiplies it. None uses atomics, so results repeat.
"""

# Triton gives a meaning of its own to annotations on a kernel's parameters.
# mypy: allow-untyped-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn import functional as F

from blockswarm_server.kernels import reference
from blockswarm_server.kernels.cuda import vector
from blockswarm_server.kernels.cuda.card import card_of
from blockswarm_server.kernels.matrix import NF4_VALUES, Matrix

FUSED_ROWS = 128  # the most rows that the decoding product takes
MAX_SPLITS = 8


@triton.jit
def _signed(fields, BITS: tl.constexpr):
    """Two's-complement fields as float32, by way of the mantissa of 2**23: a cast runs at a fraction of this rate."""
    half: tl.constexpr = 1 << (BITS - 1)
    return (fields ^ (0x4B000000 + half)).to(tl.float32, bitcast=True) - (8388608.0 + half)


@triton.jit
def _weights(
    codes, scales, zeros, levels, outputs, live, start,
    FORMAT: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr,
):  # fmt: skip
    """Decodes the float32 tile of `outputs` from column `start` on. `RUN` columns in a row share a scale."""
    per_byte: tl.constexpr = 2 if FORMAT == "int4" or FORMAT == "nf4" else 1
    row_bytes: tl.constexpr = (WIDTH + per_byte - 1) // per_byte
    columns = tl.multiple_of(start // per_byte, BLOCK_IN // per_byte) + tl.arange(0, BLOCK_IN // per_byte)[None, :]
    fields = tl.load(codes + outputs * row_bytes + columns, live & (columns < row_bytes), 0).to(tl.int32)
    if per_byte == 2:
        fields = tl.interleave(fields & 15, fields >> 4)

    if FORMAT == "nf4":
        # A gather stays in registers. A load at `levels + fields` would be prefetched, and overflow shared memory.
        values = tl.gather(tl.broadcast_to(tl.load(levels + tl.arange(0, 16))[None, :], [BLOCK_OUT, 16]), fields, 1)
    elif FORMAT == "fp8":
        # Cards before sm_89 have no such type. Moved into a float16, its bits read as the value over 256.
        bits = ((fields & 0x80) << 8) | ((fields & 0x7F) << 7)
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        values = _signed(fields, 8 // per_byte)

    runs = start + tl.arange(0, BLOCK_IN // RUN)[None, :] * RUN
    groups, mask = outputs * ((WIDTH + GROUP - 1) // GROUP) + runs // GROUP, live & (runs < WIDTH)
    values = tl.reshape(values, [BLOCK_OUT, BLOCK_IN // RUN, RUN])
    if zeros is not None:
        values -= tl.load(zeros + groups, mask, 0).to(tl.float32)[:, :, None]
    return tl.reshape(values * tl.load(scales + groups, mask, 0.0)[:, :, None], [BLOCK_OUT, BLOCK_IN])


@triton.jit
def _decode(
    out, codes, scales, zeros, levels, height,
    FORMAT: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr,
):  # fmt: skip
    outputs = (tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)).to(tl.int64)[:, None]
    start, live = tl.program_id(1) * BLOCK_IN, outputs < height
    tile = _weights(codes, scales, zeros, levels, outputs, live, start, FORMAT, WIDTH, GROUP, RUN, BLOCK_OUT, BLOCK_IN)
    inputs = start + tl.arange(0, BLOCK_IN)[None, :]
    tl.store(out + outputs * WIDTH + inputs, tile, live & (inputs < WIDTH))


@triton.jit
def tile_product(
    x, rows, live_rows, codes, scales, zeros, levels, outputs, live, first, COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """Over `COLUMNS` columns from `first` on. It is [outputs, rows]: tensor cores want the long side on the left."""
    sums = tl.zeros([BLOCK_OUT, BLOCK_ROWS], tl.float32)
    for step in range((COLUMNS + BLOCK_IN - 1) // BLOCK_IN):
        start = first + step * BLOCK_IN
        inputs = start + tl.arange(0, BLOCK_IN)
        if scales is None:
            tile = tl.load(codes + outputs * WIDTH + inputs[None, :], live & (inputs < WIDTH)[None, :], 0.0)
        else:
            tile = _weights(
                codes, scales, zeros, levels, outputs, live, start, FORMAT, WIDTH, GROUP, RUN, BLOCK_OUT, BLOCK_IN
            )
        activations = tl.load(x + rows * WIDTH + inputs[:, None], live_rows & (inputs < WIDTH)[:, None], 0.0)
        sums = tl.dot(tile.to(activations.dtype), activations, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["count"])
def _multiply(
    x, parts, count, codes, scales, zeros, levels, height,
    FORMAT: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_ROWS: tl.constexpr, SHARE: tl.constexpr,
):  # fmt: skip
    """Fills `parts` [rows, splits, out] with the products over each `SHARE` of the columns."""
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[None, :]
    outputs = (tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)).to(tl.int64)[:, None]
    split, live = tl.program_id(2), outputs < height
    sums = tile_product(
        x, rows, rows < count, codes, scales, zeros, levels, outputs, live, split * SHARE,
        SHARE, FORMAT, WIDTH, GROUP, RUN, BLOCK_OUT, BLOCK_IN, BLOCK_ROWS,
    )  # fmt: skip
    tl.store(parts + (rows * tl.num_programs(2) + split) * height + outputs, sums, live & (rows < count))


@triton.jit
def _add(parts, out, height, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    row, outputs = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(parts + (row * SPLITS + split) * height + outputs, outputs < height)
    tl.store(out + row * height + outputs, sums, outputs < height)


def scale_run(group: int, width: int, block_in: int) -> int:
    """The longest aligned run of a tile's columns that lies within one group."""
    return block_in if group >= width else math.gcd(group, block_in)


@torch.library.custom_op("blockswarm_cuda::decode", mutates_args=())
def decode(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, levels: Tensor, format: str, group: int, width: int,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    height, block_out, block_in = len(codes), 16, 256
    out, run = codes.new_empty(height, width, dtype=dtype), scale_run(group, width, block_in)
    _decode[triton.cdiv(height, block_out), triton.cdiv(width, block_in)](
        out, codes, scales, zeros, levels, height, format, width, group, run, block_out, block_in
    )
    return out


@decode.register_fake
def _(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, levels: Tensor, format: str, group: int, width: int,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    return codes.new_empty(codes.shape[0], width, dtype=dtype)


@torch.library.custom_op("blockswarm_cuda::multiply", mutates_args=())
def multiply(
    x: Tensor, codes: Tensor, scales: Tensor | None, zeros: Tensor | None, levels: Tensor, format: str, group: int
) -> Tensor:
    (rows, width), height = x.shape, len(codes)
    if vector.takes(x, codes, group):
        return vector.multiply_row(x, codes, scales, zeros, levels, format, group)
    if scales is None:
        return F.linear(x, codes)
    if not 0 < rows <= FUSED_ROWS:
        return F.linear(x, decode(codes, scales, zeros, levels, format, group, width, x.dtype))
    card = card_of(x.device)
    block_out, block_in, block_rows = 64, 32, 16
    if card.has_tensor_cores(x.dtype):
        block_in, block_rows = 128, 16 if rows <= 16 else 64
    tiles = triton.cdiv(height, block_out)
    share = triton.cdiv(width, min(triton.cdiv(card.programs, tiles), MAX_SPLITS) * block_in) * block_in
    splits = triton.cdiv(width, share)
    parts, out = x.new_empty(rows, splits, height, dtype=torch.float32), x.new_empty(rows, height)
    _multiply[triton.cdiv(rows, block_rows), tiles, splits](
        x.contiguous(), parts, rows, codes, scales, zeros, levels, height,
        format, width, group, scale_run(group, width, block_in), block_out, block_in, block_rows, share,
        num_stages=3,
    )  # fmt: skip
    _add[rows, triton.cdiv(height, 512)](parts, out, height, splits, 512)
    return out


@multiply.register_fake
def _(x: Tensor, codes: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0])


class Packed(reference.Packed):
    """The reference's layout, with quantized codes as plain bytes."""

    levels: Tensor

    def __init__(self, matrix: Matrix, dtype: torch.dtype) -> None:
        super().__init__(matrix, dtype)
        if self.scales is not None:
            self.codes = self.codes.view(torch.uint8)
        self.register_buffer("levels", torch.tensor(NF4_VALUES, dtype=torch.float32))
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, buffer.contiguous())

    def dense(self) -> Tensor:
        if self.scales is None:
            return self.codes
        return decode(self.codes, self.scales, self.zeros, self.levels, self.format, self.group, self.width, self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return multiply(x, self.codes, self.scales, self.zeros, self.levels, self.format, self.group)


def pack(matrix: Matrix, dtype: torch.dtype, device: torch.device) -> nn.Module:
    return Packed(matrix, dtype).to(device)
