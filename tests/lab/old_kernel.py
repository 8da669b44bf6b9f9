"""Runs a command as on a kernel with neither Landlock nor mount_setattr, through seccomp."""

import ctypes
import errno
import os
import struct
import sys

MOUNT_SETATTR, LANDLOCK_CREATE_RULESET = 442, 444
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x00050000 | errno.ENOSYS
SET_NO_NEW_PRIVS, SET_SECCOMP, FILTER = 38, 22, 2

instructions = [
    (LOAD_NUMBER, 0, 0, 0),
    (JUMP_IF_EQUAL, 2, 0, MOUNT_SETATTR),
    (JUMP_IF_EQUAL, 1, 0, LANDLOCK_CREATE_RULESET),
    (RETURN, 0, 0, ALLOW),
    (RETURN, 0, 0, FAIL),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in instructions))
program = struct.pack("HP", len(instructions), ctypes.addressof(code))
libc = ctypes.CDLL(None)
if libc.prctl(SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.prctl(SET_SECCOMP, FILTER, program, 0, 0):
    sys.exit("seccomp is not available")
os.execvp(sys.argv[1], sys.argv[1:])
