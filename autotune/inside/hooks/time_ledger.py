"""The time ledger: each moment of a trainer is a wait for a loader, work on a batch, or neither."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

import torch

_FORGETTING = 0.5


class Doing(Enum):
    WAITING = auto()
    WORKING = auto()
    OTHER = auto()
    OURS = auto()  # a rehearsal's own checks, which the real run does not have


class WaitEnd(Enum):
    """How a wait has ended."""

    STARTED = auto()  # iter(loader) has returned
    BATCH = auto()
    END = auto()


@dataclass
class UsualWork:
    """The loop's time for a batch. It soon forgets the first steps, which are slow."""

    seconds: float | None = None
    _of_this_batch_s: float = 0.0

    def add(self, seconds: float) -> None:
        self._of_this_batch_s += seconds

    def end_batch(self) -> None:
        if latest_s := self._of_this_batch_s:
            usual_s = latest_s if self.seconds is None else self.seconds
            self.seconds = usual_s + _FORGETTING * (latest_s - usual_s)
        self._of_this_batch_s = 0.0


class Account(Protocol):
    """A loader, or one pass over it."""

    @property
    def trains(self) -> bool: ...

    @property
    def usual_work(self) -> UsualWork: ...


@dataclass
class TimeSpan:
    """``accounts`` has several where a dataset waits for a loader of its own, outermost first."""

    doing: Doing
    accounts: tuple[Any, ...] = ()
    outcome: WaitEnd | None = None  # for the innermost
    may_outlast_batch: bool = False  # no next batch was asked for, so it may include saving
    seconds: float = 0.0
    cpu_s: float = 0.0
    began: tuple[Any, Any] = field(default=(None, None), repr=False)  # by the host and the device


class CudaClock:
    """Marks the moments at which a stream will have done the work that is queued so far."""

    def __init__(self, cuda: Any, stream: Any) -> None:
        self._cuda, self._stream = cuda, stream

    def mark(self) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event


class TimeLedger:
    """Gives each span to ``on_span`` once its length is known. It never waits for the device."""

    def __init__(self) -> None:
        self.on_span: Callable[[TimeSpan], None] = lambda span: None
        self.is_in_thread = False  # some loader is read beside the training loop
        self.step_stream: Any = None  # the CUDA stream of the latest backward pass
        self._clock: CudaClock | None = None
        self._has_device_failed = False
        self._span: TimeSpan | None = None
        self._cpu_s = 0.0
        self._waiting: list[Account] = []
        self._last_trained: Account | None = None
        self._unsettled: deque[tuple[TimeSpan, Any]] = deque()
        self._lock = threading.RLock()

    def begin_wait(self, account: Account, is_start: bool = False) -> None:
        """``is_start`` says that this is iter(loader), and not next()."""
        with self._lock:
            if threading.current_thread() is not threading.main_thread():
                self.is_in_thread, self._clock = True, None
            if (span := self._span) and span.doing is Doing.WORKING:
                span.may_outlast_batch |= is_start or span.accounts[0].trains != account.trains
            self._waiting.append(account)
            self._switch(TimeSpan(Doing.WAITING, tuple(self._waiting)))

    def end_wait(self, account: Account, outcome: WaitEnd) -> None:
        with self._lock:
            if self._span and self._span.accounts[-1:] == (account,):
                self._span.outcome = outcome
            self._waiting.remove(account)
            if self._waiting:
                self._switch(TimeSpan(Doing.WAITING, tuple(self._waiting)))
            elif outcome is WaitEnd.BATCH:
                self._last_trained = account if account.trains else None
                self._switch(TimeSpan(Doing.WORKING, (account,)))
            else:
                self._switch(TimeSpan(Doing.OTHER))

    def add_step(self, loss: Any) -> None:
        """A loader that fetches ahead has ended before its last step."""
        span, account = self._span, self._last_trained
        if span and span.doing is Doing.OTHER and account:
            span.doing, span.accounts, span.may_outlast_batch = Doing.WORKING, (account,), True
        can_use_events = not (self.is_in_thread or self._has_device_failed)
        if getattr(loss, "is_cuda", False):
            # While a loader is read, the current stream may be a prefetcher's.
            self.step_stream = torch.cuda.current_stream(loss.device)
            self._clock = CudaClock(torch.cuda, self.step_stream) if can_use_events else None

    @contextlib.contextmanager
    def leaving_out(self) -> Iterator[None]:
        with self._lock:
            span = self._span
            self._switch(ours := TimeSpan(Doing.OURS))
        try:
            yield
        finally:
            with self._lock:
                if span and self._span is ours:
                    self._switch(TimeSpan(span.doing, span.accounts))

    def _switch(self, new: TimeSpan) -> None:
        new.began = time.perf_counter(), None
        if clock := self._clock:
            with self._unless_device_fails():
                new.began = new.began[0], clock.mark()
        cpu_s, before_s = time.process_time(), self._cpu_s
        old, self._span, self._cpu_s = self._span, new, cpu_s
        if old:
            old.cpu_s = cpu_s - before_s
            self._unsettled.append((old, new.began))
        self.settle()

    @contextlib.contextmanager
    def _unless_device_fails(self) -> Iterator[None]:
        """Go on with the host's clock. An error of the script's own comes back at its next call."""
        try:
            yield
        except RuntimeError:
            self._clock, self._has_device_failed = None, True

    def settle(self) -> None:
        while self._unsettled:
            span, (host_end, device_end) = self._unsettled[0]
            host_start, device_start = span.began
            span.seconds = host_end - host_start
            if device_start and device_end and not self._has_device_failed:
                with self._unless_device_fails():
                    if not device_end.query():
                        return
                    span.seconds = device_start.elapsed_time(device_end) / 1000
            self._unsettled.popleft()
            self._book(span)

    def _book(self, span: TimeSpan) -> None:
        beyond_s = 0.0
        if span.doing is Doing.WORKING:
            usual = span.accounts[0].usual_work
            if span.may_outlast_batch and usual.seconds is not None:
                beyond_s = max(0.0, span.seconds - usual.seconds)
            usual.add(span.seconds - beyond_s)
        elif span.outcome is WaitEnd.BATCH:
            span.accounts[-1].usual_work.end_batch()
        span.seconds -= beyond_s
        self.on_span(span)
        if beyond_s:
            self.on_span(TimeSpan(Doing.OTHER, seconds=beyond_s))


class Wait:
    """Enters a wait in the time ledger. No error of the ledger's reaches the script."""

    def __init__(self, times: TimeLedger, account: Account, is_start: bool = False) -> None:
        self._times, self._account, self._is_start = times, account, is_start

    def __enter__(self) -> None:
        with contextlib.suppress(Exception):
            self._times.begin_wait(self._account, self._is_start)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        outcome = WaitEnd.STARTED if self._is_start else WaitEnd.BATCH
        with contextlib.suppress(Exception):
            self._times.end_wait(self._account, WaitEnd.END if error else outcome)
