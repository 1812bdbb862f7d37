"""Padding to buckets, with a stand-in for capture that keeps its rules: fixed inputs, and one reused output."""

import pytest
import torch

from blockswarm_server.engine.graphs import Graphs, buckets
from blockswarm_server.kernels import reference

WIDTH, PAGES = 8, 4


def record(steps, device):
    def replayer(step):
        out = step()
        return lambda: out.copy_(step())

    return [replayer(step) for step in steps]


class Layer:
    def __init__(self):
        self.cache, self.calls = torch.zeros(64, 2, 1, 16, WIDTH), []

    def __call__(self, hidden, positions, table, slots):
        self.calls.append((len(hidden), positions.clone(), None if slots is None else slots.clone()))
        x = (hidden + positions[:, None] + (0 if slots is None else slots[:, None]))[:, None]
        return reference.attend(x, x, x, self.cache, table, 0.1, 0, 0.0, None)[:, 0]


def batch(rows, position=0, pages=1, with_slots=False):
    table = torch.tensor([[row, 1, position, *range(row, row + pages)] for row in range(rows)], dtype=torch.int32)
    slots = torch.arange(rows, dtype=torch.int32) if with_slots else None
    return torch.randn(rows, WIDTH), torch.full((rows,), position), table, slots


def captured(with_slots=False):
    layer = Layer()
    graphs = Graphs(layer, WIDTH, torch.float32, torch.device("cpu"), PAGES, 24, record)
    graphs.capture(with_slots)
    return graphs, layer


@pytest.mark.parametrize("max_rows", [1, 3, 16, 64, 100, 256])
def test_buckets_end_at_the_limit_and_at_most_double_a_batch(max_rows):
    sizes = buckets(max_rows)
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == max_rows
    assert all(min(size for size in sizes if size >= rows) < 2 * rows for rows in range(1, max_rows + 1))


@pytest.mark.parametrize("with_slots", [False, True])
def test_padded_batches_give_the_results_and_cache_of_unpadded_ones(with_slots):
    torch.manual_seed(0)
    (graphs, layer), plain = captured(with_slots), Layer()
    results = []
    for position, (rows, size) in enumerate([(8, 8), (5, 8), (24, 24), (17, 24), (1, 1), (3, 4), (7, 8)]):
        inputs = batch(rows, position, 1 + position % PAGES, with_slots)
        results.append((graphs(*inputs), plain(*inputs)))
        seen_rows, positions, slots = layer.calls[-1]
        assert seen_rows == size
        assert not positions[rows:].any()
        assert slots is None or (slots[rows:] == -1).all()
    assert all(torch.equal(actual, expected) for actual, expected in results)  # none was overwritten by a later replay
    assert torch.equal(layer.cache, plain.cache)


def test_a_line_may_have_several_rows():
    graphs, layer = captured()
    graphs(*batch(4))
    inputs = torch.randn(3, WIDTH), torch.arange(3), torch.tensor([[0, 3, 0, 9]], dtype=torch.int32), None
    before = layer.cache[:9].clone()
    assert torch.equal(graphs(*inputs), Layer()(*inputs))
    assert torch.equal(layer.cache[:9], before)


def test_capturing_again_writes_to_no_page():
    graphs, layer = captured()
    graphs(*batch(24))
    layer.cache.zero_()
    graphs.capture(with_slots=True)
    assert not layer.cache.any()


@pytest.mark.parametrize("shape", [{"rows": 25}, {"rows": 3, "pages": PAGES + 1}, {"rows": 3, "with_slots": True}])
def test_a_batch_that_no_graph_fits_runs_as_it_is(shape):
    graphs, layer = captured()
    inputs = batch(**shape)
    assert torch.equal(graphs(*inputs), Layer()(*inputs))
    assert layer.calls[-1][0] == shape["rows"]
