"""What counts as a dataset's state, and how a change to it is named."""

import functools
import multiprocessing
import random
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from running import source_at
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    get_worker_info,
)
from torchvision import transforms

from autotune.findings.source_lines import line_that_changes
from autotune.inside.checks.new_workers import read_in_new_workers
from autotune.inside.hooks.code_names import is_endless
from autotune.inside.hooks.identities import identifier
from autotune.inside.hooks.walk import state_of
from autotune.wire.delivery import How, ReadInNewWorkers, WorkerRole
from autotune.wire.heartbeat import Heartbeat
from autotune.wire.settings import Settings

NOISE, epoch = 0.0, 0


@dataclass(slots=True)
class Crop:
    side: int = 8

    def __call__(self, image):
        return image[: self.side]


class Photos:
    strength = 1

    def __init__(self):
        self.size, self.crop, self.mode = 8, Crop(), "train"
        self.pipelines = {"train": transforms.Compose([transforms.Resize(8)]), "val": Crop()}
        self.options = SimpleNamespace(flip=True, lr=0.1)
        self.config = {"blur": 0, "decay": 0.1}
        self.files = [(f"{n}.jpg", 0) for n in range(5000)]
        self.labels, self.weights = np.zeros(100_000), torch.zeros(5_000_000)
        self.mixes = torch.tensor(True).share_memory_()
        self.step = multiprocessing.Value("i", 0)
        self.table = torch.zeros(4).share_memory_().numpy()
        self.lock, self.rng, self.cache, self.file = threading.Lock(), random.Random(0), {}, None
        self.root, self.finish = Path("a"), functools.partial(max, default=0)
        self.limit, self.best_loss, self.name, self.epoch = 10, None, "first", 0

    @property
    def scale(self):
        return self.size * self.strength

    def __len__(self):
        return self.limit

    def __getitem__(self, index):
        if index < 0:
            raise IndexError(self.name)
        self.file = self.file or open(self.root)  # noqa: PTH123, SIM115
        self.cache[index] = self.pipelines[self.mode](self.crop(self.files[index]))
        shared = self.mixes, self.step.value, self.table, self.lock
        used = self.options.flip, self.config["blur"], self.labels, self.weights, self.epoch
        return self.scale, self.rng.random() + NOISE, shared, used, self.finish

    def set_size(self, size):
        self.size = size  # resized


def changes(dataset, statement):
    before = state_of(dataset=dataset)
    exec(statement, globals(), {"d": dataset})
    return state_of(dataset=dataset).changes_since(before)


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(Photos, "strength", 1)
    monkeypatch.setitem(globals(), "NOISE", 0.0)


@pytest.mark.parametrize(
    ("statement", "path", "how"),
    [
        ("d.set_size(16)", "dataset.size", How.NUMBER),
        ("d.crop.side = 4", "dataset.crop.side", How.NUMBER),
        ("d.crop = len", "dataset.crop", How.VALUE),
        ("d.mode = 'val'", "dataset.mode", How.VALUE),
        ("d.options.flip = False", "dataset.options.flip", How.VALUE),
        ("d.config['blur'] = 2", "dataset.config['blur']", How.NUMBER),
        ("Photos.strength = 2", "Photos.strength", How.NUMBER),
        ("global NOISE; NOISE = 1.0", "test_state.NOISE", How.NUMBER),
        ("d.files.append(('new.jpg', 1))", "dataset.files", How.GROWN),
        ("d.files[1234] = ('1234.jpg', 1)", "dataset.files", How.EDITED),
        ("d.labels[77_777] = 1", "dataset.labels", How.EDITED),
        ("d.weights[1_234_567] = 1", "dataset.weights", How.EDITED),
        ("d.root = Path('b')", "dataset.root", How.VALUE),
        ("d.mixes = torch.tensor(False).share_memory_()", "dataset.mixes", How.VALUE),
    ],
)
def test_a_change_that_the_users_code_reads_is_named(statement, path, how):
    first = changes(Photos(), statement)[0]

    assert (first.path.removeprefix("inside."), first.how, first.is_surely_a_setting) == (
        path,
        how,
        True,
    )


@pytest.mark.parametrize(
    ("statement", "path"),
    [
        (
            "d.pipelines['train'].transforms[0].size = 16",
            "dataset.pipelines['train'].transforms[0].size",
        ),
        ("d.finish = functools.partial(max, default=1)", "dataset.finish.default"),
        ("d.rng.random()", "dataset.rng"),
        ("d.cache[3] = 1", "dataset.cache"),
        ("d.file = threading.Lock()", "dataset.file"),
    ],
)
def test_a_librarys_change_a_cache_or_a_handle_is_seen_and_left_for_samples_to_judge(
    statement, path
):
    (change,) = changes(Photos(), statement)

    assert (change.path, change.is_surely_a_setting) == (path, False)


@pytest.mark.parametrize(
    "statement",
    [
        "d.mixes.fill_(False); d.step.value = 3; d.table[0] = 1",
        "d.options.lr = 0; d.config['decay'] = 0; d.config['new'] = 1; d.best_loss = 0.3",
        "d.limit = 5",  # which only the sampler uses
        "d.name = 'second'",  # which only an error message shows
        "d.pipelines['val'].side = 1",
        "d.crop = Crop()",
        "global epoch; epoch += 1",  # and not the attribute of that name
        "d.lock.acquire()",
    ],
)
def test_what_reaches_workers_or_is_never_read_is_no_change(statement):
    assert changes(Photos(), statement) == ()


def test_a_change_is_found_through_torchs_wrappers_with_its_line():
    photos = Photos()
    dataset = Subset(ConcatDataset([TensorDataset(torch.ones(3)), photos]), range(9))

    (change,) = changes(dataset, "d.dataset.datasets[1].set_size(2)")

    assert change.path == "dataset.dataset.datasets[1].size"
    assert source_at(line_that_changes(change, by_reading=False)).endswith("# resized")


def test_looking_runs_none_of_the_users_code_and_draws_nothing():
    calls = []

    class Touchy(dict):
        def __getitem__(self, key):
            return self.size, self.inner, self.missing

        size = property(lambda self: calls.append("size"))
        __getattr__ = __len__ = __iter__ = __eq__ = items = lambda *_: calls.append("method")

    dataset = Touchy(a=1)
    dataset.inner, drawn = Touchy(), (random.getstate(), torch.get_rng_state().tolist())

    assert "dataset.inner" in state_of(dataset=dataset).parts
    assert (calls, drawn) == ([], (random.getstate(), torch.get_rng_state().tolist()))


def test_the_state_of_a_huge_dataset_is_small():
    photos = Photos()
    photos.files = [(f"{n}.jpg", n) for n in range(400_000)]
    photos.labels = [[Crop() for _ in range(60)] for _ in range(60)]

    assert len(state_of(dataset=photos).parts) <= 3000


def test_a_sample_has_one_identity_in_every_split_and_order():
    rows = torch.arange(400.0).reshape(100, 4)
    whole, backwards = TensorDataset(rows, torch.zeros(100)), TensorDataset(rows.flip(0))

    found = {identifier(whole)(7), identifier(Subset(whole, [3, 7]))(1), identifier(backwards)(92)}

    assert len(found) == 1
    assert len(set(map(identifier(whole), range(100)))) == 100


def test_samples_that_are_made_from_the_index_differ_between_unlike_datasets():
    class Made:
        def __init__(self, rank):
            self.rank = rank

        def __getitem__(self, index):
            return self.rank, index

    assert identifier(Made(0))(5) == identifier(Made(0))(5) != identifier(Made(1))(5)


def test_a_stream_is_endless_only_if_its_code_cannot_return():
    def for_ever():
        while True:
            yield 1

    def once():
        yield from range(9)

    def counting():
        yield from __import__("itertools").count()

    assert [is_endless(one.__code__) for one in (for_ever, once, counting)] == [True, False, None]


@pytest.mark.parametrize(("value", "changes"), [(2, [("dataset.strength", How.NUMBER)]), (1, [])])
def test_an_attribute_that_takes_the_place_of_its_classs_is_compared_with_that(value, changes):
    dataset = Photos()
    before = state_of(dataset=dataset)

    dataset.strength = value

    found = state_of(dataset=dataset).changes_since(before)
    assert [(one.path, one.how) for one in found if one.is_surely_a_setting] == changes


class Share(IterableDataset):
    def __init__(self):
        self.start, self.end, self.epoch = 0, 1000, 0

    def __iter__(self):
        return iter(range(self.start, self.end))


class CountingShare(Share):
    def __iter__(self):
        yield from range(self.start + self.epoch, self.end)
        self.epoch += 1


def take_share(worker):
    info = get_worker_info()
    size = info.dataset.end // info.num_workers
    info.dataset.start, info.dataset.end = worker * size, (worker + 1) * size


@pytest.mark.parametrize(("kind", "counters"), [(Share, []), (CountingShare, ["dataset.epoch"])])
def test_a_share_that_worker_init_fn_sets_is_no_counter(kind, counters):
    loader = DataLoader(kind(), worker_init_fn=take_share)
    request = ReadInNewWorkers(Settings(1), (WorkerRole(1, 2),), 8, 1.0, 20.0)

    (read,) = read_in_new_workers(loader, [], request, Heartbeat())

    assert [one.path for one in read.code.counters] == counters
