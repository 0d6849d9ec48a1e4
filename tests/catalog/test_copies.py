import asyncio
import os
import shutil

import pytest

from delphi_agent.catalog import catalog as catalog_module
from delphi_agent.catalog.catalog import Catalog
from delphi_agent.errors import Unavailable
from tests.support.toolbench import put, settings_in


async def skills_folder(catalog, namespace="acme"):
    return (await catalog.mounts(namespace))["/skills"]


async def test_a_tenant_gets_exactly_its_skills_readable_by_all(catalog, tmp_path):
    put(tmp_path / "skills/public/a/skill.md", "Public")
    put(tmp_path / "skills/namespaces/acme/folder/SKILL.md", "---\nname: own\n---\nOwn")
    put(tmp_path / "skills/namespaces/acme/folder/data/table.csv", "\ufeffa\r\n").chmod(0o600)
    put(tmp_path / "skills/namespaces/acme/folder/.git/config", "token")
    await catalog.reload()
    umask = os.umask(0o077)
    try:
        own, again, other = await asyncio.gather(*(skills_folder(catalog, n) for n in ("acme", "acme", "x")))
    finally:
        os.umask(umask)
    assert own == again
    assert {str(path.relative_to(own)): path.stat().st_mode & 0o777 for path in [own, *own.rglob("*")]} == {
        **dict.fromkeys([".", "a", "own", "own/data"], 0o755),
        **dict.fromkeys(["a/SKILL.md", "own/SKILL.md", "own/data/table.csv"], 0o644),
    }
    assert (own / "own/data/table.csv").read_bytes() == "\ufeffa\r\n".encode()
    assert os.listdir(other) == ["a"]
    assert (other / "a/SKILL.md").samefile(own / "a/SKILL.md")


async def test_only_links_within_a_skill_are_kept(catalog, tmp_path):
    skill = put(tmp_path / "skills/namespaces/acme/a/SKILL.md", "A").parent
    put(tmp_path / "skills/namespaces/rival/b/SKILL.md", "B")
    put(tmp_path / "secret", "secret")
    links = {"alias": skill / "SKILL.md", "host": tmp_path / "secret", "rival": "../../rival/b", "up": ".."}
    for name, target in links.items():
        (skill / name).symlink_to(target)
    os.mkfifo(skill / "pipe")
    await catalog.reload()
    copy = await skills_folder(catalog) / "a"
    assert sorted(os.listdir(copy)) == ["SKILL.md", "alias"]
    assert os.readlink(copy / "alias") == "SKILL.md"


async def test_a_skill_that_went_away_since_the_reload_spares_the_others(catalog, tmp_path):
    for name in ("gone", "kept", "swapped"):
        put(tmp_path / "skills" / name / "SKILL.md", name)
    await catalog.reload()
    for name in ("gone", "swapped"):
        shutil.rmtree(tmp_path / "skills" / name)
    (tmp_path / "skills/swapped").symlink_to(put(tmp_path / "host/secret", "secret").parent)
    copy = await skills_folder(catalog)
    assert [path.read_text() for path in copy.glob("*/*")] == ["kept"]


async def test_an_old_copy_stays_until_no_run_can_use_it(catalog, tmp_path, monkeypatch):
    file = put(tmp_path / "skills/a/SKILL.md", "Old")
    await catalog.reload()
    old = await skills_folder(catalog)
    await catalog.reload()
    assert await skills_folder(catalog) == old
    file.write_text("Newer")
    await catalog.reload()
    new = await skills_folder(catalog)
    assert [(copy / "a/SKILL.md").read_text() for copy in (old, new)] == ["Old", "Newer"]
    monkeypatch.setattr(catalog_module, "RUN_ENDING_SECONDS", -(10**6))
    await catalog.reload()
    assert not old.exists()
    assert (await skills_folder(catalog) / "a/SKILL.md").read_text() == "Newer"


async def test_copies_of_dead_processes_are_removed_and_those_of_live_ones_kept(catalog, tmp_path):
    put(tmp_path / "skills/a/SKILL.md", "A")
    await catalog.reload()
    live = await skills_folder(catalog)
    root = settings_in(tmp_path).workspaces_root / "catalog"
    put(root / "unlocked/copy/a/SKILL.md", "A")
    await Catalog(settings_in(tmp_path)).reload()
    assert list(root.iterdir()) == [live.parent]
    await catalog.close()
    assert list(root.iterdir()) == []


async def test_a_failed_copy_names_its_cause_and_is_tried_again(catalog, tmp_path):
    put(tmp_path / "skills/a/SKILL.md", "A")
    await catalog.reload()
    obstacle = put(tmp_path / "data", "")
    with pytest.raises(Unavailable, match=r"^/skills could not be prepared: Not a directory$"):
        await catalog.mounts("acme")
    obstacle.unlink()
    assert os.listdir(await skills_folder(catalog)) == ["a"]
