"""A training pass gives the gradients of the local model, however its rows share parents and its tape is kept."""

import pytest
import torch

from blockswarm.arrays import Array
from blockswarm.protocol import Backward, Forward, RouteRequest, Row
from blockswarm_server.engine import rows as rows_module
from blockswarm_server.engine import training
from tests.engine.oracle import THIRDS
from tests.support.models import reference_model, tiny_checkpoint
from tests.support.route import Engines

ROWS = [Row(9), Row(3, 0), Row(4, 0), Row(140, 0), Row(0), Row(5, 4), Row(2, 0), Row(0, 0), Row(20)]


@pytest.mark.parametrize("scarce", [False, True], ids=["graphs kept", "graphs computed again, fused attention"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
async def test_hidden_states_and_gradients_equal_transformers(tmp_path, monkeypatch, family, scarce):
    if scarce:
        monkeypatch.setattr(training, "GRAPH_WIDTHS", 1 << 40)
        monkeypatch.setattr(rows_module, "EXPLICIT_KEYS", 0)
    folder = tiny_checkpoint(tmp_path, family)
    model, inputs = reference_model(folder).base_model, torch.randn(sum(row.length for row in ROWS), 64)
    pieces, outputs = inputs.requires_grad_().split([row.length for row in ROWS]), []
    for row, piece in zip(ROWS, pieces, strict=True):
        if row.length:
            text = piece if row.parent is None else torch.cat([pieces[row.parent], piece])
            outputs.append(model(inputs_embeds=text[None]).last_hidden_state[0, -row.length :])
    expected, gradient = torch.cat(outputs), torch.randn_like(inputs)
    expected.backward(gradient)

    with Engines(folder, THIRDS) as engines:
        route = await engines.open(RouteRequest(), 60)
        [forward] = await route.run([Forward(0, Array.of(inputs), ROWS, hidden="final")])
        [backward] = await route.run([Backward(0, Array.of(gradient))])
    torch.testing.assert_close(forward.hidden.tensor(), expected.detach(), atol=1e-4, rtol=0)
    assert (backward.hidden.tensor() - inputs.grad).norm() < 1e-4 * inputs.grad.norm()
