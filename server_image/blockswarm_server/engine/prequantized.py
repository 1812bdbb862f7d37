"""Checkpoints that are already quantized: compressed-tensors, and bitsandbytes at 4 bits.

Only weights stay quantized here. Where a checkpoint also asks for quantized activations, they keep the model's dtype.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from blockswarm.checkpoint import Checkpoint, CheckpointError
from blockswarm_server.kernels.matrix import Format, Matrix
from blockswarm_server.kernels.quantize import bitsandbytes_functional, from_bitsandbytes

_SCHEMES: dict[tuple[str, int], Format] = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "fp8"}
_LAYOUTS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")


def stored_format(checkpoint: Checkpoint) -> Format:
    """The format that the checkpoint's blocks are held in, or a refusal that names what is not supported."""

    def refuse(what: str) -> NoReturn:
        supported = "compressed-tensors (W4A16, W8A16, FP8) and bitsandbytes 4-bit are"
        raise CheckpointError("ModelUnsupported", f"{checkpoint.name} has {what}, which is not supported; {supported}")

    config = getattr(checkpoint.config, "quantization_config", None)
    if not config:
        return "none"
    method = config.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes":
        if not config.get("load_in_4bit"):
            refuse("bitsandbytes 8-bit weights")
        return "nf4" if config.get("bnb_4bit_quant_type") == "nf4" else "fp8"
    if method != "compressed-tensors":
        refuse(f"{method} quantization")
    if config.get("format") not in _LAYOUTS:
        refuse(f"the compressed-tensors format {config.get('format')}")
    if config.get("transform_config"):
        refuse("a transform_config")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        refuse("a sparsity_config")
    formats = set()
    for group in config["config_groups"].values():
        weights = group["weights"]
        if (weights["type"], weights["num_bits"]) not in _SCHEMES:
            refuse(f"{weights['num_bits']}-bit {weights['type']} weights")
        if weights.get("actorder") in ("group", True):
            refuse("actorder=group")
        formats.add(_SCHEMES[weights["type"], weights["num_bits"]])
    return max(formats, key=lambda found: (found != "int4", found))  # the widest decides how many blocks fit


def read_quantized(tensors: dict[str, Tensor], shape: tuple[int, int], config: dict[str, Any]) -> Matrix | None:
    """One linear's matrix from its stored tensors; None if it was left unquantized."""
    if "weight.absmax" in tensors:
        return _bitsandbytes(tensors, shape)
    return _compressed(tensors, shape, config) if "weight_scale" in tensors else None


def _compressed(tensors: dict[str, Tensor], shape: tuple[int, int], config: dict[str, Any]) -> Matrix:
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    rows, width = shape
    scales, zeros = tensors["weight_scale"].float(), tensors.get("weight_zero_point")
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    format: Format
    if "weight_packed" in tensors:
        packed = tensors["weight_packed"]
        bits = 4 if packed.shape[1] == -(-width // 8) else 8
        codes, format = unpack_from_int32(packed, bits, shape), _SCHEMES["int", bits]
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = unpack_from_int32(zeros, bits, scales.shape, packed_dim=0)
    else:
        codes = tensors["weight"]
        format = "fp8" if codes.is_floating_point() else "int8"

    # One scale may serve the whole matrix, a row, a group in a row, or a tile.
    tiles = [(1, width), (rows, width)]
    for scheme in config["config_groups"].values():
        weights = scheme["weights"]
        tiles.append(weights.get("block_structure") or (1, weights.get("group_size") or width))
    tall, group = next(tile for tile in tiles if (-(-rows // tile[0]), -(-width // tile[1])) == scales.shape)
    spread = torch.arange(rows, device=scales.device) // tall
    zeros = None if zeros is None or format == "fp8" else zeros.reshape(scales.shape)[spread].to(torch.int8)
    return Matrix(format, codes, scales[spread], group, zeros)


def _bitsandbytes(tensors: dict[str, Tensor], shape: tuple[int, int]) -> Matrix:
    functional, packed = bitsandbytes_functional(), tensors["weight"]
    parts = {name.removeprefix("weight."): tensor for name, tensor in tensors.items() if name.startswith("weight.")}
    state = functional.QuantState.from_dict(parts, packed.device)
    absmax = (
        functional.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    )
    matrix = from_bitsandbytes(packed, absmax, shape, state.blocksize)
    if state.quant_type == "nf4":
        return matrix
    if matrix.scales is None:
        return Matrix("none", functional.dequantize_4bit(packed, state))
    whole = (state.code * 192).round()  # FP4's values times 192 are whole numbers that FP8 holds exactly
    return Matrix("fp8", whole[matrix.codes.int()].to(torch.float8_e4m3fn), matrix.scales / 192, matrix.group)
