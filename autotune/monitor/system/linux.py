"""What /proc tells about a process."""

import contextlib
import functools
import os
import platform
import re
import stat
from collections.abc import Collection
from pathlib import Path

from autotune.core.units import KIB
from autotune.monitor.system.portable import Pages, Resident, SystemReader, Use
from autotune.wire.heartbeat import STACK_THREAD

_SYSTEM_CALLS = {"x86_64": (0, 1, 202), "aarch64": (63, 64, 98)}
_READ_CALL, _WRITE_CALL, _FUTEX_CALL = _SYSTEM_CALLS.get(platform.machine(), (-2, -2, -2))
_FUTEX_PRIVATE = 128
_GONE = (FileNotFoundError, ProcessLookupError)


def _try_to_read(pid: int, name: str) -> str | None:
    """Return nothing for a process that is gone, and None if the read is refused."""
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:  # noqa: PTH123  (polled often)
            return file.read()
    except OSError as error:
        return "" if isinstance(error, _GONE) else None


def _read(pid: int, name: str) -> str:
    return _try_to_read(pid, name) or ""


def _sizes(text: str, names: str = r"(\w+)") -> dict[str, int]:
    return {name: int(kib) * KIB for name, kib in re.findall(names + r":\s+(\d+) kB", text)}


def _system_call(pid: int, thread: int | str) -> list[int]:
    """Return the call that a thread sleeps in, with its arguments; empty if it runs."""
    words = _read(pid, f"task/{thread}/syscall").split()
    return [int(word, 0) for word in words if word != "running"]


def _own_threads(pid: int) -> list[str]:
    """Return its threads, but for the one that dltune adds."""
    try:
        threads = os.listdir(f"/proc/{pid}/task")  # noqa: PTH208
    except OSError:
        return []
    return [
        t for t in threads if t == str(pid) or _read(pid, f"task/{t}/comm").strip() != STACK_THREAD
    ]


def _system_calls(pid: int) -> list[list[int]]:
    return [_system_call(pid, thread) for thread in _own_threads(pid)]


@functools.cache
def _cpus_by_numa_node() -> list[set[int]]:
    folders = Path("/sys/devices/system/node").glob("node[0-9]*")
    return [{int(cpu.name[3:]) for cpu in folder.glob("cpu[0-9]*")} for folder in folders]


class LinuxReader(SystemReader):
    counts_ended_children = True

    def missing_guards(self) -> list[str]:
        sandboxed = [
            "memory spikes and copy-on-read: this /proc does not split shared pages, so host "
            "memory is estimated from the fall in free memory",
            "early deadlock detection: with this /proc, a hang is found only by its timeout",
        ]
        return sandboxed if self.hides_sharing() else []

    def usable_cpus(self) -> list[int]:
        return sorted(os.sched_getaffinity(0))

    def thread_count(self, pid: int) -> int | None:
        return len(_own_threads(pid))

    def numa_nodes(self) -> list[set[int]]:
        usable = set(self.usable_cpus())
        nodes = [cpus & usable for cpus in _cpus_by_numa_node() if cpus & usable]
        return nodes if len(nodes) > 1 else []

    def is_running(self, pid: int) -> bool:
        text = _try_to_read(pid, "stat")  # polled often, and psutil takes several times as long
        return text is None or text.rpartition(") ")[2][:1] not in ("", "Z", "X")

    def zombie_status(self, pid: int) -> int | None:
        fields = _read(pid, "stat").rpartition(")")[2].split()
        return os.waitstatus_to_exitcode(int(fields[49])) if len(fields) > 49 else None

    def resident(self, pid: int) -> Resident | None:
        if (text := _try_to_read(pid, "status")) is None:
            return None
        sizes = _sizes(text, r"\n(VmHWM|VmRSS|RssAnon)")
        rss = sizes.get("VmRSS", 0)
        return Resident(sizes.get("RssAnon", rss), max(0, sizes.get("VmHWM", 0) - rss))

    def forget_peak(self, pid: int) -> None:
        with contextlib.suppress(OSError):
            Path(f"/proc/{pid}/clear_refs").write_text("5")

    def pages(self, pid: int) -> Pages | None:
        sizes = _sizes(_read(pid, "smaps_rollup"))
        if "Pss_Anon" in sizes:
            names = ("Anonymous", "Pss_Anon", "Private_Dirty", "Pss_Shmem")
            return Pages(*(sizes.get(name, 0) for name in names))
        if (resident := self.resident(pid)) is None:
            return None
        heap_bytes = resident.heap_bytes  # kernels before 5.3 do not split PSS by kind
        return Pages(heap_bytes, min(heap_bytes, sizes.get("Pss", heap_bytes)))

    def hides_sharing(self) -> bool:
        """A sandbox such as gVisor has no smaps_rollup."""
        return not _read(os.getpid(), "smaps_rollup")

    def mapped_file_bytes(self, pid: int) -> int:
        return _sizes(_read(pid, "status")).get("RssFile", 0)

    def shared_files(self, pid: int) -> dict[int, int] | None:
        shared: dict[int, int] = {}
        try:
            with os.scandir(f"/proc/{pid}/fd") as entries:
                for entry in entries:
                    with contextlib.suppress(OSError):
                        if os.readlink(entry.path).startswith("/dev/shm/"):  # noqa: PTH115
                            status = entry.stat()
                            shared[status.st_ino] = status.st_blocks * 512
        except OSError:
            return None if self._refuses(pid) else {}
        return shared

    def held_files(self, pid: int) -> dict[str, Use]:
        held = {}
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    mode = link.lstat().st_mode  # a link's own permissions tell how it was opened
                    if mode & stat.S_IWUSR and link.is_file():
                        use = Use.UPDATING if mode & stat.S_IRUSR else Use.WRITING
                        held[str(link.readlink())] = use
        # Before Linux 6.8, a file mapped through an overlay is named from that overlay's top.
        mapped = tuple(re.findall(r"(?m)^\S+ ...s .*? (/.*)$", _read(pid, "maps") if held else ""))
        return {path: Use.MAPPED if path.endswith(mapped) else use for path, use in held.items()}

    def privately_changed(self, pid: int, paths: Collection[str]) -> list[str]:
        pattern = r"(?m)^\S+ rw.p .*? (/.*)\n(?:.*\n)*?Anonymous: +(\d+)"
        changed = tuple(name for name, kib in re.findall(pattern, _read(pid, "smaps")) if int(kib))
        return [path for path in paths if path.endswith(changed)]

    def written_bytes(self, pid: int) -> int:
        return max(
            map(int, re.findall(r"(?m)^(?:wchar|write_bytes): (\d+)", _read(pid, "io"))), default=0
        )

    def descriptor_count(self, pid: int) -> int | None:
        count = super().descriptor_count(pid)
        return 0 if count is None and not self._refuses(pid) else count

    def _refuses(self, pid: int) -> bool:
        """Whether a refusal counts. An exiting process has no memory, and its files are root's."""
        return self.resident(pid) != Resident()

    def descriptor_limit(self, pid: int) -> int | None:
        found = re.search(r"Max open files +(\d+)", _read(pid, "limits"))
        return int(found[1]) if found else None

    def main_thread_activity(self, pid: int) -> tuple[float, int]:
        fields = _read(pid, f"task/{pid}/stat").rpartition(")")[2].split()
        status = _read(pid, f"task/{pid}/status")
        sleeps = re.search(r"\nvoluntary_ctxt_switches:\s+(\d+)", status)
        if len(fields) < 13:
            return super().main_thread_activity(pid)
        ticks = int(fields[11]) + int(fields[12])
        return ticks / os.sysconf("SC_CLK_TCK"), int(sleeps[1]) if sleeps else 0

    def catches(self, pid: int, signal_number: int) -> bool:
        found = re.search(r"SigCgt:\s+(\w+)", _read(pid, "status"))
        return bool(found and int(found[1], 16) >> (signal_number - 1) & 1)

    def kernel_wait(self, pid: int) -> str:
        return _read(pid, "wchan").strip("0")

    def standard_input(self, pid: int) -> str | None:
        with contextlib.suppress(OSError):
            return str(Path(f"/proc/{pid}/fd/0").readlink())
        return None

    def is_runnable(self, pid: int) -> bool:
        return _read(pid, "stat").rpartition(") ")[2].startswith("R")

    def is_reading_input(self, pid: int) -> bool:
        return any(call[:2] == [_READ_CALL, 0] for call in _system_calls(pid))

    def is_writing_output(self, pid: int) -> bool:
        return _system_call(pid, pid)[:2] in ([_WRITE_CALL, 1], [_WRITE_CALL, 2])

    def is_deadlocked(self, pid: int) -> bool:
        calls = _system_calls(pid)
        return bool(calls) and all(
            len(call) > 4 and call[0] == _FUTEX_CALL and call[2] & _FUTEX_PRIVATE and not call[4]
            for call in calls
        )
