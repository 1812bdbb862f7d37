import pytest
import torch

from blockswarm_server.kernels import cpu
from tests.kernels import cases

DTYPES = [torch.bfloat16, torch.float32]
ROWS = [*range(14), 25, 97, 300]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", cases.MATRICES)
def test_products_equal_the_reference(name, dtype):
    for shape in cases.SHAPES:
        cases.check_linear(cpu, name, shape, ROWS, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", cases.ATTENTIONS)
def test_attention_equals_the_reference(name, dtype):
    cases.check_attention(cpu, cases.ATTENTIONS[name], dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", cases.ADAPTERS)
def test_adapters_equal_the_reference(name, dtype):
    cases.check_adapters(cpu, name, dtype)
