"""The limits on how much a tenant may use in a day, how fast, and how much it may store."""

from delphi_agent.coordination.base import Coordinator
from delphi_agent.errors import RateLimited, Rejected
from delphi_agent.tenancy.ledger import Ledger
from delphi_agent.tenancy.storage import Storage
from delphi_agent.tenancy.tenants import Tenants


class Quotas:
    """Checks a tenant's use against its quota. The scheduler keeps the limit on concurrent runs."""

    def __init__(self, tenants: Tenants, ledger: Ledger, coordinator: Coordinator, storage: Storage) -> None:
        self._tenants, self._ledger, self._coordinator = tenants, ledger, coordinator
        self.storage = storage

    async def check_tokens(self, tenant: str) -> None:
        """Raises Rejected once the day's tokens are used up."""
        limit = (await self._tenants.get(tenant)).quota.daily_token_limit
        if await self._ledger.tokens_today(tenant) >= limit:
            message = f"The tenant has used its {limit} tokens for today. The count restarts at 00:00 UTC."
            raise Rejected("DAILY_TOKENS", message)

    async def count_request(self, tenant: str) -> None:
        """Counts a request against the rate limit, or raises RateLimited."""
        limit = (await self._tenants.get(tenant)).quota.rpm
        if wait := await self._coordinator.throttle(tenant, limit):
            error = RateLimited(f"The tenant may start {limit} runs a minute. Try again in {wait:.0f} s.")
            error.retry_after = int(wait) + 1
            raise error
