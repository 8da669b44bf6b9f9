"""The causes of the symptoms that end a trial: errors, deaths, failed starts and no memory."""

import re
import signal
from collections.abc import Sequence
from typing import Any

from autotune.core import errors
from autotune.core.answers import Answer, Setup
from autotune.core.assumed import classes_argument
from autotune.core.errors import (
    exhausted_resource,
    headline,
    is_pickling_error,
    uncaught_errors,
)
from autotune.core.finding import FIRST_WINDOWS_ERROR, Cause, Code, Death, Origin, OverMemory, Stall
from autotune.core.job import Job, is_live
from autotune.core.resources import HOST_MEMORY, RESOURCES
from autotune.core.units import counted, format_size
from autotune.findings.circumstances import STEP_PHASES, Circumstances, blaming_restarts, origin_of
from autotune.findings.holders import naming_holder
from autotune.findings.odd_samples import non_finite
from autotune.findings.stalls import STALL_REMEDIES, ends_first, hang
from autotune.findings.views import naming_views
from autotune.wire.frames import Raised, format_stack
from autotune.wire.heartbeat import Phase
from autotune.wire.memory_notes import MemoryNote
from autotune.wire.replies import BadSample, NonFinite, RankError
from autotune.wire.settings import Settings

_NO_ROOM = "The optimizer's state does not fit beside the weights, so no batch size will help."
_STATE_REMEDY = f"{_NO_ROOM} Use --optimizer sgd, a smaller model, or FSDP in script mode."
_SCRIPT_STATE_REMEDY = f"{_NO_ROOM} Use a leaner optimizer, a smaller model, or shard it (FSDP)."
_VALIDATION_REMEDY = (
    "Validate on smaller batches, under torch.no_grad(), and keep results on the CPU."
)
_LONG_SAMPLE_ADVICE = "Truncate or leave out such samples, or form batches by their total length."
_COMMIT_LIMIT = (
    "Windows refuses memory once all programs have committed as much as RAM and the paging "
    "file hold (error 1455), even with RAM free. Each worker commits its own copy of torch."
)
_COMMIT_LIMIT_ADVICE = "Use fewer workers or a lower prefetch_factor, or enlarge the paging file."
_OWN_GUARDS = (
    "Under the write guard, no node or task sees what another has written. If one makes this for "
    "the others, create it beforehand, or pass --allow-write for its folder."
)
_OPTIMIZER = re.compile(r"[/\\]optim[/\\]")
_WINDOWS_ERRORS = {
    0xC0000005: "an access violation",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort",
}
_SIGBUS = getattr(signal, "SIGBUS", 7)  # Windows has no signals
_NEARLY_ALL_FILES = 0.8  # of the limit; less than all, as the failed batch has closed its own
_MAIN_GUARD = '`if __name__ == "__main__":`'
_STARTS_A_PROCESS = re.compile(r"[/\\]multiprocessing[/\\]popen_")
_IMPORTS_THE_SCRIPT = re.compile(r"import_main_path|_fixup_main_from_")


def diagnose(answer: Answer[Any], when: Circumstances) -> Cause:
    """Return the cause of an answer's symptom."""
    symptom = answer.symptom
    cause = _by_symptom(answer, when).but(symptom=symptom)
    told = cause.raised.text if cause.raised else _windows_status(symptom)
    told += f"\n{uncaught_errors(answer.output)}"
    if cause.code == "host-memory" and errors.is_commit_limit(told):
        cause = cause.but(advice=_COMMIT_LIMIT_ADVICE).with_remark(_COMMIT_LIMIT)
    if cause.code in ("host-memory", "shared-memory") and when.settings:
        cause = _naming_what_held_it(cause, answer.memory_notes, when.settings, when.setup)
    if when.setup.job.nnodes > 1 and when.setup.job.write_guard and "FileNotFoundError" in told:
        cause = cause.with_remark(_OWN_GUARDS)
    if isinstance(symptom, RankError) and symptom.long_sample:
        cause = cause.but(advice=_LONG_SAMPLE_ADVICE, index=symptom.long_sample.index)
    if getattr(getattr(symptom, "process", symptom), "is_restarting", False):
        cause = cause.but(restart_epoch=when.epoch)
        # An error may still be the sample's. Other loaders have read the same one before.
        if when.epoch and (cause.code == "hang" or when.other_loader):
            cause = blaming_restarts(cause)
    if not when.other_loader:
        return cause
    is_shared = cause.code in ("host-memory", "shared-memory") and cause.index is None
    origin = Origin.WORKERS if is_shared else Origin.TRAINER  # the tuned settings change no other
    return cause.but(origin=origin, batch=(), other_loader=when.other_loader)


def _naming_what_held_it(
    cause: Cause, notes: Sequence[MemoryNote], settings: Settings, setup: Setup
) -> Cause:
    ranks, limit_bytes = setup.job.ranks_per_node, RESOURCES[cause.code].limit(setup.limits) or 0
    readers, batches = ranks * max(1, settings.num_workers), ranks * (settings.queued_batches + 1)
    cause = naming_views(cause, notes, limit_bytes, batches, readers)
    if cause.code != "host-memory":
        return cause
    return naming_holder(cause, notes, readers, cause.used_bytes or limit_bytes)


def _by_symptom(answer: Answer[Any], when: Circumstances) -> Cause:
    symptom = answer.symptom
    if isinstance(symptom, NonFinite):
        return non_finite(symptom, when)
    if isinstance(symptom, BadSample) and errors.is_failed_kernel(symptom.raised.text):
        symptom = RankError(symptom.rank, symptom.raised, Phase.READING)
    if isinstance(symptom, BadSample):
        return bad_sample(symptom, when)
    if isinstance(symptom, Stall):
        return hang(symptom, answer.output, when)
    if isinstance(symptom, Death):
        return _death(symptom, answer.output, when)
    if isinstance(symptom, OverMemory):
        return _over_memory(symptom, when)
    assert symptom is not None
    if symptom.uneven_ranks:
        return ends_first(symptom.rank, when)
    if errors.is_failed_kernel(symptom.raised.text):
        return _failed_kernel(symptom, answer.output, when)
    if symptom.phase is Phase.BETWEEN:
        return _script_error(symptom, answer.steps, when)
    if symptom.phase in STEP_PHASES:
        return _step_error(symptom, when)
    return _loader_error(symptom, answer.output, answer.peak.files, when)


def _ending(status: int | None) -> str:
    if status is None:
        return "ended without saying why"
    if status >= FIRST_WINDOWS_ERROR:
        return f"crashed with {_WINDOWS_ERRORS.get(status, 'an error')} (status 0x{status:X})"
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name} (signal {-status})"
    except ValueError:
        return f"was killed by signal {-status}"


def _windows_status(symptom: object) -> str:
    """Return a death's status as Windows prints it. Two of these say that memory ran out."""
    status = symptom.status if isinstance(symptom, Death) else None
    return f"0x{status:X}" if status and status >= FIRST_WINDOWS_ERROR else ""


def bad_sample(note: BadSample, when: Circumstances) -> Cause:
    raised, who = note.raised, when.process(note.rank, note.worker)
    known: dict[str, Any] = {"frames": raised.frames, "index": note.index}
    error, sample = headline(raised.text), when.sample(note.index)
    if resource := exhausted_resource(raised.text):
        return when.exhausted(resource, error, note.rank, **known)
    code: Code = "sample-error"
    remedy = "Repair or remove that sample, or handle the error in the dataset."
    if raised.exit_status is not None:
        code, message = "worker-death", f"{who} {_ending(raised.exit_status)} at {sample}."
        remedy = "Raise an exception or skip the sample there, instead of calling exit()."
    elif note.oddity:
        message = f"{sample.capitalize()} cannot be collated: {note.oddity}. {error}."
        remedy = "Repair or remove that sample, or give all samples one shape and type."
    elif note.in_collate:
        message = f"Collating a batch raised {error}."
        remedy = "Return detached tensors, arrays or numbers, or fix the collate function."
    else:
        message = f"Reading {sample} raised {error}."
        if "EOF when reading a line" in error:
            remedy = STALL_REMEDIES["waiting for input"]
    cause = when.cause(code, message, remedy, note.rank, **known)
    file = None if note.index is None else note.file
    return cause.but(origin=Origin.LOADING, batch=note.batch, file=file)


def _death(death: Death, output: str, when: Circumstances) -> Cause:
    process, rank = death.process, death.process.rank
    is_worker, index = process.worker is not None, process.index if process.loading else None
    what = f"{when.process(rank, process.worker)} {_ending(death.status)} {when.doing(process)}"
    known: dict[str, Any] = {"frames": death.frames, "index": index}
    if death.by_oom_killer or death.is_near_memory_limit:
        why = "that is the likely cause of a kill"
        why = "the kernel's OOM killer ended a process" if death.by_oom_killer else why
        return when.exhausted("host-memory", f"{why}. {what}", rank, **known)
    # Blame /dev/shm for a bus error, except in a read, where a mapped file is too short.
    if death.status == -_SIGBUS and is_worker and process.phase is not Phase.READING:
        return when.exhausted("shared-memory", what, rank, **known)
    # Look in the output only after an abort or a failing exit: other signals print nothing.
    printed_why = death.status in (None, -signal.SIGABRT) or (death.status or 0) > 0
    errors = uncaught_errors(output) if printed_why else ""
    if resource := exhausted_resource(f"{_windows_status(death)}\n{errors}"):
        return when.exhausted(resource, what, rank, **known)
    is_starting = process.phase is Phase.STARTING and is_worker
    if is_starting and not when.forks and not death.is_violent:
        return not_picklable(headline(errors) or what, errors, rank, when)
    remedy = "Repair or remove that sample, or fix the code that crashes or exits on it."
    if index is None:
        remedy = "Look for native code that crashes, a call to exit, or an outside kill."
    if not death.frames:
        known["stack"] = output.strip()[-1500:] or None
    known["origin"] = origin_of(process)
    return when.cause("worker-death", f"{what}.", remedy, rank, **known)


def _over_memory(over: OverMemory, when: Circumstances) -> Cause:
    process = over.process
    during = f" {when.doing(process)}" if process else ""
    message = (
        f"The run reached {format_size(over.used_bytes)} of host memory{during}, "
        f"over its limit of {format_size(over.limit_bytes)}."
    )
    rank, index = (process.rank, process.index) if process else (over.heaviest_rank, None)
    known = {"index": index, "used_bytes": over.used_bytes}
    return when.cause("host-memory", message, HOST_MEMORY.remedy, rank, **known)


def _loader_error(failed: RankError, output: str, open_files: int, when: Circumstances) -> Cause:
    text, frames, rank = failed.raised.text, failed.raised.frames, failed.rank
    error, limit = headline(text), when.setup.host.open_files
    errors = uncaught_errors(output)
    if resource := exhausted_resource(f"{text}\n{errors}"):
        return when.exhausted(resource, error, rank)
    if when.has_workers and limit and open_files > _NEARLY_ALL_FILES * limit:
        detail = f"{error}, with {open_files:,} of {limit:,} open in one process"
        return when.exhausted("open-files", detail, rank)
    if cause := failed_start(failed.raised, errors, rank, when):
        return cause
    if "exited unexpectedly" in text or "is killed by signal" in text:
        message, remedy = f"A worker died: {error}.", "Look for a crash or an outside kill."
        stack = output.strip()[-1500:] or None
        return when.cause("worker-death", message, remedy, rank, stack=stack)
    remedy = "Fix the error in the sampler, worker_init_fn, set_epoch or the batch's pickling."
    cause = when.cause("sample-error", f"The loader raised {error}.", remedy, rank, frames=frames)
    if "Original Traceback" in text:
        cause = cause.but(stack=f"{format_stack(frames)}\n{text}")
    return cause.but(origin=Origin.WORKERS if when.has_workers else Origin.LOADING)


def _failed_kernel(failed: RankError, output: str, when: Circumstances) -> Cause:
    """Blame the step wherever the error shows: a kernel fails after its launch has returned."""
    error = errors.kernel_assertion(output) or headline(failed.raised.text)
    message = f"A kernel of the training step{when.rank('on', failed.rank)} failed: {error}."
    remedy = f"Look for a label or token id that is out of range.{_classes_hint(when.setup.job)}"
    frames = failed.raised.frames if failed.phase in STEP_PHASES else ()
    known = {"frames": frames, "origin": Origin.TRAINER, "batch": failed.stepped_indices}
    return when.cause("model-error", message, remedy, failed.rank, **known)


def _script_error(failed: RankError, steps: int, when: Circumstances) -> Cause:
    error, rank = headline(failed.raised.text), failed.rank
    known = {"frames": failed.raised.frames, "origin": Origin.TRAINER}
    if resource := exhausted_resource(failed.raised.text):
        cause = when.exhausted(resource, error, rank, frames=failed.raised.frames)
        is_batch_kept = resource != "device-memory" or not when.other_loader
        return cause if is_batch_kept else cause.but(advice=_VALIDATION_REMEDY)
    message = (
        f"The script{when.rank('on', rank)} raised {error}, outside the loader and the training "
        f"step, after {counted(steps, 'step')} of the rehearsal."
    )
    return when.cause("script-error", message, "Fix the error at that line.", rank, **known)


def _classes_hint(job: Job) -> str:
    if not job.model_library:
        return ""
    return f" If there are more classes, pass --model-arg {classes_argument(job.model_library)}=N."


def _step_remedy(text: str, job: Job) -> str:
    if re.search(r"Target -?\d+ is out of bounds", text):
        return f"Repair that label, or have the loss ignore it.{_classes_hint(job)}"
    remedy = "Check that the batch's shapes, types and labels suit the model"
    has_own_step = job.command or job.step
    return f"{remedy}." if has_own_step else f"{remedy}, or say how to get the loss with --step."


def _step_error(failed: RankError, when: Circumstances) -> Cause:
    text, frames, rank = failed.raised.text, failed.raised.frames, failed.rank
    error, resource = headline(text), exhausted_resource(text)
    if errors.is_size_ceiling(text):
        resource = "device-memory"
    if resource:
        cause = when.exhausted(resource, error, rank, frames=frames)
        in_optimizer = [frame.function for frame in frames if _OPTIMIZER.search(frame.file)]
        remedy = _SCRIPT_STATE_REMEDY if when.setup.job.command else _STATE_REMEDY
        return cause.but(advice=remedy) if "_init_group" in in_optimizer else cause
    if failed.short_batch:
        message = f"The step fails on the short last batch of {failed.short_batch}: {error}."
        return when.cause("last-batch", message, "Set drop_last: true.", rank, frames=frames)
    remedy = _step_remedy(text, when.setup.job)
    message = f"The training step{when.rank('on', rank)} raised {error}."
    return when.cause("model-error", message, remedy, rank, frames=frames, origin=Origin.TRAINER)


def pickle_remedy(job: Job, problem: str) -> str:
    if is_live(job.target) and "__main__" in problem:
        return "Move the classes that the notebook defines into a module, or use no workers."
    return (
        "Replace lambdas and local functions by module-level ones, and open files and connections "
        "inside the worker."
    )


def not_picklable(error: str, evidence: str, rank: int, when: Circumstances) -> Cause:
    """Explain a failure in what only unforked workers do: import the script, and get a copy."""
    message = f"Workers could not be started with a copy of the dataset: {error}."
    remedy = pickle_remedy(when.setup.job, error)
    if re.search("is not under if __name__|_check_not_importing_main", evidence):
        message = "Spawned workers import the script, and so each would run the training again."
        remedy = f"Put the training under {_MAIN_GUARD}."
    elif _IMPORTS_THE_SCRIPT.search(evidence):
        message = f"Spawned workers import the script again, and that raised {error}."
        remedy = f"Put whatever must run only once under {_MAIN_GUARD}."
    return when.cause("not-picklable", message, remedy, rank)


def failed_fork_server(errors: str, rank: int, when: Circumstances) -> Cause | None:
    """From Python 3.14 it imports the script. If that fails, the trainer only loses a socket."""
    if "import_main_path" not in errors:
        return None
    return not_picklable(headline(errors), errors, rank, when)


def failed_start(raised: Raised, errors: str, rank: int, when: Circumstances) -> Cause | None:
    """Explain the trainer's error, if it came from starting a worker."""
    error, evidence = headline(raised.text), f"{raised.text}\n{errors}"
    if when.has_workers and not when.forks and is_pickling_error(evidence):
        return not_picklable(error, evidence, rank, when)
    if _IMPORTS_THE_SCRIPT.search(errors):
        return not_picklable(headline(errors), errors, rank, when)
    if not any(_STARTS_A_PROCESS.search(frame.file) for frame in raised.frames):
        return None
    if "too many fds" in error:
        message = (
            "The dataset holds too many tensors for a fork server, which sends a worker a "
            "descriptor for each and at most 256, whatever ulimit allows."
        )
        remedy = "Keep the samples in a few large tensors, or in arrays or lists."
        return when.cause("not-picklable", message, remedy, rank)
    # Windows pickles straight into the worker's pipe, which breaks if the worker is gone.
    if any(frame.function == "dump" for frame in raised.frames) and "BrokenPipe" not in error:
        return not_picklable(error, evidence, rank, when)
    message = f"The system could not start a worker: {error}."
    remedy = "Use fewer workers, or raise the limit on processes (ulimit -u, a container's pids)."
    return when.cause("worker-death", message, remedy, rank)
