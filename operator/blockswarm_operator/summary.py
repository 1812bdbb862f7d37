"""Builds the status. It equals the last one unless something happened, so an idle swarm causes no writes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from blockswarm.protocol import Span
from blockswarm_operator.observation import Trouble
from blockswarm_operator.placement.coverage import common, holders, missing
from blockswarm_operator.placement.throughput import bottleneck, throughput
from blockswarm_operator.rollout import Rollout
from blockswarm_operator.servers import Server
from blockswarm_operator.settings import weights_version
from blockswarm_operator.spec import MAIN_POOL
from blockswarm_operator.status import Condition, ConditionType, ModelStatus, Reason, ServerStatus, Status
from blockswarm_operator.versions import Version
from blockswarm_operator.wording import held_message, listed, names, progress, quoted

NOTABLE_CHANGE = 1.3  # a measured figure is written again once it has changed by this factor


@dataclass(frozen=True)
class Verdict:
    holds: bool
    reason: Reason
    message: str


def summarize(
    swarm: Rollout, held: Sequence[Server], last: Status, show_rate: bool, overruling: Mapping[ConditionType, Verdict]
) -> Status:
    observation, current = swarm.observation, swarm.current
    shown = {server.name: server.speed for server in last.servers}
    servers = [_server_status(server, shown.get(server.name)) for server in swarm.servers]
    main = [server for server in swarm.servers if server.pod.pool == MAIN_POOL and not server.gone]
    rate = sum(server.report.load.tokens_per_second for server in swarm.servers if server.report)
    model = _model_status(swarm, last.model)
    verdicts = {
        ConditionType.READY: _ready(swarm),
        ConditionType.PROGRESSING: _progressing(swarm, held),
        ConditionType.DEGRADED: _degraded(swarm),
        **overruling,
    }
    status = Status(
        observed_generation=observation.generation,
        conditions=[condition(kind, each, last, observation.generation, swarm.now) for kind, each in verdicts.items()],
        replicas=len(main),
        ready_replicas=sum(0 < server.serving.size == server.span.size for server in main),
        selector=observation.selector,
        url=observation.url,
        model=model,
        tokens_per_second=_steady(rate, last.tokens_per_second) if show_rate else last.tokens_per_second,
        servers=servers,
    )
    version = next((each for each in swarm.versions.values() if each.blocks and not each.missing), current)
    if version.blocks:
        return status.model_copy(update=_placement(version, {each.name: each.speed for each in servers}, last))
    blank = {"coverage": f"0/{model.blocks}", "missing_blocks": f"0:{model.blocks}"} if model else {}
    return status.model_copy(update=blank)


def condition(kind: ConditionType, verdict: Verdict, last: Status, generation: int, now: float) -> Condition:
    status: Literal["True", "False"] = "True" if verdict.holds else "False"
    before = last.condition(kind)
    time = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return Condition(
        type=kind.value,
        status=status,
        reason=verdict.reason.value,
        message=verdict.message,
        observed_generation=generation,
        last_transition_time=before.last_transition_time if before and before.status == status else time,
    )


def _steady(figure: float, shown: int | None) -> int:
    return shown if shown and shown / NOTABLE_CHANGE < figure < shown * NOTABLE_CHANGE else round(figure)


def _server_status(server: Server, shown_speed: int | None) -> ServerStatus:
    state: Literal["starting", "idle", "loading", "serving", "draining", "failed"]
    if server.gone or (server.report and server.report.state == "draining"):
        state = "draining"
    elif not server.usable:
        state = "failed" if server.fault else "starting"
    else:
        state = "idle" if not server.span.size else "serving" if server.serving == server.span else "loading"
    trouble = next(_troubles(server), None)
    return ServerStatus(
        name=server.name,
        pool=server.pod.pool,
        state=state,
        start=server.span.start,
        end=server.span.end,
        speed=_steady(server.speed, shown_speed) if server.speed else None,
        progress=progress(server.report) if server.report and state == "loading" else None,
        message=quoted(trouble.message) if trouble else None,
    )


def _model_status(swarm: Rollout, last: ModelStatus | None) -> ModelStatus | None:
    spec, model = swarm.observation.spec, swarm.current.model
    if model is None:  # the pin outlives the pods
        return last if last and (last.name, last.revision) == (spec.model.name, spec.model.revision) else None
    return ModelStatus(
        name=spec.model.name,
        revision=spec.model.revision,
        commit=model.commit,
        dtype=model.dtype,
        blocks=model.blocks,
        version=weights_version(spec),
    )


def _placement(version: Version, shown_speeds: dict[str, int | None], last: Status) -> dict[str, object]:
    counts = holders((server.serving for server in version.servers), version.blocks)
    fields: dict[str, object] = {
        "coverage": f"{sum(map(bool, counts))}/{version.blocks}",
        "missing_blocks": listed(version.missing) or None,
        "copies": min(counts),
    }
    servers = [server for server in version.servers if server.serving.size]
    speeds = [speed for server in servers if (speed := shown_speeds[server.name])]
    if version.missing or len(speeds) < len(servers):
        return fields
    spans = [server.serving for server in servers]
    capacity = _steady(throughput(spans, speeds, version.blocks, version.head), last.capacity)
    same = {(s.name, s.start, s.end, s.speed) for s in last.servers if s.state == "serving"} == {
        (server.name, *server.serving, speed) for server, speed in zip(servers, speeds, strict=True)
    }
    run = bottleneck(spans, speeds, version.blocks, version.head)
    limit = f"blocks {run} on {names(server for server in servers if common(server.serving, run).size)}"
    return fields | {"capacity": capacity, "bottleneck": last.bottleneck if same and last.bottleneck else limit}


def _troubles(server: Server) -> Iterator[Trouble]:
    if server.gone:
        return
    if server.fault:
        yield server.fault
    if report := server.report:
        for name, error in sorted(report.adapter_errors.items()):
            yield Trouble(Reason.ADAPTER_FAILED, f"adapter {name}: {error}")


def _fault(servers: Sequence[Server]) -> Trouble | None:
    """The first server's fault, with the names of all that have its kind."""
    faulty = [(server, server.fault) for server in servers if server.fault and not server.gone]
    if not faulty:
        return None
    first = faulty[0][1]
    alike = names(server for server, fault in faulty if fault.reason == first.reason)
    return Trouble(first.reason, f"{alike}: {quoted(first.message)}")


def _awaited_adapters(server: Server) -> set[str]:
    known = {*server.report.adapters, *server.report.adapter_errors} if server.report else set()
    return set(server.assignment.adapters) - known


def _ready(swarm: Rollout) -> Verdict:
    observation, current = swarm.observation, swarm.current
    if not any(pool.replicas for pool in swarm.pools):
        return Verdict(False, Reason.SCALED_TO_ZERO, "No pool has any replicas.")
    if current.blocks and not current.missing:
        if not all(holders((s.serving for s in current.servers if not _awaited_adapters(s)), current.blocks)):
            awaited = {name for server in current.servers for name in _awaited_adapters(server)}
            return Verdict(False, Reason.LOADING, f"Loading adapters: {listed(sorted(awaited))}.")
        if not observation.gateway_ready:
            cause = f" {quoted(observation.trouble.message)}" if observation.trouble else ""
            return Verdict(False, Reason.GATEWAY_UNAVAILABLE, f"Every block is served, but no gateway is ready.{cause}")
        return Verdict(True, Reason.SERVING, f"All {current.blocks} blocks are served.")
    lack = _lack(swarm, current.missing)
    if current.fits_without(set()):
        return Verdict(False, Reason.LOADING, f"{lack}. They are loading.")
    if fault := _fault(current.servers) or observation.trouble:
        return Verdict(False, fault.reason, f"{lack}. {fault.message}")
    if swarm.starting or any(len(pool.fresh) < pool.replicas for pool in swarm.pools):
        return Verdict(False, Reason.STARTING, f"{lack}. Servers are starting.")
    spans = [server.span for server in current.servers if server.usable]
    lack = _lack(swarm, missing(spans, current.blocks))  # leaves out those that are only loading
    room = f"The servers have room for {sum(span.size for span in spans)} blocks."
    advice = "Add replicas, raise maxBlocks or the memory, lower cacheTokens, or quantize."
    return Verdict(False, Reason.INSUFFICIENT_MEMORY, f"{lack}. {room} {advice}")


def _lack(swarm: Rollout, spans: Sequence[Span]) -> str:
    lack = f"Blocks {listed(spans)} of {swarm.current.blocks} are not served" if spans else "No block is served"
    earlier = any(version.blocks and not version.missing for version in swarm.versions.values())
    return f"{lack} with the new weights; the earlier ones still serve" if earlier else lack


def _progressing(swarm: Rollout, held: Sequence[Server]) -> Verdict:
    if held:
        return Verdict(False, Reason.NO_SPARE_CAPACITY, held_message(held))
    if stale := [server for pool in swarm.pools for server in pool.stale]:
        return Verdict(True, Reason.ROLLING_OUT, f"Replacing {names(stale)}.")
    if off := [p for p in swarm.pools if p.emptying or len(p.fresh) != p.replicas or not p.renewed]:
        counts = (f"{pool.name} has {pool.surplus + pool.replicas} of {pool.replicas} working" for pool in off)
        return Verdict(True, Reason.SCALING, f"Pool {listed(counts)}.")
    if moving := [s for s in swarm.servers if not s.gone and (not s.settled or _awaited_adapters(s))]:
        return Verdict(True, Reason.MOVING_BLOCKS, f"Loading on {names(moving)}.")
    return Verdict(False, Reason.SETTLED, "Every pod is up to date and serves its span.")


def _degraded(swarm: Rollout) -> Verdict:
    if fault := _fault(swarm.servers) or swarm.observation.trouble:
        return Verdict(True, fault.reason, fault.message)
    for server in swarm.servers:
        for trouble in _troubles(server):
            return Verdict(True, trouble.reason, f"{server.name}: {quoted(trouble.message)}")
    if swarm.observation.spec.engine.tuned:
        for server in swarm.current.staying:
            if server.report and (why := server.report.plain_reason):
                return Verdict(True, Reason.PLAIN_PATH, f"{server.name} runs without tuned kernels: {quoted(why)}")
    return Verdict(False, Reason.HEALTHY, "No pod has a fault.")
