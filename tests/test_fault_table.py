"""Each kind of fault, for both commands, with real processes and real limits.

`make faults` runs every row, and CI a share of them. `make test` runs those marked `quick`, which
with the tests in cli/ give a real case of the main finding codes and of each way that a process
can end.
`--start-method spawn` or `forkserver` runs them without fork.
"""

import sys
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from running import (
    FEW_DESCRIPTORS,
    ON_WINDOWS,
    SMALL_SHM,
    UNDER_WINE,
    dltune,
    source_at,
    write_config,
)

PERSISTENT = {"persistent_workers": True}
IMPATIENT = {"hang_timeout": "4s"}


def workers(record):
    return record["dataloader"]["num_workers"]


def no_workers(record):
    return workers(record) == 0


def unrestricted(record):
    """No trial failed and nothing is warned of, so speed alone chose the settings."""
    alarms = {one["code"] for one in record["findings"] if one["severity"] != "info"} - {"noisy"}
    return not alarms and {trial["outcome"] for trial in record["trials"]} <= {"ok", "pruned"}


def fed_by_workers(record):
    return workers(record) > 0 and unrestricted(record)


def at_most_one_worker(record):
    asked = record["job"].get("start_method")
    return workers(record) <= 1 and record["dataloader"].get("multiprocessing_context") in (
        None,
        asked,
    )


def one_worker_a_shard(record):
    return workers(record) == 3


def not_forked(record):
    return no_workers(record) or record["dataloader"].get("multiprocessing_context") == "spawn"


def not_persistent(record):
    return not record["dataloader"]["persistent_workers"]


def not_forked_anew(record):
    return not_forked(record) or not not_persistent(record)


def restarts_workers(record):
    return workers(record) > 0 and not_persistent(record)


def capped_or_no_workers(record):
    return no_workers(record) or record["env"].get("OPENBLAS_NUM_THREADS") == "1"


def under_the_limit(record):
    return record["measured"]["peak_host_bytes"] <= record["limits"]["host_bytes"]


def fits_small_shm(record):
    loader = record["dataloader"]
    queued = workers(record) * (loader["prefetch_factor"] or 0)
    return no_workers(record) or (queued + 2) * loader["batch_size"] * 3 <= 64


def fits_few_descriptors(record):
    queued = workers(record) * (record["dataloader"]["prefetch_factor"] or 0)
    return 200 * queued < 1024 and record["measured"]["peak_open_files"] < 1024


def reports(code):
    return lambda record: code in [finding["code"] for finding in record["findings"]]


def forked_or_no_workers(record):
    return record["dataloader"].get("multiprocessing_context") in (None, "fork")


def has_workers_that_fit(record):
    return workers(record) > 0 and under_the_limit(record) and not reports("growth")(record)


def drops_last(record):
    return record["dataloader"]["drop_last"] and "last batch" in record["reasons"]["drop_last"]


@dataclass
class Row:
    target: str
    codes: tuple = ()  # what check finds: any one of these
    pick: object = unrestricted  # what profile's answer must satisfy; None if it must exit 1
    severity: str = "error"
    known: dict = field(default_factory=dict)
    line: str = ""  # on the line that the finding points to
    says: str = ""
    loader: dict = field(default_factory=dict)
    job: dict = field(default_factory=dict)
    prefix: tuple = ()
    quick: tuple = ()
    profile_codes: tuple = ()  # what stops profile, if that is not what check finds
    is_read_whole: bool = True

    @property
    def name(self):
        extras = [*self.job.get("args", {}).values(), self.job.get("start_method")]
        return "-".join([self.target.partition(":")[2], *filter(None, extras)])


def slow(fault, codes, pick, job=None, **rest):
    job = {"args": {"fault": fault}, **(job or {})}
    return Row("variations:SlowToFeed", codes, pick, job=job, **rest)


def thinned(fault, codes, pick, severity, **loader):
    job = {"args": {"fault": fault, "read_ms": "30"}, "num_workers": "1..4", "epochs": 5}
    loader |= {"batch_size": 64, "num_workers": 4}
    return Row("variations:SlowToFeed", codes, pick, severity, loader=loader, job=job)


def sample(name, how, *arguments, job=None, **rest):
    return Row(
        f"sample_faults:{name}", *arguments, job={"args": {"how": how}, **(job or {})}, **rest
    )


CHECK, BOTH = ("check",), ("check", "profile")
TWO_GIB, AT_400, AT_500 = {"max_memory": "2GiB"}, {"index": 400}, {"index": 500}
HANG, DEATH, BAD_SAMPLE = ("hang",), ("worker-death",), ("sample-error",)
MEMORY, GROWTH, WRONG = ("host-memory", "growth"), ("growth",), ("wrong-data",)
REPEATS, MUTATED, NAN = ("repeated-randomness",), ("dataset-mutated",), ("non-finite",)
NOT_PICKLABLE = ("not-picklable",)
MASKED = {"model": "sample_faults:regressor", "step": "sample_faults:masked_loss"}

# fmt: off
ROWS = [
    Row("faults:Healthy", loader=PERSISTENT, job=TWO_GIB),
    Row("faults:ShardedStream", loader=PERSISTENT, job=TWO_GIB, quick=CHECK),
    Row("faults:BoundedCache", loader=PERSISTENT, job=TWO_GIB, quick=CHECK),
    Row("faults:LockHeldAtFork", HANG, not_forked, line="with self.lock"),
    Row("faults:OpenMPAfterFork", HANG, not_forked, line="self.table.exp()"),
    Row("faults:LockHeldFromThirdEpoch", HANG, not_forked_anew, known={"epoch": 3}),
    Row("faults:UnpicklableSample", HANG, no_workers, says="cannot pickle 'generator'", quick=CHECK),
    Row("faults:EndlessRetry", HANG, None, known=AT_400, says="spinning", job=IMPATIENT, quick=CHECK),
    Row("faults:PromptLeftIn", HANG + BAD_SAMPLE, None, known=AT_400, line="input("),
    Row("faults:DecoderSegfault", DEATH, None, known=AT_400, says="SIGSEGV", line="string_at", quick=BOTH),
    Row("faults:ExitOnBadSample", DEATH, None, known=AT_400, says="status 0", line="sys.exit", quick=CHECK),
    Row("faults:TruncatedImage", BAD_SAMPLE, None, known=AT_500, line="image.load()"),
    Row("faults:RareGrayscale", BAD_SAMPLE, None, known=AT_500, says="(1, 32, 32)", quick=CHECK),
    Row("faults:SampleRequiresGrad", BAD_SAMPLE, no_workers, says="requires grad"),
    Row("faults:BlasOversubscription", ("oversubscription",), capped_or_no_workers, "warning"),
    Row("faults:LargeSamples", ("shared-memory",), fits_small_shm, prefix=SMALL_SHM, quick=CHECK),
    Row("faults:ManyTensorsPerSample", ("open-files",), fits_few_descriptors, loader={"prefetch_factor": 8}, prefix=FEW_DESCRIPTORS, quick=CHECK),
    Row("faults:LeakPerSample", GROWTH, restarts_workers, says="in epoch 1", loader=PERSISTENT, job=TWO_GIB, quick=CHECK),
    Row("faults:CopyOnRead", MEMORY, under_the_limit, job={"max_memory": "850MiB"}),
    Row("faults:HeavyWorkerState", MEMORY, under_the_limit, job={"max_memory": "1000MiB"}),
    Row("faults:RareHugeSample", MEMORY, None, job={"max_memory": "1GiB"}, quick=CHECK),
    Row("faults:SharedFileOffset", WRONG, at_most_one_worker, quick=CHECK),
    Row("faults:UnshardedStream", WRONG, at_most_one_worker),
    Row("faults:ClonedGenerator", REPEATS, reports(*REPEATS), "warning", quick=CHECK),
    Row("faults:StaleEpoch", ("stale-epoch",), not_persistent, loader=PERSISTENT, quick=CHECK),
    Row("faults:LambdaTransform", NOT_PICKLABLE, forked_or_no_workers, "info", says="transform", quick=CHECK),
    Row("faults:LambdaTransform", NOT_PICKLABLE, no_workers, loader={"multiprocessing_context": "spawn"}, job={"start_method": "spawn"}),
    Row("faults:LastBatchOfOne", ("last-batch",), drops_last, job={"model": "variations:batch_norm", "batch_size": 16}, quick=CHECK),
    # The same faults where workers are worth having.
    slow("LockHeldAtFork", HANG, not_forked),
    slow("LockHeldFromThirdEpoch", HANG, not_forked_anew),
    slow("UnpicklableSample", HANG, no_workers),
    slow("SampleRequiresGrad", BAD_SAMPLE, no_workers),
    slow("DecoderSegfault", DEATH, None, known=AT_400),
    slow("StaleEpoch", ("stale-epoch",), restarts_workers, loader=PERSISTENT),
    slow("LeakPerSample", GROWTH, restarts_workers, TWO_GIB, loader=PERSISTENT),
    slow("HeavyWorkerState", MEMORY, under_the_limit, {"max_memory": "1000MiB"}),
    slow("CopyOnRead", MEMORY, under_the_limit, {"max_memory": "850MiB"}),
    # And where reads are so slow that batches are thinned.
    thinned("StaleEpoch", ("stale-epoch",), restarts_workers, "error", persistent_workers=True),
    thinned("ClonedGenerator", REPEATS, reports(*REPEATS), "warning"),
    thinned("SharedFileOffset", WRONG, at_most_one_worker, "error"),
    # Other faults of the same kinds.
    Row("variations:AugmentedUnshardedStream", WRONG, at_most_one_worker, job={"steps_per_epoch": 50}),
    Row("variations:StreamThatDrops", WRONG, at_most_one_worker, says="drop"),
    Row("variations:ShufflingStream", WRONG, at_most_one_worker, says="leave out", job={"args": {"when": "before"}}),
    Row("variations:SharedArchive", WRONG, at_most_one_worker, job={"args": {"guard": "unlocked"}}),
    Row("variations:ClonedAugmentation", REPEATS, reports(*REPEATS), "warning"),
    Row("variations:LeaksDescriptors", GROWTH, restarts_workers, says="descriptors", loader=PERSISTENT, prefix=FEW_DESCRIPTORS),
    Row("variations:LeaksOnRareSamples", GROWTH, restarts_workers, says="read before", loader=PERSISTENT, job=TWO_GIB),
    Row("variations:CachesEverything", GROWTH, None, known={"epoch": 1}, says="cache", job=TWO_GIB),
    Row("variations:DeadlocksAroundFork", HANG, no_workers, line="with self.lock", job={"args": {"hook": "after_in_child"}}),
    Row("variations:DeadlocksAroundFork", HANG, no_workers, line="with self.lock", job={"args": {"hook": "before"}}),
    Row("variations:SleepsForever", HANG, None, known=AT_400, says="blocked", job=IMPATIENT),
    Row("variations:HardExit", DEATH, None, known=AT_400, says="status 0"),
    Row("variations:SegfaultAfterLoggedError", DEATH, None, known=AT_400, says="SIGSEGV"),
    Row("variations:OneBadLabel", ("model-error",), None, job={"model": "variations:linear"}, quick=CHECK),
    Row("variations:BulkReads", BAD_SAMPLE, None, known=AT_500),
    Row("variations:split_with_segfault", DEATH, None, known={"index": 300}),
    sample("Stored", "prepend", MUTATED, restarts_workers, loader=PERSISTENT, quick=CHECK),
    sample("Stored", "mask", MUTATED, restarts_workers, loader={"num_workers": 0}),
    sample("Stored", "pop", MUTATED, restarts_workers, says="KeyError", loader=PERSISTENT),
    sample("Stored", "prepend", MUTATED, restarts_workers, "warning"),
    Row("sample_faults:SharedFileAndCounter", WRONG, at_most_one_worker),
    sample("Spoilt", "silence", NAN, None, known={"index": 777}, job=MASKED, quick=CHECK),
    sample("Spoilt", "zero", NAN, None, known={"index": 777}, job=MASKED),
    Row("sample_faults:Counting", ("stale-epoch",), not_persistent, loader=PERSISTENT),
    sample("ordered", "same-seed", ("repeated-order",), reports("repeated-order"), "warning"),
    Row("sample_faults:reseeded", REPEATS, reports(*REPEATS), "warning", line="def seed_by_number"),
    # Healthy datasets that look like them.
    *(sample("Stored", how, loader=PERSISTENT) for how in ("copy", "rounds", "rare")),
    sample("Spoilt", "missing-labels", job=MASKED),
    sample("Spoilt", "no-model"),
    sample("ordered", "distributed"),
    Row("sample_faults:CountingItself", loader=PERSISTENT),
    *(Row("sample_faults:LargeWithBoundedCache", pick=has_workers_that_fit, loader=PERSISTENT, job={**TWO_GIB, "args": {"entries": n}}, is_read_whole=False) for n in ("2000", "8000")),
    sample("ordered", "weighted", is_read_whole=False),
    Row("variations:HonestAugmentation"),
    Row("variations:RareOwnAugmentation"),
    Row("variations:SeededByWorker"),
    Row("variations:SharedEpoch", loader=PERSISTENT),
    Row("variations:RecentlyRead", loader=PERSISTENT, job=TWO_GIB),
    Row("variations:SlowToFillCache", pick=fed_by_workers, loader=PERSISTENT, job={**TWO_GIB, "num_workers": 2}, is_read_whole=False),
    Row("variations:MixesWithTheLastSample"),
    Row("variations:ShufflingStream", pick=fed_by_workers, job={"args": {"when": "after"}}),
    Row("variations:ShufflingStream", pick=fed_by_workers, loader={"num_workers": 10}, job={"args": {"when": "after"}, "num_workers": 10}),  # each has one label
    Row("variations:ShufflingStream", pick=fed_by_workers, job={"args": {"when": "with-replacement"}}),
    Row("variations:SharedArchive", pick=fed_by_workers, job={"args": {"guard": "locked"}}),
    Row("variations:OneSlowSample"),
    Row("variations:MappedFile", job={"max_memory": "900MiB"}),
    Row("variations:NoiseStream"),
    Row("variations:ConstantStream"),
    Row("variations:RefusesIdleWorkers", pick=one_worker_a_shard, job={"args": {"who": "idle"}}),
    Row("variations:RefusesIdleWorkers", pick=one_worker_a_shard, job={"args": {"who": "all"}}),
    Row("variations:NeedsAWorker", pick=workers),
]
# fmt: on


# What check finds without fork, where that differs. Nothing means that the fault is fork's own.
UNFORKED = {
    **dict.fromkeys(["LockHeldAtFork", "LockHeldFromThirdEpoch"], ()),
    "MappedFile": MEMORY,  # each worker is sent a copy of all of it
    **dict.fromkeys(["SharedFileOffset", "SharedArchive"], NOT_PICKLABLE),
    **dict.fromkeys(["DeadlocksAroundFork", "LambdaTransform"], NOT_PICKLABLE),
}
NOT_ON_WINDOWS = {
    **dict.fromkeys(["LockHeldAtFork", "LockHeldFromThirdEpoch", "DeadlocksAroundFork"], "it hooks into fork"),
    **dict.fromkeys(["DecoderSegfault", "split_with_segfault"], "ctypes turns the crash into an OSError"),
    "SegfaultAfterLoggedError": "there are no signals",
    "BlasOversubscription": "thread pools are not checked",
}  # fmt: skip
NOT_UNDER_WINE = {"RareHugeSample": "Wine keeps no peak of the commit charge"}


def numpy_blas():
    return np.show_config("dicts")["Build Dependencies"]["blas"]["name"]


def under(start_method, row):
    """Return the row as it is where workers start like this, or skip it."""
    names = row.name.split("-")
    reasons = (NOT_ON_WINDOWS if ON_WINDOWS else {}) | (NOT_UNDER_WINE if UNDER_WINE else {})
    for name in reasons.keys() & names:
        pytest.skip(reasons[name])
    if "OpenMPAfterFork" in names and start_method != "fork":
        pytest.skip("the fault is fork's own, and its threads may earn a warning")
    if "BlasOversubscription" in names and "openblas" not in numpy_blas():
        pytest.skip("torch caps MKL's pool in workers by itself")
    if row.prefix and ON_WINDOWS:
        pytest.skip("Windows has no /dev/shm, and no limit on descriptors")
    if start_method == "fork" and sys.version_info < (3, 14):
        return row
    job = {"start_method": start_method} | row.job
    if job.get("max_memory") == "2GiB" and start_method != "fork":  # leave as much room
        job["max_memory"] = "3GiB"
    row = replace(
        row, job=job, loader={"multiprocessing_context": job["start_method"]} | row.loader
    )
    return row if start_method == "fork" else unforked(row)


def unforked(row):
    names = row.name.split("-")
    if "SharedFileAndCounter" in names:  # it cannot have workers, and goes wrong without them
        return Row(
            row.target, NOT_PICKLABLE, None, loader=row.loader, job=row.job, profile_codes=MUTATED
        )
    for name in UNFORKED.keys() & names:
        pick = None if "num_workers" in row.job else no_workers  # the job may ask for workers
        codes = UNFORKED[name]
        return Row(
            row.target, codes, pick if codes else unrestricted, loader=row.loader, job=row.job
        )
    if row.says == "in epoch 1":  # it depends on torch's size
        return replace(row, says="for each sample")
    if "BlasOversubscription" in names:  # or starting the workers would be most of an epoch
        return replace(row, loader=row.loader | PERSISTENT)
    # Workers that take seconds to start may not be worth having, so ask for them.
    if row.codes == REPEATS or row.name.startswith("SlowToFeed-StaleEpoch"):
        return replace(row, job={"num_workers": 2} | row.job)
    return row


LONG = ("BlasOversubscription", "OneSlowSample")
NEED_WORKERS = (fed_by_workers, has_workers_that_fit, restarts_workers, one_worker_a_shard)


def rows_for(command):
    def marks(row):
        if command in row.quick:
            return [pytest.mark.real_pace] if row.name == "BoundedCache" else []
        is_long = command == "profile" and ("SlowToFeed" in row.name or row.pick in NEED_WORKERS)
        faults = pytest.mark.faults(weight=3 if is_long or row.name in LONG else 1)
        return [faults] if row.codes else [faults, pytest.mark.healthy]

    return [pytest.param(row, id=row.name, marks=marks(row)) for row in ROWS]


def assert_names_the_cause(row, finding):
    assert {key: finding.get(key) for key in row.known} == row.known
    assert finding["remedy"]
    if row.line:
        assert row.line in source_at(finding["location"])


@pytest.mark.parametrize("row", rows_for("check"))
def test_check(tmp_path, row, start_method):
    row = under(start_method, row)
    write_config(tmp_path, row.target, row.job, **row.loader)
    before = (tmp_path / "dltune.yaml").read_bytes()

    result = dltune(tmp_path, "check", "--json", prefix=row.prefix)

    assert result.status == int(bool(row.codes) and row.severity == "error"), result
    assert (tmp_path / "dltune.yaml").read_bytes() == before
    if not row.codes:
        assert [f for f in result.findings() if f["severity"] != "info"] == []
        assert (result.record["coverage"]["share"] == 1) == row.is_read_whole
        return
    found = [f for f in result.findings(*row.codes) if f["severity"] == row.severity]
    assert found, result
    assert row.says in found[0]["message"]
    assert_names_the_cause(row, found[0])


@pytest.mark.parametrize("row", rows_for("profile"))
def test_profile(tmp_path, row, start_method):
    row = under(start_method, row)
    write_config(tmp_path, row.target, row.job)
    options = ("--config", "dltune.yaml", "-o", "tuned.yaml", "--json")

    result = dltune(tmp_path, "profile", *options, prefix=row.prefix)

    assert result.status == int(row.pick is None), result
    assert (tmp_path / "tuned.yaml").exists() == (row.pick is not None)
    if row.pick is None:
        assert result.errors[0]["code"] in (row.profile_codes or row.codes), result
        assert_names_the_cause(row, result.errors[0])
        assert (tmp_path / "tuned.failed.json").read_text() == result.stdout
    else:
        assert not result.errors
        assert row.pick(result.record), result
        rehearsal = result.record["trials"][-1]
        assert (rehearsal["stage"], rehearsal["outcome"]) == ("rehearse", "ok")
        assert rehearsal["dataloader"] == result.record["dataloader"]
