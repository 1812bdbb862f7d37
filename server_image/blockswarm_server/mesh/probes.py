"""The open endpoints that servers and gateways have in common."""

from collections.abc import Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest


def probe(path: str, fault: Callable[[], str | None] = lambda: None) -> web.RouteDef:
    """Answers 200, or 503 with the fault."""

    async def handle(_request: web.Request) -> web.Response:
        text = fault()
        return web.Response(status=503 if text else 200, text=f"{text or 'ok'}\n")

    return web.get(path, handle)


def metrics(registry: CollectorRegistry) -> web.RouteDef:
    async def handle(_request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    return web.get("/metrics", handle)
