"""`delphi keys`: the API keys for PI_AUTH=keys."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from delphi_agent.cli.serve import Config, DataDir
from delphi_agent.errors import NotFound

if TYPE_CHECKING:
    from delphi_agent.store.base import Store

T = TypeVar("T")

app = typer.Typer(help="Create, list and revoke API keys.", no_args_is_help=True)


@app.command()
def create(
    tenant: Annotated[str, typer.Option(help="The tenant that the key belongs to.")],
    user: Annotated[str | None, typer.Option(help="Without one, the key may name any X-User-Id.")] = None,
    admin: Annotated[bool, typer.Option("--admin", help="May read audit and usage, and reload.")] = False,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Print a new key. Only its hash is stored, so it cannot be shown again."""
    from delphi_agent.tenancy.keys import create_key

    key, secret = _with_store(data_dir, config, lambda store: create_key(store, tenant, user, admin))
    typer.echo(f"Created {key.id}. Keep the key now: it is not stored.", err=True)
    typer.echo(secret)


@app.command("list")
def list_keys(
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's.")] = None,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Print each key's id, tenant, user, kind and time of creation."""
    from delphi_agent.data import iso

    for key in _with_store(data_dir, config, lambda store: store.keys(tenant)):
        kind = "admin" if key.admin else "member"
        typer.echo("\t".join([key.id, key.tenant, key.user or "*", kind, iso(key.created_at)]))


@app.command()
def revoke(key_id: str, data_dir: DataDir = None, config: Config = None) -> None:
    """Remove a key by its id. Every node refuses it from the next request on."""
    if not _with_store(data_dir, config, lambda store: store.remove_key(key_id)):
        raise NotFound("There is no key with that id. `delphi keys list` shows the ids.")


def _with_store(data_dir: Path | None, config: Path | None, use: Callable[["Store"], Awaitable[T]]) -> T:
    from delphi_agent.backends import make_store
    from delphi_agent.settings.load import load_settings

    async def run() -> T:
        store = make_store(load_settings(data_dir=data_dir, config=config))
        try:
            await store.open(keys_only=True)  # a server of an older version may be using it
            return await use(store)
        finally:
            await store.close()

    return asyncio.run(run())
