import pytest

from delphi_agent.catalog.catalog import Catalog
from tests.support.toolbench import settings_in


@pytest.fixture
async def catalog(tmp_path):
    opened = Catalog(settings_in(tmp_path))
    yield opened
    await opened.close()
