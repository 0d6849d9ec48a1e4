"""Prompt templates: `name.md` files that a prompt of the form `/name args` expands to."""

import re
from collections.abc import Sequence
from pathlib import Path

from delphi_agent.capacity.file_work import checkpoint
from delphi_agent.catalog.documents import Problem, read_document
from delphi_agent.data import Record
from delphi_agent.errors import TooLarge

MAX_EXPANDED_BYTES = 4 << 20

_ARGUMENT = re.compile(r"""(?=\S)("[^"]*"|'[^']*')?(\S*)""")
_PLACEHOLDER = re.compile(
    r"\$(?P<bare>[1-9]\d{0,8}|@|ARGUMENTS)"
    r"|\$\{(?P<braced>[1-9]\d{0,8}|@|ARGUMENTS)(?::-(?P<default>[^}]{0,4096}))?\}"
    r"|\$\{@:(?P<start>\d{1,9})(?::(?P<length>\d{1,9}))?\}"
)


class Template(Record):
    name: str
    description: str
    argument_hint: str | None = None
    content: str

    def expand(self, text: str) -> str:
        """Fills in the arguments in one pass, so that none is expanded again. Raises TooLarge."""
        if not _PLACEHOLDER.search(self.content):
            return followed_by(self.content, text)
        arguments = _split(text)
        size = 0

        def fill(placeholder: re.Match[str]) -> str:
            nonlocal size
            value = _value(placeholder, arguments)
            size += len(value)
            _check_size(size)
            return value

        return followed_by(_PLACEHOLDER.sub(fill, self.content), "")


def followed_by(expansion: str, text: str) -> str:
    """An expansion, and then what else the user wrote. Raises TooLarge."""
    prompt = f"{expansion}\n\n{text}" if text else expansion
    _check_size(len(prompt.encode()))
    return prompt


def _check_size(size: int) -> None:
    if size > MAX_EXPANDED_BYTES:
        raise TooLarge(f"The prompt expands to more than {MAX_EXPANDED_BYTES >> 20} MiB. Send less text.")


def _split(text: str) -> list[str]:
    """Splits on white space. A quote groups only where it opens an argument, so apostrophes are safe."""
    arguments = []
    for found in _ARGUMENT.finditer(text):
        checkpoint()
        quoted, plain = found.groups("")
        arguments.append(quoted[1:-1] + plain)
    return arguments


def _value(placeholder: re.Match[str], arguments: list[str]) -> str:
    which = placeholder["bare"] or placeholder["braced"] or "@"
    start, length = (which, "1") if which.isdigit() else (placeholder["start"] or "1", placeholder["length"])
    first = max(int(start) - 1, 0)
    chosen = arguments[first : first + int(length) if length else None]
    return " ".join(chosen) or placeholder["default"] or ""


def find_templates(roots: Sequence[Path], problems: list[Problem]) -> dict[str, Template]:
    """The templates directly in the roots, sorted by name. The first of a name wins."""
    templates: dict[str, Template] = {}
    for root in roots:
        try:
            files = sorted(root.iterdir()) if root.exists() else []
        except OSError as error:
            problems.append(Problem.of(root, root, error))
            continue
        for file in files:
            if file.suffix.lower() != ".md" or file.name.startswith(".") or file.stem.lower() == "readme":
                continue
            try:
                if file.stem in templates:
                    raise ValueError(f"an earlier template is already named {file.stem}")
                templates[file.stem] = _load(file)
            except (OSError, ValueError) as error:
                problems.append(Problem.of(root, file, error))
    return dict(sorted(templates.items()))


def _load(file: Path) -> Template:
    if " " in file.stem or not file.stem.isprintable():
        raise ValueError("its name must be one word, to be typed after a slash")
    document = read_document(file)
    if not document.body:
        raise ValueError("it has no text")
    hint = document.text("argument_hint")
    if isinstance(document.fields.get("argument_hint"), list):  # YAML took `[file]` for a list
        hint = f"[{hint}]"
    description = document.text("description") or document.first_line[:60]
    return Template(name=file.stem, description=description, argument_hint=hint, content=document.body)
