"""The operator's requests to the Kubernetes API, as plain JSON.

The client's typed models are bypassed: they reject valid templates, such as one with an integer quantity. Nothing is
retried here, since the next round asks again from what it then sees.
"""

import json
import os
from contextlib import suppress
from typing import Any

import aiohttp
from kubernetes.aio import client, config

from blockswarm.errors import SwarmError
from blockswarm_operator.kube.naming import PLURAL, Object
from blockswarm_operator.spec import GROUP, KIND, VERSION

TIMEOUT_SECONDS = 15
PAGE_ITEMS = 500

_COLLECTIONS = {
    KIND: (f"/apis/{GROUP}/{VERSION}", PLURAL),
    "Deployment": ("/apis/apps/v1", "deployments"),
    "Event": ("/api/v1", "events"),
    "Job": ("/apis/batch/v1", "jobs"),
    "NetworkPolicy": ("/apis/networking.k8s.io/v1", "networkpolicies"),
    "Node": ("/api/v1", "nodes"),
    "Pod": ("/api/v1", "pods"),
    "PodDisruptionBudget": ("/apis/policy/v1", "poddisruptionbudgets"),
    "Secret": ("/api/v1", "secrets"),
    "Service": ("/api/v1", "services"),
}
_WRITER = {"fieldManager": "blockswarm", "fieldValidation": "Strict"}  # so that a misspelt template is refused
# These come as a 500, yet do not pass by themselves: a field that the schema lacks, and a broken admission webhook.
_LASTING = ("typed patch", "failed calling webhook")


class Unavailable(Exception):
    """The API server gave no verdict, or one that the next try may not get."""


class Refused(Exception):
    """The request is wrong or not allowed, and the message says why."""


class NotFound(Refused):
    pass


class Api:
    def __init__(self, connection: client.ApiClient) -> None:
        self._client = connection

    @classmethod
    async def connect(cls) -> "Api":
        """Uses the pod's service account, or outside a cluster the kubeconfig, as kopf does."""
        configuration = client.Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(configuration)
            else:
                await config.load_kube_config(client_configuration=configuration)
        except config.ConfigException as error:
            raise SwarmError(f"no Kubernetes credentials: {error}") from None
        return cls(client.ApiClient(configuration))

    async def close(self) -> None:
        await self._client.close()

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        with suppress(NotFound):
            return await self._request("GET", _path(kind, namespace, name))
        return None

    async def list(self, kind: str, namespace: str | None = None, selector: str = "") -> list[Object]:
        query = {"labelSelector": selector, "limit": str(PAGE_ITEMS)}
        items: list[Object] = []
        while True:
            page = await self._request("GET", _path(kind, namespace), query)
            items += page["items"]
            if not (token := page["metadata"].get("continue")):
                return items
            query["continue"] = token

    async def create(self, body: Object) -> None:
        await self._request("POST", _path(body["kind"], body["metadata"]["namespace"]), _WRITER, body)

    async def apply(self, body: Object) -> None:
        await self._request("PATCH", _path_of(body), _WRITER | {"force": "true"}, body, "apply-patch+yaml")

    async def patch_pod(self, namespace: str, name: str, uid: str, metadata: Object) -> None:
        body = {"metadata": metadata | {"uid": uid}}  # a uid cannot change, so a successor of that name is refused
        await self._request("PATCH", _path("Pod", namespace, name), _WRITER, body, "merge-patch+json")

    async def delete_pod(self, namespace: str, name: str, uid: str) -> None:
        with suppress(NotFound):
            await self._request("DELETE", _path("Pod", namespace, name), body={"preconditions": {"uid": uid}})

    async def delete_job(self, namespace: str, name: str, uid: str) -> None:
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}  # or its pods would stay
        with suppress(NotFound):
            await self._request("DELETE", _path("Job", namespace, name), body=options)

    async def replace_status(self, swarm: Object, status: Object) -> None:
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": swarm["metadata"]["uid"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        await self._request(
            "PATCH", f"{_path_of(swarm)}/status", {"fieldManager": "blockswarm"}, patch, "json-patch+json"
        )

    async def _request(
        self, method: str, path: str, query: dict[str, str] | None = None, body: Any = None, form: str = "json"
    ) -> Object:
        headers = {"Accept": "application/json", "Content-Type": f"application/{form}"}
        request = await self._client.param_serialize(
            method, path, query_params=query, header_params=headers, body=body, auth_settings=["BearerToken"]
        )
        try:
            response = await self._client.call_api(*request, _request_timeout=TIMEOUT_SECONDS)
            data = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"{method} {path}: {error!r}") from None
        if response.status < 300:
            return json.loads(data)
        status = json.loads(data) if "json" in response.headers.get("Content-Type", "") else {}
        message = status.get("message", f"{method} {path}: {response.reason}")
        if response.status == 404:
            raise NotFound(message)
        broken = response.status >= 500 and not any(words in message for words in _LASTING)
        if broken or response.status in (401, 429) or status.get("reason") == "Conflict":
            raise Unavailable(message)
        raise Refused(message)


def _path(kind: str, namespace: str | None, name: str | None = None) -> str:
    root, plural = _COLLECTIONS[kind]
    return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", plural, name]))


def _path_of(body: Object) -> str:
    return _path(body["kind"], body["metadata"]["namespace"], body["metadata"]["name"])
