"""`profile`: the stages in order."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from autotune.core.answers import TrialFailed
from autotune.core.errors import OutOfTime
from autotune.core.finding import Cause, Origin, errors_in
from autotune.core.record import Record, Status
from autotune.core.sameness import Doubt
from autotune.core.units import format_size
from autotune.stages import control, optimizer_batch
from autotune.stages.bad_samples import require_sound_setup, with_files
from autotune.stages.build_record import build_record
from autotune.stages.context import Context
from autotune.stages.longest import look_up
from autotune.stages.rehearsal.data import NOTED_EPOCHS, noted_epoch
from autotune.stages.rehearsal.epochs import causes_in
from autotune.stages.rehearsal.rehearse import Rehearsal
from autotune.stages.rehearsal.result import NO_OPTIMIZER_STEP, RehearsalCutShort, RehearsalResult
from autotune.stages.rehearsal.sameness import SamenessCheck
from autotune.stages.search import choice, evidence, job_figures, own_words
from autotune.stages.search.advise import Adviser
from autotune.stages.search.journal import new_study, origin, resumed_study, what_changed
from autotune.stages.search.probe import Probe, probe, with_steps
from autotune.stages.search.race import Race
from autotune.stages.search.relaunching import RelaunchingSearch
from autotune.stages.search.whole_job import Verdict, WholeJob
from autotune.tune.batch_sizes import allowed_sizes
from autotune.wire.settings import Settings

_REHEARSAL_STEPS = 5
# In multiples of the time that the rehearsal is expected to take, with its launch.
_KEPT_FROM_PROFILING, _KEPT_FROM_SEARCH = 1.5, 1.3
_LEFT_BEFORE_SEARCH, _LEFT_DURING_SEARCH = 2.2, 1.5  # as shown to the user
_MAX_KEPT_SHARE = 0.5  # of the time that is left
_FOR_A_WHOLE_READ = 2.5  # times its length, to leave enough for the rest
_OUT_OF_TIME = (
    "The budget ended before any settings were verified. "
    "Run again with a larger --budget, and --resume to keep what was measured."
)
_PROBE = TypeAdapter(Probe)


def profile(context: Context, journal: Path | None = None, resume: bool = False) -> Record:
    def stages(context: Context) -> Record:
        if context.setup.job.relaunch:
            return RelaunchingSearch(context).run()
        return _Profile(context).run(journal, resume)

    return control.with_fallback("profile", context, stages)


def _failures(result: RehearsalResult, can_shrink: bool, can_drop_workers: bool) -> list[Cause]:
    """Return the errors, or else the warnings that other allowed settings would avoid."""
    found = result.findings
    tight = [one for one in found if one.code == "device-memory" and can_shrink]
    # Workers only cost time where the loop restarts them for each batch.
    restarts = [one for one in found if one.code == "loader-restarts" and can_drop_workers]
    return errors_in(found) or tight or [one for one in restarts if one.origin is Origin.SENDING]


def _can_shrink(race: Race, pick: Settings) -> bool:
    return any(size < (pick.batch_size or 0) for size in race.space.batch_sizes)


def _lack_of_headroom(race: Race, result: RehearsalResult) -> list[Cause]:
    if (used_bytes := result.peak.peak_bytes) <= race.space.step_limit_bytes:
        return []
    what = f"The peak of {format_size(used_bytes)} leaves under 10% of host memory free."
    advice = "Use a smaller batch: a larger sample could end the run."
    return [Cause("host-memory", what, advice, severity="warning", used_bytes=used_bytes)]


class _Unproven(Exception):
    """Nothing has failed, but what could has not been seen."""

    def __init__(self, why: str) -> None:
        self.why = why


class _Profile:
    """Holds each stage's result, so that there is a record however far the run gets."""

    def __init__(self, context: Context) -> None:
        self._context, self._log, self._budget = context, context.log, context.budget
        self._probe: Probe | None = None
        self._race: Race | None = None
        self._rehearsal: RehearsalResult | None = None
        self._rehearsed: Settings | None = None
        self._rehearsals: dict[Settings, Rehearsal] = {}
        self._verdict: Verdict | None = None
        self._adviser: Adviser | None = None
        self._has_checked_workers = False

    def run(self, journal: Path | None, resume: bool) -> Record:
        try:
            race = self._prepare(journal, resume)
            if pick := self._find_safe_winner(race):
                return self._record("ok", pick)
            causes = [] if race.avoided else [choice.nothing_fits(race.space, self._context.setup)]
            return self._record("unsafe", causes=causes)
        except _Unproven as unproven:
            return self._record(
                "inconclusive", causes=list(self._found_in_rehearsal()), why=unproven.why
            )
        except TrialFailed as failed:
            return self._record("unsafe", causes=[failed.cause])
        except OutOfTime as ended:
            if isinstance(ended, RehearsalCutShort):
                self._rehearsal = ended.result
            found = list(self._found_in_rehearsal())
            return self._record("unsafe" if errors_in(found) else "inconclusive", causes=found)
        except BaseException as error:
            goes_on = isinstance(error, control.Overruled) or getattr(error, "may_be_ours", False)
            if journal and self._log.trials and not goes_on:
                self._log.tell("The trials so far are kept. Add --resume to continue the search.")
            raise

    def _found_in_rehearsal(self) -> Iterator[Cause]:
        """Yield what the search has not yet learnt from the last rehearsal, when time is up."""
        learnt = {cause.code for _, cause in self._race.avoided} if self._race else set()
        for cause in self._rehearsal.findings if self._rehearsal else ():
            if cause.code in learnt:
                continue
            if cause.origin in (Origin.LOADING, Origin.TRAINER) or cause.severity == "info":
                yield cause
            else:  # other settings may avoid it
                yield cause.but(severity="warning", tried_settings=self._rehearsed)

    def _prepare(self, journal: Path | None, resume: bool) -> Race:
        self._log.begin("probe")
        asked = self._context.setup.job  # before a script has shown its number of ranks
        earlier = resumed_study(journal, asked) if resume else None
        remembered = earlier and earlier.recall("probe")
        if resume and not remembered:
            self._log.tell("There is nothing to resume, so the search starts from the beginning.")
        self._context = context = optimizer_batch.for_search(self._context.started())
        try:
            kept = _PROBE.validate_python(remembered) if remembered else None
            if earlier and kept and (change := what_changed(context, earlier, kept)):
                self._log.tell(f"{change}, so the search starts from the beginning.")
                earlier = remembered = kept = None
            found = kept or probe(context)
        except TrialFailed as failed:
            require_sound_setup(context, failed.cause)
            raise
        self._probe = found
        # Replace the journal only now, so that a mistyped command does not lose an earlier search.
        study = earlier or new_study(journal, asked)
        self._race = race = Race(context, found, study)
        self._adviser = Adviser(context, race, found.warms_whole)
        self._log.begin("predict")
        if found.reads_need_a_worker:
            context.runner.pose_as_worker()
        if remembered:
            race.resume()
        else:
            race.begin()
            found = replace(found, model=replace(found.model, shards=race.space.model.shards))
            study.remember("origin", origin(context.setup))
            study.remember("probe", _PROBE.dump_python(found, mode="json"))
        return race

    def _find_safe_winner(self, race: Race) -> Settings | None:
        whole_job = WholeJob(self._context, race)
        while pick := self._find_winner(race):
            result, failures = self._try(race, pick)
            if not failures and race.space.doubt_about(pick):
                race.warned_of += [(pick, one.cause) for one in result.doubts if one.cause]
                continue
            if not failures:
                self._require_evidence(race, pick, result)
                pick = self._keeping_the_cache(race, pick, result)
                verdict = whole_job.judge(pick, self._rehearsals[pick], self._rehearsal or result)
                if verdict.fault:
                    race.learn(verdict.fault.but(epoch=None), pick)
                    continue
                if not verdict.gains:
                    race.keep_own()
                    continue
                self._verdict, self._rehearsal = verdict, verdict.rehearsal
                return pick
            # Learn from growth if there was any: it says why memory ran out.
            failure = max(failures, key=lambda one: one.code == "growth")
            can_shrink = _can_shrink(race, pick) and race.space.is_too_large_a_batch(failure, pick)
            race.learn(failure, pick)
            shapes_vary = result.longest or result.lengths
            if can_shrink and shapes_vary:
                self._fit_to_longest(race, result)
        return None

    def _require_evidence(self, race: Race, pick: Settings, result: RehearsalResult) -> None:
        setup = self._context.setup
        if result.lacks_optimizer_step:
            raise _Unproven(NO_OPTIMIZER_STEP)
        if note := evidence.unknown_accumulation_note(setup, pick):
            raise _Unproven(note)
        if evidence.lacks_worst_batch(setup, pick, result):
            read_s = self._whole_read_s(race, pick)
            budget_s = read_s and self._budget.elapsed_s + _FOR_A_WHOLE_READ * read_s
            raise _Unproven(evidence.no_worst_batch_note(setup, pick, budget_s))

    def _whole_read_s(self, race: Race, pick: Settings) -> float | None:
        samples = race.epoch_samples(pick)
        sample_s = race.space.model.read_s_per_sample(pick.num_workers)
        return samples and samples * sample_s + self._expected_s(race, pick)

    def _try(self, race: Race, pick: Settings) -> tuple[RehearsalResult, list[Cause]]:
        """Rehearse the settings. Return the result, and what of it rules them out."""
        self._log.begin("rehearse", self._rehearsal_s(race, pick))
        self._rehearsed, self._rehearsal = pick, None
        self._rehearsal = result = self._rehearse(race, pick)
        can_drop_workers = race.space.allows(pick.but(num_workers=0))
        failures = _failures(result, can_shrink := _can_shrink(race, pick), can_drop_workers)
        failures = failures or (_lack_of_headroom(race, result) if can_shrink else [])
        self._log.add_trial(pick, next(iter(failures), None))
        race.add_doubts(result.doubts)
        return result, failures

    def _keeping_the_cache(self, race: Race, pick: Settings, result: RehearsalResult) -> Settings:
        """Let workers persist if they fill a cache: no trial is long enough to gain from that."""
        twin, space = replace(pick, persistent_workers=True), race.space
        is_free = "persistent_workers" not in space.frozen_knobs and space.allows(twin)
        if not (result.lost_cache and is_free):
            return pick
        with contextlib.suppress(OutOfTime, TrialFailed):
            if race.measurements_of(twin) or race.run_trial(twin):
                of_twin, failures = self._try(race, twin)
                has_grown = any(one.code == "growth" for one in of_twin.findings)
                if not (failures or has_grown or race.space.doubt_about(twin)):
                    race.space = replace(race.space, kept_cache=result.lost_cache.path)
                    return twin
        self._rehearsed, self._rehearsal = pick, result
        return pick

    def _fit_to_longest(self, race: Race, failed: RehearsalResult) -> None:
        """Try the batch sizes again on longer samples: the next size down may fail too."""
        context, sizes = self._context, race.space.batch_sizes
        sizes = tuple(size for size in sizes if size <= race.space.max_batch_size)
        if not (self._probe and sizes and context.setup.workload.forms_batches):
            return
        if longest := failed.longest or look_up(context, failed.lengths):
            allowed = allowed_sizes(context.setup)
            climbed = sorted({*sizes, *(size for size in allowed if size < max(sizes))})
            ruled_out = [row for row in self._probe.rows if row.batch_size > max(sizes)]
            found = with_steps(context, self._probe, climbed, longest)
            self._probe = replace(found, rows=(*found.rows, *ruled_out))
            race.adopt_sizes(self._probe)

    @property
    def _allowance_s(self) -> float:
        on_cpu = self._context.setup.workload.device.kind == "cpu"
        pace = self._context.pace
        return pace.profile_on_cpu_s if on_cpu else pace.profile_on_accelerator_s

    def _rehearsal_s(self, race: Race, settings: Settings) -> float:
        return self._allowance_s + _REHEARSAL_STEPS * race.space.model.step_s(settings)

    def _expected_s(self, race: Race, settings: Settings) -> float:
        return self._rehearsal_s(race, settings) + self._context.setup.start_s

    def _find_winner(self, race: Race) -> Settings | None:
        log, budget = self._log, self._budget
        if not (candidates := race.space.candidates()):
            return None
        likely = max(candidates, key=race.space.model.samples_per_s)
        expected_s = self._expected_s(race, likely)
        reserve_s = min(_KEPT_FROM_SEARCH * expected_s, _MAX_KEPT_SHARE * budget.left_s)
        log.begin("search", min(budget.left_s, _LEFT_BEFORE_SEARCH * expected_s))
        with budget.reserving(reserve_s):
            race.run(min(budget.left_s, _LEFT_DURING_SEARCH * expected_s))
            if pick := race.winner():
                race.measure_baseline(race.baseline(pick))
                if race.winner() != pick:  # the baseline was faster than predicted
                    race.run(min(budget.left_s, expected_s))
        race.give_own_settings_their_run()
        pick = race.winner()
        if pick is None and (candidates := race.space.candidates()):
            race.run_trial(max(candidates, key=race.space.model.samples_per_s))
            return race.winner() or self._find_winner(race)
        return pick

    def _rehearse(self, race: Race, pick: Settings) -> RehearsalResult:
        assert self._adviser is not None
        reserve_s = _KEPT_FROM_PROFILING * self._expected_s(race, pick)
        profile = partial(self._adviser.profile, pick, reserve_s)
        # Profile where that needs no launch of its own. Workers must be forked from a process
        # that has read nothing, and the rehearsal must begin in one.
        if not pick.num_workers and (cause := profile()):
            return RehearsalResult((cause,))
        self._log.doing(f"a fresh process for {pick}")
        try:
            self._context.runner.restart(pick)
        except TrialFailed as failed:
            return RehearsalResult((failed.cause,))
        if not pick.num_workers:
            self._check_workers(race, pick.but(num_workers=2))
        elif cause := profile():
            return RehearsalResult((cause,))
        longest = self._probe.longest if self._probe else None
        self._rehearsals[pick] = Rehearsal(self._context, pick, self._allowance_s, longest=longest)
        result = self._rehearsals[pick].run()
        is_unproven = evidence.lacks_worst_batch(self._context.setup, pick, result)
        read_s = self._whole_read_s(race, pick) or math.inf
        if not is_unproven or errors_in(result.findings) or 2 * read_s > self._budget.left_s:
            return result
        self._context.runner.restart(pick)
        self._rehearsals[pick] = Rehearsal(self._context, pick, self._allowance_s, full=True)
        return self._rehearsals[pick].run()

    def _check_workers(self, race: Race, settings: Settings) -> None:
        """Find out whether workers would change the data, since people add them later."""
        space, runner = race.space, self._context.runner
        is_quick = space.model.forks(settings) and space.model.samples.first_read_s <= 1
        is_wanted = space.allows(settings) and is_quick
        if space.base.num_workers and not race.avoided:  # dropping them needs the same proof
            count = min(settings.num_workers, space.base.num_workers)
            own = space.base.but(batch_size=settings.batch_size, env=settings.env)
            settings, is_wanted = own.but(num_workers=count), True
        if self._has_checked_workers or not is_wanted:
            return
        self._has_checked_workers, read_s = True, self._context.pace.unchosen_workers_s
        try:
            epochs = [noted_epoch(settings, n + 1, read_s) for n in range(NOTED_EPOCHS)]
            noted = [runner.run(replace(one, without_steps=True)).fingerprints for one in epochs]
            start_s = space.model.start_s(settings) + space.model.samples.first_read_s
            results = list(SamenessCheck(self._context, settings, noted, read_s, start_s).run())
            race.add_doubts(one for one in results if isinstance(one, Doubt))
            causes = [one for one in causes_in(results) if one.severity != "info"]
        except TrialFailed as failed:
            # Ignore a lack of resources: these workers were not chosen.
            is_about_data = failed.cause.code in ("hang", "sample-error", "worker-death")
            causes = [failed.cause] if is_about_data else []
        for cause in causes:
            if cause.severity == "error":
                race.learn(cause, settings)
            else:
                race.warned_of.append((settings, cause))

    def _record(
        self,
        status: Status,
        pick: Settings | None = None,
        causes: Sequence[Cause] = (),
        why: str = _OUT_OF_TIME,
    ) -> Record:
        context, found, race, rehearsal = self._context, self._probe, self._race, self._rehearsal
        is_uncapped = pick and not pick.env  # the user's own settings have won
        crowding = race.oversubscription if race and not is_uncapped else None
        findings: list[Cause] = [one for one in (crowding, *causes) if one]
        notes, skipped = [], []
        fields: dict[str, Any] = {"step_ceilings": found.ceilings if found else []}
        if found and found.rows:
            fields["batch_sizes"] = choice.batch_size_rows(found.rows, race, pick)
        if found and found.cache_speedup and not found.warms_whole:
            notes.append(
                f"A second read of a sample was {found.cache_speedup:.0f} times faster. "
                "Trials read unread samples, so epochs that fit the cache will be faster."
            )
        if pick and found and race and rehearsal and self._adviser:
            own_rate = self._verdict.rate if self._verdict else None
            findings += [*rehearsal.findings, *choice.warnings_on(race, pick, own_rate)]
            notes += choice.notes_on(race, pick, context.setup)
            fields |= choice.record_fields(race, pick, context.setup.workload, found.batch_bound)
            fields |= self._adviser.record_fields(pick, rehearsal)
            words = own_words.of_pick(context, pick, bool(rehearsal.coverage.other_loaders))
            fields |= {"changes": words.changes, "train_command": words.command}
            fields["run_command"] = words.run_command
            skipped = [*rehearsal.skipped_checks, *self._adviser.skipped_checks(pick)]
            skipped += words.skipped_checks
            if verdict := self._verdict:
                findings += job_figures.warnings_on(verdict)
                notes += job_figures.notes_on(verdict)
                skipped += job_figures.skipped_checks(verdict)
                fields = job_figures.with_own_loop(fields, verdict, context.setup)
        if status == "inconclusive":
            notes.append(why)
        findings += list(choice.avoided_findings(race, findings, status, pick)) if race else []
        findings = control.confirmed(context, findings)
        results = (with_files(context, findings), notes, skipped, pick, rehearsal)
        return build_record("profile", status, context, *results, **fields)
