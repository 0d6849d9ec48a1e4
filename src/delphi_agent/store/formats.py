"""The number of the store's format, and what this version does about a store with another."""

from delphi_agent.errors import ConfigError

FORMAT = 2  # `migrations/__init__.py` says how to raise it


def readable_format(found: object, where: str) -> int:
    """The stored format, if this version reads it or can migrate it. Otherwise raises ConfigError."""
    if not isinstance(found, int) or found < 1:
        raise ConfigError(
            f"{where} holds other data than a Delphi Agent store: it has no format number. "
            "Choose an empty database."
        )
    if found > FORMAT:
        raise ConfigError(
            f"{where} has store format {found}, and this version reads format {FORMAT}. "
            "Run the newer version that wrote it, or restore the backup from before that upgrade."
        )
    return found


def require_current(found: int, where: str) -> None:
    if found != FORMAT:
        raise ConfigError(
            f"{where} has store format {found}, and this version reads format {FORMAT}. "
            "Start the server, which migrates it."
        )
