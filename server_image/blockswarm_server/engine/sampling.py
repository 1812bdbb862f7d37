"""From logits to what a step asked for: the logits, scores of given tokens, or sampled tokens."""

import math
from hashlib import blake2b

import torch
from torch import Tensor

from blockswarm.arrays import Array
from blockswarm.protocol import Failure, Logits, Result, Sample, Sampling, Score

LIKELY = 512  # top-p looks among this many tokens first, since sorting a whole vocabulary takes milliseconds


def answer(logits: Tensor, wishes: list[tuple[Logits | Score | Sample, int]]) -> list[Result | Failure]:
    """`logits` has each wish's rows in turn. A wish comes with its sequence's length."""
    if all(isinstance(output, Logits) for output, _ in wishes):
        return [Result(logits=Array.of(rows)) for rows in logits.split([output.last for output, _ in wishes])]
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    tokens, first = _argmax(logprobs), 0
    for output, length in wishes:
        if isinstance(output, Score):
            tokens[first : first + output.last] = output.targets
        elif isinstance(output, Sample) and not _is_plain_greedy(output.sampling):
            for row in range(output.last):
                tokens[first + row] = _draw(logits[first + row], output, length - output.last + row + 1)
        first += output.last
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None]).view(-1).tolist()

    results: list[Result | Failure] = []
    first = 0
    for output, _ in wishes:
        rows = slice(first, first := first + output.last)
        if isinstance(output, Logits):
            results.append(Result(logits=Array.of(logits[rows])))
        elif any(map(math.isnan, chosen[rows])):
            results.append(Failure("the model's logits are not numbers; its dtype or adapter overflows", "internal"))
        else:
            results.append(Result(tokens=tokens[rows], logprobs=chosen[rows], top=_top(logprobs, rows, output.top)))
    return results


def _argmax(scores: Tensor) -> list[int]:
    """NumPy's is vectorized, and ten times as quick as torch's on a CPU."""
    return list((scores.argmax(-1) if scores.is_cuda else scores.numpy().argmax(-1)).tolist())


def _top(logprobs: Tensor, rows: slice, count: int) -> list[list[tuple[int, float]]] | None:
    if not count:
        return None
    values, tokens = logprobs[rows].topk(min(count, logprobs.shape[1]))
    return [list(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)]


def _is_plain_greedy(sampling: Sampling) -> bool:
    return not (sampling.temperature or sampling.penalizes or sampling.logit_bias)


def _draw(logits: Tensor, sample: Sample, position: int) -> int:
    """The token at `position`. The filters run in transformers' order."""
    sampling = sample.sampling
    scores = _adjust(logits.to(torch.float32, copy=True), sample, position)
    if not sampling.temperature:
        return _argmax(scores[None])[0]
    weights = ((scores - scores.max()) / max(sampling.temperature, 1e-6)).exp()  # the likeliest token has 1
    if 0 < sampling.top_k < len(weights):
        weights *= weights >= weights.topk(sampling.top_k).values[-1]
    floor = max(sampling.min_p, _nucleus_floor(weights, sampling.top_p) if sampling.top_p < 1 else 0)
    if floor:
        weights *= weights >= floor
    totals = weights.cumsum(0, dtype=torch.float64)
    digest = blake2b(f"{sampling.seed} {position}".encode(), digest_size=6).digest()
    token = torch.searchsorted(totals, totals[-1] * (int.from_bytes(digest) / 2**48), right=True)
    return min(int(token), len(weights) - 1)


def _adjust(scores: Tensor, sample: Sample, position: int) -> Tensor:
    sampling = sample.sampling
    if sampling.penalizes and sample.history:
        history = sample.history.tensor()[:position].to(scores.device, torch.int64)
        seen = scores[history]
        scores[history] = torch.where(seen < 0, seen * sampling.repetition_penalty, seen / sampling.repetition_penalty)
        written, counts = history[sample.prompt_length :].unique(return_counts=True)
        scores[written] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sampling.logit_bias:
        scores[list(sampling.logit_bias)] += scores.new_tensor(list(sampling.logit_bias.values()))
    return scores


def _nucleus_floor(weights: Tensor, top_p: float) -> float:
    """The weight of the least likely token in the smallest set that has `top_p` of the total."""
    needed = top_p * weights.sum()
    ranked = weights.topk(min(LIKELY, len(weights))).values
    if ranked.sum() < needed:
        ranked = weights.sort(descending=True).values
    return float(ranked[torch.searchsorted(ranked.cumsum(0), needed).clamp(max=len(ranked) - 1)])
