"""One block while it is calibrated: the server's own block, with dense matrices that are watched and then replaced."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from blockswarm_server.calibration.gptq import Scheme, gptq
from blockswarm_server.engine.architecture import Architecture, experts_name
from blockswarm_server.engine.block import Block
from blockswarm_server.engine.linear import Frozen
from blockswarm_server.engine.weights import read_block
from blockswarm_server.kernels import reference
from blockswarm_server.kernels.matrix import Matrix

Batch = tuple[list[int], Tensor]  # the samples' lengths, and their hidden states end to end

STRIP = 384  # a Hessian is symmetric, so it is summed in strips of columns from the diagonal down


class _Seen(Exception):
    """Ends a pass once the last of the watched matrices has its input."""


@dataclass(frozen=True)
class Target:
    """Linears that read the same input, and so share a Hessian."""

    module: Frozen
    rows: dict[str, int]  # by each linear's name
    width: int

    @property
    def weight(self) -> Tensor:
        packed: Any = self.module.packed
        return packed.dense()


class Stage:
    def __init__(self, architecture: Architecture, index: int, device: torch.device) -> None:
        self._architecture, self._device = architecture, device
        weights = read_block(architecture, index, "none", device)
        self._block = block = Block(architecture, index, weights, reference, device)
        projections: Any = block.projections
        self.targets = [
            Target(each.matrix, {name: len(weights.matrices[name].codes) for name in each.names}, each.width)
            for each in projections
        ]
        if name := experts_name(architecture.layers[index]):
            experts: Any = block.layer.get_submodule(name)
            for number, (_, down) in enumerate(weights.experts):
                (hidden, inner), own = down.codes.shape, f"{name}.{number}"
                self.targets += [
                    Target(experts.gate_up[number], {f"{own}.gate_proj": inner, f"{own}.up_proj": inner}, hidden),
                    Target(experts.down[number], {f"{own}.down_proj": hidden}, inner),
                ]
        replaced = {f"{linear}.weight" for linear in weights.matrices}
        kept = architecture.layers[index].state_dict().keys() - replaced
        self.unquantized = {key: weights.stored[key] for key in kept if not key.startswith(f"{name}.")}

    @property
    def names(self) -> list[str]:
        return [name for target in self.targets for name in target.rows]

    def run(self, lengths: list[int], hidden: Tensor) -> Tensor:
        steps = torch.arange(max(lengths), dtype=torch.int32, device=self._device)
        distance = steps[:, None] - steps

        def attend(
            query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float, slopes: Tensor | None
        ) -> Tensor:
            options = scale, self._block.window, cap, slopes
            samples = zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True)
            return torch.cat(
                [reference.attention(q, k, v, distance[: len(q), : len(q)], *options) for q, k, v in samples]
            )

        positions = torch.cat([steps[:length] + self._architecture.rope_offset(length) for length in lengths])
        return self._block.run(hidden, positions, attend, None)

    def rounds(self, budget: int) -> Iterator[list[Target]]:
        """Splits the targets so that each part's Hessians fit in `budget` bytes, as a mixture's together may not."""
        part: list[Target] = []
        for target in self.targets:
            if part and sum(4 * each.width**2 for each in (*part, target)) > budget:
                yield part
                part = []
            part.append(target)
        yield part

    def quantize(self, targets: Sequence[Target], batches: Iterable[Batch], scheme: Scheme) -> dict[str, Matrix]:
        """Leaves the block as it is. An expert that no token reaches is rounded to nearest."""
        hessians = {target.module: torch.zeros(target.width, target.width, device=self._device) for target in targets}
        unseen: set[Frozen] = set()

        def watch(module: Frozen, inputs: tuple[Tensor]) -> None:
            _accumulate(hessians[module], inputs[0])
            unseen.discard(module)
            if not unseen:
                raise _Seen

        hooks = [module.register_forward_pre_hook(watch) for module in hessians]
        for batch in batches:
            unseen.update(hessians)
            with suppress(_Seen):
                self.run(*batch)
        for hook in hooks:
            hook.remove()

        matrices = {}
        for target in targets:
            lower = hessians.pop(target.module).tril_()
            whole = gptq(target.weight, lower.add_(lower.tril(-1).T), scheme)
            assert whole.scales is not None
            sizes = list(target.rows.values())
            parts = zip(target.rows, whole.codes.split(sizes), whole.scales.split(sizes), strict=True)
            matrices |= {name: Matrix(whole.format, codes, scales, whole.group) for name, codes, scales in parts}
        return matrices

    def replace(self, matrices: dict[str, Matrix]) -> None:
        for target in self.targets:
            parts = [matrices[name].dense(self._architecture.dtype) for name in target.rows]
            torch.cat(parts, out=target.weight)


def _accumulate(hessian: Tensor, inputs: Tensor) -> None:
    rows = inputs.reshape(-1, len(hessian)).float()
    with _fast_products(inputs.dtype):
        for start in range(0, len(hessian), STRIP):
            hessian[start:, start : start + STRIP].addmm_(rows[:, start:].T, rows[:, start : start + STRIP])


@contextmanager
def _fast_products(dtype: torch.dtype) -> Iterator[None]:
    """Lets a product round its float32 factors to the precision that they had as `dtype`. Sums stay in float32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision({torch.bfloat16: "medium", torch.float16: "high"}.get(dtype, before))
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
