"""Memory that rises for long, views, loaders that pile up and confined workers, in real processes.

`make faults` runs every row, and `make test-slow` those marked `quick`.
"""

import json
import os
import shutil
import sys
from dataclasses import dataclass, field

import pytest
from running import ROOT, SMALL_SHM, dltune, source_at

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork and affinities")
PERSISTENT, NO_WORKERS, CLIPS = {"persistent_workers": True}, {"num_workers": 0}, {"batch_size": 4}
UNBATCHED = {"batch_size": None}
CPUS = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else [0]
ONE_CPU = ["taskset", "-c", str(CPUS[0])]
BINDING = {"OMP_PROC_BIND": "true"}
NO_GAPS = {"MALLOC_MMAP_THRESHOLD_": "1048576"}  # large tensors would fragment the workers' heaps


@dataclass
class Row:
    what: str  # a target in rising_memory.py with its arguments, or a script with its own
    codes: tuple = ()  # any of these, and nothing else
    severity: str = "error"
    says: tuple = ()
    line: str = ""
    loader: dict = field(default_factory=dict)
    job: dict = field(default_factory=dict)
    prefix: tuple = ()
    env: dict = field(default_factory=dict)
    quick: bool = False

    @property
    def name(self):
        return " ".join([self.what, *self.loader, *self.env, *self.prefix[:1]])


def confined(what, *says, **rest):
    return Row(what, ("oversubscription",), "warning", ("affinity", "1 core", *says), **rest)


MEMORY, GROWTH, SHARED = ("host-memory", "growth"), ("growth",), ("shared-memory",)
ONE_GIB, FEW_EPOCHS = {"max_memory": "1GiB"}, {"epochs": 3}
ONE_SMALL_EPOCH = {"epochs": 1, "max_memory": "1800M"}

# fmt: off
FAULTS = [
    Row("Buffered entries=3000", MEMORY, says=("shuffle", "`pool`", "3,000"), line="pool.append"),
    Row("Buffered entries=3000", MEMORY, says=("shuffle",), loader=NO_WORKERS, job=ONE_GIB),
    Row("Buffered how=at_once entries=3000", MEMORY, says=("shuffle", "`pool`"), job=ONE_GIB, quick=True),
    Row("Buffered how=endless kib=128", MEMORY, says=("`history`",), line="history[number]"),
    Row("Cached entries=100000", MEMORY, says=("`Cached.cache`", "100,000"), line="self.cache[index] ="),
    Row("Cached how=decode entries=0", GROWTH, says=("`Cached.read`",), line="def decode"),
    Row("Cached entries=2000 leaks=4", GROWTH, says=("`Cached.log`",), line="self.log.append", loader=PERSISTENT),
    Row("clips", SHARED, says=("sample['clip']", "147 KiB", "21.5 MiB", "clone"), line="__getitem__", loader=CLIPS, prefix=SMALL_SHM, quick=True),
    Row("clips", ("host-memory",), says=("clone",), loader=CLIPS, job={"max_memory": "800MiB"}),
    Row("clips frames=200", SHARED, "warning", says=("clone",), loader=CLIPS, job=FEW_EPOCHS, env=NO_GAPS),
    Row("clips how=cloned", ("host-memory",), says=("fragmentation", *NO_GAPS), loader=CLIPS),
    Row("validation_loaders.py loaders", GROWTH, says=("4 after epoch 2", "`runner.prepared`"), line="# loaders"),
    Row("validation_loaders.py iterators", GROWTH, says=("iterator", "`runner.prepared`"), line="# iterators"),
    Row("stream_decoded_buffer.py", MEMORY, says=("shuffle",), job=ONE_SMALL_EPOCH),
    Row("clip_views.py", SHARED, says=("clone",), loader=CLIPS, job=FEW_EPOCHS, prefix=SMALL_SHM),
    Row("shuffles_after_loader.py 4000", GROWTH, says=("shuffle", "ran out"), loader=UNBATCHED),
    confined("pinned how=together", "set in the worker", line="def onto_the_first_cpu", job=FEW_EPOCHS, quick=True),
    confined("pinned how=trainer", "inherit"),
    confined("validation_loaders.py dropped", "inherit", "OMP_PROC_BIND", env=BINDING),
]
HEALTHY = [
    Row("Buffered entries=300"),
    Row("Buffered entries=20000 kib=16", loader=PERSISTENT),
    Row("Buffered entries=100000 kib=128 samples=7000"),
    *(Row(f"Cached how={how}", loader=PERSISTENT) for how in ("ordered", "decode", "remembered")),
    *(Row(f"Cached how={how} entries=4000") for how in ("decode", "counted")),
    Row("Cached entries=10000", loader=NO_WORKERS),
    *(Row(f"clips how={how}", loader=CLIPS, job=FEW_EPOCHS, prefix=SMALL_SHM, env=NO_GAPS) for how in ("cloned", "stacked")),
    *(Row(f"validation_loaders.py {how}") for how in ("dropped", "last_two")),
    Row("shuffles_after_loader.py 200", loader=UNBATCHED, env=NO_GAPS),
    Row("ok_stream_buffer.py", job=ONE_SMALL_EPOCH),
    Row("pinned how=apart"),
    Row("pinned how=free", prefix=ONE_CPU),
    Row("validation_loaders.py dropped", job={"under": ONE_CPU}, env={"TASKSET": "in the command"}),
]
# fmt: on


def run(folder, row, *arguments):
    if "oversubscription" in row.codes and len(CPUS) < 2:
        pytest.skip("one CPU is all that there is")
    name, *words = row.what.split()
    job = {"max_memory": "2GiB", **row.job}
    if name.endswith(".py"):
        shutil.copy(ROOT / "tests" / "scripts" / "cases" / name, folder)
        job["command"] = [*job.pop("under", ()), sys.executable, name, *words]
    else:
        job |= {"target": f"rising_memory:{name}", "device": "cpu"}
        job["args"] = dict(word.split("=") for word in words)
    loader = {"batch_size": 16, "num_workers": 2, **row.loader}
    (folder / "dltune.yaml").write_text(json.dumps({"dataloader": loader, "job": job}))
    return dltune(folder, *arguments, "--json", prefix=row.prefix, env=row.env)


def alarms(result):
    return [finding for finding in result.findings() if finding["severity"] != "info"]


def rows(listed):
    return [
        pytest.param(
            row, id=row.name, marks=pytest.mark.slow if row.quick else pytest.mark.faults(weight=2)
        )
        for row in listed
    ]


@pytest.mark.parametrize("row", rows(FAULTS))
def test_a_fault_gets_its_verdict(tmp_path, row):
    result = run(tmp_path, row, "check")

    assert result.status == int(row.severity == "error"), result
    assert alarms(result) and {one["code"] for one in alarms(result)} <= set(row.codes), result
    finding = alarms(result)[0]
    assert all(words in finding["message"] + finding["remedy"] for words in row.says), result
    assert not row.line or row.line in source_at(finding["location"]), result


@pytest.mark.healthy
@pytest.mark.parametrize("row", rows(HEALTHY))
def test_a_look_alike_passes(tmp_path, row):
    result = run(tmp_path, row, "check")

    assert (result.status, alarms(result)) == (0, []), result
    record = result.record
    assert record["projected_host_bytes"][0][1] >= record["measured"]["peak_host_bytes"]
    assert len(record.get("workers", ())) == record["dataloader"]["num_workers"]


PROFILE = ("profile", "--config", "dltune.yaml", "-o", "tuned.yaml")


@pytest.mark.faults(weight=4)
def test_profile_picks_no_more_workers_than_have_room_for_their_buffers(tmp_path):
    """Each buffer takes 750 MiB, so only one fits."""
    result = run(tmp_path, Row("Buffered entries=1500", job={"num_workers": "1..2"}), *PROFILE)

    assert (result.status, result.record["dataloader"]["num_workers"]) == (0, 1), result


@pytest.mark.faults(weight=2)
def test_profile_names_the_affinity_and_asks_for_nothing_else(tmp_path):
    job = {"model": "rising_memory:linear", "batch_size": 16}

    result = run(tmp_path, confined("pinned how=trainer", job=job), *PROFILE)

    assert "affinity" in result.findings("oversubscription")[0]["message"], result
    assert not (result.record["needs"] or result.record["hotspots"]), result


@pytest.mark.slow
@pytest.mark.skipif(len(CPUS) < 2, reason="one CPU is all that there is")
@pytest.mark.parametrize(("under", "codes"), [([], ["oversubscription"]), (ONE_CPU, [])])
def test_run_records_each_workers_cpus_and_warns_unless_the_job_was_started_so(
    tmp_path, under, codes
):
    code = "import rising_memory as lab; lab.train_until_watched(lab.pinned('trainer', 2))"

    result = dltune(tmp_path, "run", "--", *under, sys.executable, "-c", code)

    record = json.loads((tmp_path / "dltune.run.json").read_text())
    assert [finding["code"] for finding in record["findings"]] == codes, result
    assert [worker["cpus"] for worker in record["workers"]] == [str(CPUS[0])] * 2
