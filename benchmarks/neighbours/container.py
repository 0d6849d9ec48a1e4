"""Control groups beneath our own, which hold the server and its sandboxes as a container would."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from delphi_agent.capacity.limits import own_cgroup_folders

CONTROLLERS = "cpu", "memory", "pids"  # the server makes groups in all three, and all must be removed

# Waits for its input to close, which also happens if the benchmark is killed. Then it removes the groups.
CLEANER = """
trap '' HUP INT TERM
cat
for group; do
    for attempt in $(seq 300); do
        [ -d "$group" ] || break
        find "$group" -name cgroup.procs -exec cat {} + | xargs -r kill -KILL
        find "$group" -depth -type d -exec rmdir {} + || sleep 0.1
    done 2>/dev/null
    [ ! -d "$group" ] || echo "$group could not be removed" >&2
done
"""


@contextmanager
def container(memory):
    """Gives the words to put before a command, so that it runs within this much memory and no swap."""
    own, name = own_cgroup_folders(), f"bench-{os.getpid()}"
    with ExitStack() as stack:
        if "memory" in own:
            groups, limited = {own[each] / name for each in CONTROLLERS}, own["memory"] / name
            limit, swap = "memory.limit_in_bytes", ("memory.memsw.limit_in_bytes", memory)
        else:
            _pass_controllers_down(own[""], stack)
            groups, limited = {own[""] / name}, own[""] / name
            limit, swap = "memory.max", ("memory.swap.max", 0)
        cleaner = ["sh", "-c", CLEANER, "sh", *groups]
        stack.enter_context(subprocess.Popen(cleaner, stdin=subprocess.PIPE, start_new_session=True))
        for group in groups:
            group.mkdir()
        (limited / limit).write_text(str(memory))
        if (limited / swap[0]).exists():
            (limited / swap[0]).write_text(str(swap[1]))
        joins = "".join(f"echo $$ > '{group}/cgroup.procs' && " for group in groups)
        yield ["sh", "-c", joins + 'exec "$@"', "sh"]


def _pass_controllers_down(own, stack):
    """Version 2 limits a group's children only if it holds no process, so the benchmark moves to a leaf."""
    control, leaf = own / "cgroup.subtree_control", own / f"bench-{os.getpid()}-clients"
    if not (missing := set(CONTROLLERS) - set(control.read_text().split())):
        return
    try:
        leaf.mkdir()
        stack.callback(leaf.rmdir)
        (leaf / "cgroup.procs").write_text("0")
        stack.callback((own / "cgroup.procs").write_text, "0")
        control.write_text(" ".join(f"+{name}" for name in missing))
        stack.callback(control.write_text, " ".join(f"-{name}" for name in missing))
    except OSError as error:
        sys.exit(
            f"No group with a memory limit can be made beneath {own}: {error.strerror}.\n"
            "Run: systemd-run --scope -p Delegate=yes scripts/bench neighbours"
        )
