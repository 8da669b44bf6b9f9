"""What psutil can tell about a process on any system. macOS has no more than this."""

import os
import sys
from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

import psutil

ValueT = TypeVar("ValueT")
UNREADABLE = (psutil.Error, OSError)  # psutil passes on the errors that it has no name for


class Resident(NamedTuple):
    heap_bytes: int = 0
    spike_bytes: int = 0  # how far the peak is above the present


class Pages(NamedTuple):
    """A process's memory. In a share, each page is split among the processes that have it."""

    heap_bytes: int = 0
    heap_share_bytes: int = 0
    private_bytes: int = 0
    shm_share_bytes: int = 0


class Use(Enum):
    """How a process holds a file."""

    WRITING = auto()  # and not reading, as with a log
    UPDATING = auto()  # through buffers that are lost if the process is killed
    MAPPED = auto()  # which loses nothing


def ask(pid: int, read: Callable[[psutil.Process], ValueT], if_gone: ValueT) -> ValueT | None:
    """Return None if the process is there, but cannot be read."""
    try:
        return read(psutil.Process(pid))
    except (psutil.NoSuchProcess, ValueError):
        return if_gone
    except UNREADABLE:
        return None


class SystemReader:
    """A figure is None where it cannot be read. It is zero only for a process that has ended."""

    counts_ended_children = False  # in their parent's CPU time

    def missing_guards(self) -> list[str]:
        return [
            "container limits: this system has no cgroups",
            "memory spikes between two readings, and pages that forked workers share",
            "early deadlock detection: a hang is found only by its timeout",
            "thread oversubscription, and other programs that take the CPUs",
            "clean-up of processes that detach themselves: this system has no subreaper",
        ]

    def usable_cpus(self) -> list[int]:
        return list(range(os.cpu_count() or 1))

    def affinity(self, pid: int) -> tuple[int, ...] | None:
        """Return the CPUs that its main thread may run on. macOS has no such thing."""
        read = getattr(psutil.Process, "cpu_affinity", None)
        cpus = ask(pid, read, None) if read else None
        return tuple(sorted(cpus)) if cpus else None

    def thread_count(self, pid: int) -> int | None:
        return ask(pid, psutil.Process.num_threads, 0)

    def numa_nodes(self) -> list[set[int]]:
        """Return the usable CPUs of each, if there are several."""
        return []

    def host_memory(self) -> tuple[int, int]:
        """Return the total and the free bytes of the memory that this system runs out of."""
        memory = psutil.virtual_memory()
        return memory.total, memory.available

    def own_descriptor_limit(self) -> int | None:
        if sys.platform == "win32":
            return None
        import resource

        soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return soft_limit if soft_limit > 0 else None

    def descendants(self, pid: int) -> list[psutil.Process]:
        return ask(pid, lambda process: process.children(recursive=True), []) or []

    def is_running(self, pid: int) -> bool:
        return ask(pid, lambda one: one.status() != psutil.STATUS_ZOMBIE, False) is not False

    def holds_memory(self, process: psutil.Process) -> bool:
        """A dying process shows as a zombie while its other threads still hold its memory."""
        try:
            return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        except UNREADABLE as error:
            return not isinstance(error, psutil.NoSuchProcess)

    def zombie_status(self, pid: int) -> int | None:
        """Return the status of a process that has ended, until its parent collects it."""
        return None

    def is_stopped(self, pid: int) -> bool:
        """Whether it is suspended, or held by a debugger."""
        held = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return bool(ask(pid, lambda process: process.status() in held, False))

    def name(self, pid: int) -> str:
        return ask(pid, psutil.Process.name, "") or ""

    def command(self, pid: int) -> str:
        return " ".join(ask(pid, psutil.Process.cmdline, []) or ())

    def resident(self, pid: int) -> Resident | None:
        """Return its resident memory. This is quick enough for every poll."""
        return ask(pid, lambda process: Resident(process.memory_info().rss), Resident())

    def forget_peak(self, pid: int) -> None:
        """Count spikes only from now on."""

    def pages(self, pid: int) -> Pages | None:
        """Return its memory with shared pages split up. This may take 10 ms."""
        resident = self.resident(pid)
        return resident and Pages(*[resident.heap_bytes] * 3)

    def hides_sharing(self) -> bool:
        """Whether forked workers are usual here, and yet their shared pages cannot be told."""
        return False

    def mapped_file_bytes(self, pid: int) -> int:
        return 0

    def shared_files(self, pid: int) -> dict[int, int] | None:
        """Return the size of each file that it has open in /dev/shm, by inode."""
        return None

    def descriptor_count(self, pid: int) -> int | None:
        if sys.platform == "win32":
            return None
        return ask(pid, psutil.Process.num_fds, 0)

    def descriptor_limit(self, pid: int) -> int | None:
        """Return its own limit, which a script may have raised."""
        return None

    def files_being_written(self, pid: int) -> list[str]:
        held: list[Any] = ask(pid, psutil.Process.open_files, []) or []
        return [one.path for one in held if getattr(one, "mode", "r") != "r"]

    def held_files(self, pid: int) -> dict[str, Use]:
        """Return the files that it has open for writing, by the paths that it knows."""
        return {}

    def privately_changed(self, pid: int, paths: Collection[str]) -> list[str]:
        """Return those of these files to whose private mapping it has written."""
        return []

    def written_bytes(self, pid: int) -> int:
        return 0

    def cpu_s(self, pid: int) -> float | None:
        return ask(pid, lambda process: sum(process.cpu_times()[:2]), 0.0)

    def main_thread_activity(self, pid: int) -> tuple[float, int]:
        """Return its main thread's CPU time, and how often that has gone to sleep."""
        return self.cpu_s(pid) or 0.0, 0

    def catches(self, pid: int, signal_number: int) -> bool:
        """Whether it has a handler for the signal. Where that cannot be seen, it is trusted."""
        return True

    def kernel_wait(self, pid: int) -> str:
        """Return the kernel function that its main thread sleeps in, where that is shown."""
        return ""

    def standard_input(self, pid: int) -> str | None:
        return None

    # These four are true only where that is proven.

    def is_runnable(self, pid: int) -> bool:
        return False

    def is_reading_input(self, pid: int) -> bool:
        return False

    def is_writing_output(self, pid: int) -> bool:
        return False

    def is_deadlocked(self, pid: int) -> bool:
        """Whether every thread waits, with no timeout, on a lock that only it can free."""
        return False
