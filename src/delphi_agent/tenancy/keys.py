"""API keys. Only a hash is stored; a key is random enough to need no salt or slow hash."""

import secrets

from delphi_agent.data import digest, new_id, now_ms
from delphi_agent.store.base import Store
from delphi_agent.store.records import ApiKey
from delphi_agent.tenancy.names import check_tenant, check_user


async def create_key(
    store: Store, tenant: str, user: str | None = None, admin: bool = False
) -> tuple[ApiKey, str]:
    """Returns the stored record and the key itself, which cannot be had again."""
    check_tenant(tenant)
    if user is not None:
        check_user(user)
    secret = f"dk_{secrets.token_hex(32)}"
    key = ApiKey(
        id=new_id("key"), hash=digest(secret), tenant=tenant, user=user, admin=admin, created_at=now_ms()
    )
    await store.add_key(key)
    return key, secret


async def find_key(store: Store, secret: str) -> ApiKey | None:
    """Never cached, so that a revoked key stops working on every node at once."""
    return await store.key(digest(secret))
