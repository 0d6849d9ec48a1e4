"""A system call filter for what namespaces leave open.

The kernel's keyrings belong to a user, and all sandboxes have the same one, so tenants would share them.
A user namespace of its own would give a command the powers of root over much more of the kernel.
`fallocate` can fill a disk faster than any watcher sees it. Where it is not supported, programs write.
"""

import errno
import platform
import struct
from typing import NamedTuple


class Machine(NamedTuple):
    audit_arch: int
    clone: int
    unshare: int
    fallocate: int
    keyring_calls: tuple[int, ...]


MACHINES = {
    "x86_64": Machine(0xC000003E, 56, 272, 285, (248, 249, 250)),
    "aarch64": Machine(0xC00000B7, 220, 97, 47, (217, 218, 219)),
}
CLONE3 = 435  # a filter cannot read its flags. Told that it is missing, libc uses clone
X32_CALL = 0x40000000
CLONE_NEWUSER = 0x10000000
PUNCH_HOLE = 0x02  # the mode of fallocate that frees space

# Classic BPF, over `struct seccomp_data`.
LOAD, IF_EQUAL, IF_BITS, RETURN = 0x20, 0x15, 0x45, 0x06
CALL, ARCH, FIRST_ARGUMENT, SECOND_ARGUMENT = 0, 4, 16, 24
ALLOW, FAIL = 0x7FFF0000, 0x00050000


def seccomp_filter() -> bytes | None:
    """None on a processor whose call numbers are not listed above."""
    machine = MACHINES.get(platform.machine())
    if not machine:
        return None
    missing = _step(RETURN, FAIL | errno.ENOSYS)
    steps = [_step(LOAD, ARCH), _step(IF_EQUAL, machine.audit_arch, then=1), missing]
    steps += [_step(LOAD, CALL), _step(IF_BITS, X32_CALL, otherwise=1), missing]
    for call in (*machine.keyring_calls, CLONE3):
        steps += [_step(IF_EQUAL, call, otherwise=1), missing]
    steps += [
        _step(IF_EQUAL, machine.fallocate, otherwise=4),
        _step(LOAD, SECOND_ARGUMENT),
        _step(IF_BITS, PUNCH_HOLE, then=1),
        _step(RETURN, FAIL | errno.EOPNOTSUPP),
        _step(RETURN, ALLOW),
    ]
    steps += [
        _step(IF_EQUAL, machine.clone, then=1),
        _step(IF_EQUAL, machine.unshare, otherwise=3),
        _step(LOAD, FIRST_ARGUMENT),
        _step(IF_BITS, CLONE_NEWUSER, otherwise=1),
        _step(RETURN, FAIL | errno.EPERM),
        _step(RETURN, ALLOW),
    ]
    return b"".join(steps)


def _step(code: int, value: int, then: int = 0, otherwise: int = 0) -> bytes:
    """`then` and `otherwise` are how many steps to skip."""
    return struct.pack("HBBI", code, then, otherwise, value)
