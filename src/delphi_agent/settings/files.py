"""Reads `.env` and the YAML file into plain values."""

import io
import json
import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from dotenv.parser import parse_stream

from delphi_agent.errors import ConfigError

# ${NAME}, ${NAME:default} or ${NAME:-default}; a default may hold a reference itself. $${ is a plain ${.
REFERENCE = re.compile(r"\$\$\{|\$\{([A-Za-z_][\w.]*)(?::-?((?:[^{}]|\{[^{}]*\})*))?\}")
NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


def expand(text: str, variables: Mapping[str, str], missing: str | None = None) -> str:
    """Fills in references. Unless `missing` stands in for it, an unset variable raises KeyError."""

    def fill(found: re.Match[str]) -> str:
        name, default = found.groups()
        if name is None:
            return "${"
        if name in variables:
            return variables[name]
        if default is not None:
            return expand(default, variables, missing)
        if missing is None:
            raise KeyError(name)
        return missing

    return REFERENCE.sub(fill, text)


def read_dotenv(path: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that the file sets to something. References see the environment, then earlier lines."""
    found: dict[str, str] = {}
    for line in parse_stream(io.StringIO(_text(path))):
        source = line.original.string
        if line.error or (line.key and line.value is None):
            number = line.original.line + source.removesuffix(source.lstrip()).count("\n")
            raise ConfigError(f"{path}, line {number}: write NAME=value, and close every quote")
        if line.key is None:
            continue
        value, written = line.value or "", source.partition("=")[2]
        if re.match(r"[ \t]+#", written):  # the parser takes the comment in `NAME= # comment` for the value
            value = ""
        elif not written.lstrip().startswith("'"):
            value = expand(value, ChainMap(dict(environment), found), missing="")
        found.pop(line.key, None)
        if value.strip():
            found[line.key] = value
    return found


def read_yaml(path: Path, variables: Mapping[str, str]) -> Any:
    """References are filled in after parsing, so a variable's value is always text and never structure."""
    try:
        root = yaml.compose(_text(path), Loader=yaml.SafeLoader)
        return root and _value(root, variables)
    except yaml.MarkedYAMLError as error:  # its own text would quote the line, secrets included
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(
            f"{path}{line}: {', '.join(filter(None, [error.context, error.problem]))}"
        ) from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} holds a control character; save it as UTF-8 text") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply, or an alias leads to itself") from None


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _value(node: yaml.Node, variables: Mapping[str, str]) -> Any:
    """Numbers and booleans are those of JSON, so that tenants such as `no` and `007` stay names."""
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, variables)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, variables) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and not node.style:
        if node.value.lower() in WORDS:
            return WORDS[node.value.lower()]
        if NUMBER.fullmatch(node.value):
            return json.loads(node.value)
    try:
        return expand(node.value, variables)
    except KeyError as error:
        raise _fault(
            node, f"the variable {error.args[0]} is not set; set it, or write $${{ for a plain ${{"
        ) from None


def _mapping(node: yaml.MappingNode, variables: Mapping[str, str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _fault(key, "a key must be plain text")
        if key.value in found:
            raise _fault(key, f"the key {key.value} is given twice")
        found[key.value] = _value(value, variables)
    merged = found.pop("<<", [])
    for base in merged if isinstance(merged, list) else [merged]:
        if not isinstance(base, dict):
            raise _fault(node, "<< takes a mapping or a list of mappings")
        found = base | found
    return found


def _fault(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
