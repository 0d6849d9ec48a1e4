"""What `tenants.get` gives each tenant."""

import pytest

from delphi_agent.catalog.catalog import Catalog
from delphi_agent.errors import BadRequest
from delphi_agent.llm.catalog import ModelCatalog
from delphi_agent.store.records import Options
from delphi_agent.tenancy.tenants import Tenants
from tests.support.toolbench import settings_in

FILE = {
    "quota": {"defaults": {"rpm": 10}, "overrides": {"acme": {"max-turns": 3}}},
    "agents": {"common": {}, "private": {"tenants": ["acme"], "system-prompt": "For Acme."}},
    "defaults": {"agent": "common"},
}


@pytest.fixture
async def parts(tmp_path):
    settings = settings_in(tmp_path, pi=FILE, skills_dirs=[tmp_path / "skills"])
    catalog = Catalog(settings)
    yield Tenants(settings, ModelCatalog(settings.pi.models), catalog), catalog
    await catalog.close()


async def test_each_tenant_has_its_own_quota_and_agents(parts):
    acme, other = [await parts[0].get(name) for name in ("acme", "never-seen")]
    assert (acme.quota.max_turns, acme.quota.rpm, other.quota.max_turns) == (3, 10, 200)
    assert acme.agent_for(Options(agent="private")).system_prompt == "For Acme."
    assert other.agent_for(Options()).name == "common"
    with pytest.raises(BadRequest, match=r"The agents are: common\.$"):
        other.agent_for(Options(agent="private"))


async def test_a_cached_tenant_sees_the_skills_of_a_reload(parts, tmp_path):
    tenants, catalog = parts
    assert (await tenants.get("acme")).skills == {}
    skill = tmp_path / "skills/namespaces/acme/billing/SKILL.md"
    skill.parent.mkdir(parents=True)
    skill.write_text("---\nname: billing\ndescription: Invoices\n---\nBill them.")
    await catalog.reload()
    assert [list((await tenants.get(name)).skills) for name in ("acme", "other")] == [["billing"], []]
