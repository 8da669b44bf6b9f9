"""Windows' own calls, which the standard library does not offer. Nothing loads elsewhere."""

import ctypes
import functools
import sys
from typing import Any

_HANDLE, _NUMBER, _TEXT = ctypes.c_void_p, ctypes.c_uint32, ctypes.c_wchar_p
_POINTER, _BOOL = ctypes.c_void_p, ctypes.c_int
# The result's type, then the arguments'.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "AssignProcessToJobObject": (_BOOL, _HANDLE, _HANDLE),
    "CloseHandle": (_BOOL, _HANDLE),
    "CreateJobObjectW": (_HANDLE, _POINTER, _TEXT),
    "GetConsoleSelectionInfo": (_BOOL, _POINTER),
    "GetCurrentProcess": (_HANDLE,),
    "GetExitCodeProcess": (_BOOL, _HANDLE, _POINTER),
    "GlobalMemoryStatusEx": (_BOOL, _POINTER),
    "LockFile": (_BOOL, _HANDLE, _NUMBER, _NUMBER, _NUMBER, _NUMBER),
    "OpenJobObjectW": (_HANDLE, _NUMBER, _BOOL, _TEXT),
    "OpenProcess": (_HANDLE, _NUMBER, _BOOL, _NUMBER),
    "QueryInformationJobObject": (_BOOL, _HANDLE, _NUMBER, _POINTER, _NUMBER, _POINTER),
    "SetInformationJobObject": (_BOOL, _HANDLE, _NUMBER, _POINTER, _NUMBER),
    "UnlockFile": (_BOOL, _HANDLE, _NUMBER, _NUMBER, _NUMBER, _NUMBER),
}

if sys.platform == "win32":

    @functools.cache
    def _function(name: str) -> Any:
        function = getattr(ctypes.WinDLL("kernel32", use_last_error=True), name)
        function.restype, *function.argtypes = _SIGNATURES[name]
        return function

    def call(name: str, *arguments: Any) -> int:
        """Return the call's result, or raise an OSError if it failed."""
        result = _function(name)(*arguments)
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return int(result)


def job_name(reaper_pid: int) -> str:
    """Name the job object that holds a reaper and everything below it."""
    return f"dltune-{reaper_pid}"
