"""What a caller can choose from: models, agents, skills, prompt templates and resources."""

from fastapi import APIRouter, Response

from delphi_agent.catalog.resources import Resource
from delphi_agent.catalog.skills import Skill
from delphi_agent.catalog.templates import Template
from delphi_agent.errors import NotFound
from delphi_agent.protocol.views import AgentView, ModelView, Reloaded
from delphi_agent.server.identity import ANYONE, Admin, TheNode, Who
from delphi_agent.server.pages import Paged
from delphi_agent.store.records import Options

router = APIRouter(prefix="/api/catalog", tags=["catalog"])


@router.get("/models", dependencies=ANYONE, response_model=list[ModelView])
async def list_models(node: TheNode, page: Paged, provider: str | None = None) -> Response:
    return await page(
        [
            ModelView.model_validate({**vars(m), "name": m.name or m.id, "default": m is node.models.default})
            for m in node.models.models
            if not provider or m.provider == provider
        ]
    )


@router.get("/agents", response_model=list[AgentView])
async def list_agents(node: TheNode, caller: Who, page: Paged) -> Response:
    tenant, views = await node.tenants.get(caller.tenant), []
    for name, agent in tenant.agents.items():
        model = tenant.agent_for(Options(agent=name)).model
        views.append(
            AgentView(
                name=name,
                description=agent.description,
                provider=model.provider,
                model_id=model.id,
                overridable=list(agent.overridable),
                default=name == tenant.default_agent,
            )
        )
    return await page(views)


@router.get("/skills", response_model=list[Skill])
async def list_skills(node: TheNode, caller: Who, page: Paged) -> Response:
    return await page(list((await node.tenants.get(caller.tenant)).skills.values()))


@router.get("/skills/{name}")
async def get_skill(node: TheNode, caller: Who, name: str) -> Skill:
    if skill := (await node.tenants.get(caller.tenant)).skills.get(name):
        return skill
    raise NotFound("There is no skill of that name.")


@router.get("/prompts", dependencies=ANYONE, response_model=list[Template])
async def list_prompts(node: TheNode, page: Paged) -> Response:
    return await page(node.catalog.prompts)


@router.get("/resources", dependencies=ANYONE, response_model=list[Resource])
async def list_resources(node: TheNode, page: Paged) -> Response:
    return await page(node.catalog.resources)


@router.post("/reload")
async def reload_catalog(node: TheNode, caller: Admin) -> Reloaded:
    """Reads the folders again, on every node. Each broken file is reported, and the rest load."""
    problems = await node.reload_catalog()
    node.ledger.audit(caller, None, "catalog_reloaded")
    return Reloaded(
        skills=len((await node.tenants.get(caller.tenant)).skills),
        prompts=len(node.catalog.prompts),
        resources=len(node.catalog.resources),
        problems=[problem for problem in problems if problem.namespace in (None, caller.tenant)],
    )
