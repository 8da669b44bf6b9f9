"""Where the time of loading goes, in real processes. benchmarks/advice.py judges the shares."""

import gc
import sys
import time
from functools import partial

import numpy as np
import planted
import pytest
import torch
from running import LAB, ROOT, dltune, faults_row, slow_row, source_at
from torchvision import transforms
from torchvision.transforms import v2

from autotune.core.job import Job
from autotune.core.record import Record
from autotune.inside.profiling.sampler import Profiler
from autotune.inside.profiling.traits import traits_of
from autotune.launch.runner import ProcessRunner
from autotune.report.documents import html, markdown
from autotune.stages.search.advise import hotspots
from autotune.wire.loading import LoadingProfile, PlaceCost, ProfileLoading, SampleTraits, Work
from autotune.wire.requests import TimedBatches
from autotune.wire.settings import Settings


def sampled(read, reads=40):
    read(0)
    sampler = Profiler(0.003)
    for index in range(reads):
        sampler.run(partial(read, index), 1)
    tally = sampler.take_tally()
    return max(tally.costs(Work.READ, 1), key=lambda one: one.wall_s), tally


@pytest.mark.parametrize(
    "name", ["PythonLoop", "PythonCalls", "LibraryPython", "CCall", "Operator", "Sleep"]
)
def test_the_planted_line_costs_most(name):
    top, _ = sampled(partial(getattr(planted, name).cost, getattr(planted, name)()))

    assert source_at(top.location).endswith("# planted")
    assert (top.wait_s > top.cpu_s, top.is_loop) == (name == "Sleep", name == "PythonLoop")
    assert sys.gettrace() is None and sys.getprofile() is None


INCREMENTAL = pytest.mark.skipif(sys.version_info >= (3, 14), reason="it may never make a full one")


@pytest.mark.parametrize("is_sampled", [True, pytest.param(False, marks=INCREMENTAL)])
def test_pythons_own_full_collection_is_put_off_while_sampling(is_sampled):
    kept, collected, thresholds = [], [], gc.get_threshold()
    gc.collect()
    enough = len(gc.get_objects()) + 500_000  # to make one due

    def read():
        gc.callbacks.append(lambda _, info: collected.append(info["generation"]))
        kept.extend([] for _ in range(enough))
        gc.callbacks.pop()

    if is_sampled:
        Profiler(1.0).run(read, 1)
    else:
        read()

    assert collected and (2 in collected) == (not is_sampled)
    assert gc.get_threshold() == thresholds


def test_a_collection_that_a_read_asks_for_is_its_cost():
    rows = [[index] for index in range(500_000)]  # for the collector to go through

    def read(index):
        gc.collect()
        return rows[index]

    assert sampled(read, 3)[0].source == "gc.collect()"


class Slow(torch.nn.Module):
    def forward(self, image):
        time.sleep(0.003)
        time.sleep(0.003)
        return image


def slow_function(image):
    time.sleep(0.005)
    return image


@pytest.mark.parametrize(
    ("compose", "name"),
    [
        (transforms.Compose([torch.nn.Identity(), Slow()]), "Slow"),
        (v2.Compose([v2.RandomApply([Slow()], p=1), v2.Identity()]), "Slow"),
        (transforms.Compose([partial(slow_function)]), "slow_function"),
        (Slow(), None),
    ],
)
def test_a_member_of_a_compose_is_named(compose, name):
    top, tally = sampled(lambda _: compose(torch.zeros(3, 4, 4)), 6)

    named = [one for one in tally.costs(Work.READ, 1) if one.transform == name]
    assert top.transform == name and (len(named) == 1) == bool(name)


@pytest.mark.parametrize("files", [1, 60])
def test_only_the_same_file_counts_as_reopened(tmp_path, files):
    for number in range(files):
        (tmp_path / str(number)).write_text("x")

    def read(index):
        with (tmp_path / str(index % files)).open():
            time.sleep(0.002)

    top, tally = sampled(read, 60)

    assert (top.reopened and top.reopened.opens) == (tally.samples if files == 1 else None)


BYTES = np.random.default_rng(0).integers(0, 256, (3, 64, 64))
MOVED, DECODED = PlaceCost(Work.COLLATE, 1.0), PlaceCost(Work.READ, 1.0, decode_s=0.9)


@pytest.mark.parametrize(
    ("place", "sample", "decoded_pixels", "says"),
    [
        (MOVED, (torch.tensor(BYTES / 255).float(), 1), 0, "uint8 would do"),
        (MOVED, {"x": np.random.default_rng(0).random((3, 64, 64))}, 0, "float32 would halve"),
        (MOVED, {"ids": list(range(500))}, 0, "sample['ids'] holds 500"),
        (MOVED, ([[0.5, 0.5]] * 200, 1), 0, "sample[0] holds 400"),
        (DECODED, BYTES, 640 * 480, "Image.draft"),
        (MOVED, (torch.rand(3, 64, 64), [1, 2, 3]), 0, None),
        (MOVED, BYTES.astype(np.uint8), 0, None),
        (DECODED, BYTES / 255, 80 * 80, None),
        (PlaceCost(Work.READ, 1.0), {"ids": list(range(500)), "x": BYTES / 255}, 640 * 480, None),
    ],
)
def test_a_remedy_needs_both_the_trait_and_the_cost(place, sample, decoded_pixels, says):
    traits = SampleTraits(**vars(traits_of(sample)) | {"decoded_pixels": decoded_pixels})

    (found,) = hotspots(LoadingProfile((place,), 100, traits), lambda _: None)

    assert says in found.remedy if says else found.remedy is None


@pytest.fixture
def profiled(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(LAB)
    monkeypatch.chdir(tmp_path)

    def run(job, changes):
        settings = Settings(8).but(**{"num_workers": 2} | changes)
        runner = ProcessRunner(Job(**job), settings, lambda is_starting: None)
        request = ProfileLoading(settings, TimedBatches(0, 12, 1), 0.003, 120, 120)
        return runner.supervise(lambda: runner.run(request).reply)

    return run


@pytest.mark.slow
def test_on_a_gpu_every_kind_of_work_is_counted(profiled):
    """Reads and collation outlast the profiler's interval, or it would see them only by luck."""
    job = {"target": "fake_gpu:Data", "args": {"read_ms": 5}, "model": "fake_gpu:Model"}

    found = profiled(job | {"collate": "fake_gpu:slow_collate"}, {"pin_memory": True})

    assert {place.work for place in found.places if place.wall_s > 0} == set(Work)


@pytest.mark.parametrize(
    ("job", "settings", "says", "remedy"),
    [
        ({"target": "planted:Storage"}, {}, "json.load", "labels.json was opened"),
        faults_row(
            {"target": "planted:LargeImage"}, {"num_workers": 0}, "image.load", "1,080,000 pixels"
        ),
        slow_row({"target": "planted:Stream"}, {"persistent_workers": True}, "zlib.compress", None),
        faults_row({"target": "planted:Bulk"}, {}, "time.sleep", None),
        faults_row(
            {"target": "planted:Collation", "collate": "planted:slow_collate"},
            {},
            "collation",
            None,
        ),
        faults_row(
            {"target": "planted:Sleep"}, {"multiprocessing_context": "spawn"}, "time.sleep", None
        ),
    ],
)
def test_a_real_loader(profiled, job, settings, says, remedy):
    top, *_ = hotspots(profiled({"device": "cpu"} | job, settings), lambda _: None)

    assert says in top.label and (remedy in top.remedy if remedy else top.remedy is None)
    assert source_at(top.location).endswith("# planted")


def test_the_transfer_of_a_long_list_belongs_to_no_line(profiled):
    top, *_ = hotspots(
        profiled({"device": "cpu", "target": "planted:LongList"}, {}), lambda _: None
    )

    assert top.label.startswith(Work.TRANSFER.value) and top.location is None
    assert "holds 300" in top.remedy


@pytest.mark.faults(weight=3)
def test_a_script_gets_its_transform_named_in_every_output(tmp_path):
    script = [sys.executable, ROOT / "tests" / "scripts" / "plain.py"]
    script += ["--data", "planted:Transform", "--model", "planted:instant_device"]
    options = ["--num-workers", 1, "--prefetch-factor", 2, "--epochs", 1, "--no-whole-run"]

    result = dltune(tmp_path, "profile", *options, "--json", "--", *script)

    record = Record(**result.record)
    assert result.status == 0 and record.hotspots[0].label.startswith("ColorJitter"), result
    assert source_at(record.hotspots[0].location).endswith("# planted") and record.needs
    assert all("ColorJitter" in text for text in (result.stderr, markdown(record), html(record)))
    assert 'alt="Where loading time goes"' in html(record)
