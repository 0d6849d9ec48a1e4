"""The web console: static files that call the same API as any other client. They need no identity."""

import asyncio
import hashlib
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parent / "static"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_files: dict[str, tuple[bytes, str]] = {}  # each path's content and ETag, read once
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
    if not _files:
        _files.update(await asyncio.to_thread(_read_files))
    if path not in _files:
        raise HTTPException(404)
    content, tag = _files[path]
    headers = {**_HEADERS, "ETag": tag}
    if tag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES[Path(path).suffix])


def _read_files() -> dict[str, tuple[bytes, str]]:
    found = {}
    for file in _FOLDER.rglob("*"):
        if file.suffix in _TYPES:
            content = file.read_bytes()
            found[file.relative_to(_FOLDER).as_posix()] = (
                content,
                f'"{hashlib.sha256(content).hexdigest()[:32]}"',
            )
    return found
