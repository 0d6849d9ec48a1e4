"""Fixtures for the real services that `scripts/services` starts."""

import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from dotenv import dotenv_values

ENV_FILE = Path(__file__).parents[2] / ".services" / "env"


def answers(url):
    address = urlsplit(url)
    local = address.scheme == "unix"
    with socket.socket(socket.AF_UNIX if local else socket.AF_INET) as probe:
        return probe.connect_ex(address.path if local else (address.hostname, address.port)) == 0


def variables_of(service, address):
    """Every service's variables, provided that this one answers at the variable `address`."""
    variables = dotenv_values(ENV_FILE)
    if address not in variables or not answers(variables[address]):
        pytest.skip(f"{service} is not running: start it with `scripts/services start {service}`")
    return variables


@pytest.fixture(scope="session")
def redis_url():
    return variables_of("redis", "REDIS_URL")["REDIS_URL"]


@pytest.fixture(scope="session")
def mongodb_uri():
    """The server's URI, with no database and no trailing slash."""
    return variables_of("mongodb", "MONGODB_URI")["MONGODB_URI"]


@pytest.fixture(scope="session")
def s3():
    variables = variables_of("s3", "PI_WORKSPACE_S3_ENDPOINT")
    return {name: value for name, value in variables.items() if name.startswith("PI_WORKSPACE_")}


@pytest.fixture(scope="session")
def docker():
    variables = variables_of("docker", "DOCKER_HOST")
    return {name: variables[name] for name in ("DOCKER_HOST", "PI_SANDBOX_IMAGE")}
