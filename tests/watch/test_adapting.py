"""`run --adapt` changes the workers of real loaders, and never their batches."""

import json
import os
import signal
import sys
from types import SimpleNamespace

import pytest
import yaml
from real_runs import TWO_RANKS, alone, fed, findings, record, watched
from running import LAB, ROOT, SAMPLES, Run, dltune, faults_row, slow_row, wait_until
from torch.utils.data._utils.worker import _ResumeIteration

from autotune.core.record import load_record
from autotune.inside.adapting import known_torch
from autotune.inside.adapting.pool import WorkerPool
from autotune.report.charts import charts

SCRIPT = ROOT / "tests" / "scripts" / "to_adapt.py"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
GREW = "went from 1 to"


def digests(stdout):
    return sorted((json.loads(line) for line in stdout.splitlines()), key=str)


def told(folder):
    so_far = record(folder)
    return "\n".join([*so_far.get("notes", ()), *(one["message"] for one in so_far["findings"])])


def has_ended(run):
    return run.process.poll() is not None


def adapted(folder, arguments, *awaited, options=(), launcher=(), meanwhile=None, **rest):
    """Run it until dltune has told those texts. Return the result, and the digests alone."""
    script = [*launcher, SCRIPT, *arguments.split()]
    run = Run(
        folder, "run", "--adapt", *options, "--", sys.executable, *script, env=LOOPBACK, **rest
    )
    try:
        wait_until(lambda: all(one in told(folder) for one in awaited) or has_ended(run))
        if meanwhile:
            meanwhile(run)
    finally:
        (folder / "enough").touch()
        result = run.finish(15)
        print(result)
    assert result.status == 0 and "has failed (" not in result.stderr
    batches = digests(result.stdout)[0]["batches"]
    plain = dltune(folder, *script, "--instant", "--batches", batches, program=[], env=LOOPBACK)
    expected = digests(plain.stdout)
    assert sorted(one["order"] for one in digests(result.stdout)) == sorted(
        one["order"] for one in expected
    )
    return result, expected


def changes(folder):
    return [(one["before"], one["after"]) for one in record(folder)["run"]["worker_changes"]]


def test_a_loader_that_is_awaited_gets_workers_and_the_file_gives_them_to_the_next_run(tmp_path):
    def await_the_file(run):
        wait_until((tmp_path / "dltune.adapted.yaml").exists)

    result, _ = adapted(tmp_path, "plain", GREW, meanwhile=await_the_file)

    assert {code for code, _ in findings(tmp_path)} == {"adapted"}
    assert result.stderr.count("dltune: adapted: ") == len(changes(tmp_path))
    workers = yaml.safe_load((tmp_path / "dltune.adapted.yaml").read_text())["dataloader"][
        "num_workers"
    ]
    assert workers > 1 and not (tmp_path / "dltune.yaml").exists()
    command = sys.executable, SCRIPT, "plain", "--batches", 2
    again = dltune(tmp_path, "run", "dltune.adapted.yaml", "--", *command)
    assert f"num_workers={workers} (was 1)" in again.stderr


@pytest.mark.healthy
@pytest.mark.parametrize(
    ("arguments", "launcher"),
    [
        slow_row("plain --persistent --pin --samples 200", ()),
        faults_row("plain --start-method spawn --persistent", (), weight=4),
        faults_row("plain --start-method forkserver", (), weight=4),
        faults_row("plain", TWO_RANKS, weight=3),
        faults_row("counts", ()),
        faults_row("generator_of_each --samples 200", (), weight=2),
    ],
)
def test_it_grows_wherever_the_samples_stay_the_same(tmp_path, arguments, launcher):
    adapted(tmp_path, arguments, GREW, launcher=launcher)

    assert {severity for _, severity in findings(tmp_path)} == {"info"}


@pytest.mark.healthy
@pytest.mark.faults(weight=4)
@pytest.mark.parametrize("name", ["timm", "lightning", "trainer"])
def test_a_frameworks_loop_gets_workers_and_the_same_indices(tmp_path, name):
    pytest.importorskip({"trainer": "transformers"}.get(name, name))
    script = SCRIPT.with_name("to_adapt_in_a_framework.py")
    expected = dltune(tmp_path, script, name, "--instant", program=[]).stdout.split()[-1]

    result = dltune(tmp_path, "run", "--adapt", "--", sys.executable, script, name)

    assert (result.status, result.stdout.split()[-1]) == (0, expected), result
    assert changes(tmp_path)[0][1] > 2, result
    assert {severity for _, severity in findings(tmp_path)} == {"info"}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("curriculum", "depend on the count in `dataset.reads`"),
        slow_row("stream", "its own part of the stream"),
        faults_row("by_worker", "depend on the worker that reads them"),
        faults_row("mixes", "what reading leaves in `dataset.last`"),
        faults_row("shared_generator", "the same numbers from `dataset.rng`"),
        faults_row("changed_by_loop --persistent", "the loop has changed `dataset.scale`"),
        faults_row("takes_a_lock", "could not be read in a new process", weight=2),
        faults_row("plain --workers 0", "the same random numbers as the loop"),
    ],
)
def test_otherwise_it_changes_nothing_and_says_once_what_profile_could_gain(
    tmp_path, arguments, reason
):
    result, expected = adapted(tmp_path, arguments, reason)

    assert digests(result.stdout) == expected and not changes(tmp_path)
    assert result.stderr.count("`dltune profile` could make") == 1


@pytest.mark.parametrize("kind", [slow_row("steered_sampler"), faults_row("drawing_sampler")])
def test_a_sampler_that_follows_the_loop_is_not_drawn_further_ahead(tmp_path, kind):
    adapted(tmp_path, kind, "went from 1 to 2 workers", "drawn further ahead")


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        slow_row("few_slots", "raised IndexError"),
        faults_row("hangs_late", "delivered nothing", weight=2),
    ],
)
def test_a_new_worker_that_fails_does_not_fail_the_run(tmp_path, kind, reason):
    adapted(tmp_path, kind, f"a new worker has {reason}")


@pytest.mark.faults(weight=3)
def test_it_grows_only_within_the_limit_and_shrinks_under_pressure(tmp_path):
    def press(run):
        peak_mib = record(tmp_path)["measured"]["peak_host_bytes"] >> 20
        assert peak_mib < 0.85 * 1700
        (tmp_path / "pressing").write_text(str(1700 - peak_mib))
        (tmp_path / "pressing").rename(tmp_path / "press")
        wait_until(lambda: changes(tmp_path)[-1][1] < changes(tmp_path)[-1][0] or has_ended(run))

    awaited = GREW, "too near the limit of host memory"
    adapted(tmp_path, "heavy", *awaited, options=("--max-memory", "1700MiB"), meanwhile=press)

    assert "host memory had reached" in told(tmp_path)


@pytest.mark.parametrize(
    ("kind", "awaited"),
    [
        slow_row("no_workers", "went from 0 to"),
        faults_row("no_workers_then_changes", "the loop changes `dataset.scale`", weight=2),
    ],
)
def test_a_loader_without_workers_gets_some_after_an_epoch(tmp_path, kind, awaited):
    result, expected = adapted(tmp_path, f"{kind} --workers 0 --samples 160", awaited)

    assert digests(result.stdout) == expected and changes(tmp_path)[0][0] == 0


@pytest.mark.healthy
@pytest.mark.slow
def test_a_job_that_needs_no_change_stays_bit_for_bit(tmp_path):
    result, expected = adapted(
        tmp_path, "fed --workers 2 --batches 300", meanwhile=lambda run: run.process.wait()
    )

    assert digests(result.stdout) == expected and "dltune" not in result.stderr


@pytest.mark.parametrize(
    ("kind", "options", "prefix"),
    [
        slow_row("leaks", ("--max-memory", "1500MiB"), ()),
        faults_row("leaks_files", (), ("prlimit", "--nofile=700"), weight=2),
    ],
)
def test_a_worker_that_leaks_is_renewed_before_the_limit(tmp_path, kind, options, prefix):
    def await_several(run):
        wait_until(lambda: told(tmp_path).count("renewed") >= 3 or has_ended(run))

    adapted(tmp_path, kind, "renewed", options=options, prefix=prefix, meanwhile=await_several)

    assert record(tmp_path)["status"] == "ok"
    assert record(tmp_path)["measured"]["peak_host_bytes"] < 1500 << 20


@pytest.mark.slow
def test_training_goes_on_with_its_workers_if_the_watcher_dies(tmp_path):
    def kill_watcher(run):
        lock = str(tmp_path / ".dltune.run.json.lock")
        (watcher,) = (p for p in run.processes() if lock in (f.path for f in p.open_files()))
        os.kill(watcher.pid, signal.SIGKILL)

    adapted(tmp_path, "plain --samples 200", GREW, meanwhile=kill_watcher)


@pytest.mark.parametrize(
    ("fault", "seen"),
    [
        slow_row("sleep --once", ["hang", "recovered"]),
        faults_row("segfault --once", ["worker-death", "recovered"]),
        faults_row("slow-once --pause-s 6", ["hang", "recovered", "hang"], weight=2),
    ],
)
def test_it_replaces_stalled_workers_and_ends_no_run(tmp_path, fault, seen):
    expected = fed(alone(tmp_path, "--epochs 3"))

    result = watched(tmp_path, "--adapt --hang-timeout 2s", f"{fault} --at 2 --epochs 3")

    assert result.status == 0 and fed(result) == expected, result
    assert findings(tmp_path) == [(code, "warning") for code in seen], result


@pytest.mark.parametrize(
    "seeds",
    [
        ("0", "3"),
        pytest.param(("3", "15"), marks=pytest.mark.faults(weight=3)),
        pytest.param(("0", "1", "spawn"), marks=pytest.mark.faults(weight=5)),
    ],
    ids="-".join,
)
def test_resizes_renewals_and_kills_at_random_moments_change_no_batch(tmp_path, seeds):
    result = dltune(tmp_path, LAB / "random_changes.py", *seeds, program=[])

    assert result.status == 0, result
    assert result.record["runs"] == int(seeds[1]) - int(seeds[0])


def test_a_late_answer_to_the_start_of_an_epoch_is_no_batch():
    iterator = SimpleNamespace(_workers=[], _index_queues=[])
    pool = WorkerPool(iterator, SimpleNamespace(heartbeats=None, living={}), None)

    assert pool.accept(iterator, _ResumeIteration(None), None) is None


def test_an_iterator_with_insides_that_it_does_not_know_is_only_watched(monkeypatch):
    assert known_torch.is_known()

    def _try_put_index(self):
        self._credits -= 1

    monkeypatch.setattr(known_torch.WorkersIterator, "_try_put_index", _try_put_index)

    assert not known_torch.is_known()


@pytest.mark.slow
def test_on_such_a_torch_the_run_says_so_and_goes_on(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, types\n"
        "unknown = types.SimpleNamespace(is_known=lambda: False, new_worker=None)\n"
        f"sys.modules['{known_torch.__name__}'] = unknown\n"
    )
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}

    result = watched(tmp_path, "--adapt", "--epochs 2", env=env)

    assert result.status == 0 and result.stderr.count("so it only watches") == 1, result
    assert record(tmp_path)["run"]["epoch"] == 2 and not changes(tmp_path)


def test_each_change_is_marked_on_the_reports_timelines():
    pictures = dict(charts(load_record(SAMPLES / "adapted.run.json")))
    plain = dict(charts(load_record(SAMPLES / "0114c29.run.json")))

    assert "renewed" in pictures["Memory over the run"]
    assert "renewed" not in plain["Memory over the run"]


def test_watch_only_is_refused_with_it(tmp_path):
    result = dltune(tmp_path, "run", "--adapt", "--watch-only", "--", "true")

    assert result.status == 2 and "Drop one" in result.stderr
