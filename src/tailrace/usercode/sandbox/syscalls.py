"""The seccomp filter that bubblewrap installs. It refuses system calls that namespaces and limits do not contain."""

import errno
import platform
import struct

from tailrace.usercode.sandbox.rules import Unavailable

# Each tuple has a number for each of these machines.
_MACHINES = ("x86_64", "aarch64")
_ARCHITECTURE = (0xC000003E, 0xC00000B7)
_CLONE = (56, 220)
REFUSED = {
    # A network namespace does not cover every kind of socket: a virtual machine's, for one.
    "socket": (41, 198),
    "io_uring_setup": (425, 425),
    # The user's keyrings are inherited.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # These hold memory that is in no address space, and so under no limit.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # The process that ends the sandbox must stay as it is.
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    # These open much of the kernel. So does clone3, whose flags a filter cannot read: libc then uses clone.
    "unshare": (272, 97),
    "setns": (308, 268),
    "clone3": (435, 435),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
# Root owns the real /dev/null, and needs no capability to change its permissions.
REFUSED_TO_ROOT = {
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _FIRST_ARGUMENT_AT = 0, 4, 16
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.ENOSYS
_X32_CALLS, _CLONE_NEWUSER = 0x40000000, 0x10000000


def seccomp_filter(*, as_root: bool) -> bytes:
    """Return a classic BPF program. An instruction is its code, how far to jump if true and if false, and a value."""
    if platform.machine() not in _MACHINES:
        raise Unavailable(f"it needs an {' or '.join(_MACHINES)} processor, not {platform.machine()}")
    machine = _MACHINES.index(platform.machine())
    refuse = (_RETURN, 0, 0, _REFUSE)
    program = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, _ARCHITECTURE[machine]), refuse]
    program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, _X32_CALLS), refuse]
    for numbers in [*REFUSED.values(), *(REFUSED_TO_ROOT.values() if as_root else ())]:
        if (number := numbers[machine]) is not None:
            program += [(_IF_EQUAL, 0, 1, number), refuse]
    program += [(_IF_EQUAL, 0, 3, _CLONE[machine]), (_LOAD, 0, 0, _FIRST_ARGUMENT_AT)]
    program += [(_IF_ANY_BIT, 0, 1, _CLONE_NEWUSER), refuse, (_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
