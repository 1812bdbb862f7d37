"""The token loop.

The last server samples, so a step carries token ids both ways. A draw depends on the seed and the position alone.
So a draft is right exactly as far as it equals the tokens sampled beside it, and speculating, replaying or resuming
leaves the text as it would have been.
"""

import asyncio
import math
import secrets
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from time import perf_counter

from blockswarm.arrays import Array
from blockswarm.errors import SwarmError
from blockswarm.native import End, Options, Start, Token
from blockswarm.protocol import PAGE_TOKENS, Result, Sample, Sampling, Score
from blockswarm.session import Sequence
from blockswarm_server.gateway.api.drafts import Drafter, draft_limit
from blockswarm_server.gateway.api.lanes import in_lanes
from blockswarm_server.gateway.api.target import Target
from blockswarm_server.gateway.api.transcript import Transcript

STREAMS_PER_REPLICA = 64  # of one request at a time
LONGEST_LEAD = 63  # steps that servers take by themselves; their pages reach the prefix cache only with a later step
DRAW_STRIDE = 0x9E3779B97F4A7C15  # keeps the draws of one seed apart from those of its neighbours

Update = Start | Token | End
Emit = Callable[[Update], None]


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    draw: int
    received: list[int] = field(default_factory=list)


class Generation:
    """Continues each of a request's prompts. Constructing it checks the request.

    `top` asks for that many alternatives to each token; with None not even a token's own log-probability is computed.
    `echo` asks for the log-probabilities of the prompts' tokens.
    """

    def __init__(
        self,
        target: Target,
        prompts: list[Prompt],
        options: Options,
        limit: int | None,
        top: int | None = 0,
        echo: bool = False,
    ) -> None:
        target.vocabulary.check(list(options.logit_bias))
        for prompt in prompts:
            target.check_length(len(prompt.tokens), 1 if limit is None else limit, "completion")
            target.vocabulary.check(prompt.received)
        self._target, self._prompts, self._options = target, prompts, options
        self._limit, self._top, self._scored, self._echo = limit, top or 0, top is not None, echo
        self._seed = secrets.randbits(63) if options.seed is None else options.seed

    async def run(self, emit: Emit) -> None:
        target, backend, prompts = self._target, self._target.backend, self._prompts
        waiting = enumerate(prompts)
        started = asyncio.Event()

        async def lane() -> None:
            nonlocal started
            for index, prompt in waiting:
                if index and len(prompt.tokens) > 2 * PAGE_TOKENS and prompt.tokens == prompts[index - 1].tokens:
                    own = started
                    await own.wait()  # by then the prefix cache holds the prompt
                else:
                    started = own = asyncio.Event()
                backend.streams += 1
                try:
                    with target.sequence(self._length(prompt)) as sequence:
                        await self._continue(sequence, index, emit, own)
                finally:
                    backend.streams -= 1

        longest = max(map(self._length, prompts), default=0)
        fit = max(1, min(STREAMS_PER_REPLICA, target.cache_tokens // (longest + PAGE_TOKENS)))
        with closing(target):
            await in_lanes(min(len(prompts), fit * backend.fleet.replicas), lane)

    async def _continue(self, sequence: Sequence, index: int, emit: Emit, started: asyncio.Event) -> None:
        backend, prompt = self._target.backend, self._prompts[index]
        transcript = self._transcript(prompt)
        tokens = [*prompt.tokens, *prompt.received]
        sampling = self._sampling(prompt.draw)
        drafter = Drafter(tokens) if backend.settings.speculation else None

        inputs, echoed = tokens[:], Result()
        if self._echo and len(tokens) > 1:
            echoed = await sequence.append(Array.of_tokens(tokens[:-1]), Score(tokens[1:], self._top))
            inputs = tokens[-1:]
        first, ahead = True, 0
        while not transcript.reason:
            draft: list[int] = []
            if ahead:
                ahead -= 1
            else:
                draft, ahead = self._plan(drafter, transcript.left - 1, sampling)
            history = Array.of_tokens(tokens + draft) if sampling.penalizes else None
            sample = Sample(sampling, 1 + len(draft), self._top, history, len(prompt.tokens), self._scored, ahead)
            began = perf_counter()
            result = await sequence.append(Array.of_tokens(inputs + draft), sample)
            assert result.tokens
            if first:
                emit(Start(index, result.reused, echoed.logprobs, echoed.top))
                started.set()

            for at, token in enumerate(result.tokens):
                tokens.append(token)
                top = result.top[at] if result.top else None
                logprob = result.logprobs[at] if result.logprobs else math.nan
                emit(Token(index, token, logprob, transcript.add(token), top))
                if drafter:
                    drafter.add(token)
                if transcript.reason or at == len(draft) or token != draft[at]:
                    break
            if draft:
                sequence.crop(len(tokens) - 1)
            if drafter and not first:
                drafter.observe(len(draft), at + 1, perf_counter() - began)
            inputs, first = [token], False
        if first:
            emit(Start(index, 0, echoed.logprobs, echoed.top))
            started.set()
        emit(End(index, transcript.flush(), transcript.reason))

    def _plan(self, drafter: Drafter | None, room: int, sampling: Sampling) -> tuple[list[int], int]:
        """A draft for the next step, or else how many steps the servers may take after it by themselves."""
        backend = self._target.backend
        lead = 0 if sampling.penalizes or self._target.shares_routes else min(room, LONGEST_LEAD)
        if not drafter or not (limit := draft_limit(backend.streams, backend.fleet.replicas)):
            return [], lead
        return (drafter.propose(min(room, limit)), 0) if drafter.has_guess else ([], min(lead, drafter.lull))

    def _length(self, prompt: Prompt) -> int:
        return len(prompt.tokens) + (self._limit or 0)

    def _transcript(self, prompt: Prompt) -> Transcript:
        """A transcript that has seen what the caller has already received."""
        target, limit = self._target, self._limit
        if limit is None:
            limit = max(1, len(prompt.received), min(target.info.max_context, target.cache_tokens) - len(prompt.tokens))
        transcript = Transcript(target.vocabulary, self._options, limit)
        for token in prompt.received:
            if transcript.reason:
                raise SwarmError("the received tokens go on past the end of their text")
            transcript.add(token)
        return transcript

    def _sampling(self, draw: int) -> Sampling:
        options = self._options
        return Sampling(
            seed=(self._seed + draw * DRAW_STRIDE) % 2**63,
            temperature=options.temperature if options.top_p else 0.0,
            top_k=max(options.top_k, 0),
            top_p=options.top_p or 1.0,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            logit_bias=options.logit_bias or None,
        )
