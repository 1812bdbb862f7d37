"""Which steps run in the next batch, and on which pages. The whole policy is here, and it touches no tensor.

A session's calls run in order. Short steps go first; long ones share a budget and take turns, and no short step both
waits for a prompt's chunk and rides with its next. So a long prompt delays others' tokens by one chunk. Where it pays,
the short steps are cut into a batch for each server of their route, so that all of those are busy at once.

When pages run out, a session may take those of idle sessions and of younger ones, which then replay. Age is the same on
every server of a route, so the oldest always advances and nothing deadlocks.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from blockswarm.errors import SwarmError
from blockswarm.protocol import PAGE_TOKENS, Failure, Result, Reuse, Span, Step, Work, pages_for
from blockswarm_server.calls import Call
from blockswarm_server.engine.pages import Pages

SHORT_STEP = 16  # tokens; a decoded token, a draft, a short candidate
IDLE_SECONDS = 5.0
DECODING_SECONDS = 1.0  # after a short step, another is expected for so long
CUT_GAIN = 1.3  # how much sooner a smaller batch must end, since each reads the weights again
REMEMBERED_ENDS = 65536

Outcome = tuple[Call, Work | Result | Failure]


@dataclass(slots=True, eq=False)
class Sequence:
    pages: list[int]
    length: int
    rope_offset: int = 0
    batch: int = 0  # the last one that writes to it


@dataclass(slots=True, eq=False)
class Session:
    id: int
    origin: str
    since: float
    span: Span
    adapter: str | None
    active: float
    sequences: dict[int, Sequence] = field(default_factory=dict)
    queue: deque[tuple[Call, float]] = field(default_factory=deque)  # with each call's deadline
    batch: int = 0


class Placed(NamedTuple):
    call: Call
    step: Step
    pages: list[int]
    rope_offset: int


@dataclass(slots=True)
class Batch:
    steps: list[Placed] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to), all made at once before the steps
    passes: list[Call] = field(default_factory=list)  # work that needs no pages, now that its turn has come
    rows: int = 0


class Scheduler:
    def __init__(self, pages: Pages, max_rows: int, chunk_rows: int, rope_offset: Callable[[int], int]) -> None:
        self.pages = pages
        self.sessions: dict[int, Session] = {}
        self.outcomes: list[Outcome] = []  # of calls that ended here; the owner empties it
        self.cost: Callable[[int], float] | None = None  # of a batch by its rows, where this server has its own device
        self._max_rows, self._chunk_rows, self._rope_offset = max_rows, chunk_rows, rope_offset
        self._ropes_differ = bool(rope_offset(1 << 31))
        self._waiting: dict[int, Session] = {}
        self._ended: OrderedDict[int, str] = OrderedDict()
        self._batch = 0
        self._decoded = -inf  # when a short step last ran
        self._starved_since = inf  # the oldest session that lacks room in this batch
        self._turn_of = inf  # the same in the last one, as a replay joins the line at its end

    @property
    def queued(self) -> int:
        return sum(len(session.queue) for session in self._waiting.values())

    def submit(self, call: Call, now: float) -> None:
        if call.session in self._ended:
            raise SwarmError(self._ended[call.session], "lost")
        session = self.sessions.get(call.session)
        if session is None:
            session = Session(call.session, call.origin, call.since, call.hops[0].span, call.adapter, now)
            self.sessions[call.session] = session
        session.queue.append((call, now + call.timeout))
        self._waiting[call.session] = session

    def release(self, id: int, sequences: list[int]) -> None:
        if session := self.sessions.get(id):
            for sequence in sequences:
                if sequence in session.sequences:
                    self.pages.release(session.sequences.pop(sequence).pages)

    def end(self, id: int, failure: Failure) -> None:
        """Frees a session's pages and fails its calls, those still on their way too."""
        self._ended[id] = failure.message
        if len(self._ended) > REMEMBERED_ENDS:
            self._ended.popitem(last=False)
        self._waiting.pop(id, None)
        if session := self.sessions.pop(id, None):
            self.outcomes += [(call, failure) for call, _ in session.queue]
            session.queue.clear()
            for sequence in session.sequences.values():
                self.pages.release(sequence.pages)

    def next_batch(self, now: float) -> Batch:
        self._batch += 1
        self._turn_of, self._starved_since = self._starved_since, inf
        batch, waiting = Batch(), list(self._waiting.values())
        short = [session for session in waiting if _rows(session.queue[0][0]) <= SHORT_STEP]
        most = self._share(short[0].queue[0][0]) if len(short) > 1 else 1
        for session in short:
            if len(batch.steps) < most:
                self._serve(session, batch, self._max_rows, now)
        if has_short := bool(batch.steps):
            self._decoded = now
        others_decode = now < self._decoded + DECODING_SECONDS and len(self.sessions) > 1
        budget = batch.rows + self._chunk_rows if has_short or others_decode else self._max_rows
        for session in waiting:
            rests = has_short and 0 < session.batch == self._batch - 1
            if session.queue and _rows(session.queue[0][0]) > SHORT_STEP and not rests:
                self._serve(session, batch, budget, now)
        return batch

    def publish(self, batch: Batch) -> None:
        """Offers the pages that a batch has filled to later requests."""
        for call, step, pages, _ in batch.steps:
            if step.page_keys and not self._ropes_differ:  # a key does not say which rope its page has
                full = pages[: (step.position + step.inputs.rows) // PAGE_TOKENS]
                for key, page in zip(reversed(step.page_keys), reversed(full), strict=False):
                    self.pages.publish((key, call.hops[0].span), page)

    def _share(self, call: Call) -> float:
        """How many short steps a batch takes. All sessions count, since the steps of the rest are on their way."""
        sessions = len(self.sessions)
        share = -(-sessions // len(call.hops))
        return share if self.cost and share < sessions and self.cost(share) * CUT_GAIN < self.cost(sessions) else inf

    def _serve(self, session: Session, batch: Batch, budget: int, now: float) -> None:
        served = False
        try:
            while session.queue:
                call, deadline = session.queue[0]
                if now > deadline:
                    raise SwarmError("the deadline passed while waiting for a server's KV cache or its turn", "timeout")
                if isinstance(call.work, Step):
                    if served and _rows(call) > SHORT_STEP and len(self._waiting) > 1:
                        budget = min(budget, self._chunk_rows)
                    if batch.rows + _rows(call) > budget or not self._place(session, call, call.work, batch, now):
                        break
                elif isinstance(call.work, Reuse):
                    self._reuse(session, call, call.work)
                else:
                    batch.passes.append(call)
                session.queue.popleft()
                session.active, served = now, True
        except SwarmError as error:
            if session.batch != self._batch:  # else its pages are in use, and it fails in the next round
                self.end(session.id, Failure(str(error), error.code))
        if served:
            self._waiting.pop(session.id, None)
            if session.queue:
                self._waiting[session.id] = session  # at the back of the line

    def _reuse(self, session: Session, call: Call, reuse: Reuse) -> None:
        pages = self.pages.find((key, session.span) for key in reuse.page_keys)
        self.pages.share(pages)
        self.release(session.id, [reuse.sequence])
        session.sequences[reuse.sequence] = Sequence(pages, len(pages) * PAGE_TOKENS)
        onward = Reuse(reuse.sequence, reuse.page_keys[: len(pages)])
        self.outcomes.append((call, onward if len(call.hops) > 1 else Result(reused=len(pages) * PAGE_TOKENS)))

    def _place(self, session: Session, call: Call, step: Step, batch: Batch, now: float) -> bool:
        """Gives a step its pages and adds it to the batch, or leaves everything as it was."""
        position, end = step.position, step.position + step.inputs.rows
        extent, own = max(end, step.extent), session.sequences.get(step.sequence)
        source = (own if step.parent is None else session.sequences.get(step.parent)) or Sequence([], 0)
        if position > source.length:
            raise SwarmError(
                f"the server holds {source.length} tokens of a sequence that goes on at {position}", "lost"
            )
        if own and own is not source:
            raise SwarmError("a fork must start a new sequence")
        rope_offset = self._rope_offset(extent)
        if position and rope_offset != source.rope_offset:
            raise SwarmError("the sequence has crossed the length at which the model's rope changes", "lost")
        appends = own is not None and position == own.length
        if source.batch == self._batch and not appends:
            return False  # this batch has yet to write what the step would share or overwrite

        kept = source.pages if appends else source.pages[: pages_for(position)]
        first = position // PAGE_TOKENS
        copied = first < len(kept) and not (own and self.pages.is_writable(kept[first]))
        needed = max(0, pages_for(extent) - len(kept)) + copied
        cropped = own.pages[len(kept) :] if own else []
        if needed and not self._find_room(session, needed - sum(map(self.pages.is_writable, cropped)), now):
            return False
        self.pages.release(cropped)
        if not own:
            self.pages.share(kept)
        if copied:
            shared, kept[first] = kept[first], self.pages.take()
            batch.copies.append((shared, kept[first]))
            self.pages.release([shared])
        kept += [self.pages.take() for _ in range(pages_for(extent) - len(kept))]

        session.sequences[step.sequence] = Sequence(kept, end, rope_offset, self._batch)
        session.batch = self._batch
        batch.steps.append(Placed(call, step, kept, rope_offset))
        batch.rows += step.inputs.rows
        return True

    def _find_room(self, session: Session, needed: int, now: float) -> bool:
        """Evicts what it may. A newcomer also waits behind older ones, and leaves the others a page each to grow."""
        newcomer = not any(sequence.batch for sequence in session.sequences.values())
        if newcomer and session.since > min(self._starved_since, self._turn_of):
            return False
        if self.pages.free >= needed + (len(self.sessions) if newcomer else 0):
            return True
        if needed + len(_held(session)) > self.pages.count:
            size = self.pages.count * PAGE_TOKENS
            raise SwarmError(f"the request needs more than a server's KV cache, which holds {size} tokens", "too_large")

        def idle(other: Session) -> bool:
            return not other.queue and now - other.active > IDLE_SECONDS

        others = [other for other in self.sessions.values() if other is not session and _held(other)]
        victims = [other for other in others if idle(other) or other.since > session.since]
        wanted = needed + (len(others) - len(victims) if newcomer else 0)
        victims = [other for other in victims if other.batch != self._batch]
        if self.pages.free + sum(len(_held(victim)) for victim in victims) >= wanted:
            for victim in sorted(victims, key=lambda other: (0, other.active) if idle(other) else (1, -other.since)):
                if self.pages.free < wanted:
                    self.end(victim.id, Failure("the session's KV cache went to other requests", "lost"))
        if self.pages.free < wanted:
            self._starved_since = min(self._starved_since, session.since)
        return self.pages.free >= wanted


def _rows(call: Call) -> int:
    return call.work.inputs.rows if isinstance(call.work, Step) else 0


def _held(session: Session) -> set[int]:
    return {page for sequence in session.sequences.values() for page in sequence.pages}
