import os
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from delphi_agent.errors import ConfigError
from delphi_agent.llm.catalog import BUILTIN_MODELS
from delphi_agent.settings.files import expand
from delphi_agent.settings.load import check_exposure, load_settings
from delphi_agent.settings.schema import Quota, Settings

DOTENV = """\
# 集群
PORT=9000
MONGODB_URI=mongodb://db.example:27017/agents
REDIS_HOST=cache.example
REDIS_PASSWORD=

export DEEPSEEK_API_KEY="sk-1"
PI_NODE_ID=   # unique per process
PI_WORKSPACE_STORAGE=Snapshot
PI_WORKSPACE_BUCKET = files  # shared
PI_WORKSPACE_S3_PATH_STYLE=TRUE
PI_AGENT_SKILLS_DIRS=./技能, ${HOME}/skills,
PI_AUTH=Gateway
PI_LOG_LEVEL=debug
PI_CLUSTER_ENABLED=true
"""
YAML = """\
pi:
  models:
    - {id: big, name: , provider: deepseek, api: spring-ai-deepseek, base-url: "https://llm.example"}

  defaults: {provider: deepseek, model-id: big}
  api-keys: [DEEPSEEK_API_KEY]
  agents:
    analyst:
      system-prompt: |
        Анализируй данные.
        Keep $HOME and $${HOME}.
      tenants: [acme, no, 007, 42]
      overridable: [outputSchema]
      tools: {read: allow, "crm_*": Ask}
      mcp-servers:
        crm: {url: "https://crm.example/mcp", headers: {Authorization: "Bearer ${DEEPSEEK_API_KEY}"}}
        local: {command: serve, args: [--port, 80], env: {DEBUG: true}}
      sandbox: {image: acme/pandas, memory-limit: 4G, network: none}
      limits:
    plain:
"""


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home")})
    return os.environ


def load(dotenv="", yaml="", **flags):
    Path(".env").write_bytes(dotenv.encode())
    Path("delphi.yaml").write_bytes(yaml.encode())
    return load_settings(**flags)


def refusal(*files, **flags):
    with pytest.raises(ConfigError) as raised:
        load(*files, **flags)
    return str(raised.value)


def test_defaults_need_no_file(tmp_path):
    settings = load_settings()
    assert (settings.host, settings.port, settings.auth, settings.redis_url) == (
        "127.0.0.1",
        8080,
        None,
        None,
    )
    assert settings.workspaces_root == tmp_path / ".delphi/workspaces"
    assert settings.skills_dirs == [tmp_path / "skills"]
    assert settings.pi.models == BUILTIN_MODELS
    assert settings.quota("any").model_dump() == Quota().model_dump()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"\n  \n{text}\n\n",
        str.rstrip,
    ],
)
def test_files_load_however_they_were_saved(saved, tmp_path):
    settings = load(saved(DOTENV), saved(YAML))
    assert (settings.port, settings.auth, settings.log_level) == (9000, "gateway", "DEBUG")
    assert (settings.bucket, settings.s3_path_style, settings.node_id) == ("files", True, None)
    assert settings.redis_url == "redis://cache.example:6379"
    assert settings.skills_dirs == [tmp_path / "技能", tmp_path / "home/skills"]
    analyst, plain = settings.pi.agents.values()
    assert analyst.system_prompt == "Анализируй данные.\nKeep $HOME and ${HOME}.\n"
    assert analyst.tenants == ["acme", "no", "007", "42"]
    assert analyst.tools == {"read": "allow", "crm_*": "ask"}
    assert analyst.sandbox.memory_limit == 4 << 30
    crm, local = analyst.mcp_servers.values()
    assert crm.headers == {"Authorization": "Bearer sk-1"}
    assert (local.args, local.env) == (["--port", "80"], {"DEBUG": "true"})
    assert (plain.tools, plain.tenants) == (None, None)


def test_precedence(environment, tmp_path):
    def skills(dotenv="PI_AGENT_SKILLS_DIRS=dotenv", **flags):
        (found,) = load(dotenv, "pi: {resources: {skills-dirs: yaml}}", **flags).skills_dirs
        return str(found.relative_to(tmp_path))

    assert skills("") == "yaml"
    environment["PI_AGENT_SKILLS_DIRS"] = ""
    assert skills() == "dotenv"
    environment["PI_AGENT_SKILLS_DIRS"] = "environment"
    assert skills(skills_dirs=None) == "environment"
    assert skills(skills_dirs=["flag"]) == "flag"


def test_precedence_holds_between_two_names_for_one_setting(environment):
    environment.update(PI_CLUSTER_NODE_ID="outer", REDIS_HOST="outer.example")
    settings = load("PI_NODE_ID=inner\nREDIS_URL=redis://inner.example")
    assert (settings.node_id, settings.redis_url) == ("outer", "redis://outer.example:6379")


def test_an_empty_redis_host_switches_redis_off():
    assert load("REDIS_HOST=\nREDIS_PORT=6379\nREDIS_PASSWORD=p").redis_url is None


def test_environ_is_the_environment_over_dotenv(environment):
    environment.update(A="outer", EMPTY="")
    before = dict(environment)
    settings = load("A=inner\nB=${A}-b\nC=${B}${UNSET}\nD='${A}'\nE=1\nE=\nF=${UNSET:-f}\nG=a#b\nH=#h")
    assert "EMPTY" not in settings.environ
    added = {name: value for name, value in settings.environ.items() if len(name) == 1}
    assert added == {
        "A": "outer",
        "B": "outer-b",
        "C": "outer-b",
        "D": "${A}",
        "F": "f",
        "G": "a#b",
        "H": "#h",
    }
    assert environment == before


def test_references():
    text = "${A} ${B:x} ${B:-y} ${A:-z} [${B:}] ${B:http://${A}:1} $${A} $A ${1}"
    assert expand(text, {"A": "a"}) == "a x y a [] http://a:1 ${A} $A ${1}"


@examples(derandomize=True, max_examples=50, deadline=None)
@given(st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip))
def test_any_value_stays_text(value):
    os.environ.update(REDIS_HOST="::1", REDIS_PASSWORD=value)
    settings = load("", "pi:\n  agents:\n    a:\n      description: ${REDIS_PASSWORD}\n")
    url = urlsplit(settings.redis_url)
    assert (url.hostname, url.port, unquote(url.password)) == ("::1", 6379, value)
    assert settings.pi.agents["a"].description == value


def test_quotas_merge_key_by_key():
    yaml = """
pi:
  rate-limit: {default-rpm: 30}
  quota:
    defaults: {max-turns: 7, deny-tools: [bash, mutating]}
    overrides:
      big: &big {rpm: 6000, memory-limit: 512m}
      bigger: {<<: *big, memory-limit: 1.5GiB, deny-tools: []}
"""
    settings = load("", yaml)
    quotas = [settings.quota(tenant) for tenant in ("other", "big", "bigger")]
    assert [(q.rpm, q.max_turns, q.memory_limit >> 20, q.deny_tools, q.pids_limit) for q in quotas] == [
        (30, 7, 1024, ["bash", "MUTATING"], 256),
        (6000, 7, 512, ["bash", "MUTATING"], 256),
        (6000, 7, 1536, [], 256),
    ]


def test_python_values_merge_over_the_file():
    yaml = "pi: {quota: {defaults: {max-turns: 7, rpm: 5}}}"
    quota = load("", yaml, pi={"quota": {"defaults": {"max_turns": 9}}}).quota("acme")
    assert (quota.max_turns, quota.rpm) == (9, 5)


def test_the_file_can_be_named(environment):
    for name in ("a", "b"):
        Path(name).write_text(f"pi: {{api-keys: [{name}]}}")
    environment["PI_CONFIG"] = "a"
    assert load_settings().pi.api_keys == ["a"]
    assert load_settings(config="b").pi.api_keys == ["b"]
    assert refusal(config=".") == ". cannot be read: Is a directory"
    environment["PI_CONFIG"] = "c"
    assert refusal() == "PI_CONFIG names c, which does not exist"


def test_settings_made_in_python_read_no_file(tmp_path):
    load("PORT=1", "pi: {rate-limit: {default-rpm: 1}}")
    settings = Settings(data_dir="state", pi={"quota": {"overrides": {"acme": {"max_turns": 2}}}})
    assert (settings.port, settings.workspaces_root) == (8080, tmp_path / "state/workspaces")
    assert (settings.quota("acme").max_turns, settings.quota("acme").rpm) == (2, 600)


GATEWAY = "PI_AUTH=gateway\nPI_GATEWAY_ADMIN_HEADER="
JWT = "PI_AUTH=jwt\nPI_JWT_ISSUER=i\nPI_JWT_AUDIENCE=a\n"


@pytest.mark.parametrize(
    ("dotenv", "cause"),
    [
        ("PORT=hunter2", "PORT: Input should be a valid integer"),
        ("PORT=65536", "PORT: Input should be less than or equal to 65535"),
        ("HOST=localhost:80", "HOST: must be a host's name or address, with no port"),
        ("PI_AUTH=hunter2", "PI_AUTH: Input should be 'gateway', 'keys' or 'jwt'"),
        ("PI_GATEWAY_ADMIN_HEADER=X-Admin", "PI_GATEWAY_ADMIN_HEADER needs PI_AUTH=gateway"),
        ("PI_AUTH=keys\nPI_GATEWAY_ADMIN_HEADER=X-Admin", "PI_GATEWAY_ADMIN_HEADER needs PI_AUTH=gateway"),
        (GATEWAY + "X-Admin: hunter2", "PI_GATEWAY_ADMIN_HEADER: must be a header's name"),
        (GATEWAY + "x-user-ID", "PI_GATEWAY_ADMIN_HEADER: must be a header of its own"),
        ("PI_WORKSPACE_STORAGE=local", "PI_WORKSPACE_STORAGE: Input should be 'snapshot'"),
        ("PI_CLUSTER_LEASE_TTL_MS=10", "PI_CLUSTER_LEASE_TTL_MS: Input should be greater"),
        ("PI_SHUTDOWN_ABORT_GRACE_SECONDS=nan", "PI_SHUTDOWN_ABORT_GRACE_SECONDS: "),
        ("PI_CORS_ORIGINS=https://a.example/page", "PI_CORS_ORIGINS: must be * or origins"),
        ("PI_DATA_DIR=~no-such-user/data", "PI_DATA_DIR: names an unknown home"),
        ("PI_WORKSPACES_ROOT=.", "cannot hold PI_DATA_DIR"),
        ("REDIS_URL=http://:hunter2@a.example", "REDIS_URL: must be a redis://"),
        ("REDIS_URL=redis://:hunter2/@a.example", "REDIS_URL: must be a redis://"),
        ("REDIS_HOST=redis://:hunter2@a.example", "REDIS_HOST: must be a host"),
        ("REDIS_HOST=a.example\nREDIS_PORT=x", "REDIS_PORT: must be a number"),
        ("MONGODB_URI=mongodb://u:hunter2@a.example\nPI_WORKSPACE_BUCKET=b", "needs REDIS_URL"),
        ("MONGODB_URI=mongodb://u:hunter2@a.example\nREDIS_HOST=a.example", "needs PI_WORKSPACE_BUCKET"),
        ("PI_WORKSPACE_BUCKET=https://s3.example/files", "PI_WORKSPACE_BUCKET: must be a bucket's name"),
        ("PI_WORKSPACE_BUCKET=file://snapshots", "file:// URL with an absolute path"),
        ("PI_WORKSPACE_BUCKET=file://localhost/srv/x", "file:// URL with an absolute path"),
        ("PI_WORKSPACE_S3_ENDPOINT=s3.example:9000", "PI_WORKSPACE_S3_ENDPOINT: must be a URL"),
        ("PI_WORKSPACE_S3_ENDPOINT=http://s3.example", "needs PI_WORKSPACE_BUCKET"),
        ("PI_WORKSPACE_S3_SK=hunter2", "set both PI_WORKSPACE_S3_AK and"),
        (JWT, "either PI_JWT_JWKS_URL or PI_JWT_SECRET"),
        (JWT + "PI_JWT_SECRET=hunter2", "PI_JWT_SECRET: String should have at least 32"),
        (JWT + "PI_JWT_JWKS_URL=https://id.example\nPI_JWT_ALGORITHMS=HS256", "go with a secret"),
        (JWT + "PI_JWT_JWKS_URL=https://id.example\nPI_JWT_ALGORITHMS=none", "PI_JWT_ALGORITHMS: Input"),
        ("PI_AUTH=jwt\nPI_JWT_JWKS_URL=https://id.example", "PI_JWT_ISSUER and PI_JWT_AUDIENCE"),
        ("A=1\n\n\nKEY='hunter2\n", ".env, line 4: write NAME=value"),
        ("A=1\nPI_AUTH:keys\n", ".env, line 2: write NAME=value"),
    ],
)
def test_a_bad_variable_is_named_and_never_quoted(dotenv, cause):
    message = refusal(dotenv)
    assert cause in message
    assert "hunter2" not in message


def agent(text):
    return f"pi: {{agents: {{a: {text}}}}}"


def server(text):
    return agent(f"{{mcp-servers: {{crm: {text}}}}}")


@pytest.mark.parametrize(
    ("yaml", "cause"),
    [
        ("pi: {qouta: {}}", "delphi.yaml: pi.qouta: unknown key (did you mean quota?)"),
        ("pi: {zzz: }", "pi.zzz: unknown key"),
        ("pi: {models: [{baseUrl: hunter2}]}", "pi.models.0.baseUrl: unknown key (did you mean base-url?)"),
        (
            server("{url: 'http://a.example', header: hunter2}"),
            "crm.header: unknown key (did you mean headers?)",
        ),
        ("models: []", "models: unknown key; everything goes under `pi:`"),
        ("- pi", "must be a mapping"),
        ("pi: 0", "pi: Input should be a mapping"),
        ("pi:\n  quota: {}\n  quota: {}", "line 3: the key quota is given twice"),
        ("pi:\n  a: 'hunter2\n", "delphi.yaml, line 3: while scanning a quoted scalar"),
        ("pi: &a {b: *a}", "an alias leads to itself"),
        ("pi: \0", "control character"),
        ("pi:\n  api-keys: ${TOKEN}", "line 2: the variable TOKEN is not set"),
        ("pi: {api-keys: [sk-hunter2]}", "a variable's name, not its value"),
        ("pi: {quota: {defaults: {memory-limit: lots}}}", "memory-limit: must be a size such as 512m"),
        ("pi: {quota: {defaults: {memory-limit: 512}}}", "memory-limit: must be at least 6m"),
        ("pi: {quota: {defaults: {max-turns: 0}}}", "max-turns: Input should be greater than 0"),
        ("pi: {quota: {overrides: {a/b: {}}}}", "overrides.a/b: must be 1 to 64 letters"),
        ("pi: {defaults: {agent: b}}", "defaults.agent names b, which is not under agents"),
        ("pi: {defaults: {model-id: typo}}", "pi.defaults: There is no model */typo"),
        (agent("{model-id: typo}"), "agents.a: There is no model */typo"),
        (agent("{fallback-model-id: typo}"), "agents.a: There is no model */typo"),
        (agent("{tools: {bash: maybe}}"), "tools.bash: Input should be 'allow', 'ask' or 'deny'"),
        (agent("{tools: {EXECUTABLE: deny}}"), "categories go in a quota's deny-tools"),
        (agent("{tools: {bash: }}"), "tools.bash: Input should be"),
        (agent("{tools: {subagent.spawn: deny}}"), "tools.subagent.spawn: must be a tool's name"),
        (agent("{overridable: [sandbox]}"), "overridable.0: Input should be"),
        (server("{}"), "crm: give either url or command"),
        (server("{url: 'http://a.example', command: x}"), "give either url or command"),
        (server("{url: 'http://a.example', env: {A: hunter2}}"), "go with command"),
        (server("{command: x, headers: {A: hunter2}}"), "headers go with url"),
        (server('{url: "http://a.example", headers: {A: "hunter2\\nB: c"}}'), "headers.A: must be printable"),
        (server("{url: 'http://a.example', headers: {X-Tenant-ID: acme}}"), "are set for each call"),
    ],
)
def test_a_bad_file_is_explained_and_never_quoted(yaml, cause):
    message = refusal("", yaml)
    assert cause in message
    assert "hunter2" not in message


def test_every_bad_value_is_in_one_message():
    problems = refusal("PORT=x\nPI_SANDBOX=x", "pi: {x: 1}").split("; ")
    assert [problem.partition(":")[0] for problem in problems] == ["PORT", "PI_SANDBOX", "delphi.yaml"]


def test_another_encoding_is_named():
    Path(".env").write_text("PORT=1", encoding="utf-16")
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load_settings()


def test_secrets_stay_out_of_the_repr():
    dotenv = "REDIS_URL=redis://a.example\nREDIS_PASSWORD=hunter2\nPI_JWT_SECRET=" + "hunter2" * 5
    settings = load(dotenv, server("{url: 'http://a.example', headers: {A: hunter2}}"))
    assert settings.redis_url == "redis://:hunter2@a.example"
    assert "hunter2" not in repr(settings)


def test_headers_are_trusted_only_on_loopback():
    for host in ("127.0.0.1", "localhost", "::1"):
        check_exposure(Settings(host=host))
    for host in ("0.0.0.0", "::", "app.example"):
        check_exposure(Settings(host=host, auth="gateway"))
        with pytest.raises(ConfigError, match="PI_AUTH"):
            check_exposure(Settings(host=host))
