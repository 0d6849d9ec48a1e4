"""Every error leaves as {"error", "message"}."""

from http import HTTPStatus
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from delphi_agent.data import Record
from delphi_agent.errors import BadRequest, DelphiError


class ErrorBody(Record):
    error: str
    message: str


def response_for(error: DelphiError) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}
    if error.retry_after:
        headers["Retry-After"] = str(error.retry_after)
    return JSONResponse({"error": error.code, "message": error.message}, error.status, headers)


async def _ours(request: Request, error: DelphiError) -> JSONResponse:
    return response_for(error)


async def _invalid(request: Request, error: RequestValidationError) -> JSONResponse:
    return response_for(
        BadRequest("; ".join(f"{found['loc'][-1]}: {found['msg']}" for found in error.errors()))
    )


async def _unrouted(request: Request, error: HTTPException) -> JSONResponse:
    body = {"error": HTTPStatus(error.status_code).name.lower(), "message": str(error.detail)}
    return JSONResponse(body, error.status_code, error.headers)


async def _gone(request: Request, error: ClientDisconnect) -> JSONResponse:
    return response_for(BadRequest("The connection closed before the body was whole."))


async def _broken(request: Request, error: Exception) -> JSONResponse:
    return response_for(DelphiError("The server failed. Its log has the cause."))


HANDLERS: dict[Any, Any] = {
    DelphiError: _ours,
    RequestValidationError: _invalid,
    HTTPException: _unrouted,
    ClientDisconnect: _gone,
    Exception: _broken,
}
