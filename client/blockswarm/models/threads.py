"""Keeps torch's worker threads asleep while `generate` waits for the swarm.

A few rows of logits are just large enough for torch to wake its workers, which then spin until the next token. That
burns the client's cores for nothing, and takes them from any server on the same machine.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

FEW_ROWS = 4


def generation_threads(
    inputs: torch.Tensor | None, options: dict[str, Any], applies_head: bool
) -> AbstractContextManager[object]:
    """Limits the calling thread alone, unlike `torch.set_num_threads`, and only if the caller runs no heavy code."""
    given = (inputs, options.get("input_ids"), options.get("inputs_embeds"))
    heavy = applies_head or any(options.get(name) is not None for name in ("assistant_model", "logits_processor"))
    if heavy or any(tensor is not None and len(tensor) > FEW_ROWS for tensor in given) or torch.get_num_threads() == 1:
        return nullcontext()
    return _openmp().limit(limits=1)


@cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")
