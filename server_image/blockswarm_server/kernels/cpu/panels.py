"""How a weight matrix lies in memory: the one copy that serves every row count.

Outputs are cut into panels as wide as the microkernel's tile, and a panel is one stream, read from start to end.
For each group of inputs it holds the outputs' float32 scales and int16 zero points, if any, and then their codes:
input by input, with as many neighbouring inputs side by side as one lane decodes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from blockswarm_server.kernels.cpu.ir import Value
from blockswarm_server.kernels.cpu.vectors import LANES, Multiplier, Pointer, widen
from blockswarm_server.kernels.matrix import NF4_VALUES, Format, Matrix

UNIT = 8  # inputs that are decoded together; a matrix is padded to a multiple
INT4_VALUES = (*range(8), *range(-8, 0))
CODE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "int4": torch.int8, "nf4": torch.uint8}


@dataclass(frozen=True)
class Layout:
    multiplier: Multiplier
    format: Format
    asymmetric: bool

    @property
    def columns(self) -> int:
        """Outputs in a panel."""
        return self.multiplier.tile[1] * LANES

    @property
    def bits(self) -> int:
        return {"none": 8 * self.multiplier.dtype.itemsize, "int8": 8, "fp8": 8, "int4": 4, "nf4": 4}[self.format]

    @property
    def unit_bytes(self) -> int:
        return self.columns * UNIT * self.bits // 8

    @property
    def header_bytes(self) -> int:
        return 0 if self.format == "none" else self.columns * (6 if self.asymmetric else 4)

    @property
    def _word(self) -> torch.dtype:
        """What one output has in one place."""
        size = 4 if self.bits == 4 else 1 if self.bits == 8 else self.bits // 8 * self.multiplier.depth
        return {1: torch.uint8, 2: torch.int16, 4: torch.int32}[size]

    def pack(self, matrix: Matrix, group: int) -> Tensor:
        """uint8 [panels, bytes]. `group` is a multiple of UNIT."""
        out, width = matrix.codes.shape
        panels, groups = -(-out // self.columns), -(-width // group)

        def by_group(x: Tensor, length: int, word: torch.dtype) -> Tensor:
            missing = (0, length - x.shape[1], 0, panels * self.columns - out)
            words = (F.pad(x, missing) if any(missing) else x).flatten().view(word)
            words = words.view(panels, self.columns, groups, -1).permute(0, 2, 3, 1)
            return words.flatten().view(torch.uint8).view(panels, groups, -1)

        if matrix.scales is None:
            return by_group(matrix.codes.to(self.multiplier.dtype), group, self._word)[:, 0]
        codes = matrix.codes.view(torch.uint8)
        if self.bits == 4:
            codes = _nibbles(F.pad(codes, (0, -width % UNIT)))
        parts = [by_group(matrix.scales.float(), groups, torch.int32)]
        if matrix.zeros is not None:
            parts.append(by_group(matrix.zeros.short(), groups, torch.int16))
        parts.append(by_group(codes, groups * group * self.bits // 8, self._word))
        size = groups * self.header_bytes + -(-width // UNIT) * self.unit_bytes  # the last group may be short
        return torch.cat(parts, dim=2).flatten(1)[:, :size]

    def unpack(self, packed: Tensor, out: int, width: int, group: int) -> Matrix:
        groups = -(-width // group)
        missing = groups * (self.header_bytes + group // UNIT * self.unit_bytes) - packed.shape[1]
        packed = (F.pad(packed, (0, missing)) if missing else packed).view(len(packed), groups, -1)

        def by_output(start: int, end: int | None, word: torch.dtype, dtype: torch.dtype) -> Tensor:
            words = packed[..., start:end].view(word).unflatten(2, (-1, self.columns)).permute(0, 3, 1, 2)
            return words.contiguous().flatten().view(dtype).view(len(packed) * self.columns, -1)[:out]

        if self.format == "none":
            return Matrix("none", by_output(0, None, self._word, self.multiplier.dtype)[:, :width])
        codes = by_output(self.header_bytes, None, self._word, CODE_DTYPES[self.format])
        if self.bits == 4:
            codes = _unnibbles(codes)
        scales = by_output(0, 4 * self.columns, torch.int32, torch.float32)
        zeros = by_output(4 * self.columns, self.header_bytes, torch.int16, torch.int16) if self.asymmetric else None
        return Matrix(self.format, codes[:, :width], scales, group, zeros)

    def scales(self, header: Pointer, vector: int) -> Value:
        """What a group's sums are multiplied by."""
        scales = (header.view(torch.float32) + vector * LANES).load()
        return scales * 256.0 if self.format == "fp8" else scales

    def zeros(self, header: Pointer, vector: int) -> Value | None:
        return ((header + 4 * self.columns).view(torch.int16) + vector * LANES).floats() if self.asymmetric else None

    def decode(self, unit: Pointer, vector: int, zeros: Value | None) -> Iterator[Value]:
        """The unscaled operands of one unit of inputs, for one vector of outputs. All but NF4's are exact."""
        multiplier, depth = self.multiplier, self.multiplier.depth
        table = NF4_VALUES if self.format == "nf4" else INT4_VALUES
        words = unit.view(self._word) + vector * LANES

        def floats(index: int) -> Value:
            if self.format == "int8":
                return (words.view(torch.int8) + index * self.columns).floats()
            if self.format == "fp8":  # the same fields in a float16 are worth a 256th, subnormals included
                return widen((words + index * self.columns).load().to("i16") << 7 & ~0x4000, torch.float16)
            shift = 4 * (index // 2) + 16 * (index % 2)
            if self.format == "int4" and not multiplier.cpu.has("avx512f"):
                return (words.load() << 28 - shift >> 28).to("float")
            return multiplier.look_up(table, words.load() >> shift)

        for index in range(0, UNIT, depth):
            if self.format == "none":
                yield multiplier.operand((words + index // depth * self.columns).view(multiplier.dtype))
            elif self.bits == 4 and depth == 2 and zeros is None:
                yield multiplier.look_up_pairs(table, (words.load() >> 2 * index).view("i16"))
            else:
                values = [floats(index + offset) for offset in range(depth)]
                yield multiplier.join(values if zeros is None else [value - zeros for value in values])


def _nibbles(codes: Tensor) -> Tensor:
    """Eight inputs to an int32: the even ones in its low half and the odd in its high, so a shift brings up a pair."""
    a, b, c, d, e, f, g, h = (codes & 15).unflatten(1, (-1, UNIT)).unbind(2)
    return torch.stack([a | c << 4, e | g << 4, b | d << 4, f | h << 4], dim=2).flatten(1)


def _unnibbles(packed: Tensor) -> Tensor:
    low, high = (half.unflatten(1, (-1, 4)).unbind(2) for half in (packed << 4 >> 4, packed >> 4))
    return torch.stack([low[0], low[2], high[0], high[2], low[1], low[3], high[1], high[3]], dim=2).flatten(1)
