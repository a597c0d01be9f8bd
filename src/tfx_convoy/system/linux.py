"""The Linux process facilities that Python 3.11 does not wrap."""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
from pathlib import Path
from typing import NamedTuple, Self

from tfx_convoy.documents import Record

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
DUMP_AND_DIE = signal.SIGRTMIN + 4  # No library that we know of uses it, and it leaves no core.

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_CLONE_NEWUTS = 0x04000000
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_MFD_CLOEXEC = 0x1


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def memory_file(name: str) -> int:
    """conda's Python has no `os.memfd_create`, since it is built for an older C library."""
    if (descriptor := int(_libc().memfd_create(name.encode(), _MFD_CLOEXEC))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


def die_with_parent(parent_pid: int) -> None:
    """Have the kernel kill this process when its parent ends, even by SIGKILL."""
    _libc().prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent_pid:
        os._exit(1)


def adopt_orphans() -> None:
    _libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def enter_private_network() -> None:
    """Move to a network namespace that has only loopback. Call it before any thread starts.

    Raises OSError, with nothing changed, where the kernel refuses.
    """
    user, group = os.geteuid(), os.getegid()
    libc = _libc()
    if libc.unshare(_CLONE_NEWNET) != 0:
        # Some kernels grant the user namespace but no rights in it, and there is no way back.
        if not (pid := os.fork()):
            try:
                _enter_as_user(user, group)
                os._exit(0)
            except OSError as error:
                os._exit(error.errno or 1)
        if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            raise OSError(code, os.strerror(code))
        _enter_as_user(user, group)
    else:
        _raise_loopback()
    # JAX listens at the host name's address, which this network may not have.
    if libc.unshare(_CLONE_NEWUTS) == 0:
        with contextlib.suppress(OSError):
            socket.sethostname("localhost")


def _enter_as_user(user: int, group: int) -> None:
    if _libc().unshare(_CLONE_NEWUSER | _CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _raise_loopback()


def _raise_loopback() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


class ProcessStat(NamedTuple):
    state: str
    cpu_ticks: int
    started: int


def process_stat(pid: int) -> ProcessStat | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return ProcessStat(fields[0], int(fields[11]) + int(fields[12]), int(fields[19]))


def spare_memory() -> int:
    """Return the bytes that the machine has free, or the container if that is less."""
    spare = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10
    with contextlib.suppress(OSError, ValueError, IndexError):  # There may be no limit.
        group = Path(
            "/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().split("0::")[1].strip()
        )
        used = int((group / "memory.stat").read_text().split("anon ")[1].split()[0])
        spare = min(spare, int((group / "memory.max").read_text()) - used)
    return spare


def _pid_space() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"


class ProcessIdentity(Record):
    host: str
    pid: int
    pid_space: str
    started: int

    @classmethod
    def own(cls) -> Self:
        stat = process_stat(os.getpid())
        started = stat.started if stat else 0
        return cls(
            host=socket.gethostname(), pid=os.getpid(), pid_space=_pid_space(), started=started
        )

    def is_known_dead(self) -> bool:
        """Return False for a process on another machine, about which nothing is known."""
        if self.pid_space != _pid_space():
            return False
        stat = process_stat(self.pid)
        return stat is None or stat.state in "ZX" or stat.started != self.started


def describe_exit(code: int) -> str:
    """Word an exit code as `subprocess` gives it: negative for a signal."""
    if code >= 0:
        return f"exited with status {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def anonymous_bytes() -> int:
    """Return this process's resident memory, without the files that it has mapped."""
    _, resident, mapped, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - mapped) * os.sysconf("SC_PAGE_SIZE")
