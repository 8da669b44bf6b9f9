"""Classifying and projecting recorded readings."""

from dataclasses import replace

import pytest

from autotune.core.answers import Setup
from autotune.core.job import Job
from autotune.core.record import Limits
from autotune.core.resources import HOST_MEMORY, OPEN_FILES, RESOURCES, Host, Owner, Reading, Usage
from autotune.core.units import GIB, MIB
from autotune.findings.growth import GrowthTable, steady_slope
from autotune.findings.projection import Growth, Horizon, Per, Projection, Rise
from autotune.stages.rehearsal.epochs import Observations
from autotune.stages.rehearsal.loader_growth import LoaderGrowth
from autotune.wire.replies import DeviceInfo, Workload
from autotune.wire.settings import Settings


@pytest.mark.parametrize(
    ("values", "slope"),
    [
        ([0, 10, 20, 30, 40, 50, 60], 10),
        ([0, 500, 510, 520, 530, 540, 550], 10),
        ([0, 10, 20, 30, 40, 41, 41], 0),
        ([0, 0, 0, 90, 90, 90, 90], 0),
        ([0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6], 0),
    ],
    ids=["leak", "leak after warm-up", "levels off", "one jump", "drift"],
)
def test_only_a_steady_rise_has_a_slope(values, slope):
    assert steady_slope(list(enumerate(values)), floor=4) == slope


def table(*epochs, reads=100):
    """Each epoch is whether its reads are new, and what each resource gains per read."""
    rows = [Reading(Usage())]
    for epoch, (is_new, per_read) in enumerate(epochs, 1):
        for _ in range(7):
            last = rows[-1]
            grown = {
                name: getattr(last.usage, name) + reads * gain for name, gain in per_read.items()
            }
            counts = last.reads + reads, last.new_reads + reads * is_new
            rows.append(Reading(replace(last.usage, **grown), len(rows), *counts, epoch))
    return rows[1:]


ALLOCATING, COPYING = {"worker_bytes": MIB, "worker_mapped_bytes": MIB}, {"worker_bytes": MIB}


def test_a_replay_tells_a_leak_from_a_cache_and_from_copy_on_read():
    kinds = [
        GrowthTable(table((True, fresh), (False, repeated))).growths()[0].per
        for fresh, repeated in ((ALLOCATING, ALLOCATING), (ALLOCATING, {}), (COPYING, {}))
    ]
    assert kinds == [Per.READ, Per.NEW_SAMPLE, Per.COPIED_SAMPLE]


@pytest.mark.parametrize(("mapped_bytes", "rate"), [(MIB // 2, MIB // 2), (MIB, None)])
def test_copy_on_read_shows_beside_what_workers_allocate(mapped_bytes, rate):
    gains = {"worker_bytes": MIB, "worker_mapped_bytes": mapped_bytes}
    found = GrowthTable(table((True, gains))).copying()
    assert (found and found.rate) == rate


def workers_leak(rate, settings, epoch_samples, epochs=100):
    """Return the findings for what both new and repeated reads add, where 1 GiB is left."""
    gains = {"worker_bytes": int(rate), "host_bytes": int(rate)}
    rows = table((True, gains), (False, gains), reads=1000)
    rows = [replace(r, usage=replace(r.usage, host_bytes=GIB + r.usage.host_bytes)) for r in rows]
    workload = Workload(DeviceInfo("cpu", "CPU"), epoch_samples, has_length=bool(epoch_samples))
    setup = Setup(Job(target="a:b"), Host(2, 2 * GIB, 2 * GIB, None, None, None), (workload,))
    seen = Observations(setup, settings, Horizon(epochs), readings=rows)
    return [cause for _, cause in LoaderGrowth(seen).causes()]


@pytest.mark.parametrize(
    ("persistent", "epochs", "expected"),
    [(True, 100, ("error", 9)), (True, 8, ("warning", 9)), (False, 100, ("warning", None))],
)
def test_a_leak_is_projected_to_the_epoch_of_the_limit(persistent, epochs, expected):
    settings = Settings(256).but(num_workers=2, persistent_workers=persistent)
    (finding,) = workers_leak(MIB / 4, settings, 512, epochs)
    assert (finding.severity, finding.epoch) == expected


@pytest.mark.parametrize(
    ("first", "later", "kinds"),
    [(ALLOCATING, ALLOCATING, [Per.READ]), (ALLOCATING, {}, [Per.NEW_SAMPLE]), ({}, {}, [])],
)
def test_the_whole_epochs_of_a_real_run_fill_the_same_table(first, later, kinds):
    readings = table((True, first), *[(False, later)] * 8)
    assert [growth.per for growth in GrowthTable(readings).growths()] == kinds


def test_what_grows_only_when_an_epoch_starts_is_a_leak_per_epoch():
    flat = table((True, {}), *[(False, {})] * 8)
    readings = [replace(row, usage=Usage(trainer_files=3 * row.epoch)) for row in flat]
    assert GrowthTable(readings).growths() == [Growth(OPEN_FILES, Owner.TRAINER, 3, Per.EPOCH)]


@pytest.mark.parametrize(
    ("steps", "heap_kib", "is_suspect"),
    [
        ([0, 5, 10, 10, 15, 20, 30], [0, 500, 1000, 1000, 1500, 2000, 3000], True),
        ([0, 5, 10, 15, 20, 25, 30], [0, 500, 1000, 900, 1400, 1900, 2400], True),
        ([0, 5, 10, 15, 20, 25, 30], [0, 500, 1000, 1500, 1500, 1500, 1500], False),
        ([0, 5, 10, 15, 20, 25, 30], [0, 0, 0, 9000, 9000, 9000, 9000], False),
    ],
    ids=["a stretch without steps", "one dip", "levels off", "one jump"],
)
def test_a_rise_with_the_steps_earns_a_replay(steps, heap_kib, is_suspect):
    rows = zip(table((True, {})), steps, heap_kib, strict=True)
    readings = [replace(row, steps=n, usage=Usage(trainer_bytes=kib << 10)) for row, n, kib in rows]

    assert bool(GrowthTable(readings).growths(with_faint=True)) == is_suspect
    assert GrowthTable(readings).growths() == []


@pytest.mark.parametrize(
    ("epoch_samples", "persistent", "severities"),
    [(800, False, []), (800, True, ["warning"]), (None, False, ["warning"])],
)
def test_a_leak_that_never_adds_up_to_much_is_not_reported(epoch_samples, persistent, severities):
    settings = Settings(16).but(num_workers=2, persistent_workers=persistent)

    assert [one.severity for one in workers_leak(8192, settings, epoch_samples)] == severities


@pytest.mark.parametrize("resource", RESOURCES.values(), ids=list(RESOURCES))
def test_each_resource_is_projected_against_its_own_limit(resource):
    rise = Rise(Growth(resource, Owner.TRAINER, 100, Per.EPOCH), times=1)
    limits = Limits(**{one.limit_field: 10**6 for one in RESOURCES.values()})
    limits = limits.model_copy(update={resource.limit_field: 950})

    finding = Projection([rise], Usage(), limits, Horizon(10)).cause(rise).finding()

    assert (finding.severity, finding.epoch) == ("error", 10)
    assert f"{resource.name} in the trainer grows by 100" in finding.message.lower()


def test_owners_add_up_in_memory_and_each_has_its_own_descriptors():
    def epochs_to_limit(resource):
        growths = [Growth(resource, one, 10, Per.EPOCH) for one in (Owner.TRAINER, Owner.WORKERS)]
        rises, limits = [Rise(one, 1) for one in growths], Limits(host_bytes=100, open_files=100)
        return Projection(rises, Usage(), limits, Horizon(100)).time_to_limit(rises[0])

    assert (epochs_to_limit(HOST_MEMORY), epochs_to_limit(OPEN_FILES)) == pytest.approx((5, 10))
