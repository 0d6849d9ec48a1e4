"""The web console: static files that call the same API as any other client. They need no identity."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.staticfiles import StaticFiles

router = APIRouter(include_in_schema=False)

_FILES = StaticFiles(directory=Path(__file__).parent / "static")
# The page shows what models and strangers wrote. Should its code slip, the browser still refuses to turn
# text into markup, or to load anything from elsewhere.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or an upgrade would mix old modules with new
}


@router.get("/")
async def console_page(request: Request) -> Response:
    return await console_file(request, "index.html")


@router.get("/console/{path:path}")
async def console_file(request: Request, path: str) -> Response:
    response = await _FILES.get_response(path, request.scope)
    response.headers.update(_HEADERS)
    return response
