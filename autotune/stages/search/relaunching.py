"""The slower search, which only watches a script and launches it anew for each setting."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from autotune.core import placeholders
from autotune.core.answers import TrialFailed
from autotune.core.errors import OutOfTime
from autotune.core.finding import Cause, errors_in
from autotune.core.record import Record, Status
from autotune.core.sameness import Doubt, Keep
from autotune.findings.worker_proof import doubts_of
from autotune.stages import without_loader
from autotune.stages.build_record import build_record
from autotune.stages.context import Context
from autotune.stages.control import confirmed
from autotune.stages.rehearsal.rehearse import Rehearsal, require_own_epochs
from autotune.stages.rehearsal.result import NO_OPTIMIZER_STEP, RehearsalCutShort, RehearsalResult
from autotune.stages.search import job_figures, own_words
from autotune.stages.search.other_settings import WORTH_A_CHANGE
from autotune.stages.search.own_loop import JobSettings, OwnLoop, loop_after, rough_model
from autotune.stages.search.whole_job import Verdict, WholeJob, new_finding, room_left
from autotune.tune.epoch_time import EpochTime
from autotune.tune.other_loaders import Room
from autotune.tune.training_space import TrainingSpace
from autotune.wire.settings import Settings

_ATTEMPTS, _REFINEMENTS = 4, 2
_WORTH_OFFERING = 1.1
_OUT_OF_TIME = "The budget ended before any settings were verified. Give a larger --budget."
_NOT_TIMED = "The script's loop could not be timed, since it did not train on its loader again."
_BATCH_STAYS = (
    "The batch size was not searched, since no worst batch can be built for a script that is only "
    "watched. Set it in the script, and run `dltune profile` again."
)


class RelaunchingSearch:
    """It tries few settings: those that a replay of the timed loop predicts to be best."""

    stream_samples: int | None = None

    def __init__(self, context: Context) -> None:
        pace = replace(context.pace, longest_timed_launch_s=math.inf)  # there is no quicker way
        self._context = replace(context, pace=pace)
        self._rehearsed: dict[Settings, tuple[Rehearsal, RehearsalResult]] = {}
        self._avoided: list[Cause] = []

    def run(self) -> Record:
        self._context.log.begin("probe")
        try:
            self._context = context = self._context.started()
            if context.setup.workload.steps_alone:
                return without_loader.record(context)
            require_own_epochs(context)
            return self._search()
        except TrialFailed as failed:
            return self._record("unsafe", [failed.cause])
        except RehearsalCutShort as cut:
            found = cut.result.findings
            return self._record("unsafe" if errors_in(found) else "inconclusive", list(found))
        except OutOfTime:
            return self._record("inconclusive", [])

    @property
    def _own(self) -> Settings:
        own = self._context.setup.workload.own_settings
        assert own
        return own

    def baseline(self, pick: Settings) -> Settings:
        return self._own

    def can_run(self, settings: Settings) -> bool:
        return True

    def may_keep(self, own: Settings) -> bool:
        return self._space.is_asked(own)

    def _search(self) -> Record:
        context, of_own = self._context, self._rehearse(self._own)[1]
        if errors_in(of_own.findings):
            return self._record("unsafe", list(of_own.findings))
        if of_own.lacks_optimizer_step:
            return self._record("inconclusive", list(of_own.findings), NO_OPTIMIZER_STEP)
        self.model = rough_model(context.setup, of_own.peak)
        if not (loop := loop_after(context, of_own, self.model)):
            return self._record("inconclusive", list(of_own.findings), _NOT_TIMED)
        context.log.begin("search")
        self._space = self._first_space(loop, of_own)
        whole_job = WholeJob(context, self, loop)
        for _ in range(_ATTEMPTS):
            pick = self._fastest(loop, of_own)
            if verdict := self._verified(pick, of_own, whole_job):
                return self._answer(verdict)
        if self.may_keep(self._own):
            return self._answer(whole_job.judge(self._own, *self._rehearse(self._own)))
        return self._record("unsafe", [one.but(is_avoided=False) for one in self._avoided[-1:]])

    def _rehearse(self, settings: Settings) -> tuple[Rehearsal, RehearsalResult]:
        if settings not in self._rehearsed:
            context = self._context
            context.log.begin("rehearse")
            rehearsal = Rehearsal(context, settings, context.pace.relaunched_rehearsal_s)
            self._rehearsed[settings] = rehearsal, (result := rehearsal.run())
            context.log.add_trial(settings, next(iter(errors_in(result.findings)), None))
        return self._rehearsed[settings]

    def _first_space(self, loop: OwnLoop, of_own: RehearsalResult) -> TrainingSpace:
        """Time the script's own settings, and find out what workers would do to its data."""
        setup, mark = self._context.setup, loop.rehearsed.loaders[0].times.mark
        times = loop.measure(JobSettings(self._own), proves=[mark]).loaders[0].times
        doubts = [*doubts_of(times.proof), *of_own.doubts]
        if resumes_by := setup.workload.resumes_by:
            doubts.insert(
                0, Doubt(Keep.READER_COUNT, f"the job resumes in mid-epoch: {resumes_by}")
            )
        frozen = placeholders.frozen_knobs(setup.job.command)
        if setup.workload.forced_persistence is not None:
            frozen |= {"persistent_workers"}
        space = TrainingSpace(replace(times, own=self._own), self.model)
        return replace(space, job=setup.job, frozen_knobs=frozen).with_doubts(doubts)

    def _fastest(self, loop: OwnLoop, of_own: RehearsalResult) -> Settings:
        """Predict from the script's own settings, and again from what each new one has cost."""
        space, room = self._space, room_left(self._context, of_own)
        latest, timed = self._own, {self._own: loop.once(JobSettings(self._own))}
        for _ in range(1 + _REFINEMENTS):
            cost = timed[latest].loaders[0]
            proposed = space.best(cost, timed[latest].total_s - cost.wait_s, room)
            if proposed in timed or not self._time(loop, proposed, timed):
                break
            latest = proposed
        best = self._cheapest_tie(timed)
        if pinned := self._space.with_pinning(best):
            self._time(loop, pinned, timed)
        return self._cheapest_tie(timed)

    def _time(self, loop: OwnLoop, settings: Settings, timed: dict[Settings, EpochTime]) -> bool:
        try:
            timed[settings] = loop.once(JobSettings(settings))
        except TrialFailed as failed:
            self._context.log.add_trial(settings, failed.cause)
            self._avoid(settings, failed.cause)
        return settings in timed

    def _cheapest_tie(self, timed: dict[Settings, EpochTime]) -> Settings:
        """They were tried in the order of rising cost."""
        allowed = {s: one.training_s for s, one in timed.items() if self._space.allows(s)}
        enough_s = (1 + WORTH_A_CHANGE) * min(allowed.values(), default=0.0)
        return next((s for s, epoch_s in allowed.items() if epoch_s <= enough_s), self._own)

    def _avoid(self, settings: Settings, cause: Cause) -> None:
        self._avoided.append(cause.but(tried_settings=settings, is_avoided=True))
        self._space = self._space.after(cause, settings)

    def _verified(
        self, pick: Settings, of_own: RehearsalResult, whole_job: WholeJob
    ) -> Verdict | None:
        if pick == self._own and not self.may_keep(pick):
            return None
        rehearsal, result = self._rehearse(pick)
        if cause := new_finding(of_own, result):
            self._avoid(pick, cause)
            return None
        self._space = self._space.with_doubts(result.doubts)
        if not self._space.allows(pick):
            return None
        verdict = whole_job.judge(pick, rehearsal, result)
        if verdict.fault and pick == self._own:
            raise TrialFailed(verdict.fault)
        if verdict.fault:
            self._avoid(pick, verdict.fault)
            return None
        return verdict if verdict.gains else whole_job.judge(self._own, *self._rehearse(self._own))

    def _answer(self, verdict: Verdict) -> Record:
        context, pick, rehearsal = self._context, verdict.after.training, verdict.rehearsal
        if not verdict.loop:
            return self._record("inconclusive", list(rehearsal.findings))
        words = own_words.of_pick(context, pick, bool(rehearsal.coverage.other_loaders))
        epoch = verdict.loop.once(verdict.after)
        ceiling = verdict.loop.samples_per_s(epoch) * epoch.training_s / epoch.parts_s()[0]
        fields: dict[str, Any] = {
            "figures": {"ceiling_samples_per_s": round(ceiling, 1)},
            "baseline": self._own.dataloader(),
            "reasons": self._reasons(pick),
            "changes": words.changes,
            "train_command": words.command,
        }
        avoided = {one.code: one.but(severity="warning") for one in self._avoided}
        findings = [*rehearsal.findings, *job_figures.warnings_on(verdict), *avoided.values()]
        notes = [*self._notes(pick, epoch), *job_figures.notes_on(verdict)]
        skipped = [*rehearsal.skipped_checks, *words.skipped_checks]
        skipped += job_figures.skipped_checks(verdict)
        fields = job_figures.with_own_loop(fields, verdict, context.setup)
        return build_record(
            "profile", "ok", context, findings, notes, skipped, pick, rehearsal, **fields
        )

    def _reasons(self, pick: Settings) -> dict[str, str]:
        own = self._own.dataloader()
        return {
            name: "the script's own" if own.get(name) == value else "fastest of those timed"
            for name, value in pick.dataloader().items()
        }

    def _notes(self, pick: Settings, epoch: EpochTime) -> Iterator[str]:
        job, cost = self._context.setup.job, epoch.loaders[0]
        if job.effective_batch_size or (job.batch_size and job.batch_size.fixed != pick.batch_size):
            yield _BATCH_STAYS
        free = replace(self._space, doubts=())
        wanted = free.best(cost, epoch.total_s - cost.wait_s, Room())
        saved_s = min(cost.wait_s, cost.predicted_wait_s(pick)) - cost.predicted_wait_s(wanted)
        gain, doubt = epoch.total_s / (epoch.total_s - saved_s), self._space.doubt_about(wanted)
        options = f"--num-workers {wanted.num_workers}"
        if wanted.persistent_workers and not pick.persistent_workers:
            options += " --persistent-workers"
        if doubt and gain >= _WORTH_OFFERING:
            yield (
                f"Not applied: {wanted} is predicted to be {gain:.1f} times as fast, but could "
                f"change the data, since {doubt.reason}. If you know that it does not, pass "
                f"{options}."
            )

    def _record(self, status: Status, causes: list[Cause], why: str = _OUT_OF_TIME) -> Record:
        context = self._context
        causes = confirmed(context, causes) if context.setup.workloads else causes
        notes = [why] if status == "inconclusive" else []
        return build_record("profile", status, context, causes, notes, [], None, None)
