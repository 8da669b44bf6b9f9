"""Finding what a dataset or a stream holds, and the views that a batch carries."""

import collections
import functools
import gc
import io
import queue
import weakref
from collections.abc import MutableMapping
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from rising_memory import Buffered, Cached
from running import source_at
from torch.utils.data import ConcatDataset, Subset, default_collate

from autotune.core.units import KIB, MIB
from autotune.inside.loader.holders import find_holders
from autotune.inside.loader.sent_views import Views

SEEN = []


def largest(*roots):
    return find_holders(roots)[0]


def after_reads(dataset, count=20):
    for index in range(count):
        dataset[index]
    return dataset


def started(stream, count=20):
    iterator = iter(stream)
    for _ in range(count):
        next(iterator)
    return iterator


@pytest.mark.parametrize(
    ("how", "entries", "name", "capacity", "is_sure", "line"),
    [
        ("ordered", 50, "`Cached.cache`", 50, False, "self.cache[index] = "),
        ("counted", 50, "`Cached.store`", None, False, "self.store[index] = "),
        ("decode", 50, "`Cached.read`", 50, True, "def decode"),
        ("decode", 0, "`Cached.read`", None, False, "def decode"),
        ("remembered", 50, "`Cached.recent`", 50, True, "self.recent.append"),
    ],
)
def test_a_cache_is_named_weighed_and_bounded(how, entries, name, capacity, is_sure, line):
    holder = largest(Subset(after_reads(Cached(how, entries)), [0]))

    assert (holder.name, holder.entries, holder.capacity) == (name, 20, capacity)
    assert holder.is_capacity_sure == is_sure and line in source_at(holder.location)
    assert holder.size_bytes == pytest.approx(20 * 32 * KIB, rel=0.1)


def test_the_parts_of_a_concatenation_add_up():
    holder = largest(ConcatDataset([after_reads(Cached(entries=50), 10) for _ in range(3)]))
    assert (holder.entries, holder.capacity) == (30, 150)


def test_a_generators_buffer_is_found_behind_other_stages():
    def outer():
        for row in map(abs, Buffered(entries=100, kib=16)):
            yield row + 1

    holder = largest(started(outer(), 10))

    assert (holder.name, holder.entries, holder.capacity) == (
        "`pool` in Buffered.gradual()",
        10,
        100,
    )
    assert holder.shuffles and holder.is_capacity_sure


def test_webdatasets_shuffle_buffer_is_found():
    wds = pytest.importorskip("webdataset")
    rows = [{"__key__": str(n), "x": n} for n in range(500)]
    stages = (wds.map(lambda row: {"x": np.ones(KIB)}), wds.shuffle(300), wds.to_tuple("x"))

    holder = largest(started(wds.DataPipeline(lambda: iter(rows), *stages)))

    assert holder.shuffles and holder.capacity == 300
    assert holder.size_bytes == pytest.approx(holder.entries * 8 * KIB, rel=0.1)


@pytest.mark.slow
def test_the_shuffle_buffer_of_hugging_face_datasets_is_found():
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"n": range(500)}).to_iterable_dataset()
    stream = stream.map(lambda row: {"x": np.ones(KIB)}).shuffle(buffer_size=300)

    holder = largest(started(stream))

    assert holder.shuffles and (holder.entries, holder.capacity) == (300, 300)


class Store(MutableMapping):
    """As a cache of cachetools is built, whose bound may be in any unit."""

    __module__ = "collections"
    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = None

    def __init__(self, data, currsize, maxsize):
        self.__data, self.__currsize, self.__maxsize = data, currsize, maxsize


def test_a_librarys_cache_or_queue_goes_by_the_users_name_for_it():
    waiting = queue.Queue(maxsize=40)
    for _ in range(10):
        waiting.put(np.ones(KIB))
    store = Store({n: np.ones(2 * KIB) for n in range(10)}, currsize=1000, maxsize=5000)

    found = find_holders([SimpleNamespace(store=store, waiting=waiting)])

    assert [(one.name, one.capacity) for one in found] == [
        ("`SimpleNamespace.store`", 50),
        ("`SimpleNamespace.waiting`", 40),
    ]


@functools.lru_cache(maxsize=64)
def load(index):
    return Image.new("RGB", (128, 128))


class UsesGlobals:
    def __getitem__(self, index):
        SEEN.append(bytes(KIB + index))
        if len(SEEN) > 3:
            return load(index)
        return None


def test_globals_that_the_dataset_uses_are_found_and_a_passed_number_is_no_bound():
    found = find_holders([after_reads(UsesGlobals(), 40)])
    SEEN.clear()
    load.cache_clear()

    assert [(one.name, one.capacity) for one in found] == [("`load`", 64), ("`SEEN`", None)]
    assert found[0].size_bytes == pytest.approx(37 * 64 * KIB, rel=0.1)


def test_open_files_are_noticed():
    assert largest(SimpleNamespace(handles=[io.StringIO() for _ in range(9)])).has_open_files


def test_views_of_the_datasets_own_tensor_weigh_nothing():
    data = torch.zeros(100, 10_000)
    assert find_holders([SimpleNamespace(data=data, rows=collections.deque(data[:10]))]) == ()


def test_looking_runs_no_code_of_the_users_and_keeps_nothing_alive():
    class Touchy(list):
        def __getattribute__(self, name):
            raise AssertionError(name)

        __len__ = __iter__ = __reversed__ = __getattribute__

    def blocks():
        while True:
            block = [torch.zeros(8 * KIB)]
            yield weakref.ref(block[0])

    stream = blocks()
    first = next(stream)

    assert len(find_holders([stream, SimpleNamespace(rows=Touchy([bytes(MIB)]))])) == 2
    gc.disable()
    try:
        next(stream)
        assert first() is None
    finally:
        gc.enable()


def sent(collate, batches):
    """Return the last note of a worker that collates these lists of samples, and sends them."""
    notes, told = [], SimpleNamespace(instructions=SimpleNamespace(loader=0))
    views = Views(SimpleNamespace(worker=0, dataset=Cached(), heartbeats=told, note=notes.append))
    views.begin_epoch()
    for samples in batches:
        for sample in views.collate(collate, samples) if collate is list else ():
            sample["clip"].share_memory_()
        if collate is not list:
            views.collate(collate, samples)
    return notes[-1] if notes else None


def video():
    return torch.zeros(64, 4 * KIB, dtype=torch.uint8)


def clips(cut):
    return [[{"clip": cut(video())} for _ in range(2)] for _ in range(3)]


def test_a_view_is_noted_with_what_it_needs_and_carries():
    note = sent(list, clips(lambda whole: whole[:2]))

    assert (note.field, note.batches, note.most_in_a_batch) == ("sample['clip']", 3, 2)
    assert (note.needed_bytes, note.carried_bytes) == (6 * 8 * KIB, 6 * 256 * KIB)


def test_a_view_that_the_collate_function_cuts_is_named_in_the_batch():
    note = sent(lambda samples: {"first": default_collate(samples)["clip"][:, 0]}, clips(abs))
    assert (note.field, note.location) == ("batch['first']", None)


@pytest.mark.parametrize(
    ("collate", "cut"),
    [
        (default_collate, lambda whole: whole[:2]),
        (list, lambda whole: whole[:2].clone()),
        (list, lambda whole: whole[1:]),
        (list, lambda whole: whole.share_memory_()[:2]),
    ],
    ids=["stacked", "cloned", "nearly all of it", "shared already"],
)
def test_healthy_views_are_not_noted(collate, cut):
    assert sent(collate, clips(cut)) is None


def test_the_clips_of_one_video_carry_it_once():
    note = sent(list, [[{"clip": clip}] for clip in video().split(8)])
    assert note.carried_bytes == note.needed_bytes
