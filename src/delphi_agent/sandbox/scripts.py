"""The bash that runs inside a sandbox. Bash starts in a millisecond, where Python would take ten."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

# The keeper holds a sandbox open. It runs each request from its input (a length, then that much code) and
# answers with the status, or with $answer if the code sets it.
# Its input ends when the server does, however that dies, and then it kills the rest.
# In a real sandbox it is process 1, which no signal from inside can reach. On the host it knows its commands'
# process groups instead, and forgets empty ones before their ids can be used again.
# kill_tree kills a group and the groups that its processes started, as `timeout` does. It stops each first,
# so that none can start another meanwhile. In stat, the name is followed by state, parent and group.
KEEPER = r"""
LC_ALL=C
set -m
groups=()
forget_empty_groups() {
  for group in ${!groups[@]}; do kill -0 -- -$group || unset "groups[$group]"; done
}
kill_tree() {
  local doomed=() members=() grew=1 file stat fields pid group
  kill -STOP -- -$1 || return
  doomed[$1]=1
  while ((grew)); do
    grew=0
    for file in /proc/[0-9]*/stat; do
      stat=
      read -r -d '' stat <"$file"
      fields=(${stat##*) })
      pid=${stat%% *} group=${fields[2]}
      ((group > 1 && !members[pid] && (doomed[group] || members[fields[1]]))) || continue
      ((doomed[group])) || kill -STOP -- -$group
      members[pid]=1 doomed[group]=1 grew=1
    done
  done
  for group in ${!doomed[@]}; do kill -9 -- -$group; done
}
kill_all() {
  if [ $$ = 1 ]; then kill -9 -1; else for group in ${!groups[@]}; do kill_tree $group; done; fi
}
signal_all() {
  [ $$ = 1 ] && kill -$1 -1
}
has_tasks() {
  [ $$ = 1 ] && tasks=(/proc/[0-9]*/task/*) && [ ${#tasks[@]} -ge $1 ]
}
kill_crowd() {
  has_tasks $1 && { kill_all; true; }
}
is_busy() {
  has_tasks 2 || { forget_empty_groups; [ ${#groups[@]} != 0 ]; }
}
trap kill_all EXIT
exec 2>/dev/null
echo 0
while read -r length && IFS= read -r -N "$length" request; do
  answer=
  eval "$request"
  echo ${answer:-$?}
done
"""


# Runs before a sandbox's first program. When memory runs out, the kernel then takes that before the server.
# The arguments are that score, and up to `--` the cgroups to join.
ENTER = """
echo "$1" 2>/dev/null >/proc/self/oom_score_adj
shift
while [ "$1" != -- ]; do echo 0 >"$1" || exit; shift; done
shift
exec "$@"
"""


KEEPER_SCORE, COMMAND_SCORE = 500, 600


@cache
def oom_score(above_server: int) -> int:
    """A value for oom_score_adj. The server's own may be high already, as in a Kubernetes pod."""
    own = 0
    with suppress(OSError), open("/proc/self/oom_score_adj", "rb", 0) as file:
        own = int(file.read())
    return min(max(own, 0) + above_server, 1000)


def entering(cgroups: Sequence[str] = ()) -> list[str]:
    return ["/bin/sh", "-c", ENTER, "sh", str(oom_score(KEEPER_SCORE)), *cgroups, "--"]


def keeper() -> list[str]:
    return ["bash", "--norc", "-c", KEEPER]


def command(argv: Sequence[str], env: Mapping[str, str], folder: str, largest_file: int, setup: str) -> str:
    """Runs `argv` in a process group of its own, with all its output on stdout.

    stderr gets two lines: the id of the group, and then the exit status.
    """
    folder = shlex.quote(folder)
    variables = shlex.join(f"{name}={value}" for name, value in {"HOME": "/tmp", **env}.items())
    # The shell that waits survives a `pkill bash`, and the kernel takes a command first when memory runs out.
    # The chmod undoes a `chmod 0 .`, after which no command could start.
    return f"""
trap : HUP INT TERM
set -m
(
  echo {oom_score(COMMAND_SCORE)} 2>/dev/null >/proc/self/oom_score_adj
  ulimit -c 0 -f {-(-largest_file // 1024)}
  {setup}
  export LANG=C.UTF-8 {variables}
  [ -x {folder} ] || chmod u+rwx {folder}
  cd {folder} && exec -- {shlex.join(argv)}
) </dev/null 2>&1 &
echo $! >&2
set +m
wait $! 2>/dev/null
while status=$?; kill -0 $! 2>/dev/null; do wait $! 2>/dev/null; done
echo $status >&2
"""
