"""What memory that is still rising is taken to mean, given what the readers say that they hold."""

import math
from dataclasses import dataclass, replace

import pytest
from fake_runner import context_for, pick_of
from test_script_epochs_decisions import SETTINGS, answer, own_epochs, verdicts
from world import World

from autotune.core.config import Config
from autotune.core.resources import Reading
from autotune.core.units import GIB, KIB, MIB
from autotune.stages.check import Gate, check_settings
from autotune.stages.profile import profile
from autotune.stages.rehearsal.epochs import causes_in
from autotune.wire.memory_notes import Census, Holder, LiveWorkers, SentViews
from autotune.wire.requests import UnreadBatches
from autotune.wire.script_epochs import Kept, LoaderUse
from autotune.wire.settings import Settings

RESTARTING = Settings(32).but(num_workers=2)
PERSISTENT = RESTARTING.but(persistent_workers=True)
LIMIT_BYTES = 8 * GIB  # of which 6 GiB are free


@dataclass
class Holding:
    """What each worker keeps, and then adds to the simulated heap and tells in a census."""

    entry_bytes: int
    entries: float = math.inf  # at most
    is_told: bool = True  # that bound
    is_sure: bool = True
    gap_share: float = 0.0  # of its size, that forms in the four rounds after it has filled
    leak_bytes: int = 0  # for each read, where no census sees it
    listed_bytes: int = 0  # for each read, in a list

    def census(self, reads, new_reads):
        entries = int(min(new_reads, self.entries))
        capacity = int(self.entries) if self.is_told and self.entries < math.inf else None
        size_bytes = entries * self.entry_bytes
        dropped = reads - self.entries if entries == self.entries else 0
        gap_bytes = int(self.gap_share * self.entry_bytes * min(dropped / 4, self.entries))
        holders = [Holder("`pool`", entries, size_bytes, "d.py:7", capacity, self.is_sure)]
        if self.listed_bytes:
            holders.append(Holder("`log`", reads, reads * self.listed_bytes, "d.py:9"))
        heap_bytes = size_bytes + gap_bytes + reads * (self.leak_bytes + self.listed_bytes)
        return Census(1, 0, reads, heap_bytes, gap_bytes, tuple(holders))


class HoldingWorkers:
    """Stands in for a fake Runner's `_epoch`."""

    def __init__(self, runner, holding):
        self._own, self._holding, self._settings = runner._epoch, holding, None
        self.long_epochs = []

    def __call__(self, request):
        settings, found = request.settings, self._own(request)
        if settings != self._settings or not settings.persistent_workers:
            self._settings, self._reads, self._new_reads = settings, 0, 0
        readers, is_new = max(1, settings.num_workers), isinstance(request.order, UnreadBatches)
        self.long_epochs += [request] * is_new

        def census(reads):
            new_reads = max(self._new_reads, reads // readers * is_new, 1)
            return self._holding.census(self._reads + reads // readers, new_reads)

        total = found.reply.reads
        found.readings = [grown(one, census(one.reads), settings) for one in found.readings]
        found.peak = grown(Reading(found.peak), census(total), settings).usage
        found.memory_notes = [census(total * n // 20) for n in range(1, 21) if request.pauses > 1]
        self._reads += total // readers
        self._new_reads = max(self._new_reads, total // readers * is_new)
        return found


def grown(reading, census, settings):
    fields = ["worker_bytes", "worker_mapped_bytes"] if settings.num_workers else ["trainer_bytes"]
    added_bytes, usage = max(1, settings.num_workers) * census.heap_bytes, reading.usage
    changes = {name: getattr(usage, name) + added_bytes for name in ("host_bytes", *fields)}
    return replace(reading, usage=replace(usage, **changes))


def holding_context(holding, is_stream, samples=10**7, **options):
    world = World(samples=samples, shards=8 if is_stream else None, host_bytes=LIMIT_BYTES)
    context = context_for(replace(world, sample_bytes=1000), **options)
    context.runner._epoch = HoldingWorkers(context.runner, holding)
    return context


def checked(holding, settings=RESTARTING, is_stream=False, **options):
    """Return the record, and how many epochs of new samples it took."""
    context = holding_context(holding, is_stream, **options)
    record = check_settings(context, Config(dataloader=settings.dataloader()), Gate())
    assert record.projected_host_bytes[0][1] >= record.measured.peak_host_bytes
    return record, len(context.runner._epoch.long_epochs)


def found(record):
    return [(finding.code, finding.severity) for finding in record.findings]


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("settings", [RESTARTING, PERSISTENT, Settings(32)])
def test_a_bound_that_fits_passes_as_a_prediction(settings, is_stream):
    record, long_epochs = checked(Holding(16 * KIB, 100_000), settings, is_stream)

    full_bytes = max(1, settings.num_workers) * 100_000 * 16 * KIB
    assert (found(record), long_epochs) == ([], 1)
    assert record.projected_host_bytes[-1][1] == pytest.approx(2 * GIB + full_bytes, rel=0.02)
    assert any("once `pool` is full" in one for one in record.skipped_checks)


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_bound_beyond_the_limit_fails_and_is_named(is_stream):
    record, _ = checked(Holding(16 * KIB, 300_000), is_stream=is_stream)

    assert found(record) == [("host-memory", "error")]
    (finding,) = record.findings
    assert "`pool`" in finding.message and "of up to 300,000" in finding.message
    assert (finding.location, finding.epoch) == ("d.py:7", 1)


def test_a_stream_that_ends_before_its_buffer_is_full_passes():
    record, long_epochs = checked(Holding(64 * KIB, 10**6), is_stream=True, samples=20_000)
    assert (found(record), long_epochs) == ([], 2)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("told", [{"is_told": False}, {"is_sure": False}])
def test_a_bound_that_is_not_known_for_sure_is_followed_until_it_shows(told, is_stream):
    record, long_epochs = checked(Holding(64 * KIB, 8000, **told), is_stream=is_stream)

    assert (found(record), long_epochs) == ([], 2)
    assert record.measured.peak_host_bytes > 2 * GIB + 2 * 8000 * 64 * KIB
    assert not any("`pool`" in one for one in record.skipped_checks)


def test_a_stream_that_still_rises_when_time_is_up_is_not_plainly_safe():
    record, _ = checked(Holding(16 * KIB), is_stream=True, budget="1m")

    assert found(record) == [("growth", "warning")]
    assert "`pool`" in record.findings[0].message and "after about" in record.findings[0].message


def test_a_cache_without_a_bound_fails_and_is_named():
    record, _ = checked(Holding(16 * KIB))
    assert (found(record), record.findings[0].location) == ([("growth", "error")], "d.py:7")


@pytest.mark.parametrize(("entries", "expected"), [(math.inf, [("growth", "error")]), (300, [])])
def test_a_cache_is_found_where_the_long_epoch_only_filled_the_queues(entries, expected):
    context = holding_context(Holding(16 * KIB, entries), is_stream=False)
    workers = context.runner._epoch

    def on_a_busy_machine(request):
        if not isinstance(request.order, UnreadBatches) or workers.long_epochs:
            return workers(request)
        result = workers(replace(request, max_s=0.2))
        notes = [result.memory_notes[9], result.memory_notes[-1]]
        return replace(result, readings=result.readings[-1:] * 2, memory_notes=notes)

    context.runner._epoch = on_a_busy_machine
    config = Config(dataloader=RESTARTING.but(num_workers=8).dataloader())

    assert found(check_settings(context, config, Gate())) == expected


@pytest.mark.parametrize("settings", [RESTARTING, PERSISTENT])
@pytest.mark.parametrize("entries", [500, 1500, 2500, 3500, 6000])
def test_the_gaps_that_a_full_cache_leaves_are_no_leak(settings, entries):
    assert found(checked(Holding(64 * KIB, entries, gap_share=0.5), settings)[0]) == []


def test_a_cache_that_fits_only_without_its_gaps_is_a_warning():
    assert found(checked(Holding(16 * KIB, 180_000))[0]) == [("host-memory", "warning")]


@pytest.mark.parametrize("entries", [500, 20_000])
@pytest.mark.parametrize(("leak", "location"), [("leak_bytes", None), ("listed_bytes", "d.py:9")])
def test_a_leak_beside_a_bounded_cache_is_found(entries, leak, location):
    record, _ = checked(Holding(64 * KIB, entries, **{leak: 4 * KIB}), PERSISTENT)

    assert (found(record), record.findings[0].location) == ([("growth", "error")], location)


def test_a_list_that_grows_beside_a_streams_buffer_is_found():
    holding = Holding(64 * KIB, 20_000, listed_bytes=4 * KIB)

    record, _ = checked(holding, is_stream=True, steps_per_epoch=100_000)

    assert (found(record), record.findings[0].location) == ([("growth", "error")], "d.py:9")


def test_profile_picks_as_many_workers_as_have_room_for_their_buffers():
    record = profile(holding_context(Holding(16 * KIB, 100_000), is_stream=True))

    assert (record.status, pick_of(record).num_workers) == ("ok", 2)
    assert [trial.outcome for trial in record.trials if trial.stage == "rehearse"] == [
        "host-memory",
        "ok",
    ]


def test_profile_fails_if_one_buffer_is_too_large():
    record = profile(holding_context(Holding(16 * KIB, 10**6), is_stream=True))
    assert (record.status, found(record)) == ("unsafe", [("host-memory", "error")])


def with_views(note, shm_bytes):
    context = context_for(World(shm_bytes=shm_bytes))
    own = context.runner._epoch
    context.runner._epoch = lambda request: replace(own(request), memory_notes=[note])
    return check_settings(context, Config(dataloader=RESTARTING.dataloader()), Gate())


CLIPS = SentViews(1, 0, "sample[0]", "d.py:3", 96, 96 * 100 * KIB, 96, 96 * 4 * MIB, 3, 32)


@pytest.mark.parametrize(
    ("note", "shm_bytes", "expected"),
    [
        (CLIPS, None, [("shared-memory", "warning")]),
        (CLIPS, 256 * MIB, [("shared-memory", "error")]),
        (replace(CLIPS, carried_bytes=96 * 400 * KIB), None, []),
        (replace(CLIPS, needed_bytes=96 * 3 * MIB), None, []),
        (replace(CLIPS, storages=1, batches=1, most_in_a_batch=1), None, []),
    ],
    ids=["fits", "would not fit", "little in all", "little to spare", "carried once"],
)
def test_views_that_carry_much_are_told_of_even_if_they_fitted(note, shm_bytes, expected):
    record = with_views(note, shm_bytes)

    assert found(record) == expected
    for finding in record.findings:
        assert "needs 100 KiB and carries 4.0 MiB" in finding.message
        assert ".clone()" in finding.remedy and finding.location == "d.py:3"


def keeping_a_stream(most_kept, ends_after=math.inf, time_for=math.inf):
    """Return a script that keeps batches of 80 MiB from a second stream."""

    def script(plan):
        result = answer(replace(plan, stretched=None))
        cut_to = plan.stretched[1] if plan.stretched else 4
        kept = int(min(cut_to, most_kept))
        in_pass = (
            Kept(cut_to, kept, kept * 80 * MIB) if cut_to < min(ends_after, time_for) else Kept()
        )
        use = LoaderUse("t.py:2", SETTINGS, False, False, cut_to=cut_to, kept_in_pass=in_pass)
        report = replace(result.script, loaders=result.script.loaders | {1: use})
        report = replace(report, epochs_ended=report.epochs_ended * (cut_to < time_for))
        return replace(result, replies=[report], script=report)

    return script


@pytest.mark.parametrize(
    ("script", "severities", "launches"),
    [
        (keeping_a_stream(8), [], 2),
        (keeping_a_stream(30), [], 3),
        (keeping_a_stream(math.inf, ends_after=40), [], 3),
        (keeping_a_stream(math.inf), ["warning"], 3),
        (keeping_a_stream(30, time_for=40), ["warning"], 3),
    ],
    ids=["the last few", "a buffer", "a short stream", "all", "no time"],
)
def test_batches_kept_from_a_stream_are_followed_until_they_level_off(script, severities, launches):
    results, plans = own_epochs(script)
    assert ([one.severity for one in causes_in(results)], len(plans)) == (severities, launches)


def validating(count_after, worker_bytes):
    """Return a script whose validation loaders leave this many workers alive."""

    def script(plan):
        result = answer(plan)
        use = LoaderUse("t.py:2", SETTINGS.but(persistent_workers=True), False)
        report = replace(result.script, loaders=result.script.loaders | {1: use})
        notes = [LiveWorkers(1, epoch, count_after(epoch), "kept") for epoch in range(1, 13)]
        sizes = [GIB + count_after(row.epoch) * worker_bytes for row in result.readings]
        rows = [
            replace(row, usage=replace(row.usage, host_bytes=size))
            for row, size in zip(result.readings, sizes, strict=True)
        ]
        return replace(result, replies=[report], script=report, readings=rows, memory_notes=notes)

    return script


@pytest.mark.parametrize(
    ("count_after", "worker_bytes", "expected"),
    [
        (lambda epoch: 2 * epoch, GIB, [("growth", "error", 32)]),
        (lambda epoch: 2 * (epoch // 2), 64 * MIB, [("growth", "warning")]),
        (lambda epoch: 2, GIB, []),
        (lambda epoch: 2 * min(epoch, 4), GIB, []),
        (lambda epoch: 2 * (epoch % 5), GIB, []),
    ],
    ids=["each epoch", "every other", "reused", "the last four", "collected now and then"],
)
def test_workers_that_pile_up_are_projected(count_after, worker_bytes, expected):
    results, _ = own_epochs(validating(count_after, worker_bytes))

    assert [one[: len(expected[0])] for one in verdicts(results)] == expected
    for cause in causes_in(results):
        assert cause.location == "t.py:2" and "`kept`" in cause.what


@pytest.mark.parametrize(
    ("capacity", "codes"), [(2000, []), (10**6, ["growth"]), (None, ["growth"])]
)
def test_a_buffer_that_fills_over_a_scripts_epochs_is_no_leak_if_it_fits(capacity, codes):
    def script(plan):
        result = answer(plan, per_step=MIB)
        use = replace(result.script.loaders[0], settings=Settings(32))
        report = replace(result.script, loaders={0: use})
        holders = (Holder("`recent`", n, n * MIB, "d.py:7", capacity) for n in range(10, 130, 10))
        notes = [Census(1, 0, one.entries, one.size_bytes, 0, (one,)) for one in holders]
        return replace(result, replies=[report], script=report, memory_notes=notes)

    causes = causes_in(own_epochs(script)[0])

    assert [(one.code, one.location) for one in causes] == [(code, "d.py:7") for code in codes]


@pytest.mark.parametrize(("is_busy", "long_epochs"), [(True, 2), (False, 1)])
def test_a_long_epoch_that_other_programs_kept_short_is_run_again(is_busy, long_epochs):
    context = context_for(World(cache_bytes=MIB, samples=1_000_000))
    own_answer, asked = context.runner._answer, []

    def answer_briefly(request):
        answer = own_answer(request)
        if isinstance(getattr(request, "order", None), UnreadBatches) and not request.order.start:
            asked.append(request.max_s)
            if len(asked) == 1:
                return replace(answer, readings=answer.readings[:2], is_disturbed=is_busy)
        return answer

    context.runner._answer = answer_briefly
    record = check_settings(context, Config(dataloader=RESTARTING.dataloader()), Gate())

    assert len(asked[:2]) == long_epochs
    assert bool(record.findings) == is_busy
    assert any("slow leaks" in one for one in record.skipped_checks) != is_busy
