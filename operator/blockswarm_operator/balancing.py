"""When the servers of a version get new targets, and their next steps towards them.

New servers are placed around the others. The others move at once to cover missing blocks or those of a server that
leaves. Any other move waits for the cooldown, and one for throughput also for two searches, seconds apart, to agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

import msgspec

from blockswarm.protocol import Span
from blockswarm_operator.control import NO_BLOCKS
from blockswarm_operator.memory import Memory, Survey
from blockswarm_operator.observation import Observation
from blockswarm_operator.placement.coverage import holders, missing
from blockswarm_operator.placement.layouts import Candidate
from blockswarm_operator.placement.moves import Mover, advance
from blockswarm_operator.placement.planner import place
from blockswarm_operator.placement.throughput import throughput
from blockswarm_operator.servers import SPEED_SAMPLES, Server
from blockswarm_operator.status import Reason
from blockswarm_operator.versions import Version

SURVEY_SECONDS = 4
SPEED_DRIFT = 0.03  # a search that found nothing is repeated once a speed has changed by this much
START_SECONDS = 120  # how long a pod that is starting holds back moves that its arrival would undo


@dataclass(frozen=True)
class Plan:
    reason: Reason
    servers: Sequence[Server]
    targets: list[Span]
    before: float  # tokens a second, or 0 if unknown or not covered
    after: float
    forced: bool = False  # no safe order exists, and the model is not served anyway

    @property
    def changes(self) -> list[tuple[Server, Span]]:
        return [(s, target) for s, target in zip(self.servers, self.targets, strict=True) if target != s.target]

    @property
    def moves_blocks(self) -> bool:
        return any(server.span.size for server, _ in self.changes)


def cover(version: Version, copies: int, now: float) -> Plan | None:
    """Places new servers, and moves the others only if the model would otherwise not be covered."""
    servers, blocks = version.staying, version.blocks
    broken = version.missing and any(server.span.size for server in version.servers)
    unheard = any(s.span.size and s.starting and not s.report for s in version.servers)  # by an operator just started
    if not servers or unheard or (version.gathering(now) and not broken):
        return None
    candidates = _candidates(version)
    standby = [server.serving for server in version.servers if not server.usable or server.leaving]
    targets, reason, forced = [server.target for server in servers], Reason.PLACED, False
    if not all(_keeps_target(server) for server in servers):
        around = [
            replace(candidate, span=server.target, fixed=True)
            if _keeps_target(server)
            else replace(candidate, span=NO_BLOCKS)
            for server, candidate in zip(servers, candidates, strict=True)
        ]
        targets = place(around, blocks, copies, version.head)
    if missing(targets, blocks) and version.fits_without({s.uid for s in version.servers if s.leaving}):
        moved = place(candidates, blocks, copies, version.head, standby)
        if forced := bool(missing(moved, blocks) and version.missing):
            moved = place([replace(each, span=NO_BLOCKS) for each in candidates], blocks, copies, version.head)
        if not missing(moved, blocks):
            targets, reason = moved, Reason.REPAIRED if version.missing else Reason.HANDED_OVER
    plan = replace(_plan(reason, version, targets), forced=forced)
    return plan if plan.changes else None


def improve(
    version: Version, observation: Observation, memory: Memory, now: float
) -> tuple[Plan | None, Survey | None]:
    """Looks for a placement with more copies or throughput, or one that fits again, when the swarm is at rest."""
    spec, last = observation.spec, memory.survey
    cooling = memory.moved_at is not None and now - memory.moved_at < spec.rebalancing.cooldown_seconds
    arriving = any(server.starting and now - server.first_seen < START_SECONDS for server in version.servers)
    if cooling or arriving or not version.complete or not version.settled:
        return None, None
    candidates = _candidates(version)
    if not candidates or (last and (now - last.time < SURVEY_SECONDS or _answers(last, candidates, observation))):
        return None, last
    plan = _plan(Reason.REBALANCED, version, place(candidates, version.blocks, spec.copies, version.head))
    had = min(spec.copies, *holders((server.span for server in version.staying), version.blocks))
    gets = min(spec.copies, *holders(plan.targets, version.blocks))
    if gets > had:
        return replace(plan, reason=Reason.REPLICATED), None
    if gets and not all(server.room.holds(server.span, version.blocks) for server in version.staying):
        return replace(plan, reason=Reason.RESIZED), None
    if any(len(server.speeds) < SPEED_SAMPLES for server in version.staying) and spec.rebalancing.enabled:
        return None, Survey(now, observation.generation, [], promising=False)
    gainful = plan.after > plan.before * (1 + max(spec.rebalancing.min_gain, SPEED_DRIFT))
    promising = spec.rebalancing.enabled and gets == had and gainful
    if promising and last and last.promising:
        return plan, None
    return None, Survey(now, observation.generation, candidates, promising)


def move(version: Version, plan: Plan | None) -> list[Server]:
    """Adopts the plan, and gives each server its next span. A plan that has come to a dead end is dropped."""
    targets = {server.uid: server.target for server in version.staying}
    targets |= {server.uid: target for server, target in plan.changes} if plan else {}
    moving = [s for s in version.staying if s.attentive and s.span != targets[s.uid]]
    spans = {server.uid: targets[server.uid] for server in moving}
    if moving and not (plan and plan.forced):
        standby = [server.vouched for server in version.servers if server.uid not in spans]
        movers = [Mover(server.room, server.span, server.serving, targets[server.uid]) for server in moving]
        spans = dict(zip(spans, advance(movers, standby, version.blocks), strict=True))
    if all(s.attentive and s.serving == s.span == spans.get(s.uid, s.span) for s in version.staying):
        targets = {}
    return [
        replace(
            server,
            assignment=msgspec.structs.replace(server.assignment, span=spans.get(server.uid, server.span)),
            target=targets.get(server.uid, server.span),
        )
        for server in version.servers
    ]


def _keeps_target(server: Server) -> bool:
    """A span that is already served stays, even if the server now reports less room."""
    return server.target.size > 0 and (server.settled or server.room.holds(server.target, server.blocks))


def _candidates(version: Version) -> list[Candidate]:
    """A server that has loaded nothing yet is taken to be as fast as its pool, or else as the swarm."""
    pools: dict[str, list[float]] = {}
    for server in version.servers:
        if server.speed:
            pools.setdefault(server.pod.pool, []).append(server.speed)
    typical = {pool: median(speeds) for pool, speeds in pools.items()}
    overall = median(typical.values() or [1.0])
    return [Candidate(s.room, s.speed or typical.get(s.pod.pool, overall), s.span) for s in version.staying]


def _plan(reason: Reason, version: Version, targets: list[Span]) -> Plan:
    servers, before, after = version.staying, 0.0, 0.0
    if any(server.speed for server in servers) and targets != [server.target for server in servers]:
        speeds = [candidate.speed for candidate in _candidates(version)]
        before = throughput([server.target for server in servers], speeds, version.blocks, version.head)
        after = throughput(targets, speeds, version.blocks, version.head)
    return Plan(reason, servers, targets, before, after)


def _answers(survey: Survey, candidates: list[Candidate], observation: Observation) -> bool:
    """Whether a search now would find nothing, as that one did."""
    if survey.promising or survey.generation != observation.generation or len(survey.candidates) != len(candidates):
        return False
    return all(
        (old.room, old.span) == (new.room, new.span) and abs(new.speed / old.speed - 1) < SPEED_DRIFT
        for old, new in zip(survey.candidates, candidates, strict=True)
    )
