from contextlib import AsyncExitStack

import pytest

from delphi_agent import Delphi, create_app
from tests.support.clients import CAREFUL, Plays, serving, settings_in


@pytest.fixture
def model():
    return Plays()


@pytest.fixture(params=["embedded", "remote"])
async def open_delphi(request, tmp_path, model):
    async with AsyncExitStack() as stack:

        async def open_delphi(tools=(), providers=None, **more):
            settings = settings_in(tmp_path, **{"pi": CAREFUL, "drain_timeout_seconds": 0, **more})
            parts = {"tools": tools, "providers": providers, "model": None if providers else model}
            if request.param == "embedded":
                return await stack.enter_async_context(Delphi(settings, **parts))
            url = await stack.enter_async_context(serving(create_app(settings, **parts)))
            return await stack.enter_async_context(Delphi.connect(url))

        yield open_delphi


@pytest.fixture
async def delphi(open_delphi):
    return await open_delphi()


@pytest.fixture
async def session(delphi):
    return await delphi.create_session("acme")
