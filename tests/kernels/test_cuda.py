"""The CUDA kernels against the reference: on a GPU if there is one, and in Triton's interpreter in a child process."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from blockswarm.protocol import PAGE_TOKENS
from blockswarm_server.engine.graphs import Graphs
from blockswarm_server.kernels import reference
from blockswarm_server.kernels.matrix import Matrix

pytest.importorskip("triton")

from blockswarm_server.kernels import cuda

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPES = [torch.float32, torch.float16]
if ON_GPU and torch.cuda.is_bf16_supported(including_emulation=False):
    DTYPES.append(torch.bfloat16)  # the interpreter cannot compute in it
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.mark.skipif(INTERPRETED, reason="this is the child process")
def test_kernels_pass_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"{__file__}::TestKernels"]
    child = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    assert "skipped" not in child.stdout


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(actual, expected):
    tolerance = TOLERANCE[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def paged_batch(lines, dtype, heads=4, kv_heads=2, dim=32):
    """Arguments for `attend`. A line is (sequence, position, count); pages are shuffled, and NaN where unwritten."""
    ends = {sequence: position + count for sequence, position, count in lines}
    starts = {sequence: position for sequence, position, _ in reversed(lines)}
    width = max(ends.values()) // PAGE_TOKENS + 1
    pages = torch.randperm(len(ends) * width).view(len(ends), width).tolist()
    cache = torch.full((len(ends) * width, 2, kv_heads, PAGE_TOKENS, dim), torch.nan, dtype=dtype, device=DEVICE)
    for sequence, start in starts.items():
        for position in range(start):
            cache[pages[sequence][position // PAGE_TOKENS], :, :, position % PAGE_TOKENS] = random(2, kv_heads, dim)
    table, rows = [], 0
    for sequence, position, count in lines:
        table.append([rows, count, position, *pages[sequence]])
        rows += count
    fused = random(rows, heads + 2 * kv_heads, dim, dtype=dtype)
    return *fused.split([heads, kv_heads, kv_heads], 1), cache, torch.tensor(table, dtype=torch.int32, device=DEVICE)


def check_attend(query, key, value, cache, table, window=0, softcap=0.0, slopes=None):
    options, expected_cache = (query.shape[-1] ** -0.5, window, softcap, slopes), cache.clone()
    expected = reference.attend(query, key, value, expected_cache, table, *options)
    assert_close(cuda.attend(query, key, value, cache, table, *options), expected)
    torch.testing.assert_close(cache, expected_cache, atol=0, rtol=0, equal_nan=True)


def random_matrix(format, height, width, group, asymmetric=False):
    """Every code of the format occurs, and rows have about unit norm."""
    low, high = {"int8": (-128, 128), "int4": (-8, 8), "nf4": (0, 16), "fp8": (0, 256)}[format]
    codes = torch.randint(low, high, (height, width), dtype=torch.int8 if low else torch.uint8)
    if format == "fp8":
        codes = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn)  # all but NaN
    scales = (0.5 + torch.rand(height, -(-width // group))) / (1 if format == "nf4" else high) / width**0.5
    zeros = torch.randint(low, high, scales.shape, dtype=torch.int8) if asymmetric else None
    return Matrix(format, codes, scales, group, zeros)


LINES = {
    "decode": [(0, 0, 1), (1, 15, 1), (2, 16, 1), (3, 150, 1)],
    "drafts": [(0, 70, 5), (1, 3, 1)],
    "mixed": [(0, 33, 1), (1, 0, 23), (1, 23, 0), (1, 23, 45), (2, 90, 2)],
    "padded past the grid": [(0, 9, 35), *[(0, 44, 0)] * 34],
}


@pytest.mark.skipif(not (ON_GPU or INTERPRETED), reason="no GPU: these run in the interpreter instead")
class TestKernels:
    @pytest.fixture(autouse=True)
    def _seed_and_card(self, monkeypatch):
        torch.manual_seed(0)
        if INTERPRETED:
            properties = SimpleNamespace(major=9, minor=0, multi_processor_count=6)
            monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("batch", LINES)
    def test_attention_over_each_kind_of_batch(self, batch, dtype):
        check_attend(*paged_batch(LINES[batch], dtype))

    @pytest.mark.parametrize("batch", ["drafts", "mixed"])
    @pytest.mark.parametrize(
        ("heads", "kv_heads", "dim"), [(2, 2, 8), (6, 2, 80), (19, 1, 24), (2, 1, 256)], ids=lambda size: str(size)
    )
    def test_attention_with_any_heads(self, batch, heads, kv_heads, dim):
        check_attend(*paged_batch(LINES[batch], DTYPES[-1], heads, kv_heads, dim))

    @pytest.mark.parametrize("batch", ["decode", "mixed"])
    @pytest.mark.parametrize(
        ("window", "softcap", "alibi"), [(1, 0.0, False), (8, 0.0, False), (0, 2.0, False), (40, 50.0, True)]
    )
    def test_windows_soft_caps_and_alibi(self, batch, window, softcap, alibi):
        slopes = torch.tensor([0.5, 0.25, 0.1, 0.01], device=DEVICE) if alibi else None
        check_attend(*paged_batch(LINES[batch], torch.float32), window, softcap, slopes)

    def test_attention_reads_inputs_whose_heads_come_first(self):
        *inputs, cache, table = paged_batch(LINES["drafts"], torch.float32)
        check_attend(*(x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs), cache, table)

    def test_attention_reaches_pages_past_32_bit_offsets(self):
        *inputs, cache, table = paged_batch([(0, 30, 3)], torch.float16)
        expected = reference.attend(*inputs, cache.clone(), table, 0.2, 0, 0.0, None)
        # The last page starts at element 2**31. On a CPU, the memory between the pages is never touched.
        far = torch.empty_strided(cache.shape, (2**30, *cache.stride()[1:]), dtype=cache.dtype, device=DEVICE)
        assert_close(cuda.attend(*inputs, far.copy_(cache), table, 0.2, 0, 0.0, None), expected)

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize(
        ("format", "width", "group", "asymmetric"),
        [
            ("int8", 200, 200, False),
            ("int8", 576, 128, True),
            ("fp8", 300, 512, False),
            ("fp8", 256, 16, False),
            ("int4", 576, 128, False),
            ("int4", 301, 48, True),
            ("nf4", 330, 64, False),
        ],
    )
    def test_products_in_each_format(self, format, width, group, asymmetric, dtype):
        matrix = random_matrix(format, 70, width, group, asymmetric)
        packed, weights = cuda.pack(matrix, dtype, DEVICE), matrix.dense(dtype).to(DEVICE)
        assert torch.equal(packed.dense(), weights)
        for rows in (0, 1, 17, 129):
            x = random(rows, width + 3, dtype=dtype)[:, 3:]
            assert_close(packed(x), F.linear(x.float(), weights.float()).to(dtype))

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("rank", [0, 4, 24])
    def test_a_row_gets_its_own_adapter_and_no_other(self, rank, dtype):
        x, bounds = random(37, 40, dtype=dtype), [0, 150, 174, 198]
        down, up = random(5, 3, rank, 40, dtype=dtype) / 6, random(5, rank, 198, dtype=dtype) / 5
        down[1] = up[1] = up[3] = torch.nan  # slot 1 is unused, and slot 3 is in use
        slots = torch.tensor([-1, 0, 2, 3, 4], dtype=torch.int32, device=DEVICE)[torch.randint(5, (37,))]
        actual, expected = cuda.adapt(x, down, up, bounds, slots), reference.adapt(x, down, up, bounds, slots)
        assert_close(actual[slots != 3], expected[slots != 3])
        assert not actual[slots == -1].any()

    def test_ops_declare_what_they_mutate_and_return(self):
        packed = cuda.pack(random_matrix("int4", 16, 32, 32), torch.float32, DEVICE)
        weights = packed.codes, packed.scales, packed.zeros, packed.levels, packed.format, packed.group
        *inputs, cache, table = paged_batch([(0, 3, 2)], torch.float32, 2, 1, 16)
        slots = torch.zeros(2, dtype=torch.int32, device=DEVICE)
        ops = torch.ops.blockswarm_cuda
        for op, arguments in [
            (ops.attend, (*inputs, cache.nan_to_num(), table, 0.2, 0, 0.0, None)),
            (ops.multiply, (random(2, 32), *weights)),
            (ops.decode, (*weights, 32, torch.float32)),
            (ops.adapt, (random(2, 32), random(1, 1, 4, 32), random(1, 4, 16), [0, 16], slots)),
        ]:
            torch.library.opcheck(op, arguments)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_graph_replays_on_new_tables_and_slots():
    dtype = torch.float16
    matrix = random_matrix("int4", 8 * 32, 64, 64)
    down, up = random(2, 1, 8, 64, dtype=dtype) / 8, random(2, 8, 8 * 32, dtype=dtype) / 8
    *_, cache, table = paged_batch(LINES["decode"], dtype)

    def layer(kernels):
        packed, own_cache = kernels.pack(matrix, dtype, DEVICE), cache.clone()

        def run(hidden, positions, table, slots):
            fused = packed(hidden) + kernels.adapt(hidden, down, up, [0, 8 * 32], slots)
            return kernels.attend(*fused.view(-1, 8, 32).split([4, 2, 2], 1), own_cache, table, 0.2, 0, 0.0, None)

        return run

    graphs, plain = Graphs(layer(cuda), 64, dtype, DEVICE, max_pages=16, max_rows=8), layer(reference)
    graphs.capture(with_slots=True)
    for rows in (4, 3, 1):
        slots = torch.randint(-1, 2, (rows,), dtype=torch.int32, device=DEVICE)
        batch = random(rows, 64, dtype=dtype), table[:rows, 2].long(), table[:rows], slots
        assert_close(graphs(*batch), plain(*batch))
