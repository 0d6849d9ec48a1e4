"""Where Redis is and how to log in, from a URL."""

import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from delphi_agent.errors import ConfigError

_OPTIONS = {"db", "ssl_ca_certs", "ssl_cert_reqs", "ssl_certfile", "ssl_check_hostname", "ssl_keyfile"}


@dataclass(frozen=True)
class Address:
    """The parts of a Redis URL. As a string it shows only the host and port, so it is safe to log."""

    host: str  # the socket's path, if there is no port
    port: int | None
    database: int
    user: str
    password: str = field(repr=False)
    tls: ssl.SSLContext | None

    def __str__(self) -> str:
        return f"{self.host}:{self.port}" if self.port else self.host


def parse_url(url: str) -> Address:
    """Raises ConfigError without quoting the URL, since any part of a malformed one may be the password."""
    malformed = ConfigError(
        "The Redis URL must look like redis://user:password@host:port/0, with rediss:// for TLS, or "
        "unix:///path. Percent-encode the password's special characters."
    )
    try:
        parts = urlsplit(url.strip())
        options = dict(parse_qsl(parts.query))
        local = parts.scheme == "unix"
        host, port = (unquote(parts.path), None) if local else (parts.hostname, parts.port or 6379)
        database = int(options.get("db") or (not local and parts.path.strip("/")) or 0)
    except ValueError:
        raise malformed from None
    if parts.scheme not in ("redis", "rediss", "unix") or not host or "@" in parts.query + parts.fragment:
        raise malformed
    if options.keys() - _OPTIONS:
        raise ConfigError(f"The Redis URL takes only these options: {', '.join(sorted(_OPTIONS))}.")
    if parts.scheme != "rediss" and options.keys() - {"db"}:
        raise ConfigError("The Redis URL has TLS options, so it must start with rediss://.")
    tls = _tls(options) if parts.scheme == "rediss" else None
    return Address(host, port, database, unquote(parts.username or ""), unquote(parts.password or ""), tls)


def _tls(options: dict[str, str]) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=options.get("ssl_ca_certs"))
        if "ssl_certfile" in options:
            context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"))
    except OSError as error:
        raise ConfigError(
            f"A certificate or key that the Redis URL names cannot be loaded: {error}"
        ) from None
    if options.get("ssl_check_hostname", "").lower() == "false":
        context.check_hostname = False
    if options.get("ssl_cert_reqs", "").lower() == "none":
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
