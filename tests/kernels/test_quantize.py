import pytest
import torch

from blockswarm_server.kernels.quantize import quantize


def weights(out, width, dtype=torch.bfloat16):
    return (torch.randn(out, width, generator=torch.Generator().manual_seed(0)) * 0.05).to(dtype)


@pytest.mark.parametrize("shape", [(700, 576), (37, 75)])
@pytest.mark.parametrize(("format", "error"), [("none", 0), ("int8", 0.01), ("fp8", 0.03), ("int4", 0.1), ("nf4", 0.1)])
def test_a_format_is_as_close_as_its_bits_allow(format, error, shape):
    weight = weights(*shape, torch.float32)
    original = weight.clone()
    assert (quantize(weight, format).dense(torch.float32) - original).norm() <= error * original.norm()
    assert torch.equal(weight, original)


@pytest.mark.parametrize("format", ["int8", "fp8", "int4", "nf4"])
def test_rows_of_zeros_stay_zero(format):
    weight = weights(4, 128)
    weight[1] = 0
    dense = quantize(weight, format).dense(torch.float32)
    assert dense.isfinite().all()
    assert not dense[1].any()


def test_int4_beats_plain_rounding():
    weight = weights(64, 576, torch.float32)
    groups = weight.view(-1, 64)
    scales = groups.abs().amax(1, keepdim=True) / 7.5
    plain = ((groups / scales).round().clamp(-8, 7) * scales).view_as(weight)
    matrix = quantize(weight, "int4")
    assert (matrix.codes.min(), matrix.codes.max()) == (-8, 7)
    assert (matrix.dense(torch.float32) - weight).norm() < 0.95 * (plain - weight).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(48, 576), (7, 96), (5, 80), (6, 100)])
def test_nf4_equals_bitsandbytes(shape, dtype):
    weight = weights(*shape, dtype)
    matrix = quantize(weight, "nf4")
    from bitsandbytes import functional

    packed, state = functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    assert torch.equal(matrix.dense(dtype), functional.dequantize_4bit(packed, state).view(shape))
    assert matrix.format == "none" or matrix.group % 16 == 0
