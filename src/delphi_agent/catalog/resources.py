"""Resources: reference files that the agents of all tenants can read."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import Field

from delphi_agent.capacity.file_work import checkpoint
from delphi_agent.catalog.documents import Problem, printable
from delphi_agent.data import Record

RESOURCES_MOUNT = "/resources"


class ResourceView(Record):
    """What callers see of a resource."""

    name: str  # its path below the resources folder
    path: str  # where the agent finds it
    size: int


class Resource(ResourceView):
    file: Path = Field(exclude=True)  # on the host


def find_resources(roots: Sequence[Path], problems: list[Problem]) -> list[Resource]:
    """The files below the roots, hidden ones aside, sorted by name. The first of a name wins."""
    resources: dict[str, Resource] = {}
    for root in roots:
        for file in _files(root, problems) if root.exists() else ():
            checkpoint()
            name = file.relative_to(root).as_posix()
            try:
                if printable(name) != name:
                    raise ValueError("its name is not printable text")
                if not file.is_file():
                    raise ValueError("it is not a regular file")
                if name in resources:
                    raise ValueError(f"an earlier resource is already named {name}")
                path = f"{RESOURCES_MOUNT}/{name}"
                resources[name] = Resource(
                    name=name, path=path, size=file.stat().st_size, file=file.resolve()
                )
            except (OSError, ValueError) as error:
                problems.append(Problem.of(root, file, error))
    return [resources[name] for name in sorted(resources)]


def _files(root: Path, problems: list[Problem]) -> Iterator[Path]:
    """Follows the links that stay in the root, which is how Kubernetes mounts a ConfigMap."""
    real_root = Path(os.path.realpath(root))

    def report(error: OSError) -> None:
        problems.append(Problem.of(root, Path(error.filename), error))

    def wanted(path: Path) -> bool:
        if path.name.startswith("."):
            return False
        if not path.is_symlink():
            return True
        target = Path(os.path.realpath(path))
        if not target.is_relative_to(real_root):
            problems.append(Problem.of(root, path, "it is a link that leads outside the resources folder"))
            return False
        return all(target != above.resolve() for above in path.parents)  # or it would be a loop

    for folder, folders, files in os.walk(root, onerror=report, followlinks=True):
        folders[:] = [name for name in sorted(folders) if wanted(Path(folder, name))]
        yield from filter(wanted, (Path(folder, name) for name in sorted(files)))
