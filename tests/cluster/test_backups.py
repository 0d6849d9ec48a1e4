"""The backup and restore of docs/deployment.md."""

import shutil
from contextlib import closing

from tests.support.api import bash
from tests.support.cluster import queue


def test_a_backup_of_a_busy_server_restores_its_files_runs_and_queue(cluster, there, launch, tmp_path):
    there.shell("echo before >> log")
    active = cluster.held_run(there, bash("echo active >> log"))
    waiting = queue(there, bash("echo queued >> log"))
    backup = tmp_path / "backup"
    backup.mkdir()
    with closing(cluster.sqlite()) as database:
        database.execute("VACUUM INTO ?", [str(backup / "delphi.db")])
    shutil.copytree(cluster.directory / ".delphi/snapshots", backup / "snapshots")
    restored = there.on(launch(PI_DATA_DIR=str(backup)))
    assert [restored.follow(run.run_id).finish().answer for run in (active, waiting)] == ["ok", "ok"]
    assert restored.file("log").text.split() == ["before", "active", "queued"]
