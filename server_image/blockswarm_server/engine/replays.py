"""Decides which spans get CUDA graphs, and keeps them while the tensors that they point to last.

The whole held span is recorded before it serves. A route that is cut inside it is recorded once it proves common.
"""

import logging
from collections import Counter
from functools import partial

from torch import Tensor

from blockswarm.protocol import PAGE_TOKENS, Span
from blockswarm_server.engine.graphs import Graphs
from blockswarm_server.engine.holdings import Holdings
from blockswarm_server.engine.layout import Layout

log = logging.getLogger(__name__)

GRAPH_ROWS = 128
COMMON_STEPS = 64
MAX_RECORDINGS = 8

Key = tuple[Span, bool]  # the span, and whether the batch uses adapters


class Replays:
    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._graphs: dict[Key, Graphs] = {}
        self._steps: Counter[Key] = Counter()
        self._failed = False
        holdings.watchers.append(self._forget)

    def prepare(self) -> None:
        for adapted in {False, bool(self._holdings.slots)}:
            self._capture((self._holdings.span, adapted))

    def run(self, span: Span, hidden: Tensor, layout: Layout) -> Tensor:
        key = (span, layout.slots is not None)
        self._steps[key] += 1
        if self._steps[key] == COMMON_STEPS:
            self._capture(key)
        graphs = self._graphs.get(key)
        return graphs(hidden, *layout) if graphs else self._holdings.run(span, hidden, *layout)

    def _capture(self, key: Key) -> None:
        (span, adapted), holdings, model = key, self._holdings, self._holdings.architecture
        recordable = all(holdings.blocks[index].programs for index in span.blocks)  # experts' routing is not
        if self._failed or not recordable or key in self._graphs or len(self._graphs) >= MAX_RECORDINGS:
            return
        pages, run = -(-model.max_context // PAGE_TOKENS), partial(holdings.run, span)
        try:
            graphs = Graphs(run, model.hidden_size, model.dtype, holdings.device, pages, GRAPH_ROWS)
            graphs.capture(adapted)
            self._graphs[key] = graphs
        except RuntimeError:
            self._failed = True
            log.exception("serving without CUDA graphs, which is slower")

    def _forget(self, adapters_only: bool) -> None:
        for key in [key for key in (*self._graphs, *self._steps) if key[1] or not adapters_only]:
            self._graphs.pop(key, None)
            del self._steps[key]
