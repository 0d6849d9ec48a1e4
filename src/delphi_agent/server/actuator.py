"""Probes and metrics. They need no identity, and show nothing of any tenant."""

from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.responses import JSONResponse

from delphi_agent.server.identity import TheNode, identity_of
from delphi_agent.telemetry import metrics

router = APIRouter(prefix="/actuator", tags=["actuator"])


@router.get("/health", responses={503: {"description": "The node drains, or a part of it is down"}})
async def health(node: TheNode) -> JSONResponse:
    faults = await node.health()
    # The causes go to the log: they can name hosts, and anyone may ask for this page.
    components = {name: {"status": "DOWN" if fault else "UP"} for name, fault in faults.items()}
    status = "OUT_OF_SERVICE" if node.draining else "DOWN" if any(faults.values()) else "UP"
    return JSONResponse({"status": status, "components": components}, 200 if status == "UP" else 503)


@router.get("/health/liveness")
async def liveness() -> dict[str, str]:
    return {"status": "UP"}


@router.get("/info")
async def info(request: Request, node: TheNode) -> dict[str, Any]:
    return {
        "nodeId": node.id,
        "version": request.app.version,
        "draining": node.draining,
        "auth": identity_of(request).mode,
        "scripted": node.models.default.api == "scripted",
        "backends": {
            "store": node.store.name,
            "coordinator": node.coordinator.name,
            "objects": node.workspaces.name,
            "sandbox": node.sandbox.name if node.sandbox else None,
        },
    }


@router.get("/prometheus", response_class=Response)
async def prometheus(request: Request, node: TheNode) -> Response:
    if scrape_host := request.app.scrape_host:
        return Response(await scrape_host(), media_type=metrics.CONTENT_TYPE)
    node.update_gauges()
    body, content_type = metrics.render()
    return Response(body, media_type=content_type)
