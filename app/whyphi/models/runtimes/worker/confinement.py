"""Confines a process on Linux, with no privileges: Landlock for files, and seccomp for the rest.

Both are permanent and survive `exec`. Run as a script, this confines itself and then becomes
another program, so nothing in a model's environment ever runs unconfined.
"""

import ctypes
import errno
import json
import mmap
import os
import resource
import socket
import subprocess
import sys
import tempfile
import termios
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

# What the dynamic loader, time zones and numerical libraries read. None of it is a secret.
SYSTEM_PATHS = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache"),
    *("/usr/share/zoneinfo", "/etc/localtime", "/dev/urandom", "/dev/random"),
    *("/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu"),
    *("/sys/fs/cgroup/cpu.max", "/sys/fs/cgroup/cpu/cpu.cfs_quota_us"),  # joblib counts cores so
    "/sys/fs/cgroup/cpu/cpu.cfs_period_us",
)

# From linux/landlock.h. These calls have the same numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_MAKE_DEVICES = 1 << 6 | 1 << 11
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_SET_NO_NEW_PRIVS = 38
_CLONE_THREAD, _MAP_GROWSDOWN, _F_DUPFD_CLOEXEC = 0x10000, 0x100, 1030

# Every other call fails. These touch only the process itself, or files that Landlock guards.
# Landlock doesn't guard a file's mode, owner or times, so the calls that change those are absent.
_CALLS = """
    read write readv writev pread64 pwrite64 preadv pwritev lseek close close_range dup dup2 dup3
    pipe pipe2 sendfile copy_file_range fsync fdatasync ftruncate flock fadvise64 umask
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat
    getdents getdents64 getcwd chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat
    renameat2 execve exit exit_group arch_prctl set_tid_address set_robust_list rseq futex
    brk munmap mremap mprotect madvise msync mincore mbind get_mempolicy membarrier
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigtimedwait rt_sigsuspend sigaltstack pause
    restart_syscall alarm setitimer getitimer nanosleep clock_nanosleep clock_gettime clock_getres
    gettimeofday time times getrusage getrlimit getrandom uname sysinfo getcpu sched_yield
    sched_getaffinity sched_getparam sched_getscheduler sched_get_priority_max
    sched_get_priority_min getpid getppid gettid getpgrp getuid geteuid getgid getegid getgroups
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
    recvfrom sendto getsockname getpeername getsockopt shutdown
"""


class Limits(NamedTuple):
    readable: Sequence[str]  # besides `SYSTEM_PATHS`
    scratch: str  # the one directory that can be written
    memory_bytes: int
    is_confined: bool = True  # if not, only the limit on memory applies


def limit_memory(size: int) -> None:
    """Limit this process's memory, and each file it writes, to `size` bytes. Forbid core dumps."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # elsewhere, this limit leaves out mapped memory
        for limit in (resource.RLIMIT_DATA, resource.RLIMIT_FSIZE):
            with suppress(ValueError):  # a lower limit is in force already
                resource.setrlimit(limit, (size, size))


def confine(readable: Iterable[str], scratch: str) -> None:
    """Confine this process, which must have one thread. Raises if that can't be done."""
    calls = _call_filter()  # first, since making it reads files and starts a process
    _restrict_files([*SYSTEM_PATHS, *readable], scratch)
    calls.load()


def command(limits: Limits, program: Sequence[str]) -> list[str]:
    """A command that runs `program` within the limits, in the same process."""
    setup = json.dumps([[*filter(None, sys.path)], limits])
    return [sys.executable, "-I", "-S", __file__, setup, *program]


def exposes(readable: Iterable[str], directory: Path) -> str | None:
    """The readable path that holds `directory`, if one does."""
    real = directory.resolve()
    paths = (*SYSTEM_PATHS, *readable)
    return next((each for each in paths if real.is_relative_to(os.path.realpath(each))), None)


@cache
def self_test() -> str | None:
    """Why processes can't be confined here, or None if a confined one failed at every escape."""
    if sys.platform != "linux":
        return "that needs Linux"
    with tempfile.TemporaryDirectory(prefix="whyphi-") as directory:
        secret, scratch = Path(directory, "secret"), Path(directory, "scratch")
        secret.touch()
        scratch.mkdir()
        limits = Limits([f"{sys.base_prefix}/lib", base_python()], str(scratch), 2**30)
        program = [base_python(), "-I", "-S", "-c", _ESCAPES, str(secret)]
        done = subprocess.run(
            command(limits, program), capture_output=True, text=True, env=loader_variables()
        )
    if done.stdout == "confined\n":
        return None
    return (done.stdout or done.stderr or f"exit status {done.returncode}").splitlines()[-1]


_ESCAPES = """
import os, socket, sys
escapes = {
    "read a file": lambda: open(sys.argv[1]),
    "write a file": lambda: open(sys.argv[1], "a"),
    "change a file's mode": lambda: os.chmod(sys.argv[1], 0o600),
    "read another process": lambda: open(f"/proc/{os.getppid()}/cmdline"),
    "signal another process": lambda: os.kill(os.getppid(), 0),
    "make a socket": socket.socket,
}
for name, escape in escapes.items():
    try:
        escape()
    except OSError:
        continue
    sys.exit(f"a confined process could {name}")
print("confined")
"""


def base_python() -> str:
    """This interpreter, outside any virtual environment."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def loader_variables() -> dict[str, str]:
    """The only variables that a confined process inherits: some Pythons can't start without."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}


class _PathBeneath(ctypes.Structure):
    _layout_ = "ms"
    _pack_ = 1
    _fields_ = (("rights", ctypes.c_uint64), ("descriptor", ctypes.c_int32))


def _restrict_files(readable: Iterable[str], scratch: str) -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def call(number: int, *arguments: object) -> int:
        words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
        if (result := int(libc.syscall(ctypes.c_long(number), *words))) < 0:
            cause = os.strerror(ctypes.get_errno())
            raise OSError(f"Landlock, of Linux 5.13 and later, is not available ({cause})")
        return result

    version = call(_CREATE_RULESET, None, 0, 1)
    every_right = (1 << {1: 13, 2: 14}.get(version, 15)) - 1
    ruleset = call(_CREATE_RULESET, ctypes.byref(ctypes.c_uint64(every_right)), 8, 0)
    grants = dict.fromkeys(readable, _EXECUTE | _READ_FILE | _READ_DIR)
    grants |= dict.fromkeys((scratch, os.devnull), every_right & ~_MAKE_DEVICES & ~_EXECUTE)
    for path, rights in grants.items():
        try:
            descriptor = os.open(path, os.O_PATH)
        except OSError:  # not every system has each of them
            continue
        rule = _PathBeneath(rights if Path(path).is_dir() else rights & _FILE_RIGHTS, descriptor)
        call(_ADD_RULE, ruleset, 1, ctypes.byref(rule), 0)
        os.close(descriptor)
    libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call_filter() -> Any:
    from pyseccomp import ALLOW, EQ, ERRNO, LE, MASKED_EQ, Arg, SyscallFilter, resolve_syscall
    from pyseccomp import system_arch as arch

    rules: list[tuple[str, list[Arg]]] = [(name, []) for name in _CALLS.split()]
    # Threads, but no other processes: each of those would have a memory limit of its own.
    rules.append(("clone", [Arg(0, MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD)]))
    rules += [(name, [Arg(0, EQ, os.getpid())]) for name in ("kill", "tgkill")]
    rules.append(("prlimit64", [Arg(2, EQ, 0)]))  # to read a limit, and not to set one
    # asyncio wakes itself through a pair. A pair of datagram sockets could reach other sockets.
    rules.append(("socketpair", [Arg(1, MASKED_EQ, 0xF, socket.SOCK_STREAM)]))
    # Flags and locks. Later commands can have the kernel signal another process.
    rules += [("fcntl", [each]) for each in (Arg(1, LE, 7), Arg(1, EQ, _F_DUPFD_CLOEXEC))]
    for request in ("TCGETS", "FIONREAD", "FIONBIO", "FIOCLEX", "FIONCLEX"):
        rules.append(("ioctl", [Arg(1, EQ, getattr(termios, request))]))
    # The memory limit counts neither shared anonymous memory nor memory that grows down.
    for uncounted in (mmap.MAP_SHARED, mmap.MAP_ANONYMOUS):
        rules.append(("mmap", [Arg(3, MASKED_EQ, uncounted | _MAP_GROWSDOWN, 0)]))
    # Before Linux 6.2, Landlock lets a file that is opened only for reading be truncated.
    for name, flags in (("open", 1), ("openat", 2)):
        for mask, value in ((os.O_TRUNC, 0), (3, os.O_WRONLY), (3, os.O_RDWR)):
            rules.append((name, [Arg(flags, MASKED_EQ, mask, value)]))

    calls = SyscallFilter(ERRNO(errno.EPERM))
    calls.add_rule(ERRNO(errno.ENOSYS), "clone3")  # so that the C library falls back to `clone`
    for name, conditions in rules:
        if resolve_syscall(arch(), name) >= 0:
            calls.add_rule(ALLOW, name, *conditions)
    return calls


if __name__ == "__main__":
    sys.path[:], fields = json.loads(sys.argv[1])
    given = Limits(*fields)
    limit_memory(given.memory_bytes)
    if given.is_confined:
        confine(given.readable, given.scratch)
    os.execv(sys.argv[2], sys.argv[2:])
