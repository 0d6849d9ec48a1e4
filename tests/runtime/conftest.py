import pytest

from tests.support.rig import open_rig


@pytest.fixture
async def rig(tmp_path):
    async with open_rig(tmp_path, pi={"rate-limit": {"default-rpm": 100_000}}) as opened:
        yield opened
