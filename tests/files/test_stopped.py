"""Which errors name a write."""

import errno
from pathlib import Path

import pytest

from autotune.launch.guard.stopped import failed_calls, narrowest_option


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("cp: cannot create regular file 'out/last.pt': Permission denied", "out/last.pt"),
        ("sh: 1: cannot create log.txt: Permission denied", "log.txt"),
        ("lmdb.Error: rows: Permission denied", "rows"),
        ("(unable to open file: name = 'a.h5', error message = 'Permission denied')", "a.h5"),
        ("RuntimeError: me@store: Permission denied (publickey).", None),
        ("PermissionError: [Errno 13] Permission denied: './save.sh'", None),
        ("bash: ./upload.sh: Permission denied", None),
        ("PermissionError: [Errno 13] Permission denied", None),
    ],
)
def test_permission_denied_counts_only_for_a_named_write(text, name):
    found = [(note.path, note.errno) for note in failed_calls(text)]
    assert found == ([(str(Path(name).resolve()), errno.EACCES)] if name else [])


def test_no_folder_with_other_files_is_offered(tmp_path):
    (tmp_path / "last.pt").touch()
    assert narrowest_option(tmp_path / "last.pt").endswith("last.pt")
    assert narrowest_option(tmp_path / "new" / "a").startswith("create it")
    assert narrowest_option(tmp_path / "new" / "a").endswith("new")
