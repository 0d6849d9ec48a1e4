import secrets

import pytest

from delphi_agent.workspace.workspaces import Workspaces
from tests.support.workspaces import settings_in


@pytest.fixture
def settings(tmp_path, request):
    """A directory, unless the test is parametrised to run on S3 as well."""
    on_s3 = getattr(request, "param", None) == "s3"
    return settings_in(tmp_path, request.getfixturevalue("s3") if on_s3 else None)


@pytest.fixture
async def start(settings):
    """Starts a node. They share the objects and the cache's root, as the processes of one host do."""
    started = []

    async def start(owner=None):
        started.append(workspaces := Workspaces(settings, owner))
        await workspaces.open()
        return workspaces

    yield start
    for workspaces in started:
        await workspaces.close()


@pytest.fixture
async def node(start):
    return await start()


@pytest.fixture
def key():
    return f"session_{secrets.token_hex(8)}"
