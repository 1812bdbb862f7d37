"""Reads one block's weights, and quantizes them as they arrive."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from blockswarm.checkpoint import Checkpoint, CheckpointError
from blockswarm_server.engine.architecture import Architecture, experts_name, linears
from blockswarm_server.engine.prequantized import read_quantized, stored_format
from blockswarm_server.kernels.matrix import Format, Matrix
from blockswarm_server.kernels.quantize import quantize


@dataclass(frozen=True)
class BlockWeights:
    stored: dict[str, Tensor]  # as the checkpoint has them, mapped from its files
    matrices: dict[str, Matrix]  # by the linear's name
    experts: list[tuple[Matrix, Matrix]]  # (gate and up, down)


def served_format(checkpoint: Checkpoint, asked: Format) -> Format:
    stored = stored_format(checkpoint)
    if stored != "none" and asked not in ("none", stored):
        message = f"{checkpoint.name} is already quantized to {stored}; leave quantization.type out"
        raise CheckpointError("ModelUnsupported", message)
    return asked if stored == "none" else stored


def read_block(architecture: Architecture, index: int, format: Format, device: torch.device) -> BlockWeights:
    checkpoint, layer = architecture.checkpoint, architecture.layers[index]
    prefix = f"{architecture.blocks_name}.{index}"
    stored = checkpoint.tensors(prefix)
    prequantized = getattr(checkpoint.config, "quantization_config", None)

    def convert(weight: Tensor) -> Matrix:
        weight = weight.to(device, architecture.dtype, copy=True, memory_format=torch.contiguous_format)
        return Matrix("none", weight) if prequantized or format == "none" else quantize(weight, format)

    def read(name: str, shape: tuple[int, int], transposed: bool = False) -> Matrix:
        if prequantized:
            own = {
                key[len(name) + 1 :]: value.to(device) for key, value in stored.items() if key.startswith(f"{name}.")
            }
            if matrix := read_quantized(own, shape, prequantized):
                checkpoint.expect(f"{prefix}.{name}.weight", matrix.codes, shape)
                return matrix
        checkpoint.expect(f"{prefix}.{name}.weight", stored.get(f"{name}.weight"), shape[::-1] if transposed else shape)
        return convert(stored[f"{name}.weight"].T if transposed else stored[f"{name}.weight"])

    def read_experts(name: str, blank: Any) -> list[tuple[Matrix, Matrix]]:
        count, hidden, inner = blank.down_proj.shape
        if f"{name}.down_proj" in stored:  # all experts in two tensors
            fused = [f"{name}.gate_up_proj", f"{name}.down_proj"]
            for key in fused:
                checkpoint.expect(f"{prefix}.{key}", stored.get(key), layer.get_parameter(key).shape)
            return [(convert(stored[fused[0]][expert]), convert(stored[fused[1]][expert])) for expert in range(count)]
        numbered = any(key.startswith(f"{name}.0.w1.") for key in stored)
        gate, up, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
        return [
            (
                Matrix.stack([read(f"{name}.{expert}.{part}", (inner, hidden)) for part in (gate, up)]),
                read(f"{name}.{expert}.{down}", (hidden, inner)),
            )
            for expert in range(count)
        ]

    matrices = {
        name: read(name, shape, isinstance(layer.get_submodule(name), Conv1D)) for name, shape in linears(layer).items()
    }
    experts = experts_name(layer)
    return BlockWeights(stored, matrices, read_experts(experts, layer.get_submodule(experts)) if experts else [])
