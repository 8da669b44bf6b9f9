"""`profile`: the five stages in order."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from autotune.decide import rates, scripts
from autotune.decide.faults import Fault
from autotune.decide.reasons import Reasons
from autotune.decide.space import Space
from autotune.errors import OutOfTime
from autotune.events import Listener
from autotune.job import Job
from autotune.protocol import CountShards
from autotune.records import Finding, Record, Status
from autotune.settings import Settings
from autotune.stages.audit import AUDITED_EPOCHS, Audit, audited_epoch
from autotune.stages.bench import Bench, Faulted
from autotune.stages.clock import Clock
from autotune.stages.journal import open_search
from autotune.stages.logbook import Logbook
from autotune.stages.probe import Probe, probe
from autotune.stages.rehearsal import Rehearsal, Verdict
from autotune.stages.searching import Contest, Unsafe
from autotune.units import format_size

_CPU_REHEARSAL_S, _ACCELERATOR_REHEARSAL_S = 8.0, 20.0
_REHEARSAL_STEPS = 5
_CONTENDER_SHARE = 0.7
_CACHE_SPEEDUP, _WARM_WHOLE_S = 2.0, 3.0
_SHARD_COUNT_S = 1.0
_SIDE_AUDIT_S = 0.3
_PROBE = TypeAdapter(Probe)


def tune(job: Job, listener: Listener, journal: Path | None, resume: bool) -> Record:
    bench = Bench(job, Clock(job.budget), scripts.first_settings(job))
    tuning = _Tuning(bench, Logbook("profile", listener))
    return bench.conduct(lambda: tuning.run(journal, resume))


class _Tuning:
    def __init__(self, bench: Bench, log: Logbook) -> None:
        self._bench, self._log = bench, log
        self._contest: Contest | None = None
        self._has_audited_workers = False

    @property
    def _job(self) -> Job:
        return self._bench.job

    def run(self, journal: Path | None, resume: bool) -> Record:
        status: Status = "unsafe"
        try:
            status = self._run_stages(journal, resume)
        except (Unsafe, Faulted) as stopped:
            self._log.find(stopped.fault.finding)
        except OutOfTime:
            status = "inconclusive"
            self._log.notes.append(
                "The budget ended before any settings were verified. "
                "Run again with a larger --budget, and --resume to keep what was measured."
            )
        self._report_avoided(status)
        return self._log.record(self._bench, status)

    def _run_stages(self, journal: Path | None, resume: bool) -> Status:
        contest = self._prepare(journal, resume)
        while pick := self._find_winner(contest):
            self._log.begin("rehearse", self._rehearsal_s(pick))
            verdict = self._rehearse(contest, pick)
            faults = verdict.errors or self._lack_of_headroom(contest, pick, verdict)
            self._log.add_trial(pick, faults[0].finding.code if faults else "ok")
            if not faults:
                verdict.enter_in(self._log)
                self._describe(contest, pick)
                return "ok"
            verdict.enter_usage_in(self._log)
            contest.learn(max(faults, key=lambda f: f.finding.code == "growth"), pick)
        if not contest.avoided:
            self._log.find(_nothing_fits(contest.space))
        return "unsafe"

    def _prepare(self, journal: Path | None, resume: bool) -> Contest:
        bench, log = self._bench, self._log
        log.begin("probe", None)
        search = open_search(journal, self._job, resume)
        log.doing("importing torch, and building the dataset and model")
        remembered = search.recall("probe")
        if resume and not remembered:
            log.tell("There is nothing to resume, so the search starts from the beginning.")
        self._probe = _PROBE.validate_python(remembered) if remembered else probe(bench, log)
        log.other_fields["step_ceilings"] = self._probe.ceilings
        bench.reads_need_a_worker = self._probe.reads_need_a_worker
        self._contest = contest = Contest(bench, log, search, self._first_space())
        self._allow_for_caches(contest)
        log.begin("predict", None)
        if remembered:
            contest.recall_outcomes()
        else:
            self._finish_with_probe_process(contest)
            search.remember("probe", _PROBE.dump_python(self._probe, mode="json"))
        return contest

    def _first_space(self) -> Space:
        found, workload = self._probe, self._bench.workload
        return Space(
            job=self._job,
            model=found.model,
            limits=self._bench.limits,
            base=workload.own_settings or Settings(batch_size=None),
            batch_sizes=found.batch_sizes,
            any_batch_size=found.any_batch_size,
            frozen_knobs=scripts.frozen_knobs(self._job),
            can_spawn=found.can_pickle,
            no_workers_fails=found.reads_need_a_worker,
        )

    def _allow_for_caches(self, contest: Contest) -> None:
        samples, epoch_samples = self._probe.model.samples, self._probe.model.epoch_samples
        contest.trials.skip(samples.count)
        if not samples.reread_s or samples.wall_s < _CACHE_SPEEDUP * samples.reread_s:
            return
        contest.trials.warm_whole = epoch_samples * samples.wall_s < _WARM_WHOLE_S
        if not contest.trials.warm_whole:
            self._log.notes.append(
                f"A second read of a sample was {samples.wall_s / samples.reread_s:.0f} times "
                "faster. Trials read unread samples, so epochs that fit the cache will be faster."
            )

    def _finish_with_probe_process(self, contest: Contest) -> None:
        """Do what else needs reads in the trainer, to save building the dataset again."""
        space, bench = contest.space, self._bench
        predicted = {s: space.model.samples_per_s(s) for s in space.candidates()}
        alone = max(
            (s for s in predicted if not s.num_workers), key=predicted.__getitem__, default=None
        )
        if alone and predicted[alone] >= _CONTENDER_SHARE * max(predicted.values()):
            contest.attempt(alone)
        if bench.workload.is_stream:
            with contextlib.suppress(Faulted):
                shards = bench.run(CountShards(_SHARD_COUNT_S)).reply
                self._probe = replace(self._probe, model=replace(self._probe.model, shards=shards))
                contest.space = replace(
                    contest.space, model=replace(contest.space.model, shards=shards)
                )
            bench.retire()

    def _rehearsal_s(self, settings: Settings) -> float:
        on_cpu = self._bench.workload.device.kind == "cpu"
        allowance_s = _CPU_REHEARSAL_S if on_cpu else _ACCELERATOR_REHEARSAL_S
        return allowance_s + _REHEARSAL_STEPS * self._probe.model.step_s(settings)

    def _find_winner(self, contest: Contest) -> Settings | None:
        bench, log, clock = self._bench, self._log, self._bench.clock
        candidates = contest.space.candidates()
        if not candidates:
            return None
        likely = max(candidates, key=contest.space.model.samples_per_s)
        expected_s = self._rehearsal_s(likely) + bench.session_start_s
        reserve_s = min(1.3 * expected_s, 0.5 * clock.left_s)
        log.begin("search", min(clock.left_s, 2.2 * expected_s))
        with clock.keeping(reserve_s + 0.2 * (clock.left_s - reserve_s)):
            if (own := contest.own) and own.num_workers:
                contest.measure_baseline(own, as_contender=True)
            contest.search()
        log.begin("confirm", min(clock.left_s, 1.4 * expected_s))
        with clock.keeping(reserve_s):
            contest.confirm()
            if pick := contest.winner():
                contest.measure_baseline(self._baseline(pick))
        pick = contest.winner()
        if pick is None and (candidates := contest.space.candidates()):
            contest.attempt(max(candidates, key=contest.space.model.samples_per_s))
            return contest.winner() or self._find_winner(contest)
        return pick

    def _baseline(self, pick: Settings) -> Settings:
        defaults = Settings(pick.batch_size, drop_last=pick.drop_last)
        if frozen := scripts.frozen_knobs(self._job):
            return defaults.but(**{name: getattr(pick, name) for name in frozen})
        return self._bench.workload.own_settings or defaults

    def _rehearse(self, contest: Contest, pick: Settings) -> Verdict:
        self._log.doing(f"a fresh process for {pick}")
        try:
            self._bench.start_afresh(pick)
        except Faulted as faulted:
            return Verdict([faulted.fault])
        if not pick.num_workers:
            self._audit_workers(contest, pick)
        on_cpu = self._bench.workload.device.kind == "cpu"
        allowance_s = _CPU_REHEARSAL_S if on_cpu else _ACCELERATOR_REHEARSAL_S
        return Rehearsal(self._bench, self._log, pick, allowance_s).run()

    def _audit_workers(self, contest: Contest, pick: Settings) -> None:
        """People add workers later, so say if that would change their data."""
        settings = pick.but(num_workers=2)
        space, bench = contest.space, self._bench
        is_open = (
            space.is_safe(settings) and space.is_asked(settings) and space.model.forks(settings)
        )
        if self._has_audited_workers or not is_open or space.model.samples.first_read_s > 1:
            return
        self._has_audited_workers = True
        try:
            commands = (
                audited_epoch(settings, n + 1, _SIDE_AUDIT_S) for n in range(AUDITED_EPOCHS)
            )
            epochs = [bench.run(replace(c, without_steps=True)).fingerprints for c in commands]
            faults = Audit(bench, settings, epochs, _SIDE_AUDIT_S).faults()
        except Faulted as faulted:
            # A bad sample is for the rehearsal to find, and a lack of room says nothing of data.
            faults = (
                [faulted.fault] if faulted.fault.finding.code in ("hang", "sample-error") else []
            )
        for fault in faults:
            contest.avoided.append((settings, fault))
            contest.space = contest.space.after(fault, settings)

    def _lack_of_headroom(self, contest: Contest, pick: Settings, verdict: Verdict) -> list[Fault]:
        """A tight device is only a warning where no smaller batch is allowed."""
        can_shrink = any(size < (pick.batch_size or 0) for size in contest.space.batch_sizes)
        return [f for f in verdict.faults if f.finding.code == "device-memory" and can_shrink]

    def _describe(self, contest: Contest, pick: Settings) -> None:
        log, space, workload = self._log, contest.space, self._bench.workload
        turns = contest.turns_of(pick)
        estimate = rates.pooled(turns)
        ceiling = space.model.ceiling_samples_per_s(pick)
        log.measured |= {
            "samples_per_s": round(estimate.samples_per_s, 1),
            "interval": tuple(round(edge, 1) for edge in estimate.interval),
            "ceiling_samples_per_s": ceiling and round(max(ceiling, estimate.samples_per_s), 1),
            "data_wait_share": round(turns[-1].wait_share, 3),
            "device_utilization": turns[-1].device_utilization,
        }
        baseline = self._baseline(pick)
        if baseline_turns := contest.turns_of(baseline):
            before = rates.pooled(baseline_turns)
            log.measured |= {
                "baseline_samples_per_s": round(before.samples_per_s, 1),
                "baseline_interval": tuple(round(edge, 1) for edge in before.interval),
                "baseline_data_wait_share": round(baseline_turns[-1].wait_share, 3),
            }
        log.settle_on(pick, self._job.accumulation(pick.batch_size))
        reasons = Reasons(
            space, pick, estimate.samples_per_s, contest.measured, self._probe.is_memory_bound
        )
        length = rates.epoch_samples(self._job, workload, space.model.batch_samples(pick))
        length = length or contest.trials.stream_samples
        log.other_fields |= {
            "baseline": baseline.dataloader(),
            "reasons": reasons.all(),
            "epoch_samples": length and length * self._job.ranks,
            "shuffles": not (workload.is_stream or workload.own_settings),
        }
        own_size = workload.own_settings.batch_size if workload.own_settings else None
        was_chosen = len(space.batch_sizes) > 1 or (workload.has_step and not self._job.batch_size)
        if (
            was_chosen
            and (pick.batch_size != own_size or space.frozen_knobs)
            and not self._job.effective_batch_size
        ):
            log.notes.append(
                f"The batch size of {pick.batch_size} was chosen for speed, and it affects how the "
                "model converges. Fix it with --batch-size, or keep the optimizer's batch with "
                "--effective-batch-size."
            )
        if not length:
            log.notes.append(
                f"The stream has no length, so rates assume {rates.ASSUMED_EPOCH_SAMPLES:,} "
                "samples an epoch. Give --steps-per-epoch."
            )
        log.find(rates.noisy(estimate))

    def _report_avoided(self, status: Status) -> None:
        """Report each kind of fault once: as a warning, unless it is why nothing was found."""
        avoided = self._contest.avoided if self._contest else []
        is_the_cause = status == "unsafe" and not self._log.has_errors
        known = {finding.code for finding in self._log.findings if finding.severity != "info"}
        for settings, fault in avoided[:: -1 if is_the_cause else 1]:
            finding = fault.finding
            if finding.code in known:
                continue
            known.add(finding.code)
            message = f"With {settings}: {finding.message}"
            if status == "ok":
                message += " The chosen settings avoid this."
            self._log.find(
                finding.but(message=message, severity="error" if is_the_cause else "warning")
            )


def _nothing_fits(space: Space) -> Finding:
    leanest = space.leanest()
    code = space.lacks(leanest) or "host-memory"
    need = space.needs(leanest)[code]
    shown = f"{need:,} descriptors" if code == "open-files" else format_size(need)
    return Finding.model_validate(
        {
            "code": code,
            "message": f"Even the leanest settings allowed ({leanest}) would need {shown}, "
            "which is over the limit.",
            "remedy": "Allow a smaller batch or fewer workers, or raise the limit.",
        }
    )
