"""Findings for runs that make no progress."""

import re
from collections.abc import Sequence

from autotune.core.errors import exhausted_resource, headline, uncaught_errors
from autotune.core.finding import Cause, Origin, Stall
from autotune.core.units import format_duration
from autotune.findings.circumstances import Circumstances, origin_of
from autotune.findings.ranks import unequal_steps
from autotune.wire.delivery import StepCount
from autotune.wire.frames import source_line, user_location

_FORK_REMEDY = (
    "A forked worker inherits locks and thread pools, but not the threads that would free them. "
    "Use multiprocessing_context: spawn, or no workers, or create that state inside the worker."
)
_IF_IT_IS_A_LOCK = (
    "If it waits for a lock or a thread pool that the worker inherited at the fork, use "
    "multiprocessing_context: spawn, or no workers, or create that state inside the worker."
)
STALL_REMEDIES = {
    "waiting for input": "Remove the input(), breakpoint() or read of stdin at that line.",
    "spinning": "Bound the loop or retry at that line. If it is only slow, raise --hang-timeout.",
    "deadlocked": "Find who holds the lock that this line waits for, and never releases it.",
    "stopped": "Find what sent it SIGSTOP or attached a debugger, and resume it with kill -CONT.",
    "blocked": "Give that call a timeout. If it is only slow, raise --hang-timeout.",
    "stuck": "Give that line a timeout or a bound. If it is only slow, raise --hang-timeout.",
    "blocked on its output": (
        "Its console or pipe takes no output. In a Windows console, press Esc to end a selection, "
        "and switch QuickEdit off. In a terminal, press Ctrl-Q. Or send the output to a file."
    ),
}
_STEP = re.compile(r"torch[/\\](autograd|nn.modules.module\.py)")
_SHARDED_CHECKPOINT = re.compile(r"torch[/\\]distributed[/\\]checkpoint")
_COMPILER = re.compile(r"_inductor|_dynamo|triton|cpp_extension")
_PROMPT = re.compile(r"\b(input|breakpoint|set_trace|getpass)\(|stdin")


def hang(stall: Stall, output: str, when: Circumstances) -> Cause:
    process, state = stall.process, stall.state
    if state == "dropped batch":
        return _dropped_batch(process.rank, output, when)
    if state == "blocked" and stall.frames and _PROMPT.search(source_line(stall.frames[-1])):
        state = "waiting for input"
    remedy, is_deadlock = STALL_REMEDIES[state], state == "deadlocked"
    if when.forks and process.worker is not None and state in ("deadlocked", "blocked"):
        remedy = _FORK_REMEDY if is_deadlock else f"{remedy} {_IF_IT_IS_A_LOCK}"
    shown = "blocked for good (a deadlock)" if is_deadlock else state
    message = (
        f"{when.process(process.rank, process.worker)} is {shown} {when.doing(process)}, "
        f"with no progress for {format_duration(stall.duration_s)}."
    )
    index, origin = process.index if process.loading else None, origin_of(process)
    known = {"frames": stall.frames, "index": index, "origin": origin}
    return when.cause("hang", message, remedy, process.rank, **known)


def _dropped_batch(rank: int, output: str, when: Circumstances) -> Cause:
    printed = uncaught_errors(output) or output.strip()
    error, stack = headline(printed), printed[-3000:]
    if resource := exhausted_resource(printed):
        detail = f"a worker dropped a batch, and the loader would wait forever. {error}"
        return when.exhausted(resource, detail, rank, stack=stack)
    message = (
        "A worker could not send a batch, so the loader waits for it forever. "
        f'The worker\'s stderr says: "{error}".'
    )
    remedy = "Return only what can be pickled from the dataset and collate, or use no workers."
    return when.cause("hang", message, remedy, rank, stack=stack, origin=Origin.SENDING)


def ends_first(rank: int, when: Circumstances) -> Cause:
    message = f"Rank {rank} runs out of batches first, so the others would wait for it forever."
    remedy = "Give every rank the same number of batches, or stop all at --steps-per-epoch."
    origin = Origin.WORKERS if when.has_workers else Origin.TRAINER
    return when.cause("hang", message, remedy, rank, origin=origin)


def uneven_streams(batches: Sequence[int], when: Circumstances) -> Cause:
    fewest, most = min(batches), max(batches)
    remark = f"It has {fewest:,} in an epoch, and rank {batches.index(most)} has {most:,}."
    return ends_first(batches.index(fewest), when).with_remark(remark)


def is_in_the_step(stall: Stall) -> bool:
    """Whether a trainer is in a forward or a backward pass, and is not compiling it."""
    files = [frame.file for frame in stall.frames]
    return any(map(_STEP.search, files)) and not any(map(_COMPILER.search, files))


def is_saving(stall: Stall) -> bool:
    """Whether it is in a distributed checkpoint, where every rank may wait for the disk."""
    return any(_SHARDED_CHECKPOINT.search(frame.file) for frame in stall.frames)


def ranks_wait(
    pauses: Sequence[Stall], step_counts: Sequence[StepCount], loop: str | None, when: Circumstances
) -> Cause:
    """Every rank is in a collective. ``loop`` is the line that iterates the training loader."""
    stall = pauses[0]
    if cause := unequal_steps(step_counts, loop):
        behind = next(one for one in pauses if one.process.rank == cause.rank)
        return cause.but(location=cause.location or user_location(behind.frames), epoch=when.epoch)
    waited = format_duration(stall.duration_s)
    message = f"Every rank waits for the others, with no progress for {waited}."
    remedy = "Look for a collective, such as a barrier or an all_reduce, that some ranks leave out."
    return when.cause("hang", message, remedy, stall.process.rank, frames=stall.frames)
