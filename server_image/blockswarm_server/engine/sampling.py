"""From logits to what a step asked for: the logits, scores of given tokens, or sampled tokens."""

import math
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from blockswarm.arrays import Array
from blockswarm.protocol import Failure, Logits, Result, Sample, Sampling, Score

RUN = 128  # tokens whose weights are summed at once
LIKELY = 512  # top-p looks among this many tokens first, since a whole vocabulary takes longer to rank


def answer(logits: Tensor, wishes: list[tuple[Logits | Score | Sample, int]]) -> list[Result | Failure]:
    """`logits` has each wish's rows in turn. A wish comes with its sequence's length."""
    if all(isinstance(output, Logits) for output, _ in wishes):
        return [Result(logits=Array.of(rows)) for rows in logits.split([output.last for output, _ in wishes])]
    scored = any(isinstance(output, Score) or (isinstance(output, Sample) and output.logprobs) for output, _ in wishes)
    scores = logits.log_softmax(-1, dtype=torch.float32) if scored else logits.float()
    (tokens, peaks), first = _largest(scores), 0
    draws: dict[int, tuple[Sample, int]] = {}  # by row, with the position of the token to be drawn
    for output, length in wishes:
        if isinstance(output, Score):
            tokens[first : first + output.last] = output.targets
        elif isinstance(output, Sample) and not _is_plain_greedy(output.sampling):
            draws |= {first + row: (output, length - output.last + row + 1) for row in range(output.last)}
        first += output.last
    if draws:
        drawn = logits if len(draws) == len(logits) else logits[list(draws)]
        for row, token in zip(draws, _draw(drawn.to(torch.float32, copy=True), list(draws.values())), strict=True):
            tokens[row] = token
    chosen = _at(scores, tokens) if scored else []

    results: list[Result | Failure] = []
    first = 0
    for output, _ in wishes:
        rows = slice(first, first := first + output.last)
        if isinstance(output, Logits):
            results.append(Result(logits=Array.of(logits[rows])))
        elif not all(map(math.isfinite, peaks[rows])):
            results.append(Failure("the model's logits are not numbers; its dtype or adapter overflows", "internal"))
        elif isinstance(output, Sample) and not output.logprobs:
            results.append(Result(tokens=tokens[rows]))
        else:
            results.append(Result(tokens=tokens[rows], logprobs=chosen[rows], top=_top(scores, rows, output.top)))
    return results


def _at(scores: Tensor, tokens: list[int]) -> list[float]:
    return (scores if scores.is_cuda else scores.numpy())[list(range(len(tokens))), tokens].tolist()


def _largest(scores: Tensor) -> tuple[list[int], list[float]]:
    """Each row's best token and its score. A NaN counts as the largest."""
    if scores.is_cuda:
        peaks, tokens = scores.max(-1)
        return tokens.tolist(), peaks.tolist()
    best = scores.numpy().argmax(-1).tolist()  # vectorized, and ten times as quick as torch's
    return best, _at(scores, best)


def _top(logprobs: Tensor, rows: slice, count: int) -> list[list[tuple[int, float]]] | None:
    if not count:
        return None
    values, tokens = logprobs[rows].topk(min(count, logprobs.shape[1]))
    return [list(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)]


def _is_plain_greedy(sampling: Sampling) -> bool:
    return not (sampling.temperature or sampling.penalizes or sampling.logit_bias)


def _draw(scores: Tensor, draws: list[tuple[Sample, int]]) -> list[int]:
    """A token for each row, all rows at once. It overwrites `scores`. The filters act in transformers' order."""
    for row, (sample, position) in enumerate(draws):
        _adjust(scores[row], sample, position)
    samplings = [sample.sampling for sample, _ in draws]
    temperature, floor = scores.new_tensor([[max(one.temperature, 1e-6), one.min_p] for one in samplings]).split(1, 1)
    weights = scores.sub_(scores.amax(1, keepdim=True)).div_(temperature).exp_()  # the likeliest token has 1
    if any(one.top_k or one.top_p < 1 for one in samplings):
        floor = floor.maximum(_ranked_floor(weights, samplings, LIKELY))
    if any(one.top_k or one.top_p < 1 or one.min_p for one in samplings):
        weights = _from(weights, floor)
    uniform = [[_uniform(sample.sampling, position)] for sample, position in draws]
    return _pick(weights, weights.new_tensor(uniform, dtype=torch.float64)).view(-1).tolist()


def _from(weights: Tensor, floor: Tensor) -> Tensor:
    """With zeros below each row's floor. A mask of floats is several times as quick on a CPU as one of bools."""
    return torch.ge(weights, floor, out=torch.empty_like(weights)).mul_(weights)


def _pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """Where each row's running sum passes `uniform` of its total. Running sums are slow, so first it finds the run."""
    rows, vocabulary = weights.shape
    runs = (F.pad(weights, (0, -vocabulary % RUN)) if vocabulary % RUN else weights).view(rows, -1, RUN)
    ends = F.pad(runs.sum(2).cumsum(1, dtype=torch.float64), (1, 0))
    target = ends[:, -1:] * uniform
    run = torch.searchsorted(ends, target, right=True).clamp(1, runs.shape[1]) - 1
    totals = runs.gather(1, run[..., None].expand(-1, 1, RUN))[:, 0].cumsum(1, dtype=torch.float64)
    rest = (target - ends.gather(1, run)).minimum(totals[:, -1:] * (1 - 2**-48))  # the two sums round differently
    return (run * RUN + torch.searchsorted(totals, rest, right=True)).clamp(max=vocabulary - 1)


def _uniform(sampling: Sampling, position: int) -> float:
    if not sampling.temperature:
        return 0.0  # of equally likely tokens, the first
    return int.from_bytes(blake2b(f"{sampling.seed} {position}".encode(), digest_size=6).digest()) / 2**48


def _adjust(scores: Tensor, sample: Sample, position: int) -> None:
    sampling = sample.sampling
    if sampling.penalizes and sample.history:
        history = sample.history.tensor()[:position].to(scores.device, torch.int64)
        seen, written = scores[history], history[sample.prompt_length :]
        scores[history] = torch.where(seen < 0, seen * sampling.repetition_penalty, seen / sampling.repetition_penalty)
        scores[written] -= sampling.presence_penalty
        scores.index_add_(0, written, scores.new_full(written.shape, -sampling.frequency_penalty))
    if sampling.logit_bias:
        scores[list(sampling.logit_bias)] += scores.new_tensor(list(sampling.logit_bias.values()))
    if not sampling.temperature:
        scores.masked_fill_(scores < scores.max(), -math.inf)


def _ranked(weights: Tensor, depth: int) -> Tensor:
    """Each row's largest, in falling order. NumPy's sorting is vectorized, and many times as quick as torch's."""
    if weights.is_cpu:
        return torch.from_numpy(np.sort(np.partition(weights.numpy(), -depth)[:, -depth:])).flip(1)
    return weights.topk(depth).values


def _ranked_floor(weights: Tensor, samplings: list[Sampling], depth: int) -> Tensor:
    """For each row, the least weight that top-k and then top-p keep. It ranks `depth` tokens, or all if it must."""
    vocabulary = weights.shape[1]
    counts = [one.top_k if one.top_k < vocabulary else 0 for one in samplings]
    ranked = _ranked(weights, min(max(depth, *counts), vocabulary))
    top_k = torch.tensor(counts, device=weights.device)[:, None]
    floor = ranked.gather(1, (top_k - 1).clamp(min=0)) * (top_k > 0)
    top_p = weights.new_tensor([[one.top_p] for one in samplings])
    kept = _from(weights, floor) if any(counts) else weights
    last = torch.searchsorted(ranked.cumsum(1), top_p * kept.sum(1, keepdim=True))
    if depth < vocabulary and ((last == ranked.shape[1]) & (top_p < 1)).any():
        return _ranked_floor(weights, samplings, vocabulary)
    return floor.maximum(ranked.gather(1, last.clamp(max=ranked.shape[1] - 1)) * (top_p < 1))
