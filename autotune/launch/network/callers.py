"""The process whose thread waits in a call. It is read directly, since it waits meanwhile."""

import os
import re
from functools import cached_property

from autotune.wire.network import ORIGIN_VARIABLE, Origin

_MAX_BYTES = 1 << 20


def read_proc(path: str) -> str:
    file = os.open(f"/proc/{path}", os.O_RDONLY)
    try:
        return os.fsdecode(os.read(file, _MAX_BYTES))
    finally:
        os.close(file)


class Caller:
    def __init__(self, thread: int) -> None:
        self.thread = thread

    @cached_property
    def pid(self) -> int:
        found = re.search(r"^Tgid:\s*(\d+)", read_proc(f"{self.thread}/status"), re.M)
        assert found is not None
        return int(found[1])

    @cached_property
    def command(self) -> list[str]:
        return read_proc(f"{self.thread}/cmdline").removesuffix("\0").split("\0")

    @property
    def name(self) -> str:
        return self.command[0].rpartition("/")[2]

    @cached_property
    def variables(self) -> str:
        return read_proc(f"{self.thread}/environ")

    @cached_property
    def inherited(self) -> Origin:
        """The code that has started this process."""
        return Origin.from_text(
            self.variables.partition(f"{ORIGIN_VARIABLE}=")[2].partition("\0")[0]
        )
