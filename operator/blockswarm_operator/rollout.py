"""Which pods are created, which hand their blocks over, and when those are deleted.

Scaling down, a new revision and a cordoned node are one procedure. A pool that has more working pods than it needs
picks one to leave, provided that the rest have room for the model, and deletes it once they serve it. A pool that
cannot get an extra pod goes one below its replicas instead. Pods of other weights cannot take over from each other, so
the old version keeps a whole route until the new one has its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count, islice
from math import inf

from blockswarm_operator.observation import Observation
from blockswarm_operator.placement.coverage import holders
from blockswarm_operator.servers import Server
from blockswarm_operator.settings import pool_revision
from blockswarm_operator.status import Reason
from blockswarm_operator.steps import CreatePod
from blockswarm_operator.versions import Version, by_version

SCHEDULING_SECONDS = 10  # an extra pod that is unschedulable for this long means that there is no spare GPU
EXIT_SECONDS = 30  # a deleted pod that is silent for longer is on a lost node, and may stay listed for ever
OLD_IMAGE_SECONDS = 30  # any other fault that lasts this long is tried on the default image, if that has changed
REPLACE_AFTER = {Reason.COMPUTE_STALLED: 10, Reason.UNREACHABLE: 60, Reason.LOAD_FAILED: 120}  # seconds


@dataclass(frozen=True)
class Pool:
    name: str
    replicas: int  # 0 for a pool that the spec no longer has
    revision: str
    servers: list[Server]  # those that are not being deleted
    emptying: bool  # some pod of it is, and so will free its GPU

    @cached_property
    def fresh(self) -> list[Server]:
        return [server for server in self.servers if not self.outdated(server)]

    @cached_property
    def stale(self) -> list[Server]:
        return [server for server in self.servers if self.outdated(server)]

    def outdated(self, server: Server) -> bool:
        return server.pod.revision != self.revision or server.pod.cordoned

    def in_order_of_leaving(self) -> list[Server]:
        """A pod that has begun to leave comes first, so that the choice holds from round to round."""
        return sorted(
            (server for server in reversed(self.servers) if not server.starting),
            key=lambda s: (not s.leaving, not self.outdated(s), not s.pod.cordoned, s.span.size > 0, s.pod.protected),
        )

    @property
    def surplus(self) -> int:
        return sum(server.usable for server in self.servers) - self.replicas

    @property
    def renewed(self) -> bool:
        return sum(server.usable for server in self.fresh) >= self.replicas


@dataclass
class Departures:
    leaving: set[str]  # by uid; these are left out of the placement
    deleted: dict[str, str]  # by uid, the cause
    held: list[Server]  # these should go, but no other server can take their blocks


@dataclass(frozen=True)
class Rollout:
    observation: Observation
    servers: Sequence[Server]
    now: float
    waiting: bool = False  # for calibration: no pod of the spec's version can start yet, so none makes way for one

    @cached_property
    def pools(self) -> list[Pool]:
        spec, pools = self.observation.spec, []
        image = self.observation.image if self.observation.roll_servers else ""
        for name in dict.fromkeys([*spec.pools, *(server.pod.pool for server in self.servers)]):
            own = [server for server in self.servers if server.pod.pool == name]
            wanted = spec.pools.get(name)
            revision = pool_revision(spec, name, image) if wanted else ""
            alive = [server for server in own if not server.gone]
            emptying = any(server.gone and server.silent_for(self.now) < EXIT_SECONDS for server in own)
            pools.append(Pool(name, wanted.replicas if wanted else 0, revision, alive, emptying))
        return pools

    @cached_property
    def versions(self) -> dict[str, Version]:
        return by_version(self.servers, self.observation.spec)

    @property
    def current(self) -> Version:
        return next(iter(self.versions.values()))

    @cached_property
    def starting(self) -> bool:
        """Whether some pod is on its way, counting those that this round creates."""
        due = not self._refused and any(map(self._vacancies, self.pools))
        return due or any(server.starting for server in self.servers)

    @property
    def _refused(self) -> bool:
        return self.observation.trouble is not None and self.observation.trouble.reason == Reason.POD_REFUSED

    @cached_property
    def may_interrupt(self) -> bool:
        """Downtime is allowed, or the swarm is down and would stay so."""
        unseen = any(server.pod.ready and not (server.report or server.gone) for server in self.servers)
        down = not unseen and not any(each.complete or each.fits_without(set()) for each in self.versions.values())
        return not self.starting and (self.observation.spec.rollout.allow_downtime or down)

    def departures(self) -> Departures:
        if not any(pool.replicas for pool in self.pools):
            return Departures(set(), {s.uid: "the swarm is scaled to zero" for s in self.servers if not s.gone}, [])
        result = Departures(set(), {}, [])
        for pool in self.pools:
            result.deleted.update(self._useless(pool))
        for pool in self.pools:
            self._retire(pool, result)
        self._vacate_cordoned(result)
        return result

    def creations(self, earlier: Sequence[CreatePod]) -> list[CreatePod]:
        """A name that was asked for and has not appeared is asked for again, so a lagging list adds no pod."""
        taken, steps = {server.name for server in self.servers}.union(self.observation.taken_names), []
        for pool in self.pools:
            numbered = (f"{self.observation.name}-{pool.name}-{index}" for index in count())
            again = [step.name for step in earlier if step.pool == pool.name]
            names = (
                name for name in chain(again, (each for each in numbered if each not in again)) if name not in taken
            )
            steps += [CreatePod(name, pool.name, pool.revision) for name in islice(names, self._vacancies(pool))]
        return steps

    def _vacancies(self, pool: Pool) -> int:
        if self.waiting:
            return 0
        surge = self.observation.spec.rollout.max_surge
        free = pool.replicas + surge - sum(not server.pod.cordoned for server in pool.servers)
        waiting = any(server.starting or (server.leaving and not server.gone) for server in self.servers)
        loading = self.current.fits_without(set()) and not self.current.settled
        if surge and not (waiting or loading) and all(server.usable for server in pool.fresh):
            free = max(free, 1)  # no old pod can be spared yet, as when new weights need a route of their own
        return max(min(pool.replicas - len(pool.fresh), free), 0)

    def _useless(self, pool: Pool) -> Iterator[tuple[str, str]]:
        """Pods that can go at once, since no route depends on them."""
        healthy = all(server.usable or self._unschedulable(server) for server in pool.fresh)
        extra = len(pool.fresh) - pool.replicas
        for server in reversed(pool.servers):
            version, fault = self.versions[server.version], server.fault
            idle = not server.span.size or (fault and not server.serving.size and not server.pod.ready)
            if server.pod.exited:
                yield server.uid, server.pod.trouble.message if server.pod.trouble else "it has exited"
            elif idle and fault and server.faulty_for(self.now) >= self._patience(server, fault.reason):
                yield server.uid, fault.message
            elif pool.outdated(server):
                superseded = self._superseded(server) and not version.fits_without(set())
                if superseded or (idle and not server.usable and (healthy or not server.span.size)):
                    yield server.uid, self._cause(pool, server)
            elif extra > 0 and idle and not server.usable:
                extra -= 1
                yield server.uid, self._cause(pool, server)

    def _patience(self, server: Server, fault: Reason) -> float:
        return REPLACE_AFTER.get(fault, inf if server.pod.image == self.observation.image else OLD_IMAGE_SECONDS)

    def _retire(self, pool: Pool, result: Departures) -> None:
        """Picks as many pods to leave as the pool has working pods to spare."""
        cramped = self._cramped(pool)
        stuck = cramped or pool.renewed  # no new pod will come to help
        interrupt = stuck and self.may_interrupt
        spare = pool.surplus + cramped - sum(s.usable and s.uid in result.deleted for s in pool.servers)
        extra = sum(server.uid not in result.deleted for server in pool.fresh) - pool.replicas
        needed = []
        for server in pool.in_order_of_leaving():
            fresh, version = not pool.outdated(server), self.versions[server.version]
            if server.uid in result.deleted or spare < server.usable or (fresh and extra <= 0):
                continue
            if server.pod.cordoned and cramped and spare == 1:  # its GPU would be of no use to the new pod
                continue
            dispensable = interrupt or self._superseded(server)
            if not (dispensable or version.fits_without(result.leaving | {server.uid})):
                needed.append(server)
                continue
            spare, extra = spare - server.usable, extra - fresh
            result.leaving.add(server.uid)
            # Only after a round as `leaving` do the others have the targets that make up for it.
            if server.leaving and version.settled and self.current.settled:
                if dispensable or self._covered(server, result):
                    result.deleted[server.uid] = self._cause(pool, server)
                else:
                    result.held.append(server)
        busy = self.starting or not self.current.settled or any(s.uid in result.leaving for s in pool.servers)
        if spare > 0 and stuck and not busy:
            result.held.extend(needed)

    def _vacate_cordoned(self, result: Departures) -> None:
        """A pod that gets no replacement stays, but the others take over its blocks, so that it can be evicted."""
        for version in self.versions.values():
            cordoned = [server for server in version.servers if server.pod.cordoned and server.usable]
            if version.fits_without(result.leaving | {server.uid for server in cordoned}):
                result.leaving.update(server.uid for server in cordoned if server.leaving or not self.starting)
            elif not (self.starting or self.may_interrupt):
                result.held.extend(s for s in cordoned if s.uid not in result.leaving and s not in result.held)

    def _cramped(self, pool: Pool) -> bool:
        """Whether a new pod can start only after an old one has gone."""
        if self.waiting or not pool.replicas or all(server.pod.revision == pool.revision for server in pool.servers):
            return False
        refused = self._refused and len(pool.fresh) < pool.replicas
        waited = any(self._unschedulable(s) and s.faulty_for(self.now) >= SCHEDULING_SECONDS for s in pool.fresh)
        return not pool.emptying and (self.observation.spec.rollout.max_surge == 0 or refused or waited)

    def _superseded(self, server: Server) -> bool:
        return self.versions[server.version] is not self.current and self.current.complete

    def _covered(self, server: Server, result: Departures) -> bool:
        version = self.versions[server.version]
        others = (s.vouched for s in version.servers if s is not server and s.uid not in result.deleted)
        return all(holders(others, version.blocks)[server.span.start : server.span.end])

    @staticmethod
    def _unschedulable(server: Server) -> bool:
        return server.fault is not None and server.fault.reason == Reason.UNSCHEDULABLE

    @staticmethod
    def _cause(pool: Pool, server: Server) -> str:
        if server.pod.cordoned:
            return "its node is cordoned"
        return "its revision is out of date" if pool.revision and pool.outdated(server) else "its pool is scaled down"


def depart(servers: Sequence[Server], departures: Departures) -> list[Server]:
    return [
        replace(
            server, leaving=server.uid in departures.leaving, deleted=server.deleted or server.uid in departures.deleted
        )
        for server in servers
    ]
