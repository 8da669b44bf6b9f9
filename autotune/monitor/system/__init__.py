"""What differs by system in reading processes. `portable.System` is the interface."""

import sys
from pathlib import Path

from autotune.monitor.system.linux import Linux
from autotune.monitor.system.portable import System

if sys.platform == "win32":
    from autotune.monitor.system.windows import Windows

    system: System = Windows()
else:
    _has_proc = sys.platform == "linux" and Path("/proc/self/status").exists()
    system: System = Linux() if _has_proc else System()
