"""The time ledger, on a clock that the tests move themselves."""

import threading
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from autotune.inside.hooks import time_ledger
from autotune.inside.hooks.time_ledger import Doing, TimeLedger, UsualWork, WaitEnd


@dataclass(eq=False)
class Loader:
    name: str
    trains: bool = False
    usual_work: UsualWork = field(default_factory=UsualWork)


class Job:
    """Its device works off a queue, and the host does not wait for that."""

    def __init__(self, monkeypatch):
        self.now_s = self.device_done_s = 1.0
        self.ledger, self.totals = TimeLedger(), Counter()
        self.ledger.on_span = self._add
        clock = SimpleNamespace(perf_counter=lambda: self.now_s, process_time=lambda: 0.0)
        cuda = SimpleNamespace(current_stream=lambda device: None, Event=self._event)
        monkeypatch.setattr(time_ledger, "time", clock)
        monkeypatch.setattr(time_ledger, "torch", SimpleNamespace(cuda=cuda))

    def _event(self, enable_timing):
        event = SimpleNamespace(at_s=max(self.now_s, self.device_done_s), record=lambda stream: 0)
        event.query = lambda: event.at_s <= self.now_s
        event.elapsed_time = lambda later: 1000 * (later.at_s - event.at_s)
        return event

    def _add(self, span):
        names = "/".join(one.name for one in span.accounts)
        self.totals[f"{span.doing.name.lower()} {names}".strip()] += span.seconds

    def wait(self, loader, seconds, outcome=WaitEnd.BATCH):
        self.ledger.begin_wait(loader, is_start=outcome is WaitEnd.STARTED)
        self.now_s += seconds
        self.ledger.end_wait(loader, outcome)

    def work(self, seconds, steps=False):
        self.now_s += seconds
        if steps:
            self.ledger.add_step(None)

    def launch(self, seconds):
        self.device_done_s = max(self.now_s, self.device_done_s) + seconds
        self.ledger.add_step(SimpleNamespace(is_cuda=True, device="cuda:0"))

    def loop(self, loader, batches, wait_s, work_s, ends=True):
        self.wait(loader, 0.0, WaitEnd.STARTED)
        for _ in range(batches):
            self.wait(loader, wait_s)
            self.work(work_s, loader.trains)
        if ends:
            self.wait(loader, 0.0, WaitEnd.END)

    def result(self):
        self.wait(Loader("next"), 0.0, WaitEnd.STARTED)
        return {name: round(seconds, 6) for name, seconds in self.totals.items() if seconds}


@pytest.fixture
def job(monkeypatch):
    return Job(monkeypatch)


@pytest.mark.parametrize("ends", [True, False], ids=["to the end", "by its length"])
def test_every_second_is_a_wait_or_work_or_other(job, ends):
    job.loop(Loader("train", trains=True), 10, 1.0, 2.0, ends)
    job.work(5.0)
    job.loop(Loader("val"), 4, 3.0, 0.5, ends)
    job.work(7.0)

    assert job.result() == {
        "waiting train": 10,
        "working train": 20,
        "waiting val": 12,
        "working val": 2,
        "other": 12,
    }


def test_a_step_after_the_loaders_end_is_still_a_step(job):
    job.loop(Loader("train", trains=True), 3, 1.0, 2.0)
    job.work(2.0, steps=True)
    job.work(9.0)

    assert job.result() == {"waiting train": 3, "working train": 8, "other": 9}


def test_an_inner_loaders_wait_is_within_that_of_the_outer_one(job):
    outer = Loader("outer", trains=True)
    job.ledger.begin_wait(outer)
    job.work(1.0)
    job.wait(Loader("inner"), 4.0)
    job.work(1.0)
    job.ledger.end_wait(outer, WaitEnd.BATCH)
    job.work(3.0)

    assert job.result() == {"waiting outer": 2, "waiting outer/inner": 4, "working outer": 3}


def test_our_own_checks_are_left_out(job):
    job.wait(Loader("train", trains=True), 1.0)
    with job.ledger.leaving_out():
        job.work(30.0)
    job.work(2.0)

    assert job.result() == {"waiting train": 1, "working train": 2, Doing.OURS.name.lower(): 30}


@pytest.mark.parametrize(("load_s", "idle_s"), [(1.0, 0.0), (5.0, 2.0)])
def test_on_a_gpu_only_the_time_that_it_is_idle_is_a_wait(job, load_s, idle_s):
    train = Loader("train", trains=True)
    for _ in range(13):
        job.wait(train, load_s)
        job.launch(3.0)
    job.ledger.begin_wait(train)
    job.now_s = job.device_done_s
    job.ledger.settle()

    # The first wait, and the first launch, come before the ledger has seen the device.
    assert job.totals["waiting train"] == pytest.approx(load_s + 12 * idle_s)
    assert job.totals["working train"] == pytest.approx(12 * 3.0)


def test_a_loader_in_a_thread_is_marked(job):
    thread = threading.Thread(target=job.wait, args=(Loader("train"), 1.0))
    job.wait(Loader("val"), 1.0)
    assert not job.ledger.is_in_thread

    thread.start()
    thread.join()

    assert job.ledger.is_in_thread


@pytest.mark.parametrize("call", ["record", "query"])
def test_after_an_error_of_the_device_the_hosts_clock_counts(job, monkeypatch, call):
    def fail(*arguments):
        raise RuntimeError("CUDA error: operation not permitted")

    def broken_event(enable_timing):
        return SimpleNamespace(**vars(job._event(enable_timing)) | {call: fail})

    monkeypatch.setattr(time_ledger.torch.cuda, "Event", broken_event)
    train = Loader("train", trains=True)
    for _ in range(5):
        job.wait(train, 1.0)
        job.launch(0.0)
        job.work(2.0)

    assert job.result() == {"waiting train": 5, "working train": 10}
