"""Text in, results out, with no weights on the client.

Every call runs `AsyncSwarm`'s code on one background loop, so any number of threads may share a `Swarm`. torch is
imported only when a tensor is needed.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Self

from blockswarm.async_swarm import AsyncSwarm, Candidates, ContextLike, Contexts
from blockswarm.background import Background, time_limit
from blockswarm.deadline import TIMEOUT
from blockswarm.errors import SwarmError
from blockswarm.ledgers import Completion, paired
from blockswarm.lora import AdapterLike
from blockswarm.native import Model
from blockswarm.protocol import ModelInfo, Transport

if TYPE_CHECKING:
    import torch

    from blockswarm.training import Adapter, Evaluation


class Swarm:
    """`url` is a gateway's, or `k8s://NAMESPACE/NAME`. It and `token` default to BLOCKSWARM_URL and BLOCKSWARM_TOKEN.

    `timeout` is the longest that a call waits without any progress, in seconds. A call's own bounds all of it.
    """

    def __init__(self, url: str | None = None, token: str | None = None, timeout: float = TIMEOUT) -> None:
        self._async = AsyncSwarm(url, token, timeout)
        self.url = self._async.url
        self.timeout = self._async.timeout
        self.connection: Transport = self._async.connection
        self.background = Background()
        self._close = weakref.finalize(self, self.background.close, self._async.close)

    @classmethod
    def of(cls, swarm: Swarm | str | None, token: str | None = None) -> Swarm:
        if isinstance(swarm, Swarm):
            return swarm
        if swarm is not None and not isinstance(swarm, str):
            raise SwarmError(f"swarm must be an address or a Swarm, not a {type(swarm).__name__}")
        return cls(swarm, token)

    def __repr__(self) -> str:
        return f"Swarm({self.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the calls of every thread. It also happens when the `Swarm` is collected."""
        self._close()

    def generate(self, contexts: Contexts, **options: Any) -> list[list[Completion]]:
        """For each context, `num_return_sequences` continuations.

        A context is a text, token ids or a list of chat messages. Besides `adapter`, `timeout`, `progress` and
        `do_sample`, the options are the fields of `blockswarm.native.GenerateOptions`. Decoding is greedy by default.
        """
        return self.background.run(self._async.generate(contexts, **options))

    def stream(self, context: ContextLike, **options: Any) -> Iterator[str]:
        """One continuation, in pieces as it is made. Leaving the loop ends it."""
        return self._keeping(self.background.iterate(self._async.stream(context, **options)))

    def score(
        self,
        contexts: Contexts,
        candidates: Candidates,
        *,
        adapter: AdapterLike = None,
        timeout: float | None = None,
        progress: bool | None = None,
    ) -> list[torch.Tensor]:
        """For each context, the summed log-probability of each of its candidates.

        Context and candidate are tokenized apart, with no special tokens. With an adapter from `new_adapter`, and
        gradients enabled, the scores are differentiable.
        """
        import torch

        if isinstance(adapter, torch.nn.Module) and torch.is_grad_enabled():
            from blockswarm import training

            with time_limit(timeout):
                return training.score(self, *self._tokenize_pairs(contexts, candidates), adapter, progress)
        call = self._async.score(contexts, candidates, adapter=adapter, timeout=timeout, progress=progress)
        return self.background.run(call)

    def evaluate(
        self,
        contexts: Contexts,
        candidates: Candidates,
        *,
        adapter: AdapterLike = None,
        timeout: float | None = None,
        progress: bool | None = None,
    ) -> list[Evaluation]:
        """Like `score`, with the final hidden states of contexts and candidates, for the caller's own heads."""
        from blockswarm import training

        with time_limit(timeout):
            return training.evaluate(self, *self._tokenize_pairs(contexts, candidates), adapter, progress)

    def new_adapter(self, config: Any) -> Adapter:
        """A trainable LoRA for the remote blocks, from a PEFT `LoraConfig`. Its weights stay with the caller."""
        from blockswarm import training

        return training.new_adapter(self, config)

    def update(
        self,
        contexts: Contexts,
        candidates: Candidates,
        loss_fn: Callable[..., torch.Tensor],
        optimizer: torch.optim.Optimizer,
        **options: Any,
    ) -> float:
        """One optimizer step, in minibatches. `blockswarm.training.update` has the options, `adapter` among them."""
        from blockswarm import training

        return training.update(self, *self._tokenize_pairs(contexts, candidates), loss_fn, optimizer, **options)

    def tokenize(self, texts: Contexts) -> list[list[int]]:
        """The tokens that each would be as a context."""
        return self.background.run(self._async.tokenize(texts))

    def describe(self) -> Model:
        """The served model's facts and config, and whether it has a chat template. Waits until a server knows."""
        return self.background.run(self._async.describe())

    def info(self) -> ModelInfo:
        return self.describe().info

    def config(self) -> str:
        return self.describe().config

    def status(self) -> dict[str, Any]:
        """The servers and their blocks, as at `/v1/swarm`."""
        return self.background.run(self._async.status())

    def _tokenize_pairs(self, contexts: Any, candidates: Any) -> tuple[list[list[int]], list[list[list[int]]]]:
        contexts, candidates = paired(contexts, candidates)
        rows = iter(self.tokenize([*contexts, *chain(*candidates)]))
        return list(islice(rows, len(contexts))), [list(islice(rows, len(texts))) for texts in candidates]

    def _keeping(self, pieces: Iterator[str]) -> Iterator[str]:
        """Holds on to `self`, so that `Swarm(url).stream(...)` is not closed under its reader."""
        yield from pieces
