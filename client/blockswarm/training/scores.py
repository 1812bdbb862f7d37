"""Differentiable scores and final hidden states of candidates after their contexts, and an optimizer step on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from blockswarm.blocks import Blocks
from blockswarm.errors import SwarmError
from blockswarm.progress import progress_bar
from blockswarm.training import passes
from blockswarm.training.adapter import Adapter
from blockswarm.training.pieces import Text

if TYPE_CHECKING:
    from blockswarm.swarm import Swarm

Contexts = list[list[int]]
Candidates = list[list[list[int]]]


class Evaluation(NamedTuple):
    """Of one context, in float32. A hidden state is that of a text's last token, after the model's last norm."""

    scores: Tensor  # [candidates], summed log-probabilities
    context_hidden: Tensor  # [hidden]
    candidate_hidden: Tensor  # [candidates, hidden]


def score(swarm: Swarm, contexts: Contexts, candidates: Candidates, adapter: str | Adapter | None) -> list[Tensor]:
    return _score(Blocks.of(swarm, adapter), contexts, candidates)


def evaluate(
    swarm: Swarm, contexts: Contexts, candidates: Candidates, adapter: str | Adapter | None
) -> list[Evaluation]:
    return _evaluate(Blocks.of(swarm, adapter), contexts, candidates)


def update(
    swarm: Swarm,
    contexts: Contexts,
    candidates: Candidates,
    loss_fn: Callable[[list[Any], list[int]], Tensor],
    optimizer: torch.optim.Optimizer,
    *,
    adapter: str | Adapter | None = None,
    minibatch_size: int = 8,
    hidden: bool = False,
    max_grad_norm: float | None = None,
    progress: bool | None = None,
) -> float:
    """Takes one step down the sum of the minibatches' losses, and returns that sum. After an error it takes none.

    `loss_fn` gets a minibatch's scores, or with `hidden` its `Evaluation`s, and the indices of its contexts.
    """
    if minibatch_size < 1:
        raise SwarmError(f"minibatch_size must be at least 1, not {minibatch_size}")
    blocks = Blocks.of(swarm, adapter)
    compute = _evaluate if hidden else _score
    total = 0.0
    optimizer.zero_grad()
    with progress_bar("update", len(contexts), progress) as advance:
        for start in range(0, len(contexts), minibatch_size):
            stop = min(start + minibatch_size, len(contexts))
            with torch.enable_grad():
                loss = loss_fn(compute(blocks, contexts[start:stop], candidates[start:stop]), list(range(start, stop)))
            if loss.requires_grad:
                loss.backward()
            elif any(map(any, candidates[start:stop])):
                raise SwarmError("the loss depends on nothing that can be trained; pass adapter=swarm.new_adapter(...)")
            total += loss.item()
            advance(stop - start)
    if max_grad_norm is not None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        torch.nn.utils.clip_grad_norm_(parameters, max_grad_norm)
    optimizer.step()
    return total


def _score(blocks: Blocks, contexts: Contexts, candidates: Candidates) -> list[Tensor]:
    return _run(blocks, contexts, candidates, hidden=False)[0]


def _evaluate(blocks: Blocks, contexts: Contexts, candidates: Candidates) -> list[Evaluation]:
    scores, ends = _run(blocks, contexts, candidates, hidden=True)
    states = ends.float().split([1 + len(options) for options in candidates])
    return [Evaluation(values, state[0], state[1:]) for values, state in zip(scores, states, strict=True)]


def _run(blocks: Blocks, contexts: Contexts, candidates: Candidates, hidden: bool) -> tuple[list[Tensor], Tensor]:
    """Returns each context's scores and, with `hidden`, the last state of each context and candidate in turn."""
    texts: list[Text] = []
    inputs: list[Tensor] = []
    owners: list[int] = []  # for each pick the candidate that it scores, or -1 for one that wants a hidden state
    count = 0
    for context, options in zip(contexts, candidates, strict=True):
        if not context:
            raise SwarmError("a context needs at least one token")
        if not hidden and not any(options):
            count += len(options)
            continue
        texts.append(Text(len(context), [len(context) - 1] * hidden, [0] * hidden))
        inputs.append(torch.tensor(context))
        owners += [-1] * hidden
        for tokens in options:
            fed = tokens if hidden else tokens[:-1]
            targets = tokens + [0] * hidden
            texts.append(Text(len(fed), range(-1, len(targets) - 1), targets, continues=True))
            inputs.append(torch.tensor(fed, dtype=torch.long))
            owners += [count] * len(tokens) + [-1] * hidden
            count += 1
    outputs = passes.run(blocks, texts, inputs, "final" if hidden else None)
    owner = torch.tensor(owners, dtype=torch.long)
    sums = torch.zeros(count + 1).index_add(0, owner + 1, outputs.logprobs)[1:]
    return list(sums.split([len(options) for options in candidates])), outputs.hidden[owner < 0 if hidden else ...]
