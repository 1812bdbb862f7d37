"""Perplexity, memory and speed of each quantization type, through `blockswarm up` on two CPU servers.

Perplexity is over the start of Python's own reference manual, in pieces of 512 tokens. Memory is that of one block's
tensors as the kernels hold them.
"""

import math
from argparse import ArgumentParser
from pydoc_data.topics import topics
from statistics import median

import torch

from benchmarks.model import DEFAULT, Model
from benchmarks.ours import Blockswarm
from benchmarks.processes import unwind_on_sigterm
from benchmarks.swarm import cpu_spec, running_swarm
from benchmarks.workloads import WORKLOADS
from blockswarm import Swarm
from blockswarm.checkpoint import Checkpoint
from blockswarm_server.engine.architecture import Architecture
from blockswarm_server.engine.block import Block
from blockswarm_server.engine.weights import read_block
from blockswarm_server.kernels import cpu

TYPES = ["none", "int8", "fp8", "nf4", "int4"]
PIECE, PIECES = 512, 16


def memory_share(name: str, kind: str) -> float:
    """Of two bytes a weight."""
    model, device = Architecture(Checkpoint(name), torch.bfloat16), torch.device("cpu")
    block = Block(model, 0, read_block(model, 0, kind, device), cpu, device)
    held = sum(tensor.nbytes for name, tensor in block.state.items() if name != "rope")
    return held / sum(2 * weight.numel() for weight in model.layers[0].parameters())


def perplexity(swarm: Swarm) -> float:
    [tokens] = swarm.tokenize(["\n".join(topics[name] for name in sorted(topics))[: 8 * PIECE * PIECES]])
    pieces = [tokens[start : start + PIECE] for start in range(0, PIECE * PIECES, PIECE)]
    scores = swarm.score([piece[:1] for piece in pieces], [[piece[1:]] for piece in pieces])
    return math.exp(-float(torch.cat(scores).sum()) / (PIECES * (PIECE - 1)))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT)
    parser.add_argument("--types", nargs="+", default=TYPES, choices=TYPES)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    unwind_on_sigterm()
    model = Model.load(args.model)
    workloads = [WORKLOADS[row] for row in ("one-stream", "16-streams")]
    print("| Type | Perplexity | Block memory, of bf16's | One stream, tokens/s | 16 streams, tokens/s |")
    print("|---|---|---|---|---|")
    for kind in args.types:
        spec = cpu_spec(model.name, 2, math.ceil(model.blocks / 2), dtype="bfloat16", quantization={"type": kind})
        with running_swarm(spec) as running, Swarm(running.endpoint.url, running.endpoint.token) as swarm:
            system = Blockswarm(model, running.endpoint, swarm)
            cells = [kind, f"{perplexity(swarm):.2f}", f"{memory_share(model.name, kind):.3f}"]
            for workload in workloads:
                workload.warm_up(system, model.prompts)
                rates = [workload.measure(system, model.prompts)[workload.rate] for _ in range(args.rounds)]
                cells.append(f"{median(rates):.0f}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
