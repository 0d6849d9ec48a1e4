"""Helpers for the tests of workspaces."""

import os
import stat

from delphi_agent.settings.schema import Settings

LIMIT = 1 << 30


def settings_in(folder, s3=None, **changes):
    values = {"data_dir": folder / "data", "workspaces_root": folder / "cache"}
    if s3:
        values |= {
            "bucket": s3["PI_WORKSPACE_BUCKET"],
            "s3_endpoint": s3["PI_WORKSPACE_S3_ENDPOINT"],
            "s3_access_key": s3["PI_WORKSPACE_S3_AK"],
            "s3_secret_key": s3["PI_WORKSPACE_S3_SK"],
            "s3_region": s3["PI_WORKSPACE_S3_REGION"],
            "s3_path_style": True,
        }
    return Settings(**values | changes)


def describe(root):
    """All that a snapshot promises to keep, read without the code under test."""
    found, names = {}, {}
    for folder, folders, files in os.walk(root):
        for name in folders + files:
            path = os.path.join(folder, name)
            status = os.lstat(path)
            content = None
            if stat.S_ISLNK(status.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    content = (file.read(), names.setdefault(status.st_ino, set()))
                content[1].add(os.path.relpath(path, root))
            found[os.path.relpath(path, root)] = (status.st_mode, status.st_mtime_ns, content)
    return found


async def body(*pieces):
    for piece in pieces:
        yield piece


async def collect(pieces):
    return b"".join([piece async for piece in pieces])


async def download(workspaces, key, snapshot, path):
    size, pieces = await workspaces.read(key, snapshot, path)
    data = await collect(pieces)
    assert len(data) == size
    return data
