"""What Linux tells about one process, with what psutil offers as the fallback elsewhere."""

import contextlib
import os
import platform
import re
from pathlib import Path

import psutil

from autotune.core.units import KIB

AVAILABLE = Path("/proc/self/status").exists()
_SYSTEM_CALLS = {"x86_64": (0, 202), "aarch64": (63, 98)}
_READ_CALL, _FUTEX_CALL = _SYSTEM_CALLS.get(platform.machine(), (-2, -2))
_FUTEX_PRIVATE = 128


def _read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:  # noqa: PTH123  (polled often)
            return file.read()
    except OSError:
        return ""


def _sizes(text: str, names: str = r"(\w+)") -> dict[str, int]:
    return {name: int(kib) * KIB for name, kib in re.findall(names + r":\s+(\d+) kB", text)}


def resident(pid: int) -> tuple[int, int]:
    """Return the resident heap, and how far peak RSS is above the current RSS. This is quick."""
    if not AVAILABLE:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(pid).memory_info().rss, 0
        return 0, 0
    sizes = _sizes(_read(pid, "status"), r"\n(VmHWM|VmRSS|RssAnon)")
    rss = sizes.get("VmRSS", 0)
    return sizes.get("RssAnon", rss), max(0, sizes.get("VmHWM", 0) - rss)


def mapped_file_bytes(pid: int) -> int:
    return _sizes(_read(pid, "status")).get("RssFile", 0)


def hides_sharing() -> bool:
    """Whether /proc is there but cannot tell shared pages from private ones, as under gVisor."""
    return AVAILABLE and not _read(os.getpid(), "smaps_rollup")


def proportional(pid: int) -> dict[str, int]:
    """Return memory by kind, each shared page split among its sharers. This takes about 10 ms."""
    sizes = _sizes(_read(pid, "smaps_rollup"))
    if "Pss_Anon" in sizes:
        return sizes
    heap_bytes = resident(pid)[0]  # kernels before 5.3 do not split PSS by kind
    return {"Pss_Anon": min(heap_bytes, sizes.get("Pss", heap_bytes)), "Anonymous": heap_bytes}


def descriptors(pid: int) -> tuple[int, dict[int, int]]:
    """Return how many files are open, and the size of each in /dev/shm, by inode."""
    if not AVAILABLE:
        with contextlib.suppress(psutil.Error, AttributeError):
            return psutil.Process(pid).num_fds(), {}
        return 0, {}
    count, shared = 0, {}
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            count += 1
            with contextlib.suppress(OSError):
                if os.readlink(entry.path).startswith("/dev/shm/"):  # noqa: PTH115
                    status = entry.stat()
                    shared[status.st_ino] = status.st_blocks * 512
    return count, shared


def descriptor_count(pid: int) -> int:
    with contextlib.suppress(psutil.Error, AttributeError):
        return psutil.Process(pid).num_fds()
    return 0


def descriptor_limit(pid: int) -> int | None:
    """Return its own limit, which a script may have raised."""
    found = re.search(r"Max open files +(\d+)", _read(pid, "limits"))
    return int(found[1]) if found else None


def catches(pid: int, signal_number: int) -> bool:
    """Whether it has a handler for the signal. Without /proc, that is taken on trust."""
    found = re.search(r"SigCgt:\s+(\w+)", _read(pid, "status"))
    return bool(int(found[1], 16) >> (signal_number - 1) & 1) if found else not AVAILABLE


def is_stopped(pid: int) -> bool:
    """Whether it is suspended, or held by a debugger."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def main_thread_activity(pid: int) -> tuple[float, int]:
    """Return its main thread's CPU time, and how often that has gone to sleep."""
    fields = _read(pid, f"task/{pid}/stat").rpartition(")")[2].split()
    sleeps = re.search(r"\nvoluntary_ctxt_switches:\s+(\d+)", _read(pid, f"task/{pid}/status"))
    if len(fields) < 13:
        return cpu_s(pid), 0
    ticks = int(fields[11]) + int(fields[12])
    return ticks / os.sysconf("SC_CLK_TCK"), int(sleeps[1]) if sleeps else 0


def kernel_wait(pid: int) -> str:
    """Return the kernel function that its main thread sleeps in, where that is shown."""
    return _read(pid, "wchan").strip("0")


def name(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).name()
    return ""


def is_running(pid: int) -> bool:
    if AVAILABLE:  # polled often, and psutil takes several times as long
        return _read(pid, "stat").rpartition(") ")[2][:1] not in ("", "Z", "X")
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def zombie_status(pid: int) -> int | None:
    """Return the status of a process that has ended and that its parent has not yet collected."""
    fields = _read(pid, "stat").rpartition(")")[2].split()
    return os.waitstatus_to_exitcode(int(fields[49])) if len(fields) > 49 else None


def cpu_s(pid: int) -> float:
    try:
        times = psutil.Process(pid).cpu_times()
    except (psutil.Error, ValueError):
        return 0.0
    return times.user + times.system


def _system_calls(pid: int) -> list[list[int]]:
    """Return the call that each thread sleeps in, with its arguments; empty if it runs."""
    try:
        threads = os.listdir(f"/proc/{pid}/task")  # noqa: PTH208
    except OSError:
        return []
    lines = (_read(pid, f"task/{thread}/syscall") for thread in threads)
    return [[int(word, 0) for word in line.split() if word != "running"] for line in lines]


def standard_input(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        return str(Path(f"/proc/{pid}/fd/0").readlink())
    return None


def is_reading_input(pid: int) -> bool:
    return any(call[:2] == [_READ_CALL, 0] for call in _system_calls(pid))


def is_deadlocked(pid: int) -> bool:
    """Whether every thread waits, with no timeout, on a lock that only this process can free."""
    calls = _system_calls(pid)
    return bool(calls) and all(
        len(call) > 4 and call[0] == _FUTEX_CALL and call[2] & _FUTEX_PRIVATE and not call[4]
        for call in calls
    )
