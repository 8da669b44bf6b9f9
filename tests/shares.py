"""Which tests `make faults` runs, and their division into the shares that CI takes in turn."""

import argparse
import hashlib
import itertools

from running import ROOT

COUNT = 36  # so that one share takes about two minutes on two cores
# `make faults` runs these whole, so that their quick tests also run at the real pace.
WHOLE = (
    "tests/test_fault_table.py",
    "tests/cli/test_bad_days.py",
    "tests/launch/test_script_epochs.py",
    "tests/launch/test_rising_memory.py",
    "tests/network/",
    "tests/watch/",
)


def parse(text):
    """Return "all", or the number of a share."""
    if text == "all":
        return text
    if text == "auto":
        return share_of_commit(ROOT)
    if text.isdecimal() and 1 <= int(text) <= COUNT:
        return int(text)
    raise argparse.ArgumentTypeError(f"give all, auto, or a number from 1 to {COUNT}")


def share_of_commit(root):
    """Go by the code itself, so that a clone and an archive of one commit get the same share."""
    digest = hashlib.sha256()
    paths = [*root.glob("autotune/**/*.py"), *root.glob("tests/**/*.py")]
    for path in sorted(paths, key=lambda path: path.parts):
        digest.update(path.read_text("utf-8").encode())
    return int(digest.hexdigest(), 16) % COUNT + 1


def select(tests, share):
    if share == "all":
        return [test for test in tests if _is_fault(test) or test.nodeid.startswith(WHOLE)]
    return divide([test for test in tests if _is_fault(test)], COUNT)[share - 1]


def divide(tests, count):
    """Return shares of like weight, each with a healthy test, that together hold every test.

    Neighbours, which tend to cost the same, go to different shares.
    """
    healthy = sorted((test for test in tests if test.get_closest_marker("healthy")), key=weight)
    firsts = itertools.islice(itertools.cycle(healthy), count)
    shares = [[test] for test in firsts] or [[] for _ in range(count)]
    dealt, loads = set(healthy[:count]), [sum(map(weight, share)) for share in shares]
    for test in sorted(tests, key=weight, reverse=True):
        if test not in dealt:
            lightest = loads.index(min(loads))
            shares[lightest].append(test)
            loads[lightest] += weight(test)
    return shares


def weight(test):
    return max(mark.kwargs.get("weight", 1) for mark in test.iter_markers("faults"))


def _is_fault(test):
    return test.get_closest_marker("faults") is not None
