import pytest

from tests.support.scenes import ORIGIN, write
from tests.support.servers import running_delphi

# A quota that leaves a trace, as a spent limit does, belongs to one test alone.
OVERRIDES = {
    "narrow": {"max-concurrent-sessions": 1},
    "narrow-hasty": {"max-concurrent-sessions": 1, "rpm": 2},
    "poor": {"daily-token-limit": 1000, "rpm": 2},
    "hasty": {"rpm": 3},
    "hasty-keys": {"rpm": 2},
    "brief": {"max-turns": 3},
    "lonely": {"max-subagents": 1},
    "cramped": {"workspace-limit": "100k"},
    "wary": {"deny-tools": ["EXECUTABLE", "ed*"]},
    "open": {"share-sessions": True},
}
CATALOG = {
    "skills/public/review/SKILL.md": "\ufeff---\r\ndescription: Use when: reviewing\r\n---\r\nPUBLIC-BODY",
    "skills/plain/SKILL.md": "# Plain\nNo frontmatter.\n",
    "skills/namespaces/acme/review/SKILL.md": "---\ndescription: Our review\n---\nACME-BODY\n",
    "skills/namespaces/acme/broken/SKILL.md": "---\ndescription: [unclosed\nname: {\n---\n",
    "skills/namespaces/acme/greet/SKILL.md": "---\ndescription: Greets\nentrypoint: greet.sh\n"
    "timeout_ms: 20000\nargs_schema: {type: object, properties: {times: {type: integer}}}\n---\n",
    "skills/namespaces/acme/greet/greet.sh": '#!/bin/sh\necho "hello $1"\necho "$PI_SKILL_ARGS_JSON"\n',
    "prompts/fix.md": "---\ndescription: Fixes a file\n---\nFix $1, minding ${@:2}.",
    "prompts/tidy.md": "Tidy up.",
    "resources/guide.md": "GUIDE-BODY\n",
    "resources/terms.md": "Terms.\n",
}


@pytest.fixture(scope="session")
def furnished_node(tmp_path_factory, model_process):
    home = tmp_path_factory.mktemp("furnished")
    for path, text in CATALOG.items():
        write(home / path, text)
    (home / "skills/namespaces/acme/greet/greet.sh").chmod(0o755)
    env = {"PI_CORS_ORIGINS": ORIGIN, "PI_LOG_LEVEL": "DEBUG", "PI_NODE_ID": "furnished"}
    with running_delphi(home, model_process, {"quota": {"overrides": OVERRIDES}}, env) as server:
        yield server


@pytest.fixture
def furnished(furnished_node, llm):
    """A shared node with a catalog, CORS and the tenants above."""
    return furnished_node
