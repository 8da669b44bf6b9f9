"""The race at full size, on the fake Runner: slow reads, slow baselines, limits and neighbours."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import optuna
import pytest
from fake_runner import context_for, pick_of, tune
from running import SAMPLES
from world import World

import autotune
from autotune.core.answers import TrialFailed
from autotune.core.errors import UsageError
from autotune.core.finding import Cause
from autotune.core.units import GIB, MIB
from autotune.report import gains
from autotune.stages.profile import profile
from autotune.stages.search.probe import probe
from autotune.stages.search.race import Race
from autotune.tune.study import CostModelSampler, Study, to_params
from autotune.wire.frames import Raised
from autotune.wire.heartbeat import Phase
from autotune.wire.replies import RankError
from autotune.wire.requests import Measure, TimeStep
from autotune.wire.settings import Settings

OBJECTS = World(
    cpu_s=1e-4, wait_s=0.05, stall_every=150, stall_s=1.2, samples=2_000_000,
    launch_s=0.01, step_s_per_sample=0.0014,
)  # fmt: skip


def share(world, record):
    return world.samples_per_s(pick_of(record)) / world.best_rate()


def warnings(record):
    return {one.code: one for one in record.findings if one.severity == "warning"}


@pytest.mark.parametrize("seed", range(4))
def test_rare_slow_reads_do_not_make_the_pick_a_matter_of_luck(seed):
    world = replace(OBJECTS, seed=seed)

    record = tune(world)

    assert share(world, record) >= 0.95
    assert record.measured.samples_per_s == pytest.approx(world.samples_per_s(pick_of(record)), 0.1)
    assert record.duration_s < 100


def test_a_baseline_that_has_clearly_lost_is_predicted_and_said_to_be():
    record = tune(OBJECTS)

    assert all(trial.dataloader["num_workers"] for trial in record.trials)
    truth = OBJECTS.samples_per_s(Settings(32))
    assert record.measured.baseline_samples_per_s == pytest.approx(truth, 0.15)
    assert "baseline's predicted" in gains.speed(record)
    assert gains.time_saved(record).startswith("a predicted")


def test_storage_that_thrashes_gets_fewer_workers_than_were_predicted():
    world = World(cpu_s=4e-4, wait_s=0.007, readers_before_thrashing=2, thrash_power=1.3)

    assert share(world, tune(world)) >= 0.9


def test_loading_that_overlaps_an_asynchronous_step_needs_no_worker():
    world = World(cpu_s=0.002, launch_s=0.1, host_share=0.05)

    assert not tune(world).dataloader["num_workers"]
    assert tune(replace(world, host_share=1.0)).dataloader["num_workers"]


@pytest.mark.parametrize("crowded_s", [(3, 4), (4, 7), (0, math.inf)])
def test_a_neighbour_is_waited_out_or_named(crowded_s):
    world = World(crowded_s=crowded_s)

    record = tune(world)

    if crowded_s[1] == math.inf:
        assert "Other programs" in warnings(record)["noisy"].message
    else:
        assert share(world, record) >= 0.97 and not record.findings


@pytest.mark.parametrize("seed", range(8))
def test_a_neighbour_that_comes_and_goes_does_not_cost_speed(seed):
    begins_s = 0.75 * (seed % 4)
    world = World(seed, wait_s=0.008, crowded_s=(begins_s, begins_s + 3), crowded_every_s=6)

    assert share(world, tune(world)) >= 0.95


def test_workers_are_tried_while_the_model_waits_whatever_is_predicted():
    record = tune(World(cpu_s=0.00001, launch_s=0.0005, step_s_per_sample=0.0))

    assert record.dataloader["num_workers"] or "not tried" not in record.reasons["num_workers"]


@pytest.mark.parametrize(("shm_bytes", "is_limited"), [(64 * MIB, True), (8 * GIB, False)])
def test_a_small_dev_shm_that_costs_speed_is_named_with_the_size_to_ask_for(shm_bytes, is_limited):
    world = World(shm_bytes=shm_bytes, sample_bytes=600_000)

    found = warnings(tune(world))

    assert list(found) == ["shared-memory"] * is_limited
    if is_limited:
        asked_mib = int(found["shared-memory"].remedy.split("=")[1].removesuffix("m."))
        assert share(world, tune(replace(world, shm_bytes=asked_mib * MIB))) >= 0.95


def test_replacing_unsafe_settings_of_the_users_says_what_that_costs():
    own = Settings(32).but(num_workers=16, persistent_workers=True)

    record = tune(World(own_settings=own, shards=16, is_unsharded=True))

    (note,) = (note for note in record.notes if "Your own settings" in note)
    assert "wrong-data" in note and "measured 8" in note and note.endswith("% slower.")
    assert gains.time_saved(record) is None


def test_the_study_holds_every_trial_and_prunes_those_that_drop_out():
    context = context_for(World(own_settings=Settings(32).but(num_workers=4))).started()
    race = Race(context, probe(context), study := Study())

    race.run(0)
    race.measure_baseline(race.space.own)

    told = study.optuna.trials
    assert [one.params["num_workers"] for one in told] == [
        one.dataloader["num_workers"] for one in context.log.trials
    ]
    pruned = [one for one in told if one.state is optuna.trial.TrialState.PRUNED]
    assert [one.params["num_workers"] for one in pruned] == [4]
    assert study.optuna.best_params["num_workers"] == race.winner().num_workers


def test_what_optunas_sampler_gives_is_what_runs(monkeypatch):
    chosen = Settings(32).but(num_workers=3, prefetch_factor=5)
    monkeypatch.setattr(CostModelSampler, "sample_relative", lambda *_: to_params(chosen))
    context = context_for(World()).started()

    Race(context, probe(context), Study()).run(0)

    assert {Settings(**trial.dataloader) for trial in context.log.trials} == {chosen}


def test_a_resumed_search_knows_all_that_its_trials_showed():
    """The workers take far more memory than the probe could see."""
    context = context_for(World(worker_bytes=3 * GIB, wait_s=0.004)).started()
    first = Race(context, found := probe(context), study := Study())
    first.run(0)
    study.optuna.enqueue_trial(to_params(Settings(32)))  # and then it was killed

    resumed = Race(context, found, reopened := Study(study.optuna._storage))
    resumed.resume()

    assert resumed.space == first.space and resumed.measured == first.measured
    assert resumed.space.model.reader_bytes > 2 * GIB
    assert reopened.optuna.trials[-1].state is optuna.trial.TrialState.FAIL


def test_a_journal_of_the_release_is_resumed(tmp_path):
    """Its search met a hang, had measured spawned workers, and was stopped in the rehearsal."""
    journal, asked = Path(shutil.copy(SAMPLES / "0114c29.journal", tmp_path)), []
    versions = repr({"dltune": autotune.__version__})
    journal.write_text(journal.read_text().replace("{'dltune': '0.1.0'}", versions))

    record = tune(World(hangs_when_forked=True), journal, resume=True, before=asked.append)

    kept = [(one.outcome, one.samples_per_s) for one in record.trials if not one.duration_s]
    assert kept[:3] == [("hang", None), ("ok", 2085.79), ("ok", 2085.84)]
    assert record.dataloader["multiprocessing_context"] == "spawn" and "hang" in warnings(record)
    assert not any(isinstance(request, TimeStep) for request in asked)


def test_optuna_4_lacks_constraints_and_is_enough(monkeypatch):
    for kind in optuna.Trial.__mro__[:2]:
        monkeypatch.delattr(kind, "set_constraint", raising=False)

    assert tune(World(hangs_when_forked=True)).status == "ok"


def test_compiling_does_not_stop_the_ladder():
    """A compilation takes 60 s."""
    context, compiled = context_for(World(fixed_batch=None, launch_s=0.2), compile=True), []

    def compile_once_a_size(request):
        if isinstance(request, TimeStep) and not request.eager:
            compiled.append(request.batch_size)
            context.runner._spend(60, is_starting=True)

    context.runner.before = compile_once_a_size

    assert probe(context.started()).batch_sizes == (512, 1024)
    assert compiled == [1024]


@pytest.mark.parametrize("fails_above", [0, 64])
def test_a_missing_cudnn_engine_is_a_lack_of_memory_only_if_small_batches_work(fails_above):
    text = "RuntimeError: FIND was unable to find an engine to execute this computation"
    symptom = RankError(0, Raised(text, ()), Phase.STEPPING)

    def fail(request):
        size = request.batch_size if isinstance(request, TimeStep) else 0
        if (request.settings.batch_size if isinstance(request, Measure) else size) > fails_above:
            raise TrialFailed(Cause("device-memory", "", "", symptom=symptom))

    world = World(fixed_batch=None, launch_s=0.2)
    if fails_above:
        assert tune(world, before=fail).dataloader["batch_size"] <= fails_above
    else:
        with pytest.raises(UsageError, match="cuDNN has no kernel"):
            tune(world, before=fail)


def test_own_settings_get_their_run_once_the_predicted_ones_disappoint():
    """Storage thrashes, so the user's few workers beat the many that the probe suggests."""
    own = Settings(32, pin_memory=True).but(num_workers=4, persistent_workers=True)
    world = World(wait_s=0.016, readers_before_thrashing=3, thrash_power=1.5, own_settings=own)

    record = tune(world)

    assert own.dataloader() in [trial.dataloader for trial in record.trials]
    assert world.samples_per_s(pick_of(record)) >= world.samples_per_s(own)


@pytest.mark.parametrize("thrashes", [True, False])
def test_dozens_of_workers_get_a_trial_only_if_a_brief_read_shows_that_storage_bears_them(thrashes):
    world = World(wait_s=0.016, cpu_s=0.001, fixed_batch=256, samples=1_000_000)
    world = replace(world, readers_before_thrashing=4 if thrashes else math.inf, thrash_power=1.2)

    record = tune(world)

    assert (record.trials[0].dataloader["num_workers"] > 24) != thrashes
    assert share(world, record) >= 0.95 and record.duration_s < 150


def test_own_settings_run_even_if_the_search_has_used_its_time():
    own = Settings(32, pin_memory=True).but(num_workers=16, persistent_workers=True)
    context = context_for(World(own_settings=own)).started()
    race = Race(context, probe(context), Study())
    race.run_trial(own.but(num_workers=6))

    race.give_own_settings_their_run()

    assert race.winner() == own


@pytest.mark.parametrize("seed", range(4))
def test_spawned_workers_are_started_once_for_all_the_runs_of_their_settings(seed):
    world = World(cpu_s=1e-4, wait_s=0.004, samples=20_000, worker_start_s=6, noise=0.05, seed=seed)
    context = context_for(world, start_method="spawn")

    record = profile(context)

    pools, runs = context.runner.pools, context.runner.requests
    assert len(set(pools)) == len(pools) < sum(isinstance(one, Measure) for one in runs) - 1
    assert share(world, record) >= 0.95


@pytest.mark.parametrize(("method", "is_cold"), [("spawn", True), ("fork", False)])
def test_workers_that_every_epoch_spawns_are_not_started_beforehand_too(method, is_cold):
    world = World(cpu_s=1e-4, wait_s=0.004, samples=20_000, worker_start_s=1)
    context = context_for(world, start_method=method, persistent_workers=False, num_workers=4)

    profile(context)

    timed = [one for one in context.runner.requests if isinstance(one, Measure)]
    assert {one.from_cold for one in timed if one.settings.num_workers} == {is_cold}
