"""Differentiable passes. They advance a block at a time, so that decoding never waits for more than one.

A forward pass leaves a tape: each block's input, and its autograd graph while the memory budget allows. The backward
pass computes again whatever graph is missing. Nothing trained stays here: gradients go back to the caller.
"""

from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from blockswarm.arrays import Array
from blockswarm.errors import SwarmError
from blockswarm.logits import target_logprobs
from blockswarm.lora import training_dtype
from blockswarm.protocol import Backward, Forward, Result, Work
from blockswarm_server.calls import Call
from blockswarm_server.engine.block import Block
from blockswarm_server.engine.holdings import Holdings
from blockswarm_server.engine.linear import Projection
from blockswarm_server.engine.rows import Rows, first_positions

Pass = Generator[None, None, Work | Result]
Stage = Callable[[Tensor], list[Tensor]]

HEAD_ROWS = 512  # whose logits are computed at once
MASK_BYTES = 16  # for each query and key
GRAPH_WIDTHS = 4  # a block's graph keeps about this many tensors as wide as each of its projections' outputs


@dataclass
class _Tape:
    from_tokens: bool
    stages: list[tuple[Stage, Tensor, list[Tensor] | None]] = field(default_factory=list)  # with input and outputs
    leaves: dict[str, Tensor] = field(default_factory=dict)  # what the caller wants gradients of
    input_bytes: int = 0
    graph_bytes: int = 0

    def drop_graphs(self) -> None:
        self.stages, self.graph_bytes = [(stage, hidden, None) for stage, hidden, _ in self.stages], 0


class Trainer:
    def __init__(self, holdings: Holdings, budget: int) -> None:
        self._holdings, self._budget = holdings, budget
        self._tapes: dict[tuple[int, int], _Tape] = {}  # by session and the caller's number
        self.passes: deque[tuple[Call, Pass]] = deque()

    def submit(self, call: Call, work: Forward | Backward) -> None:
        self.passes.append(
            (call, self._forward(call, work) if isinstance(work, Forward) else self._backward(call, work))
        )

    def advance(self) -> Work | Result | None:
        """Runs the first pass through one block, and returns its outcome if that ended it."""
        try:
            next(self.passes[0][1])
        except StopIteration as end:
            self.passes.popleft()
            return end.value
        return None

    def keep(self, alive: Callable[[int], bool]) -> list[Call]:
        """Forgets the tapes and passes of other sessions, and returns the calls that this leaves unanswered."""
        self._tapes = {key: tape for key, tape in self._tapes.items() if alive(key[0])}
        dropped = [call for call, _ in self.passes if not alive(call.session)]
        self.passes = deque(entry for entry in self.passes if alive(entry[0].session))
        return dropped

    def _forward(self, call: Call, forward: Forward) -> Pass:
        holdings, is_last = self._holdings, len(call.hops) == 1
        blocks = [holdings.blocks[index] for index in call.hops[0].span.blocks]
        width = max(sum(projection.bounds[-1] for projection in block.projections) for block in blocks)
        rows = self._rows(forward, width * GRAPH_WIDTHS)
        hidden, tape = holdings.enter([forward.inputs], rows.positions), _Tape(forward.inputs.is_tokens)
        stages = [self._block_stage(block, rows, call, forward, tape) for block in blocks]
        if is_last:
            stages.append(partial(self._finish, forward))
        if forward.tape is not None:
            tape.input_bytes = hidden.nbytes * len(stages)
            self._make_room(tape.input_bytes)
            self._tapes[call.session, forward.tape] = tape

        size = 0  # of the latest graph, which the next will be like
        for stage in stages:
            keeps = forward.tape is not None and self._has_room_for(size)
            hidden = hidden.detach().requires_grad_(keeps)
            outputs, size = _with_graph(stage, hidden) if keeps else (stage(hidden), size)
            keeps = keeps and self._has_room_for(size)
            if forward.tape is not None:
                tape.stages.append((stage, hidden, outputs if keeps else None))
                tape.graph_bytes += size * keeps
            hidden = outputs[0]
            yield
        if not is_last:
            return replace(forward, inputs=Array.of(hidden))
        logprobs = outputs[1].tolist() if forward.targets else None
        return Result(hidden=Array.of(hidden) if forward.hidden else None, logprobs=logprobs)

    def _backward(self, call: Call, backward: Backward) -> Pass:
        tape = self._tapes.pop((call.session, backward.tape), None)
        if tape is None:
            raise SwarmError("the server no longer has the forward pass", "lost")
        gradients = [array.tensor() if array else None for array in (backward.hidden, backward.logprobs)]
        while tape.stages:
            stage, hidden, outputs = tape.stages.pop()
            if outputs is None:
                with torch.enable_grad():
                    outputs = stage(hidden.requires_grad_())
            pairs = [(out, gradient) for out, gradient in zip(outputs, gradients, strict=False) if gradient is not None]
            if not pairs or any(out.shape != gradient.shape for out, gradient in pairs):
                raise SwarmError("the gradients do not have the shapes of the forward pass's results")
            torch.autograd.backward([out for out, _ in pairs], [gradient.to(out) for out, gradient in pairs])
            gradients = [hidden.grad]
            yield
        assert hidden.grad is not None
        found = {name: Array.of(leaf.grad) for name, leaf in tape.leaves.items() if leaf.grad is not None}
        found |= backward.gradients or {}
        gradient = None if tape.from_tokens else Array.of(hidden.grad)
        if len(call.hops) > 1:
            return Backward(backward.tape, hidden=gradient, gradients=found)
        return Result(hidden=gradient, gradients=found)

    def _used(self) -> int:
        return sum(tape.input_bytes + tape.graph_bytes for tape in self._tapes.values())

    def _has_room_for(self, graph_bytes: int) -> bool:
        return self._used() + graph_bytes < self._budget * 3 // 4

    def _make_room(self, size: int) -> None:
        """Graphs only save time, so they go before a pass is refused."""
        excess = self._used() + size - self._budget
        for tape in self._tapes.values():
            if excess > 0:
                excess -= tape.graph_bytes
                tape.drop_graphs()
        if self._tapes and excess > 0:
            raise SwarmError("too many forward passes wait for their backward pass on a server", "overloaded")

    def _rows(self, forward: Forward, width: int) -> Rows:
        """Even a pass that keeps nothing needs one block's activations, and its masks, at once."""
        rows, count, model, device = (
            forward.rows,
            forward.inputs.rows,
            self._holdings.architecture,
            self._holdings.device,
        )
        pairs = sum(row.length * (first + row.length) for row, first in zip(rows, first_positions(rows), strict=True))
        if width * count * model.dtype.itemsize + MASK_BYTES * pairs > 2 * self._budget:
            raise SwarmError(f"a training pass of {count} tokens needs more memory than a server has", "too_large")
        scores_fit = model.heads * pairs * model.dtype.itemsize < self._budget // 4
        return Rows(
            rows, model.rope_offset, device, device.type == "cpu" and model.dtype != torch.float16 and scores_fit
        )

    def _block_stage(self, block: Block, rows: Rows, call: Call, forward: Forward, tape: _Tape) -> Stage:
        adapter = self._holdings.adapters[call.adapter] if call.adapter else None
        factors = adapter.blocks[block.index] if adapter else {}

        dtype = getattr(torch, training_dtype(str(self._holdings.architecture.dtype).removeprefix("torch.")))

        def leaf(name: str, value: Tensor, dtype: torch.dtype, trained: bool = True) -> Tensor:
            if name not in tape.leaves:
                tape.leaves[name] = value.detach().to(self._holdings.device, dtype).requires_grad_(trained)
            return tape.leaves[name]

        def adapt(projection: Projection, x: Tensor) -> Tensor:
            """Two products for all of the projection's parts."""
            assert adapter
            downs, ups = [], []
            for name, start, end in zip(projection.names, projection.bounds, projection.bounds[1:], strict=False):
                if name in factors:
                    down, up, scale, key = factors[name]
                    downs.append(leaf(f"{key}.lora_A.weight", down, dtype, adapter.trained))
                    ups.append(leaf(f"{key}.lora_B.weight", up, dtype, adapter.trained) * scale)
                else:
                    ups.append(x.new_zeros(end - start, 0, dtype=dtype))
            if not downs:
                return x.new_zeros(())
            return F.linear(F.linear(x.to(dtype), torch.cat(downs)), torch.block_diag(*ups)).to(x.dtype)

        def stage(hidden: Tensor) -> list[Tensor]:
            if forward.prompts:
                prompt = forward.prompts.slice(block.index, block.index + 1).tensor()[0]
                hidden = rows.add_at_starts(hidden, leaf(f"prompts.{block.index}", prompt, torch.float32))
            return [block.run(hidden, rows.positions, partial(rows.attend, block.window), adapt if factors else None)]

        return stage

    def _finish(self, forward: Forward, hidden: Tensor) -> list[Tensor]:
        """The picked hidden states, and the log-probabilities of the targets if there are any."""
        norm, head = self._holdings.norm, self._holdings.head
        hidden = hidden[forward.picks.tensor().to(hidden.device)] if forward.picks else hidden.clone()
        if forward.hidden != "final" and not forward.targets:
            return [hidden]
        assert norm and head

        def score(final: Tensor, targets: Tensor) -> Tensor:
            return target_logprobs(head(final), targets)

        final = norm(hidden)
        outputs = [final if forward.hidden == "final" else hidden]
        if forward.targets:
            targets = forward.targets.tensor().to(hidden.device, torch.int64)
            pieces = list(zip(final.split(HEAD_ROWS), targets.split(HEAD_ROWS), strict=True))
            logit_bytes = len(final) * self._holdings.architecture.vocab_size * final.itemsize
            keeps = len(pieces) == 1 or logit_bytes < self._budget // 4
            scores = [score(*piece) if keeps else checkpoint(score, *piece, use_reentrant=False) for piece in pieces]
            outputs.append(torch.cat(scores))
        return outputs


def _with_graph(stage: Stage, hidden: Tensor) -> tuple[list[Tensor], int]:
    """The outputs, and the bytes that their graph keeps."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()  # an output would hold its own graph in a cycle

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return stage(hidden), sum(kept.values())
