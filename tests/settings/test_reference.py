"""Keeps docs/settings.md and the two example files in step with the schema."""

import os
import re
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

from delphi_agent.settings.load import VARIABLES, load_settings
from delphi_agent.settings.schema import FileSettings, Settings

ROOT = Path(__file__).parents[2]
ALL_VARIABLES = {*VARIABLES, "PI_CONFIG", "REDIS_PORT", "REDIS_PASSWORD"}
DOCS = (ROOT / "docs/settings.md").read_text()
EXAMPLE = dict(re.findall(r"^#(\w+)=(.*)$", (ROOT / ".env.example").read_text(), re.MULTILINE))


@pytest.fixture(autouse=True)
def nothing_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})


def keys(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for field in annotation.model_fields.values():
            yield field.alias
            yield from keys(field.annotation)
    for argument in get_args(annotation):
        yield from keys(argument)


def test_every_setting_has_a_variable():
    assert set(VARIABLES.values()) == set(Settings.model_fields) - {"pi", "environ"}


def test_the_example_and_the_docs_give_every_variable_with_its_default():
    assert set(EXAMPLE) == ALL_VARIABLES
    assert dict(re.findall(r"^\| `([A-Z0-9_]+)` \| `?([^`| ]*)`? ?\|", DOCS, re.MULTILINE)) == EXAMPLE
    os.environ.update(EXAMPLE)
    assert load_settings().model_dump() == Settings().model_dump()


def test_the_docs_give_every_yaml_key():
    assert {"pids-limit", "cache-read", "timeout-seconds"} < set(keys(FileSettings))
    assert [key for key in keys(FileSettings) if f"`{key}`" not in DOCS] == []


def test_the_examples_load_as_they_are():
    Path(".env").write_text((ROOT / ".env.example").read_text())
    settings = load_settings(config=ROOT / "delphi.example.yaml")
    assert settings.quota("big-tenant").rpm == 6000
    assert list(settings.pi.agents["analyst"].mcp_servers) == ["crm"]
