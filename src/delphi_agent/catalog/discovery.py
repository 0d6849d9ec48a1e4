"""Finds the skills in the configured folders, and which tenant each belongs to."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from delphi_agent.catalog.documents import Problem
from delphi_agent.catalog.skills import Skill, load_skill

MAX_DEPTH = 6
MAX_SEARCHED = 2000  # folders without a skill in one search; stops a scan of the wrong place

Skills = dict[str | None, dict[str, Skill]]  # by tenant, None for public, and then by name
Owners = dict[Path, set[str]]  # the namespaces of each tenant's folder, by its real path


def find_skills(roots: Sequence[Path], problems: list[Problem]) -> Skills:
    """The first skill of a name wins: by the order of the roots, then of paths."""
    starts: list[tuple[Path, Path, str | None]] = []
    for root in filter(os.path.exists, roots):
        try:
            starts += [(root, *start) for start in _starts(root)]
        except OSError as error:
            problems.append(Problem.of(root, root, error))
    owners: Owners = defaultdict(set)
    for _, folder, tenant in starts:
        if tenant:
            owners[folder.resolve()].add(tenant)
    skills: Skills = {None: {}}
    for root, folder, tenant in starts:
        search = _Search(root, tenant, owners, problems)
        for file in search.walk(folder):
            try:
                skill = load_skill(file)
                if skills.setdefault(tenant, {}).setdefault(skill.name, skill) is not skill:
                    raise ValueError(f"an earlier skill is already named {skill.name}")
            except (OSError, ValueError) as error:
                search.report(file, error)
    return skills


def _starts(root: Path) -> Iterator[tuple[Path, str | None]]:
    """The folders to search, each with its tenant."""
    if not _holds_tenants(root):
        yield root, None
    for holder in filter(_holds_tenants, [root, *_subfolders(root)]):
        yield from ((folder, folder.name) for folder in _subfolders(holder))


def _holds_tenants(folder: Path) -> bool:
    # In any letter case: a near miss must not make the tenants' skills public.
    return folder.name.lower() == "namespaces"


def _subfolders(folder: Path) -> list[Path]:
    names = sorted(name for name in os.listdir(folder) if not name.startswith(".") and name != "node_modules")
    return [folder / name for name in names if os.path.isdir(folder / name)]


class _Search:
    """Looks for the skills of one tenant, or the public ones, in one root."""

    def __init__(self, root: Path, tenant: str | None, owners: Owners, problems: list[Problem]) -> None:
        self._root = root
        self._tenant = tenant
        self._owners = owners
        self._problems = problems
        self._seen: set[tuple[int, int]] = set()
        self._searched = 0

    def report(self, file: Path, cause: str | Exception) -> None:
        self._problems.append(Problem.of(self._root, file, cause, self._tenant))

    def walk(self, folder: Path, depth: int = 0) -> Iterator[Path]:
        """Each SKILL.md below `folder`."""
        try:
            if depth and folder.is_symlink() and self._leads_to_others(folder.resolve()):
                raise ValueError("it is a link that leads to the skills of a tenant")
            if self._seen_before(folder):
                return
            manifest = min((name for name in os.listdir(folder) if name.lower() == "skill.md"), default=None)
            if manifest and depth and folder != self._root / "public":
                yield folder / manifest
                return
            if manifest:
                self.report(folder / manifest, "a skill needs a folder of its own, one level further down")
            if depth and _holds_tenants(folder):
                raise ValueError("a namespaces folder must be at the top of the skills folder")
            self._searched += 1
            if self._searched == MAX_SEARCHED:
                raise ValueError(f"the search stopped here, after {MAX_SEARCHED} folders without a skill")
            children = _subfolders(folder) if depth < MAX_DEPTH else []
        except (OSError, ValueError) as error:
            self.report(folder, error)
            return
        for child in children:
            if self._searched < MAX_SEARCHED and not (folder == self._root and _holds_tenants(child)):
                yield from self.walk(child, depth + 1)

    def _seen_before(self, folder: Path) -> bool:
        status = folder.stat()
        seen = (status.st_dev, status.st_ino) in self._seen
        self._seen.add((status.st_dev, status.st_ino))
        return seen

    def _leads_to_others(self, target: Path) -> bool:
        return any(
            self._tenant not in names and (target.is_relative_to(folder) or folder.is_relative_to(target))
            for folder, names in self._owners.items()
        )
