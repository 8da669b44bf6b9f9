"""Reading without workers: to compare with what they deliver, and to see what reading changes."""

import contextlib
import io
import multiprocessing
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch

from autotune.core.errors import headline
from autotune.core.units import MIB
from autotune.inside import batches
from autotune.inside.driver.culprits import whole_numbers
from autotune.inside.driver.driver import Driver
from autotune.inside.hooks.walk import roots_of, state_of
from autotune.inside.loader.base import END
from autotune.inside.loader.trial_tracer import seeded
from autotune.wire.delivery import Hashes, StateChange
from autotune.wire.frames import definition_of, describe
from autotune.wire.heartbeat import Mode
from autotune.wire.replies import Fingerprint, Mutation
from autotune.wire.requests import CountStream, FindMutation, ReadWithoutWorkers

_MIN_READS = 8
_SKIPPED = 200  # the first samples, which short epochs may have read until they changed no more
_SCREENED, _CONFIRMED = 24, 4
# Vary the seed in between: masking in place, say, changes nothing more under the same one.
_SEEDS = (0, 1, 0, 2, 3, 4, 0)
_CHILD_WAIT_S = 10.0
_MAX_COPY_BYTES = 128 * MIB


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Use one thread, as workers do: the last bits of a sum depend on the number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _begin(driver: Driver, epoch: int | None, mode: Mode = Mode.PLAIN, noted: int = 0) -> None:
    driver.read_here(mode, noted)
    if epoch is not None:
        driver.loader.set_epoch(epoch - 1)


def read(driver: Driver, request: ReadWithoutWorkers) -> list[Fingerprint]:
    _begin(driver, request.epoch)
    read_sample = driver.loader.sample_reader(driver.tracer)
    found: list[Fingerprint] = []
    rank, deadline = driver.link.heartbeats.rank, None
    with _one_thread():
        for position, (index, is_seeded) in enumerate(request.reads):
            with seeded(index) if is_seeded else contextlib.nullcontext():
                sample = read_sample(index)
            if sample is END:
                break
            fields = batches.fingerprint(sample)
            found.append(Fingerprint(rank, None, position, index, is_seeded, fields))
            deadline = deadline or time.perf_counter() + request.max_s
            if len(found) >= _MIN_READS and time.perf_counter() > deadline:
                break
    return found


def changes_by_set_epoch(driver: Driver) -> tuple[StateChange, ...]:
    loader = driver.loader
    loader.set_epoch(0)
    before = state_of(**roots_of(loader.template))
    loader.set_epoch(1)
    return state_of(**roots_of(loader.template)).changes_since(before)


def count_stream(driver: Driver, request: CountStream) -> int | None:
    """Return the stream's length, or None if it does not end in time."""
    _begin(driver, request.epoch, Mode.FINGERPRINT, request.noted_reads)
    deadline, length = time.perf_counter() + request.max_s, 0
    with _one_thread():
        for _ in driver.tracer.stream():
            length += 1
            if time.perf_counter() > deadline:
                return None
    return length


def find_mutation(driver: Driver, request: FindMutation) -> Mutation | None:
    """Find out whether reading a sample changes the one that the dataset stores.

    Seeded reads can also differ through a generator on the dataset, or through the sample read
    before. Those follow every read. A change to the stored sample follows only its own.
    """
    driver.read_here(request.mode)
    indices = whole_numbers(islice(driver.loader.indices(), _SKIPPED, _SKIPPED + _SCREENED))
    dataset, deadline = driver.loader.dataset, time.perf_counter() + request.max_s
    while isinstance(getattr(dataset, "indices", None), Sequence) and hasattr(dataset, "dataset"):
        dataset = dataset.dataset  # a Subset
    location = definition_of(dataset.__getitem__)

    def read(index: int, seed: int) -> Hashes:
        return _seeded_read(driver.tracer.read_one, index, seed)

    def read_in_a_copy(index: int, other: int) -> list[Hashes] | None:
        if "fork" in multiprocessing.get_all_start_methods():
            return _in_a_copy_of_this_process(read, index, other)
        return _in_a_copy_of_the_dataset(driver.loader.dataset, index, other)

    with _one_thread():
        for index in request.indices or indices:
            reads, errors = _attempts(read, index)
            if len(reads) == 1 and errors:
                return Mutation(index, f"a second read raises {errors[0]}", location)
            if not errors and reads[0] != reads[-1]:
                others = [one for one in indices if one != index]
                fields = _fields_that_follow_their_own_reads(read, read_in_a_copy, index, others)
                if not fields:
                    return None
                return Mutation(index, f"sample{min(fields)} changes", location, frozenset(fields))
            if time.perf_counter() > deadline:
                break
    return None


def _seeded_read(read: Callable[[int], Any], index: int, seed: int) -> Hashes:
    with seeded(len(_SEEDS) * index + seed):
        return batches.fingerprint(read(index))


def _attempts(read: Callable[[int, int], Hashes], index: int) -> tuple[list[Hashes], list[str]]:
    """Read it thrice. If the first read fails, the sample is simply broken."""
    reads, errors = [], []
    for seed in _SEEDS[:3]:
        try:
            reads.append(read(index, seed))
        except Exception as error:
            errors.append(headline(describe(error).text))
            if not reads:
                break
    return reads, errors


def _fields_that_follow_their_own_reads(
    read: Callable[[int, int], Hashes],
    read_in_a_copy: Callable[[int, int], list[Hashes] | None],
    first: int,
    others: Sequence[int],
) -> set[str] | None:
    if not others:
        return None
    agreeing: set[str] | None = None
    changing: set[str] = set()
    for index in [first, *others[1:]][:_CONFIRMED]:
        interleaved = read_in_a_copy(index, others[0])
        try:
            alone = [read(index, seed) for seed in _SEEDS]
        except Exception:
            return None
        if interleaved is None:
            return None
        pairs = list(zip(alone, interleaved, strict=True))
        agreeing = set(alone[0]) if agreeing is None else agreeing
        agreeing = {f for f in agreeing if all(a.get(f) == b.get(f) for a, b in pairs)}
        # Leave out the first read: a cache may hold less precise values than it gave.
        changing |= {field for field in alone[0] if alone[2].get(field) != alone[-1].get(field)}
        if changing and not changing & agreeing:
            return None
    return changing & (agreeing or set())


class _SmallBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_COPY_BYTES:
            raise OverflowError
        return super().write(data)


def _in_a_copy_of_the_dataset(dataset: Any, index: int, other: int) -> list[Hashes] | None:
    """Do without fork. A large dataset is not copied, as that could be what exhausts memory."""
    try:
        with _SmallBuffer() as buffer:
            pickle.dump(dataset, buffer, pickle.HIGHEST_PROTOCOL)
            read = partial(_seeded_read, pickle.loads(buffer.getvalue()).__getitem__)
        return [(read(other, seed), read(index, seed))[1] for seed in _SEEDS]
    except Exception:
        return None


def _in_a_copy_of_this_process(
    read: Callable[[int, int], Hashes], index: int, other: int
) -> list[Hashes] | None:
    """Return the reads of a sample, each after one of another, from the dataset as it is now."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def work() -> None:
        try:
            sender.send([(read(other, seed), read(index, seed))[1] for seed in _SEEDS])
        except Exception:
            sender.send(None)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    try:
        found: Any = receiver.recv() if receiver.poll(_CHILD_WAIT_S) else None
    finally:
        child.kill()
        child.join()
    return found  # type: ignore[no-any-return]
