"""What a tenant and a user may be called."""

from delphi_agent.errors import BadRequest, Forbidden
from delphi_agent.settings.values import NAME, NAME_RULE

MAX_USER_LENGTH = 256


def check_tenant(tenant: str) -> None:
    if not NAME.fullmatch(tenant):
        raise BadRequest(f"A tenant id (namespace) must be {NAME_RULE}.")


def check_namespace(tenant: str, namespace: str | None) -> None:
    """A request may name its tenant as `namespace`, but only the caller's own."""
    if namespace and namespace != tenant:
        check_tenant(namespace)
        raise Forbidden("The namespace must be the caller's own tenant.")


def check_user(user: str) -> None:
    # HTTP trims a header's value, so a space at either end would name another user further on.
    if not (0 < len(user) <= MAX_USER_LENGTH and user.isprintable() and user == user.strip()):
        raise BadRequest(
            f"A user id must be 1 to {MAX_USER_LENGTH} printable characters, with no space at either end."
        )
