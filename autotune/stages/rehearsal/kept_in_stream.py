"""A script that holds on to the batches of a stream whose length nobody knows.

It may keep them all, or have a shuffle buffer after its loader, which levels off.
"""

import math
from dataclasses import replace

from autotune.core.answers import TrialFailed
from autotune.core.errors import GuardRefused, OutOfTime
from autotune.core.finding import Cause, Origin
from autotune.core.resources import OPEN_FILES
from autotune.core.units import GIB
from autotune.findings.projection import Growth, Projection
from autotune.stages.context import Context
from autotune.stages.rehearsal.result import ran_out
from autotune.tune.estimates import ASSUMED_EPOCH_SAMPLES
from autotune.wire.script_epochs import LoaderUse, RunScript

BOUNDED_SHARE = 0.8  # of a longer epoch's batches: a loop that keeps fewer has a bound
_MAX_KEPT_BYTES, _FILLED_SHARE = 4 * GIB, 0.5
_PAST_THE_LIMIT = 3  # times the batches that fit: a shuffle buffer frees more and more of them
_ADVICE = (
    "Keep less, or clone what is kept: one sample holds its whole batch. If a shuffle buffer "
    "follows the loader, make it smaller."
)


class KeptInStream:
    """``projection`` has a rise for each resource that the kept batches hold."""

    def __init__(self, context: Context, projection: Projection, use: LoaderUse) -> None:
        self._context, self._projection, self._use = context, projection, use
        growths = [rise.growth for rise in projection.rises]
        self._growth: Growth = min(growths, key=projection.times_to_limit)
        self._fitting_batches = projection.times_to_limit(self._growth)

    @property
    def could_run_out(self) -> bool:
        batch_samples = self._use.samples_read / (self._use.cut_to or 1)
        return self._fitting_batches * batch_samples < ASSUMED_EPOCH_SAMPLES

    def warning(self) -> Cause:
        return self._cause("It had not levelled off when the check ended.").but(severity="warning")

    def follow(self, plan: RunScript, number: int) -> Cause | None:
        """Run one epoch that is long enough to run out, or to show that the loop lets go."""
        context = self._context
        context.log.doing("the script keeps its batches: running a longer epoch")
        max_s = min(context.pace.cache_filling_s, context.budget.left_s / 2)
        plan = replace(plan, stretched=(number, self._batches_to_run()), survey_s=0.0)
        # Until three epochs have ended, a script gets twice the time.
        plan = replace(plan, max_s=max_s / 2, max_epochs=1, reads_others_whole=False)
        try:
            report = context.runner.run(plan).script
        except TrialFailed as failed:
            return (
                self._cause("A longer epoch ran out.") if ran_out(failed.cause) else self.warning()
            )
        except (GuardRefused, OutOfTime):
            return self.warning()
        if not (use := report and report.loaders.get(number)):
            return self.warning()
        kept = use.kept_in_pass
        has_ended = bool(report and report.epochs_ended) and not kept.delivered
        is_bounded = kept.batches < BOUNDED_SHARE * kept.delivered
        return None if has_ended or is_bounded else self.warning()

    def _batches_to_run(self) -> int:
        """Pass the limit only where that harms nobody else."""
        resource, setup = self._growth.resource, self._context.setup
        kept = self._use.kept_in_pass
        most = _MAX_KEPT_BYTES * kept.batches / max(1, kept.size_bytes)
        is_own_limit = (
            resource is OPEN_FILES or resource.limit(setup.limits) == setup.job.max_memory
        )
        if is_own_limit and self._fitting_batches <= most:
            return math.ceil(_PAST_THE_LIMIT * self._fitting_batches) + kept.batches
        return math.ceil(min(most, _FILLED_SHARE * self._fitting_batches)) + kept.batches

    def _cause(self, outcome: str) -> Cause:
        limit = self._growth.resource.limit(self._projection.limits) or 0
        reaching = self._growth.reaching(limit, f"with about {self._fitting_batches:,.0f} of them")
        holder = f" in `{self._use.holder}`" if self._use.holder else ""
        outlook = f"The script keeps them{holder}. {reaching} {outcome}"
        return self._growth.cause(
            outlook, _ADVICE, origin=Origin.TRAINER, location=self._use.kept_at
        )
