import multiprocessing
import os
import signal

import pytest

from autotune.launch.system import system

# Tests share the cores, so idle OpenMP threads must sleep instead of spinning.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# `make test &` in a script ignores SIGINT, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Adopt orphans, so that a test finds them among its own descendants.
system.adopt_descendants()


def pytest_addoption(parser):
    methods = multiprocessing.get_all_start_methods()
    default = "fork" if "fork" in methods else "spawn"
    help = "how the fault table's workers start"
    parser.addoption("--start-method", choices=methods, default=default, help=help)


@pytest.fixture
def start_method(request):
    return request.config.getoption("--start-method")
