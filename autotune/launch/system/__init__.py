"""What differs by system in starting and ending processes. `posix.System` is the interface."""

import sys

from autotune.launch.system.posix import System

if sys.platform == "win32":
    from autotune.launch.system.windows import Windows

    system: System = Windows()
else:
    system: System = System()
