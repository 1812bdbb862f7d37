"""Times the engine on a GPU, on random weights in the shape of Llama 3.1 8B, beside transformers and the card's limits.

Each engine's logits are checked before it is timed. Rows are printed as they are measured. The run needs no network,
40 GB of GPU memory and 16 GB under $TMPDIR.
"""

import time
import timeit
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.engines import Chain, chain
from benchmarks.library import generate_batch
from benchmarks.limits import Host, limits
from benchmarks.model import Model
from benchmarks.workloads import SHORT_PROMPT, Decoding
from blockswarm.protocol import PAGE_TOKENS, Span
from blockswarm_operator.control import EngineSettings

ROUNDS = 3
CHECKED_LENGTHS = (9, 40, 300)  # within a page, across pages and across steps
CHECKED_LAST = 4


@dataclass(frozen=True)
class Scale:
    device: str
    shape: dict[str, int]
    streams: int
    prompt: int  # of each stream
    tokens: int  # for each stream to generate
    prefill: int
    matrix: int  # the side of the matrices that measure the device


def llama(blocks: int, width: int, inner: int, heads: int, kv_heads: int, vocab: int) -> dict[str, int]:
    return {
        "num_hidden_layers": blocks,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": 8192,
    }


FULL = Scale("cuda", llama(32, 4096, 14336, 32, 8, 128256), 64, prompt=512, tokens=256, prefill=4096, matrix=8192)
TINY = Scale("cpu", llama(2, 128, 256, 4, 2, 512), 4, prompt=48, tokens=8, prefill=300, matrix=256)


def measure_device(scale: Scale) -> Host:
    def seconds(work: Callable[[], torch.Tensor]) -> float:
        """Reading one element waits for all ten."""
        return min(timeit.repeat(lambda: [work() for _ in range(10)][-1].view(-1)[0].item(), number=1, repeat=4)) / 10

    memory = torch.ones(16 * scale.matrix**2, device=scale.device)
    matrix = torch.randn(scale.matrix, scale.matrix, dtype=torch.bfloat16, device=scale.device)
    return Host(memory.nbytes / seconds(memory.sum), 2 * scale.matrix**3 / seconds(lambda: matrix @ matrix.T))


def time_decoding(system: Any, model: Model, workload: Decoding) -> float:
    """The median of the workload's one figure, after a round that warms up."""
    rounds = [workload.measure(system, model.prompts) for _ in range(1 + ROUNDS)]
    return median(value for figures in rounds[1:] for value in figures.values())


def time_streams(engines: Chain, model: Model, scale: Scale) -> float:
    prompts = model.prompts(scale.streams, scale.prompt)
    engines.generate(prompts, 4)
    start = time.monotonic()
    engines.generate(prompts, scale.tokens)
    return scale.streams * scale.tokens / (time.monotonic() - start)


def time_transformers(stock: Any, model: Model, workload: Decoding, cache: str | None) -> float:
    stock.generation_config.cache_implementation = cache  # on a GPU, a static cache makes `generate` compile
    system = SimpleNamespace(generate=lambda prompts, tokens: [generate_batch(stock, prompts, tokens)])
    return time_decoding(system, model, workload)


def stock_logits(stock: Any, texts: list[list[int]]) -> torch.Tensor:
    with torch.no_grad():
        rows = [stock(torch.tensor([ids], device=stock.device)).logits[0, -CHECKED_LAST:] for ids in texts]
    return torch.stack(rows).float().cpu()


def distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative error at the worst position."""
    return ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def check(engines: Chain, texts: list[list[int]], expected: torch.Tensor, limit: float) -> None:
    error = distance(engines.logits(texts, CHECKED_LAST), expected)
    if not error <= limit:
        raise SystemExit(f"The engine's logits are wrong: their relative error is {error:.4f}, over {limit:.4f}.")
    row("Relative error of the logits", f"{error:.4f}", f"at most {limit:.4f}")


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def run(scale: Scale, folder: str) -> None:
    torch.manual_seed(0)
    model = Model(folder, scale.shape, torch.randint(scale.shape["vocab_size"], (2 * scale.prefill,)).tolist())
    texts = [model.story[length : 2 * length] for length in CHECKED_LENGTHS]
    one_stream, prefill = Decoding(SHORT_PROMPT, scale.tokens), Decoding(scale.prefill, tokens=1)
    host = measure_device(scale)
    row("Work", "Result", "Beside")
    row("---", "---", "---")
    row("Memory bandwidth", f"{host.bandwidth / 1e9:,.0f} GB/s", "")
    row("Matrix rate, bf16", f"{host.matrix_rate / 1e12:,.1f} TFLOP/s", "")

    with torch.device(scale.device):
        stock = AutoModelForCausalLM.from_config(LlamaConfig(**scale.shape, eos_token_id=None), dtype=torch.bfloat16)
    stock.save_pretrained(folder, max_shard_size="4GB")
    rounded, exact = stock_logits(stock.eval(), texts), stock_logits(stock.float(), texts)
    noise = distance(rounded, exact)  # what bf16 costs transformers itself
    del stock

    settings = EngineSettings(
        model=folder,
        dtype="bfloat16",
        device=scale.device,
        cache_tokens=scale.streams * (scale.prompt + scale.tokens + PAGE_TOKENS) + scale.prefill,
        max_context=scale.prefill + PAGE_TOKENS,
        tuned=scale.device == "cuda",
    )
    whole, halves = [Span(0, model.blocks)], [Span(0, model.blocks // 2), Span(model.blocks // 2, model.blocks)]
    with chain(settings, whole) as engines:
        check(engines, texts, exact, 1.5 * noise)
        ours = time_decoding(engines, model, one_stream)
        limit = limits(host, model, "none", one_stream)[one_stream.rate]
        row("One stream, bf16", f"{ours:,.1f} tokens/s", f"{ours / limit:.0%} of the bandwidth limit")
        rate = time_streams(engines, model, scale)
        row(f"{scale.streams} streams, {scale.prompt} tokens in and {scale.tokens} out", f"{rate:,.0f} tokens/s", "")
        seconds = time_decoding(engines, model, prefill)
        limit = limits(host, model, "none", prefill)[prefill.first_token]
        row(f"Prefill of {scale.prefill:,} tokens", f"{seconds:.3f} s", f"{limit / seconds:.0%} of the matrix rate")

    with chain(settings, halves) as engines:
        check(engines, texts, exact, 1.5 * noise)
        rate = time_decoding(engines, model, one_stream)
        row("One stream, two engines in one process", f"{rate:,.1f} tokens/s", f"{rate / ours:.0%} of one engine")

    with chain(replace(settings, quantization="int4", tuned=False), whole) as engines:
        plain = engines.logits(texts, CHECKED_LAST)
    with chain(replace(settings, quantization="int4"), whole) as engines:
        check(engines, texts, plain, 2 * noise)  # both sides round here
        rate = time_decoding(engines, model, one_stream)
        row("One stream, int4", f"{rate:,.1f} tokens/s", f"{rate / ours:.2f}x our bf16")

    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(scale.device)
    for name, cache in [("eager", None), ("compiled with a static cache", "static")]:
        rate = time_transformers(stock, model, one_stream, cache)
        row(f"One stream, transformers, {name}", f"{rate:,.1f} tokens/s", f"ours is {ours / rate:.2f}x")


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="try the script on a tiny model, on the CPU's plain path")
    tiny = parser.parse_args().tiny
    if not tiny and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --tiny runs without one")
    print(f"{'CPU' if tiny else torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    with TemporaryDirectory() as folder:
        run(TINY if tiny else FULL, folder)


if __name__ == "__main__":
    main()
