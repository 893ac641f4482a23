"""Has the operating system refuse changes outside one folder, and connections to servers.

The restriction holds for the calling thread and for every thread and process that it then starts,
and nothing can lift it.
"""

import contextlib
import ctypes
import json
import os
import platform
import struct
import sys
from collections.abc import Iterable
from errno import EPERM
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)

# From linux/landlock.h. The system calls have these numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PATH_RULE, _PORT_RULE = 1, 2
_WRITE_FILE, _REMOVE_AND_MAKE = 1 << 1, (1 << 13) - (1 << 4)
_REFER, _TRUNCATE, _RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 16
_CONNECT_TCP = 1 << 1
# The version of Landlock that brought each right.
_SINCE = {_WRITE_FILE | _REMOVE_AND_MAKE: 1, _REFER: 2, _TRUNCATE: 3, _RESOLVE_UNIX: 9}
_TCP_SINCE = 4
# Sockets through which the C library looks up users and hosts, and CUDA reaches its daemons.
_SYSTEM_SOCKETS = (
    *("/run/nscd", "/run/systemd", "/var/lib/sss/pipes"),
    *("/run/nvidia-persistenced", "/run/nvidia-fabricmanager", "/tmp/nvidia-mps"),
)

# From linux/prctl.h, linux/seccomp.h and linux/filter.h.
_SET_NO_NEW_PRIVS, _SET_SECCOMP, _FILTER_MODE = 38, 22, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
# Landlock leaves modes, owners, extended attributes and times alone. By architecture: its number,
# the calls that set the first three by path, those that set times or truncate, and utimensat.
_METADATA_CALLS = {
    "x86_64": (
        0xC000003E,
        (90, 92, 94, 188, 189, 197, 198, 260, 268, 452, 463, 466),
        (76, 132, 235, 261),
        280,
    ),
    "aarch64": (0xC00000B7, (5, 6, 14, 15, 53, 54, 452, 463, 466), (45,), 88),
}


def available() -> bool:
    return sys.platform == "darwin" or _landlock_version() > 0


def restrict(folder: str, ports: Iterable[int] | None) -> None:
    """Only `folder` stays writable, and only `ports` reachable. None leaves the network open."""
    if sys.platform == "darwin":
        _seatbelt(folder, ports is None)
    else:
        _check(_libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
        _landlock(folder, ports)
        _keep_metadata()
    # The folder's parent is writable for this user, so this shows that the system took the rules.
    with contextlib.suppress(PermissionError):
        Path(f"{folder}.probe").mkdir()
        Path(f"{folder}.probe").rmdir()
        raise OSError("The system accepted rankbook's confinement, but does not enforce it.")


def _syscall(*arguments: int | bytes | None) -> int:
    return int(_libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def _check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _landlock_version() -> int:
    return _syscall(_CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0


def _landlock(folder: str, ports: Iterable[int] | None) -> None:
    version = _landlock_version()
    handled = sum(right for right, since in _SINCE.items() if since <= version)
    if ports is None:
        handled &= ~_RESOLVE_UNIX
    tcp = _CONNECT_TCP if ports is not None and version >= _TCP_SINCE else 0
    attributes = struct.pack("QQ", handled, tcp)
    ruleset = _check(_syscall(_CREATE_RULESET, attributes, len(attributes), 0))
    # Semaphores and shared tensors live in /dev/shm, and CUDA names its threads through /proc.
    allowed = {folder: handled, "/dev/shm": handled}
    allowed |= dict.fromkeys(("/dev", "/proc"), _WRITE_FILE | _TRUNCATE)
    allowed |= dict.fromkeys(_SYSTEM_SOCKETS, _RESOLVE_UNIX)
    for path, rights in allowed.items():
        if rights & handled and Path(path).is_dir():
            descriptor = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", rights & handled, descriptor)
            _check(_syscall(_ADD_RULE, ruleset, _PATH_RULE, rule, 0))
            os.close(descriptor)
    for port in ports if ports and tcp else ():
        _check(_syscall(_ADD_RULE, ruleset, _PORT_RULE, struct.pack("QQ", tcp, port), 0))
    _check(_syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _keep_metadata() -> None:
    """A filter cannot read a path, so it goes for the scratch folder too.

    Programs set a mode in passing, so that does nothing and succeeds. They set a time to learn
    whether a file exists, so that fails. Both still work through a descriptor.
    """
    if platform.machine() not in _METADATA_CALLS:
        return
    architecture, ignored, refused, utimensat = _METADATA_CALLS[platform.machine()]
    allow, refuse = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _ERRNO | EPERM)
    # The filter reads the call's number at offset 0, the architecture at 4 and the path at 24.
    program = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 1, 0, architecture), allow, (_LOAD, 0, 0, 0)]
    for number in ignored:
        program += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _ERRNO)]
    for number in refused:
        program += [(_JUMP_IF_EQUAL, 0, 1, number), refuse]
    program += [(_JUMP_IF_EQUAL, 1, 0, utimensat), allow]
    for half in (24, 28):
        program += [(_LOAD, 0, 0, half), (_JUMP_IF_EQUAL, 1, 0, 0), refuse]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    _check(_libc.prctl(_SET_SECCOMP, ctypes.c_ulong(_FILTER_MODE), header))


def _seatbelt(folder: str, network: bool) -> None:
    """What `sandbox-exec` does on macOS."""
    quoted = json.dumps(folder, ensure_ascii=False)
    profile = "(version 1) (allow default) (deny file-write*)"
    profile += f' (allow file-write* (subpath {quoted}) (subpath "/dev"))'
    if not network:
        profile += ' (deny network-outbound (remote ip "*:*"))'
        profile += ' (allow network-outbound (remote ip "localhost:*"))'
    error = ctypes.c_char_p()
    if _libc.sandbox_init(profile.encode(), ctypes.c_uint64(0), ctypes.byref(error)):
        raise OSError(f"macOS refused rankbook's confinement: {error.value!r}")
