"""A batch's way through remote blocks, as one node of torch's autograd graph."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from blockswarm.arrays import Array
from blockswarm.blocks import Blocks
from blockswarm.protocol import Backward, Forward, RouteRequest
from blockswarm.training.pieces import Piece, Text, cut
from blockswarm.training.tape import Tape


class Outputs(NamedTuple):
    """One row for each pick, on the CPU. What was not asked for is empty."""

    hidden: Tensor
    logprobs: Tensor


def run(
    blocks: Blocks,
    texts: Sequence[Text],
    inputs: Sequence[Tensor],
    hidden: Literal["raw", "final"] | None,
    prompts: Tensor | None = None,
    advance: Callable[[int], object] = lambda picks: None,
) -> Outputs:
    """`inputs` are each text's token ids or hidden states, and `prompts` is as in `Forward`.

    `advance` is told how many picks each piece has brought back.
    """
    status = blocks.swarm.status()
    routes = status["replicas"]
    depth = max(1, ceil(status["parallel"] / routes))  # of the servers that can compute at once
    pieces = cut(texts, routes * depth)
    if not pieces:
        return Outputs(torch.zeros(0, blocks.info.hidden_size), torch.zeros(0))
    packed = [torch.cat([inputs[index] for index in piece.texts]) for piece in pieces]
    sources = [prompts, *packed, *blocks.trained.values()]
    taped = torch.is_grad_enabled() and any(source is not None and source.requires_grad for source in sources)
    deep = None if prompts is None else blocks.array(prompts)
    forwards = [
        Forward(
            index if taped else None,
            blocks.array(tensor),
            piece.rows,
            Array.of_tokens(piece.picks),
            hidden,
            Array.of_tokens(piece.targets) if piece.targets else None,
            deep,
        )
        for index, (piece, tensor) in enumerate(zip(pieces, packed, strict=True))
    ]
    tape = Tape(blocks, RouteRequest(blocks.span, blocks.lora(), bulk=True), forwards, depth, blocks.swarm.timeout)
    forward = partial(tape.forward, routes, lambda index: advance(len(pieces[index].picks)))
    return Outputs(*_Pass.apply(blocks, tape, forward, pieces, *sources))


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, blocks: Blocks, tape: Tape, forward: Callable[[], Any], pieces: list[Piece], *sources: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        background = blocks.swarm.background
        release = weakref.finalize(ctx, background.call, tape.release)  # a graph may be dropped with no backward
        try:
            results = background.run(forward())
        except BaseException:
            release()
            raise
        ctx.set_materialize_grads(False)
        ctx.blocks, ctx.tape, ctx.sizes = blocks, tape, [len(piece.picks) for piece in pieces]
        ctx.names = list(blocks.trained)
        ctx.kinds = [None if source is None else (source.shape, source.device) for source in sources]
        hidden = [result.hidden.tensor() for result in results if result.hidden]
        logprobs = torch.tensor([value for result in results for value in result.logprobs or ()], dtype=torch.float32)
        return torch.cat(hidden) if hidden else torch.zeros(0), logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, hidden: Tensor | None, logprobs: Tensor | None) -> tuple[Tensor | None, ...]:
        def shares(gradient: Tensor | None) -> list[Array | None]:
            if gradient is None or not len(gradient):
                return [None] * len(ctx.sizes)
            return [Array.of(part) for part in gradient.split(ctx.sizes)]

        pairs = zip(shares(hidden), shares(logprobs), strict=True)
        background = ctx.blocks.swarm.background
        try:
            results = background.run(ctx.tape.backward([Backward(index, *pair) for index, pair in enumerate(pairs)]))
        finally:
            background.call(ctx.tape.release)

        totals: dict[str, Tensor] = {}
        for result in results:
            for name, array in (result.gradients or {}).items():
                totals[name] = array.tensor().float() + totals.get(name, 0)
        prompts = None
        if ctx.kinds[0]:
            prompts = torch.zeros(ctx.kinds[0][0])
            for block in ctx.blocks.span.blocks:
                prompts[block] = totals[f"prompts.{block}"]
        inputs = [result.hidden.tensor() if result.hidden else None for result in results]
        gradients = [prompts, *inputs, *map(totals.get, ctx.names)]
        placed = [None if g is None else g.to(kind[1]) for g, kind in zip(gradients, ctx.kinds, strict=True)]
        return None, None, None, None, *placed
