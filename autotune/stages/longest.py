"""Where shapes vary: finding the longest sample, and stepping on a batch that holds it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from autotune.core.answers import Answer, TrialFailed
from autotune.core.finding import LongestBatch
from autotune.core.units import counted
from autotune.stages.bad_samples import retry_without_workers
from autotune.stages.context import Context
from autotune.tune.cost_model import CostModel
from autotune.tune.lengths import Longest, find_longest
from autotune.tune.space import Space
from autotune.wire.replies import Lengths
from autotune.wire.requests import (
    CollateLonger,
    LookUpLengths,
    RunEpoch,
    StepOnLongest,
    UnreadBatches,
)
from autotune.wire.settings import Settings

MEMORY_CODES = ("device-memory", "host-memory")
_LOOK_UP_S = 0.3
_SURVEY_S, _WHOLE_SURVEY_S = 8.0, 50.0
_SURVEY_SHARE = 0.15  # of the time that is left
_DECISIVE_SHARE = 0.6  # where the batch size depends on it
_LIKELY_TO_FINISH, _NEARLY_SURE_TO_FINISH = 0.6, 0.9  # of the time for a survey of every sample
_SURVEY_BATCH_SIZE, _MAX_SURVEY_WORKERS = 32, 64


def look_up(context: Context, noted: Sequence[Lengths] = ()) -> Longest | None:
    """Return the longest, going by what the dataset lists or else by the lengths noted so far."""
    context.log.doing("shapes vary: looking for the longest sample")
    found = context.runner.run(LookUpLengths(_LOOK_UP_S)).reply
    # A stream has begun again, so these reads would repeat the first of those noted.
    is_repeat = noted and not context.setup.workload.can_replay
    return longest_of(context, noted if is_repeat else [found, *noted])


def longest_of(context: Context, noted: Sequence[Lengths]) -> Longest | None:
    length = context.setup.workload.length
    return find_longest(noted, length and length * context.setup.job.ranks)


def with_cap(context: Context, longest: Longest) -> Longest:
    """No sample is longer, for the step, than the collate function lets it be."""
    if longest.is_bounded:
        return longest
    request = CollateLonger(longest.indices, tuple(longest.lengths.items()))
    return replace(longest, basis="collate") if context.runner.run(request).reply else longest


def survey(context: Context, model: CostModel) -> Longest | None:
    """Look the longest up, and if that bounds nothing, read lengths as fast as the host allows."""
    longest = look_up(context)
    if not longest or longest.is_bounded:
        return longest
    if (as_seen := with_cap(context, longest.as_seen())).is_bounded:
        return as_seen
    can_read_all = _whole_read_s(context, model) < _LIKELY_TO_FINISH * _WHOLE_SURVEY_S
    max_s = _WHOLE_SURVEY_S if can_read_all else _SURVEY_S
    return _read_lengths(context, model, longest, min(max_s, _SURVEY_SHARE * context.budget.left_s))


def survey_further(context: Context, model: CostModel, longest: Longest) -> Longest:
    """Where a prediction decides the batch size, read all lengths, or else many more."""
    most_s = _DECISIVE_SHARE * context.budget.left_s
    can_read_all = _whole_read_s(context, model) < _NEARLY_SURE_TO_FINISH * most_s
    max_s = most_s if can_read_all else min(most_s, _WHOLE_SURVEY_S)
    return _read_lengths(context, model, longest, max_s) if max_s > 2 * _SURVEY_S else longest


def _whole_read_s(context: Context, model: CostModel) -> float:
    sample_s = model.read_s_per_sample(_fastest_reader(context, model).num_workers)
    return (context.setup.workload.length or math.inf) * sample_s


def _read_lengths(context: Context, model: CostModel, longest: Longest, max_s: float) -> Longest:
    settings, length = _fastest_reader(context, model), context.setup.workload.length
    order = UnreadBatches(length and math.ceil(length / _SURVEY_BATCH_SIZE))
    context.log.doing(f"reading lengths with {counted(settings.num_workers, 'worker')}")
    request = RunEpoch(settings, 1, order, max_s, without_steps=True, shapes_vary=True)
    try:
        noted = context.runner.run(request).lengths
    except TrialFailed as failed:
        if failed.cause.is_about_a_sample:  # no trial may meet it again
            cause = retry_without_workers(context, failed.cause, settings)
            if cause.is_about_a_sample:
                raise TrialFailed(cause) from None
        noted = failed.so_far.lengths  # trials will find any fault of the workers
    surveyed = longest_of(context, noted)
    is_better = surveyed and (surveyed.is_bounded or longest.basis != "rough column")
    return surveyed if surveyed and is_better and surveyed.covers(longest) else longest


def _fastest_reader(context: Context, model: CostModel) -> Settings:
    setup = context.setup
    start = Settings(_SURVEY_BATCH_SIZE, multiprocessing_context=setup.job.start_method)
    space = Space(setup.job, model, setup.limits, start, ())
    useful = math.ceil(model.cpus * model.samples.wall_s / max(1e-9, model.samples.cpu_s))
    most = _MAX_SURVEY_WORKERS if model.forks(start) else 0
    most = 0 if model.samples.on_device else min(useful, max(most, math.ceil(model.cpus)))
    counts, asked = list(range(most + 1)), setup.job.num_workers
    counts = asked.among(counts) if asked else counts
    readers = (start.but(num_workers=count) for count in reversed(counts))
    return next((one for one in readers if not space.lacks(one)), start.but(num_workers=0))


def step_on(
    context: Context, longest: Longest, size: int | None, eager: bool = False
) -> tuple[Longest, Answer[int | None]]:
    """Return the lengths that were covered. The model may refuse a stretched sample."""
    context.log.doing(f"a step at batch {size} and length {longest.length:,}")
    request = StepOnLongest(
        size, longest.indices, tuple(longest.lengths.items()), eager, longest.copies(size or 1)
    )
    try:
        return longest, context.runner.run(request)
    except TrialFailed as failed:
        if failed.cause.code in MEMORY_CODES or not longest.is_predicted:
            index = None if longest.is_predicted else next(iter(longest.indices), None)
            batch = LongestBatch(size, longest.length, longest.known_by())
            failed.cause = failed.cause.but(longest_batch=batch, index=index, batch=())
            raise
    return step_on(context, longest.as_seen(), size, eager)
