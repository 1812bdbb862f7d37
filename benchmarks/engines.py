"""Engines in this process, chained into a route: the compute of a swarm without its network and gateway."""

import gc
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from queue import SimpleQueue

import torch
from msgspec.structs import replace

from benchmarks.load import Prompt
from benchmarks.workloads import Arrivals
from blockswarm.arrays import Array
from blockswarm.protocol import STEP_TOKENS, Failure, Logits, Output, Result, Sample, Sampling, Span, Step, Work
from blockswarm_operator.control import Assignment, EngineSettings
from blockswarm_server.calls import Call, Hop, Release
from blockswarm_server.engine.engine import Engine

TIMEOUT = 300
GREEDY = Sample(Sampling())

Outcomes = SimpleQueue[list[tuple[Call, Work | Result | Failure]]]


class Chain:
    def __init__(self, engines: dict[Hop, Engine], outcomes: Outcomes) -> None:
        self._engines, self._outcomes, self._ids = engines, outcomes, count()

    def generate(self, prompts: Sequence[Prompt], tokens: int) -> list[Arrivals]:
        arrivals: list[Arrivals] = [[] for _ in prompts]
        with self._session() as session:
            self._send(session, [step for row, ids in enumerate(prompts) for step in _steps(row, 0, ids, GREEDY)])
            while any(len(times) < tokens for times in arrivals):
                steps = []
                for step, result in self._receive():
                    arrivals[step.sequence].append(time.monotonic())
                    if len(arrivals[step.sequence]) < tokens:
                        steps += _steps(step.sequence, step.position + step.inputs.rows, result.tokens, GREEDY)
                self._send(session, steps)
        return arrivals

    def logits(self, texts: Sequence[Prompt], last: int) -> torch.Tensor:
        """The logits after each text's `last` tokens: the first by prefill, and the others by decoding."""
        rounds = []
        with self._session() as session:
            for left in reversed(range(last)):
                steps = []
                for row, ids in enumerate(texts):
                    end = len(ids) - left
                    start = end - 1 if rounds else 0
                    steps += _steps(row, start, ids[start:end], Logits())
                self._send(session, steps)
                rows: dict[int, torch.Tensor] = {}
                while len(rows) < len(texts):
                    rows |= {step.sequence: result.logits.tensor().float() for step, result in self._receive()}
                rounds.append(torch.cat([rows[row] for row in range(len(texts))]))
        return torch.stack(rounds, dim=1)

    @contextmanager
    def _session(self) -> Iterator[int]:
        session = next(self._ids)
        yield session
        for engine in self._engines.values():
            engine.release(Release(session))

    def _send(self, session: int, steps: list[Step]) -> None:
        hops = tuple(self._engines)
        self._submit([Call(next(self._ids), "benchmark", session, 0.0, TIMEOUT, None, hops, step) for step in steps])

    def _submit(self, calls: list[Call]) -> None:
        for hop, engine in self._engines.items():
            if its_calls := [call for call in calls if call.hops[0] == hop]:
                engine.submit(its_calls)

    def _receive(self) -> list[tuple[Step, Result]]:
        """Waits for a batch, passes on what has hops left, and returns the outputs that were asked for."""
        onward, results = [], []
        for call, outcome in self._outcomes.get(timeout=TIMEOUT):
            if isinstance(outcome, Failure):
                raise RuntimeError(outcome.message)
            if not isinstance(outcome, Result):
                onward.append(replace(call, hops=call.hops[1:], work=outcome))
            elif call.work.output is not None:
                results.append((call.work, outcome))
        self._submit(onward)
        return results


def _steps(sequence: int, position: int, ids: Prompt, output: Output) -> list[Step]:
    inputs, extent = Array.of_tokens(ids), position + len(ids)
    steps = [
        Step(sequence, position + start, inputs.slice(start, start + STEP_TOKENS), extent=extent)
        for start in range(0, len(ids), STEP_TOKENS)
    ]
    return [*steps[:-1], replace(steps[-1], output=output)]


@contextmanager
def chain(settings: EngineSettings, spans: list[Span]) -> Iterator[Chain]:
    """Loads the engines one after another, since one's graph capture must not meet another's warm-up."""
    gc.collect()  # earlier engines may still hold the device's memory
    engines: dict[Hop, Engine] = {}
    outcomes = Outcomes()
    with ExitStack() as stack:
        stack.callback(engines.clear)  # frees their memory, though the caller still names the chain
        for span in spans:
            engine = engines[Hop(str(span), span)] = Engine(settings, outcomes.put, lambda: None)
            engine.start()
            stack.callback(engine.close)
            engine.assign(Assignment(span=span))
            _wait_until_serving(engine, span, settings.tuned)
        yield Chain(engines, outcomes)


def _wait_until_serving(engine: Engine, span: Span, tuned: bool) -> None:
    start = time.monotonic()
    while (report := engine.report("benchmark", "")).serving != span:
        if report.problem or time.monotonic() > start + TIMEOUT:
            raise RuntimeError(f"blocks {span} did not load: {report.problem or 'out of time'}")
        time.sleep(0.1)
    if tuned and report.plain_reason:
        raise RuntimeError(f"the engine fell back to the plain path: {report.plain_reason}")
    print(f"Blocks {span} were ready in {time.monotonic() - start:.0f} s", file=sys.stderr)
