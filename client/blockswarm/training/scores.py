"""Differentiable scores and final hidden states of candidates after their contexts, and an optimizer step on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from blockswarm.blocks import Blocks
from blockswarm.errors import SwarmError
from blockswarm.progress import progress_bar
from blockswarm.protocol import is_long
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


def score(
    swarm: Swarm,
    contexts: Contexts,
    candidates: Candidates,
    adapter: str | Adapter | None,
    progress: bool | None = None,
) -> list[Tensor]:
    return _score(Blocks.of(swarm, adapter), contexts, candidates, progress)


def evaluate(
    swarm: Swarm,
    contexts: Contexts,
    candidates: Candidates,
    adapter: str | Adapter | None,
    progress: bool | None = None,
) -> list[Evaluation]:
    return _evaluate(Blocks.of(swarm, adapter), contexts, candidates, progress)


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


def _score(blocks: Blocks, contexts: Contexts, candidates: Candidates, progress: bool | None = False) -> list[Tensor]:
    return _run(blocks, contexts, candidates, False, progress)[0]


def _evaluate(
    blocks: Blocks, contexts: Contexts, candidates: Candidates, progress: bool | None = False
) -> list[Evaluation]:
    scores, ends = _run(blocks, contexts, candidates, True, progress)
    states = ends.float().split([1 + len(options) for options in candidates])
    return [Evaluation(values, state[0], state[1:]) for values, state in zip(scores, states, strict=True)]


def _run(
    blocks: Blocks, contexts: Contexts, candidates: Candidates, hidden: bool, progress: bool | None
) -> tuple[list[Tensor], Tensor]:
    """Returns each context's scores and, with `hidden`, the last state of each context and candidate in turn."""
    texts: list[Text] = []
    inputs: list[Tensor] = []
    owners: list[int] = []  # for each pick the text that it scores, or -1 for one that wants a hidden state
    ends: list[int] = []  # for each of the latter its text. Texts are counted with each context before its candidates
    count = 0
    for context, options in zip(contexts, candidates, strict=True):
        if not context:
            raise SwarmError("a context needs at least one token")
        wanted = [(number, tokens) for number, tokens in enumerate([[], *options], count) if hidden or tokens]
        count += 1 + len(options)
        ropes = set()
        for long, number, tokens in sorted(
            (is_long(len(context) + len(tokens) - (not hidden), blocks.info.short_context), number, tokens)
            for number, tokens in wanted
        ):
            if long not in ropes:
                ropes.add(long)
                texts.append(Text(len(context)))
                inputs.append(torch.tensor(context))
            fed = tokens if hidden else tokens[:-1]
            targets = tokens + [0] * hidden
            texts.append(Text(len(fed), range(-1, len(targets) - 1), targets, continues=True))
            inputs.append(torch.tensor(fed, dtype=torch.long))
            owners += [number] * len(tokens) + [-1] * hidden
            ends += [number] * hidden
    with progress_bar("evaluate" if hidden else "score", len(owners), progress) as advance:
        outputs = passes.run(blocks, texts, inputs, "final" if hidden else None, advance=advance)
    owner = torch.tensor(owners, dtype=torch.long)
    sums = torch.zeros(count + 1).index_add(0, owner + 1, outputs.logprobs)[1:]
    scores = [own[1:] for own in sums.split([1 + len(options) for options in candidates])]
    return scores, outputs.hidden[owner < 0][torch.tensor(ends).argsort()] if hidden else outputs.hidden
