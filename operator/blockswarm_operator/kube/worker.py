"""The one task that writes for a swarm.

Each round polls the servers and asks the reconciler. A quiet round reuses the last view of the API, and so costs no
request. A round that would write first takes a new view, so no step rests on a cache that lags. Watches only wake the
worker: if one goes silent, the view's age makes up for it.
"""

import asyncio
import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from time import monotonic, time

import aiohttp
from pydantic import ValidationError

from blockswarm_operator.kube.api import Api, NotFound, Refused, Unavailable
from blockswarm_operator.kube.dependents import Installation, dependents, server_budget
from blockswarm_operator.kube.jobs import calibration_job
from blockswarm_operator.kube.metrics import Metrics
from blockswarm_operator.kube.naming import POOL_LABEL, PROBE_PORT, SWARM_LABEL, Object, Owner
from blockswarm_operator.kube.pods import server_pod
from blockswarm_operator.kube.view import View, take_view
from blockswarm_operator.kube.writer import Writer
from blockswarm_operator.manifest import describe
from blockswarm_operator.memory import Memory
from blockswarm_operator.observation import Observation, Trouble
from blockswarm_operator.polling import poll_progress, poll_reports
from blockswarm_operator.reconcile import Outcome, reconcile, refuse
from blockswarm_operator.spec import MAIN_POOL, Spec
from blockswarm_operator.status import ConditionType, Reason, Status
from blockswarm_operator.steps import CreateJob, CreatePod, DeleteJob, Event, Protect, Step, chain_of

SHORTEST_PAUSE = 0.2  # gathers a burst of watch events into one round
BUSY_PAUSE = 1.0
QUIET_PAUSE = 4.0  # also after a failure
RESYNC_SECONDS = 60.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Context:
    """What all workers share."""

    api: Api
    http: aiohttp.ClientSession
    installation: Installation
    cordoned_nodes: set[str]
    metrics: Metrics


class Worker:
    def __init__(self, context: Context, swarm: Object) -> None:
        self.owner = Owner.of(swarm)
        self.generation = 0  # of the last spec that it read
        self._context = context
        self._writer = Writer(context.api, self.owner)
        self._memory = Memory(status=Status.model_validate(swarm.get("status", {})))
        self._view: View | None = None
        self._refusal: Trouble | None = None  # from the last round's writes
        self._has_service = True
        self._resync_at = 0.0
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        """Returns when the swarm is gone."""
        while True:
            try:
                if (pause := await self._round()) is None:
                    return
            except Exception as error:  # one swarm's fault must not stop the others
                log.warning("%s: %s", self.owner, error, exc_info=not isinstance(error, Unavailable | Refused))
                self._context.metrics.failed_rounds.inc()
                self._view, pause = None, QUIET_PAUSE
            await asyncio.sleep(SHORTEST_PAUSE)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), pause - SHORTEST_PAUSE)

    async def _round(self) -> float | None:
        """Returns the pause before the next round."""
        if monotonic() > self._resync_at:
            self._resync_at = monotonic() + RESYNC_SECONDS * random.uniform(0.75, 1)
            self._writer.forget()
            self.wake()
        if self._view and not self._woken.is_set() and await self._stays_quiet(self._view):
            return self._pause()

        self._woken.clear()
        self._view = None
        view = await take_view(self._context.api, self.owner)
        if view is None:
            return None
        self.generation = view.generation
        try:
            spec = view.spec
        except ValidationError as error:
            await self._publish(view, refuse(view.status, view.generation, describe(error), time()))
            return RESYNC_SECONDS
        observation = await self._observe(view)
        outcome = await asyncio.to_thread(reconcile, observation, self._memory, time())
        self._memory = outcome.memory
        await self._write(spec, observation, outcome)
        await self._publish(view, outcome.status)
        if not outcome.steps and not self._refusal and view.gateways:
            self._view = view
        return QUIET_PAUSE if self._refusal else self._pause()

    async def _stays_quiet(self, view: View) -> bool:
        outcome = await asyncio.to_thread(reconcile, await self._observe(view), self._memory, time())
        if outcome.steps or outcome.status != self._memory.status:
            return False
        self._memory = outcome.memory
        return True

    def _pause(self) -> float:
        return BUSY_PAUSE if self._memory.status.holds(ConditionType.PROGRESSING) else QUIET_PAUSE

    async def _observe(self, view: View) -> Observation:
        context, owner = self._context, self.owner
        pods = view.read_servers(context.cordoned_nodes)
        reports = await poll_reports(context.http, {uid: (ip, PROBE_PORT) for uid, ip in view.addresses.items()}, pods)
        context.metrics.reports[owner] = list(reports.values())
        jobs = [
            job.read(await poll_progress(context.http, job.address, PROBE_PORT) if job.address else None)
            for job in view.jobs
        ]
        return Observation(
            name=owner.name,
            spec=view.spec,
            generation=view.generation,
            image=context.installation.server_image,
            roll_servers=context.installation.roll_servers,
            pods=pods,
            taken_names=view.taken_names,
            reports=reports,
            jobs=jobs,
            gateway_ready=view.gateway_ready and self._has_service,
            trouble=self._refusal or view.gateway_trouble,
            url=owner.url(view.spec.gateway.scheme),
            selector=f"{SWARM_LABEL}={owner.name},{POOL_LABEL}={MAIN_POOL}",
        )

    async def _write(self, spec: Spec, observation: Observation, outcome: Outcome) -> None:
        """A refused dependent, such as a gateway with a bad template, does not hold up the care of the servers."""
        context, writer, steps = self._context, self._writer, outcome.steps
        self._refusal = None
        with self._noting_refusal():
            await writer.ensure_secrets()
        # The budget grows before pods come under it, and shrinks a round after they have left.
        protected = {pod.uid for pod in observation.pods if pod.protected and not pod.terminating}
        protected |= {step.uid for step in steps if isinstance(step, Protect) and step.protected}
        for wanted in (*dependents(self.owner, spec, context.installation), server_budget(self.owner, len(protected))):
            with self._noting_refusal():
                await writer.ensure(wanted)
        self._has_service = writer.has_ensured("Service", self.owner.name)
        for _, chain in groupby(steps, chain_of):
            with self._noting_refusal():
                for step in chain:
                    await self._take(step, spec, outcome.served)

    async def _take(self, step: Step, spec: Spec, served: Spec) -> None:
        api, image = self._context.api, self._context.installation.server_image
        match step:
            case CreatePod():
                await api.create(server_pod(self.owner, served, step, image))
            case CreateJob():
                await api.create(calibration_job(self.owner, spec, step.name, image))
            case DeleteJob():
                await api.delete_job(self.owner.namespace, step.name, step.uid)
            case Event():
                log.info("%s: %s: %s", self.owner, step.reason, step.message)
                self._context.metrics.count(self.owner, step)
                with suppress(Refused):  # as by a quota on Events, which is no fault of the swarm
                    await self._writer.post(step)
            case _:
                await self._writer.change_pod(step)

    @contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except NotFound:  # a pod went in mid-round
            self.wake()
        except Refused as error:
            self._refusal = Trouble(Reason.POD_REFUSED, str(error))

    async def _publish(self, view: View, status: Status) -> None:
        self._context.metrics.statuses[self.owner] = status
        if status != view.status:
            await self._context.api.replace_status(view.swarm, status.to_json())
