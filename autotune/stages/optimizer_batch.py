"""Keeping the samples in each optimizer step, where another batch size is tried."""

from dataclasses import replace

from autotune.core import placeholders
from autotune.core.answers import Setup, TrialFailed
from autotune.core.commands import ACCUMULATION, BatchFlags
from autotune.core.errors import UsageError
from autotune.stages.context import Context
from autotune.stages.longest import MEMORY_CODES
from autotune.tune.batch_sizes import allowed_sizes
from autotune.wire.settings import Handle


def for_search(context: Context) -> Context:
    """A script that accumulates keeps its product, whatever --batch-size allows."""
    setup = context.setup
    if setup.own_accumulation > 1 and setup.own_batch_size and not setup.job.effective_batch_size:
        setup = replace(setup, own_step_samples=setup.own_batch_size * setup.own_accumulation)
    return with_flags_for(replace(context, setup=setup), allowed_sizes(setup))


def with_flags_for(context: Context, sizes: list[int]) -> Context:
    """Pass these sizes through the script's own flags, if they need another accumulation."""
    setup, job = context.setup, context.setup.job
    others = [size for size in sizes if setup.accumulation(size) != setup.own_accumulation]
    if not (others and setup.workload.script) or placeholders.knobs(job.command):
        return context
    flags = _flags(setup)
    if flags and _do_flags_work(context, flags, others[0]):
        context.runner.pass_batch_size(flags, sizes[0])
        return replace(context, setup=replace(setup, batch_flags=flags))
    if setup.own_accumulation == 1:
        raise UsageError(
            "The script does not accumulate gradients, and no flag of its own makes it do so.",
            "Add accumulation to the script, or drop --effective-batch-size or the file's "
            "gradient_accumulation. If it has flags that dltune did not find, pass {batch_size} "
            "and {gradient_accumulation} through them.",
        )
    return context


def _flag(setup: Setup, setting: str) -> Handle | None:
    found = [one for one in setup.workload.handles if one.setting == setting]
    usable = [one for one in found if one.form in ("flag", "assignment")]
    return max(usable, key=lambda one: one.is_stated, default=None)


def _flags(setup: Setup) -> BatchFlags | None:
    """Other nodes have commands of their own, and `run` would undo the flags."""
    batch_size, job = _flag(setup, "batch_size"), setup.job
    if not (batch_size and setup.step_samples) or job.nnodes > 1 or job.is_started_by_run:
        return None
    return BatchFlags(batch_size, _flag(setup, ACCUMULATION), setup.step_samples)


def _do_flags_work(context: Context, flags: BatchFlags, size: int) -> bool:
    """Without a flag for it, the script may work out its accumulation from the batch size."""
    context.log.doing(f"trying the script's own flags for batch {size}")
    try:
        seen = context.runner.workload_under(
            flags.rewritten(context.setup.job.script_command, size)
        )
    except TrialFailed as failed:
        return bool(flags.accumulation) and failed.cause.code in MEMORY_CODES
    except UsageError:
        return False
    own_size = seen.own_settings and seen.own_settings.batch_size
    accumulation = seen.script and seen.script.accumulation
    return (own_size, accumulation) == (size, flags.step_samples // size)
