"""Reading a few samples in new workers, each of which is told its id, their number and its seed.

Each has its own copy of the dataset, as in a real run, so nothing that it does reaches the trainer.
"""

import contextlib
import linecache
import random
import re
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, dataloader, get_worker_info
from torch.utils.data._utils import worker as worker_state

from autotune.inside import batches
from autotune.inside.checks.reseeding import SeedWatch, generator_states
from autotune.inside.checks.share_lists import held_lists
from autotune.inside.hooks.code_names import is_endless
from autotune.inside.hooks.digests import Sort
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.hooks.state import State
from autotune.inside.hooks.walk import Walk, roots_of, state_of
from autotune.inside.loader.base import END
from autotune.inside.loader.trial_tracer import seeded
from autotune.wire.delivery import (
    EmptyBatch,
    Hashes,
    How,
    ReadingCode,
    ReadInNewWorkers,
    StateChange,
    WorkerRead,
    WorkerRole,
)
from autotune.wire.frames import definition_of, describe, is_users_file, user_location
from autotune.wire.heartbeat import Heartbeat, Phase

_BASE_SEED = 1234
_MIN_READS = _COLLATED = 4
_GENERATORS = {"Random", "RandomState", "default_rng", "Generator"}
_COMMON_SEED = re.compile(r"initial_seed\(\)\s*-")  # less the worker's id


def read_in_new_workers(
    loader: TorchLoader, keys: Sequence[Any], request: ReadInNewWorkers, heartbeat: Heartbeat
) -> list[WorkerRead | None]:
    """``keys`` are the indices of a map-style dataset. No more workers run than the settings'."""
    at_once, found = max(1, request.settings.num_workers), list[WorkerRead | None]()
    reader = RoleReader(roots_of(loader), loader.batch_sampler is not None, keys, request)
    phase, heartbeat.phase = heartbeat.phase, Phase.SYNCING  # torch's timeout stands in for ours
    for first in range(0, len(request.roles), at_once):
        roles = request.roles[first : first + at_once]
        workers = DataLoader(
            reader,  # type: ignore[arg-type,var-annotated]
            batch_size=None,
            sampler=roles,
            num_workers=len(roles),
            collate_fn=_as_it_is,
            timeout=request.timeout_s,
            multiprocessing_context=request.settings.multiprocessing_context,
            generator=torch.Generator(),
        )
        try:
            found += list(workers)
        except Exception:  # a worker has died or hung, which the other checks explain
            break
        heartbeat.progress += 1
    heartbeat.phase = phase
    return found + [None] * (len(request.roles) - len(found))


def first_keys(loader: TorchLoader, count: int) -> list[Any]:
    """Return the first indices that the loader's sampler draws."""
    drawn = iter if loader.batch_sampler is None else chain.from_iterable
    return list(islice(drawn(loader._index_sampler), count))


def _as_it_is(read: Any) -> Any:
    return read


class _PosedInfo:
    """What ``get_worker_info()`` returns. It notes whether the number of workers is asked for."""

    def __init__(self, role: WorkerRole, dataset: Any) -> None:
        self._own, self._count, self.is_asked = get_worker_info(), role.num_workers, False
        self.id, self.seed, self.dataset = role.id, _BASE_SEED + role.id, dataset

    @property
    def num_workers(self) -> int:
        self.is_asked = True
        return self._count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)


@dataclass
class RoleReader:
    """A dataset whose keys are roles."""

    roots: dict[str, Any]
    collates: bool
    keys: Sequence[Any]
    request: ReadInNewWorkers

    def __getitem__(self, role: WorkerRole) -> WorkerRead | None:
        try:
            return self._read_backwards(role) if role.backwards else self._read(role)
        except Exception:  # an unusual role may be refused
            return None

    @property
    def _is_stream(self) -> bool:
        return isinstance(self.roots["dataset"], IterableDataset)

    def _start(self, role: WorkerRole) -> _PosedInfo:
        dataset, init = self.roots["dataset"], self.roots["worker_init_fn"]
        info = _PosedInfo(role, dataset)
        worker_state._worker_info = info if role.num_workers else None  # type: ignore[assignment]
        _seed(role)
        if not role.num_workers:
            return info
        if isinstance(dataset, IterDataPipe):  # torch splits these itself
            init = partial(dataloader._sharding_worker_init_fn, init, 1, 0)
        if init:
            init(role.id)
        if role.advanced:
            walk = Walk(self.roots, is_thorough=False)
            for path, amount in role.advanced:
                walk.add_to(path, amount)
        return info

    def _read(self, role: WorkerRole) -> WorkerRead:
        info, before, counters = self._start(role), self._state(), self._counters()
        hashes, first_samples, later_s, has_ended, has_drawn = list[Hashes](), [], 0.0, True, False
        seeds, nones, source, lists = SeedWatch(), 0, self._source(), {}
        for sample, read_s in self._samples(source, seeds):
            if role.notes_lists and not hashes:
                lists = held_lists(source)
            nones += sample is None
            later_s += read_s if hashes else 0.0
            has_drawn = has_drawn if hashes else _has_drawn_since(_BASE_SEED + role.seed)
            hashes.append(_hashes(sample))
            first_samples += [sample] if len(hashes) <= _COLLATED else []
            is_late = later_s > self.request.max_s and len(hashes) >= _MIN_READS
            if is_late or len(hashes) == self.request.reads:
                has_ended = False
                break
        collated, after = self._collated(first_samples), self._state()
        changes, code = after.changes_since(before), _code(self.roots["dataset"], before)
        code = replace(code, counters=counters)
        read = WorkerRead(tuple(hashes), collated, changes, code=code, has_ended=has_ended)
        read = replace(read, asks_num_workers=info.is_asked, draws_as_it_opens=has_drawn)
        read = replace(read, read_s=later_s / max(1, len(hashes) - 1), idle_seed=seeds.found)
        read = replace(read, label_fields=_label_fields(first_samples), lists=lists)
        if 0 < nones < len(hashes):
            read = replace(read, empty_batch=self._empty_batch(nones / len(hashes), first_samples))
        return self._reopened(read, role, after) if self._is_stream else self._reread(read)

    def _read_backwards(self, role: WorkerRole) -> WorkerRead:
        """The first is left out, since it is the one that has no seed of its own."""
        self._start(role)
        hashes: list[Hashes] = [{}] * role.backwards
        for position in reversed(range(1, role.backwards)):
            with seeded(position):
                hashes[position] = _hashes(self.roots["dataset"][self.keys[position]])
        return WorkerRead(tuple(hashes), {})

    def _state(self) -> State:
        return state_of(is_thorough=False, **self.roots)

    def _counters(self) -> tuple[StateChange, ...]:
        """What only ``worker_init_fn`` sets, such as a worker's share, counts nothing."""
        return state_of(is_thorough=False, **self.roots | {"worker_init_fn": None}).counters()

    def _source(self) -> Iterator[Any]:
        dataset = self.roots["dataset"]
        return chain(dataset) if self._is_stream else map(dataset.__getitem__, self.keys)

    def _samples(
        self, source: Iterator[Any], seeds: SeedWatch | None = None
    ) -> Iterator[tuple[Any, float]]:
        """A stream's later reads share one seed, so its samples do not depend on their order."""
        for position in range(self.request.reads):
            seed = 1 if self._is_stream else position
            with (
                seeded(seed) if position else contextlib.nullcontext(),
                seeds.reading() if seeds else contextlib.nullcontext(),
            ):
                began = time.perf_counter()
                sample = next(source, END)
                read_s = time.perf_counter() - began
            if sample is END:
                return
            yield sample, read_s

    def _collated(self, samples: list[Any]) -> Hashes:
        even = samples[: len(samples) // 2 * 2]  # as mixup needs
        with contextlib.suppress(Exception), seeded(0):
            return _hashes(self.roots["collate_fn"](even)) if self.collates and even else {}
        return {}

    def _empty_batch(self, share: float, samples: list[Any]) -> EmptyBatch | None:
        collate = self.roots["collate_fn"]
        if not self._collated([None, *(one for one in samples if one is not None)]):
            return None  # it cannot leave them out at all, which any epoch shows
        try:
            collate([None, None])
        except Exception as error:
            location = user_location(describe(error).frames)
            return EmptyBatch(share, f"{type(error).__name__}: {error}", location)
        return None

    def _reopened(self, read: WorkerRead, role: WorkerRole, state: State) -> WorkerRead:
        has_state = any(one.how not in (How.DRAWN, How.OPENED) for one in read.changes)
        if role != self.request.roles[0] or not (has_state or read.code.holds_iterator):
            return read
        _seed(role)
        samples = islice(self._samples(self._source()), _MIN_READS)
        again = tuple(_hashes(sample) for sample, _ in samples)
        return replace(read, reopened=again, later_changes=self._state().changes_since(state))

    def _reread(self, read: WorkerRead) -> WorkerRead:
        if not any(one.how in (How.GROWN, How.EDITED) for one in read.changes):
            return read
        with contextlib.suppress(Exception):  # a first read may have used the sample up
            samples = islice(self._samples(self._source()), 1, len(read.samples))
            return replace(read, reread_s=statistics.fmean(read_s for _, read_s in samples))
        return read


def _seed(role: WorkerRole) -> None:
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(_BASE_SEED + role.seed)


def _has_drawn_since(seed: int) -> bool:
    now = generator_states()
    with seeded(seed):
        return now != generator_states()


def _label_fields(samples: Sequence[Any]) -> frozenset[str]:
    def is_a_label(leaf: Any) -> bool:
        if isinstance(leaf, torch.Tensor):
            return not (leaf.ndim or leaf.is_floating_point())
        return isinstance(leaf, int | np.integer | str)

    leaves = chain.from_iterable(map(batches.leaves, samples))
    return frozenset(path for path, leaf in leaves if is_a_label(leaf))


def _hashes(sample: Any) -> Hashes:
    """Add each field's shape, which still tells something where its content is random."""
    shapes = {
        f"{path}.shape": hash(tuple(leaf.shape))
        for path, leaf in batches.leaves(sample)
        if isinstance(leaf, np.ndarray) or (isinstance(leaf, torch.Tensor) and not leaf.is_nested)
    }
    return batches.fingerprint(sample) | dict(list(shapes.items())[: batches.MAX_FIELDS])


def _code(dataset: Any, state: State) -> ReadingCode:
    holds_one = any(part.digest.sort is Sort.GENERATOR for part in state.parts.values())
    lines = chain.from_iterable(map(linecache.getlines, state.files))
    makes_one = _GENERATORS & state.users_names or any(map(_COMMON_SEED.search, lines))
    opening = getattr(getattr(type(dataset), "__iter__", None), "__code__", None)
    method = "__iter__" if isinstance(dataset, IterableDataset) else "__getitem__"
    location = definition_of(getattr(type(dataset), method, len))
    return ReadingCode(
        shuffles=state.shuffles,
        is_endless=is_endless(opening),
        has_own_generator=bool(holds_one or makes_one),
        asks_for_worker="get_worker_info" in state.users_names,
        holds_iterator=state.holds_iterator,
        holds_open_file=state.holds_open_file,
        location=location if location and is_users_file(location.rpartition(":")[0]) else None,
    )
