"""Why bubblewrap may not make namespaces on this host, and how to mend that."""

import os
import re
from contextlib import suppress
from pathlib import Path

from delphi_agent.sandbox.delegation import MEND_CONTAINER

CAP_SYS_ADMIN = 21


def mend_bubblewrap(complaint: str, proc: Path = Path("/proc")) -> str:
    """`complaint` is what `bwrap` said. The cause is read from the kernel's settings."""

    def read(name: str) -> str:
        with suppress(OSError):
            return (proc / name).read_text().strip()
        return ""

    def status(field: str) -> str:
        match = re.search(rf"^{field}:\s*(\w+)", read("self/status"), re.MULTILINE)
        return match[1] if match else "0"

    is_admin = int(status("CapEff"), 16) >> CAP_SYS_ADMIN & 1
    if "Unknown option" in complaint:
        return "This bubblewrap is too old. Install version 0.7 or later: `apt install bubblewrap`."
    if not re.search("permi|namespace|denied", complaint, re.IGNORECASE):
        return ""
    if status("Seccomp") == "2" and not is_admin:
        return (
            "A seccomp profile forbids new namespaces, as a container's does, or RestrictNamespaces= in a "
            f"systemd unit. Remove that line from a unit. {MEND_CONTAINER}"
        )
    if not is_admin and os.geteuid() == 0:
        return f"This process is root without CAP_SYS_ADMIN, as in a container. {MEND_CONTAINER}"
    if not is_admin and read("sys/kernel/apparmor_restrict_unprivileged_userns") == "1":
        return (
            "AppArmor restricts user namespaces here, as on Ubuntu 24.04. Allow them for bwrap: "
            "`sudo cp deploy/bwrap.apparmor /etc/apparmor.d/delphi-bwrap && "
            "sudo apparmor_parser -r /etc/apparmor.d/delphi-bwrap`."
        )
    for name, value in (("kernel.unprivileged_userns_clone", 1), ("user.max_user_namespaces", 15000)):
        if not is_admin and read(f"sys/{name.replace('.', '/')}") == "0":
            return f"User namespaces are switched off. Switch them on: `sudo sysctl -w {name}={value}`."
    if (profile := read("self/attr/current")).endswith("(enforce)"):
        return f"The AppArmor profile {profile} forbids it. {MEND_CONTAINER}"
    if "mount proc" in complaint:
        return f"Parts of /proc are covered, as in a container or by ProtectKernelTunables=. {MEND_CONTAINER}"
    return "The kernel or a security module (AppArmor, SELinux) refused. `sudo dmesg | tail` may say which."
