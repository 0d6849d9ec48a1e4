"""Who is calling, in each PI_AUTH mode."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from delphi_agent.errors import BadRequest, Forbidden, Unauthorized
from delphi_agent.settings.schema import Settings
from delphi_agent.settings.values import is_loopback
from delphi_agent.store.base import Store
from delphi_agent.tenancy.keys import find_key
from delphi_agent.tenancy.names import check_tenant, check_user

if TYPE_CHECKING:
    from delphi_agent.tenancy.tokens import TokenVerifier

HOST_HEADER = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::[0-9]*)?")


@dataclass(frozen=True, slots=True)
class Caller:
    """The tenant and user that a request acts as."""

    tenant: str
    user: str
    admin: bool = False  # may read the tenant's audit log and usage, and reload the catalog

    def __post_init__(self) -> None:
        check_tenant(self.tenant)
        check_user(self.user)


class Authenticator:
    """Finds the caller from a request's headers, in the way that PI_AUTH chooses.

    `headers` have lower-case names, and values decoded as Latin-1, as Starlette gives them.
    """

    def __init__(self, settings: Settings, store: Store) -> None:
        self._mode = settings.auth
        self._trusts_headers = settings.auth in (None, "gateway")
        self._admin_header = settings.gateway_admin_header
        self._store = store
        self._tokens: TokenVerifier | None = None
        if settings.auth == "jwt":
            from delphi_agent.tenancy import tokens  # PyJWT and cryptography are slow to import

            self._tokens = tokens.TokenVerifier(settings)

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        tenant, user = headers.get("x-tenant-id"), _user_header(headers)
        if self._trusts_headers:
            if not (tenant and user):
                raise Unauthorized("Send the X-Tenant-Id and X-User-Id headers.")
            return Caller(tenant, user, admin=self._mode is None or self._gateway_says_admin(headers))

        own_tenant, own_user, admin = await self._credential(headers)
        if tenant and tenant != own_tenant:
            raise Forbidden("X-Tenant-Id names another tenant than the key or token does.")
        if user and own_user and user != own_user:
            raise Forbidden("X-User-Id names another user than the key or token does.")
        if not (user := own_user or user):
            raise Unauthorized("This key belongs to no single user, so send the X-User-Id header.")
        return Caller(own_tenant, user, admin)

    async def admit(self, headers: Mapping[str, str]) -> None:
        """For routes that are the same for everyone: they need no identity, but still a key or token."""
        if not self._trusts_headers:
            await self._credential(headers)

    def allows_host(self, host_header: str | None) -> bool:
        """Keeps a web page from reaching a local server through a DNS name of its own."""
        if self._mode is not None:
            return True
        found = HOST_HEADER.fullmatch(host_header or "")
        return found is not None and is_loopback(found[1] or found[2])

    async def close(self) -> None:
        if self._tokens:
            await self._tokens.close()

    def _gateway_says_admin(self, headers: Mapping[str, str]) -> bool:
        # A repeated header makes no admin, because one of its values may come from the caller.
        return [value.lower() for name, value in headers.items() if name == self._admin_header] == ["true"]

    async def _credential(self, headers: Mapping[str, str]) -> tuple[str, str | None, bool]:
        """The tenant, the user if there is one, and whether that is an admin."""
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (secret := secret.strip()):
            raise Unauthorized(f"Send the header Authorization: Bearer {'TOKEN' if self._tokens else 'KEY'}.")
        if self._tokens:
            return await self._tokens.verify(secret)
        if not (key := await find_key(self._store, secret)):
            raise Unauthorized("This API key is unknown or revoked. `delphi keys create` makes a new one.")
        return key.tenant, key.user, key.admin


def _user_header(headers: Mapping[str, str]) -> str:
    try:
        return headers.get("x-user-id", "").encode("latin-1").decode()
    except UnicodeError:
        raise BadRequest("X-User-Id must be sent as UTF-8.") from None
