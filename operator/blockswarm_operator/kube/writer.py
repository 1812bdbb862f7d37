"""Writes one swarm's objects. It leaves alone what is already right, and never takes over what is someone else's."""

import hashlib
import json
from datetime import UTC, datetime

import msgspec

from blockswarm_operator.kube.api import Api, Refused
from blockswarm_operator.kube.dependents import fresh_secrets
from blockswarm_operator.kube.naming import ASSIGNMENT_ANNOTATION, DIGEST_ANNOTATION, PROTECTED_LABEL, Object, Owner
from blockswarm_operator.kube.reading import annotation
from blockswarm_operator.kube.templates import merge
from blockswarm_operator.spec import KIND
from blockswarm_operator.steps import Assign, DeletePod, Event, Protect


class Writer:
    def __init__(self, api: Api, owner: Owner) -> None:
        self._api = api
        self._owner = owner
        self._checked: dict[tuple[str, str], str] = {}  # kind and name, to the digest of what was seen there

    def forget(self) -> None:
        """Makes the next calls look again, and so restore what was deleted."""
        self._checked.clear()

    def has_ensured(self, kind: str, name: str) -> bool:
        return (kind, name) in self._checked

    async def ensure_secrets(self) -> None:
        """A Secret that exists is never changed, so users can bring or rotate their own."""
        for secret in fresh_secrets(self._owner):
            if _key(secret) in self._checked:
                continue
            found = await self._find(secret)
            if found is None:
                await self._api.create(secret)
            elif _has_swarm(found):  # that of a deleted namesake is about to go
                self._check_owned(found)
            self._checked[_key(secret)] = ""

    async def ensure(self, wanted: Object) -> None:
        digest = hashlib.sha256(json.dumps(wanted, sort_keys=True).encode()).hexdigest()[:16]
        if self._checked.get(_key(wanted)) == digest:
            return
        if found := await self._find(wanted):
            self._check_owned(found)
        if not found or annotation(found, DIGEST_ANNOTATION) != digest:
            await self._api.apply(merge(wanted, {"metadata": {"annotations": {DIGEST_ANNOTATION: digest}}}))
        self._checked[_key(wanted)] = digest

    async def change_pod(self, step: Assign | Protect | DeletePod) -> None:
        pod = self._owner.namespace, step.name, step.uid
        match step:
            case Assign():
                text = msgspec.json.encode(step.assignment).decode()
                await self._api.patch_pod(*pod, {"annotations": {ASSIGNMENT_ANNOTATION: text}})
            case Protect():
                await self._api.patch_pod(*pod, {"labels": {PROTECTED_LABEL: "true" if step.protected else None}})
            case DeletePod():
                await self._api.delete_pod(*pod)

    async def post(self, event: Event) -> None:
        owner, now = self._owner, f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        await self._api.create(
            {
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {"namespace": owner.namespace, "generateName": f"{owner.name}."},
                "involvedObject": owner.reference | {"namespace": owner.namespace},
                "source": {"component": "blockswarm"},
                "type": "Warning" if event.warning else "Normal",
                "reason": event.reason.value,
                "message": event.message,
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
        )

    async def _find(self, wanted: Object) -> Object | None:
        return await self._api.get(wanted["kind"], self._owner.namespace, wanted["metadata"]["name"])

    def _check_owned(self, found: Object) -> None:
        if not self._owner.owns(found):
            kind, name = _key(found)
            raise Refused(f"the {kind} {name} exists and is not this swarm's; delete it, or rename the swarm")


def _key(body: Object) -> tuple[str, str]:
    return body["kind"], body["metadata"]["name"]


def _has_swarm(body: Object) -> bool:
    return any(reference["kind"] == KIND for reference in body["metadata"].get("ownerReferences", []))
