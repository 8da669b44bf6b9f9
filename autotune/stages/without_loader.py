"""The answer for a script that makes its own batches: its time and its memory."""

from dataclasses import replace

from autotune.core.errors import UsageError
from autotune.core.record import Coverage, Record
from autotune.stages.build_record import build_record
from autotune.stages.context import Context
from autotune.stages.rehearsal.result import RehearsalResult


def record(context: Context) -> Record:
    setup, steps = context.setup, context.setup.workload.steps_alone
    assert steps
    peak = replace(setup.usage, device_bytes=steps.device_bytes or 0)
    seen = RehearsalResult([], peak=peak, coverage=Coverage(steps=steps.count))
    skipped = [f"anything that the script does after step {steps.count:,}"]
    if not steps.optimizer_stepped:
        skipped.append("the memory of the optimizer's state: no optimizer has taken a step")
    figures = {"step_s": steps.step_s and round(steps.step_s, 6)}
    return build_record("profile", "ok", context, [], [], skipped, None, seen, figures=figures)


def refusal() -> UsageError:
    return UsageError(
        "No DataLoader feeds the script's steps, so it has no settings to check.",
        "`dltune run --watch-only` can still watch it for hangs and leaks.",
    )
