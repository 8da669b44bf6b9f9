import multiprocessing
import os
import signal

import pytest

from autotune.core.secrets import masking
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


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    # It holds the test's parameters, which would count as secrets of the environment.
    os.environ["PYTEST_CURRENT_TEST"] = "a test"


@pytest.fixture(autouse=True)
def no_secrets_of_other_tests(monkeypatch):
    monkeypatch.setattr(masking, "_remembered", set())
    monkeypatch.setattr(masking, "_short", set())


@pytest.fixture
def start_method(request):
    return request.config.getoption("--start-method")
