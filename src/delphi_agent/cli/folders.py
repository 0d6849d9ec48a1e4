"""Local folders on their way into and out of a workspace."""

import os
import shutil
import tarfile
from pathlib import Path

from delphi_agent.cli.render import note

PRIVATE = {".env", ".delphi", "delphi.yaml"}  # keys, other sessions and the agent's own rules


def pack(folder: Path, archive: Path) -> None:
    def unless_private(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if Path(member.name).name in PRIVATE or member.isdev() else member

    # The default format spends a second header on each file's time.
    with tarfile.open(archive, "w:gz", compresslevel=1, format=tarfile.GNU_FORMAT) as tar:
        for child in sorted(folder.iterdir()):
            tar.add(child, child.name, filter=unless_private)


def unpack(archive: Path, folder: Path) -> int:
    """Copies the regular files, and says how many.

    A model made them, so none may land outside the folder, or in .git, whose hooks would run unreviewed.
    """
    root, copied = folder.resolve(), 0
    with tarfile.open(archive) as tar:
        for member in tar:
            target = Path(os.path.realpath(root / member.name))
            parts = os.path.relpath(target, root).lower().split(os.sep)
            if member.isdir() or {".git", *PRIVATE}.intersection(parts):
                continue
            if not member.isfile() or ".." in parts:
                note(f"Left out {member.name}: it is a link, or leads outside {folder}.", "yellow")
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            source = tar.extractfile(member)
            assert source
            with target.open("wb") as file:
                shutil.copyfileobj(source, file)
            target.chmod(member.mode & 0o755 | 0o600)
            copied += 1
    return copied
