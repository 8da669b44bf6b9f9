"""Commands as cmd.exe takes them."""

import pytest

from autotune.core import shell


@pytest.fixture(autouse=True)
def on_windows(monkeypatch):
    monkeypatch.setattr(shell, "IS_POSIX", False)


def test_a_path_keeps_its_backslashes_both_ways():
    words = ["python", r"C:\My Data\train.py", "--out", r"D:\runs\new", "a&b"]
    text = r'python "C:\My Data\train.py" --out D:\runs\new "a&b"'
    assert (shell.join(words), shell.split(text)) == (text, words)


def test_a_variable_is_set_before_the_command():
    assert shell.with_variables({"N": "1"}, ["python"]) == 'set "N=1" && python'
