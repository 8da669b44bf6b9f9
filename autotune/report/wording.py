"""The sentences and rows that the terminal, Markdown and HTML all show."""

from dataclasses import fields
from typing import Any

from autotune.core import shell
from autotune.core.finding import Finding, errors_in, loader_words
from autotune.core.record import Record, StoredTrial, WatchedRun
from autotune.core.units import counted, format_rate, format_size
from autotune.report import advice, gains
from autotune.report.literal import plain
from autotune.wire.settings import Settings

_FEW_STEPS = 5
_NOTABLE_WAIT, _NOTABLE_OTHER = 0.1, 0.25  # of an epoch


def verdict(record: Record) -> str:
    codes = ", ".join(dict.fromkeys(finding.code for finding in errors_in(record.findings)))
    if record.status == "error":
        return "Could not run."
    if record.run:
        return _run_verdict(record.run, codes)
    if record.command == "diagnose" and record.processes:
        return "The job is advancing." if record.status == "ok" else "The job is stuck."
    if record.status == "inconclusive":  # a note gives the cause
        return "Inconclusive: no settings were verified."
    if record.status != "ok":
        failed = "Check failed" if record.command == "check" else "No safe settings"
        return f"{failed}: {codes or 'warnings count under --strict'}."
    if record.has_nothing_to_tune:
        return "Nothing to tune here: no DataLoader feeds the script's steps."
    is_check = record.command == "check"
    text = _passed(record) if is_check else _answer(record)
    steps = record.coverage.steps + (record.coverage.script_steps or 0)
    if 0 < steps < _FEW_STEPS:
        found = "Check passed" if is_check else "Settings found"
        text = f"{found}, but only {counted(steps, 'step')} of the model could be rehearsed."
        text += f" It covered {shown}." if (shown := _evidence(record)) else ""
        text += " `dltune check --budget 10m` rehearses more."
    if record.coverage.longest_is_bounded is False:
        text += f" Samples longer than {record.coverage.longest_length:,} are not ruled out."
    return text


def _passed(record: Record) -> str:
    return f"Check passed. Rehearsed {shown}." if (shown := _evidence(record)) else "Check passed."


def _answer(record: Record) -> str:
    outcome = gains.how_much_faster(record)
    text = f"{outcome}, and safe" if outcome else "Safe settings found,"
    if record.changes is not None and gains.is_unchanged(record):
        text = "Your settings need no change, and are safe"
    shown = _evidence(record)
    return f"{text} as far as rehearsed ({shown})." if shown else f"{text.rstrip(',')}."


def _evidence(record: Record) -> str | None:
    if not (covered := record.coverage).epoch_starts:
        return None
    read = counted(covered.samples_read, "sample")
    if covered.share:
        read = "all samples" if covered.share == 1 else f"{_percent(covered.share)} of the samples"
    predicted = f"; only predicted: {' and '.join(covered.predicted)}" if covered.predicted else ""
    return f"{read}, {counted(covered.epoch_starts, 'epoch start')}{predicted}"


def _percent(share: float) -> str:
    return f"{min(99, 100 * share):.2g}%"


def _run_verdict(run: WatchedRun, codes: str) -> str:
    text = "The run is going on" if run.is_running else "The run has ended"
    if run.exit_status:
        how = "by signal" if run.exit_status < 0 else "with status"
        text += f" {how} {abs(run.exit_status)}"
    if run.epoch:
        text += f", in epoch {run.epoch:,}"
    return f"{text}: {codes}." if codes else f"{text}."


def processes(record: Record) -> list[tuple[str, ...]]:
    """Return each process's name, what it is doing, and what it holds."""
    rows: list[tuple[str, ...]] = []
    for one in record.processes or ():
        doing = one.state
        if one.waits_for and one.role == "trainer":
            doing += f" from {', '.join(map(str, one.waits_for))}"
        if one.index is not None:
            doing += f" on sample {one.index}"
        if one.location:
            doing += f" at {one.location}"
        holds = (counted(one.open_files, "file"), counted(one.threads, "thread"))
        rows.append(
            (f"{one.role} {one.pid}", doing, ", ".join([format_size(one.heap_bytes), *holds]))
        )
    return rows


def descriptors(record: Record) -> str | None:
    count, limit = record.measured.peak_open_files, record.limits.open_files
    if not (count and limit and (record.run or record.processes)):
        return None
    return f"at most {count:,} open in one process, of {limit:,}"


def _outside_training(record: Record) -> str | None:
    if not (shares := record.time_shares):
        return None
    if shares.validation_data > max(_NOTABLE_WAIT, shares.data):
        return (
            f"the validation loader, which is awaited for {shares.validation_data:.0%} of the time"
        )
    if shares.other > max(_NOTABLE_OTHER, shares.data):
        return f"work between the loops, such as saving, which takes {shares.other:.0%} of the time"
    return None


def bottleneck(record: Record) -> str | None:
    rate, ceiling = record.measured.samples_per_s, record.measured.ceiling_samples_per_s
    if not rate or record.command != "profile":
        return None
    if not ceiling:
        return "data, as there is no model"
    if outside := _outside_training(record):
        return outside
    measured, utilization = record.measured, record.measured.device_utilization
    share = f"{rate / ceiling:.0%} of the model's ceiling of {format_rate(ceiling)} samples/s"
    busy = "" if utilization is None else f", with the GPU busy {utilization:.0%} of the time"
    if measured.is_at_ceiling:
        return f"the model, so the loader needs no more work. Training reaches {share}{busy}"
    if measured.never_waits and not record.hotspots:
        text = "the model, which never waits for data, so the loader needs no more work"
        return f"{text}. Its ceiling, on one ready batch, is {format_rate(ceiling)} samples/s"
    waiting = 1.0 if measured.data_wait_share is None else measured.data_wait_share
    is_slowed = measured.never_waits or 1 - waiting - rate / ceiling > waiting  # the step itself
    limit = "the CPUs, which loading and the step share" if is_slowed else "data"
    return f"{limit}. Training reaches {share}{busy}"


def resources(record: Record) -> list[tuple[str, int, int | None]]:
    """Return each kind of memory that was used, with its peak and its limit."""
    measured, limits = record.measured, record.limits
    rows = [
        ("host", measured.peak_host_bytes, limits.host_bytes),
        ("/dev/shm", measured.peak_shm_bytes, limits.shm_bytes),
        ("device", measured.peak_device_bytes, limits.device_bytes),
    ]
    return [(name, peak, limit) for name, peak, limit in rows if peak]


def memory(record: Record) -> str | None:
    parts = [
        f"{name} {format_size(peak)}" + (f" of {format_size(limit)}" if limit else "")
        for name, peak, limit in resources(record)
    ]
    return ", ".join(parts) or None


def coverage(record: Record) -> str | None:
    covered = record.coverage
    if not covered.epoch_starts:
        return None
    read = counted(covered.samples_read, "sample")
    if covered.share == 1:
        read = f"all {read}"
    elif covered.share and covered.dataset_samples:
        read += f" ({_percent(covered.share)} of {covered.dataset_samples:,})"
    text = f"{read}, the start of {counted(covered.epoch_starts, 'epoch')}"
    return f"{text}, {counted(covered.steps, 'step')}" if covered.steps else text


def script_run(record: Record) -> str | None:
    covered = record.coverage
    if covered.script_epochs is None:
        return None
    epochs = covered.script_epochs
    parts = [counted(epochs, "shortened epoch")] if epochs else []
    parts.append(counted(covered.script_steps or 0, "step"))
    for location, samples in (covered.other_loaders or {}).items():
        parts.append(f"{counted(samples, 'sample')} of the loader at {location}")
    return f"ran {', '.join(parts)}"


def longest(record: Record) -> str | None:
    length, known_by = record.coverage.longest_length, record.coverage.longest_known_by
    return f"a step survived a sample of length {length:,}: {known_by}" if length else None


def device(record: Record) -> str | None:
    name, kind = record.machine.device, record.machine.device_type
    if not (name and kind):
        return name
    return f"{'the CPU' if kind == 'cpu' else kind} ({name})"


def facts(record: Record) -> list[tuple[str, str]]:
    rows = {
        "Speed": gains.speed(record),
        "Epoch": gains.epoch(record),
        "Saves": gains.time_saved(record),
        "Bottleneck": bottleneck(record),
        "Needs": advice.needs(record),
        "Device": device(record),
        "Memory": memory(record),
        "Files": descriptors(record),
        "Rehearsed": coverage(record),
        "Script": script_run(record),
        "Longest": longest(record),
    }
    assumed = [("Assumed", line) for line in advice.assumptions(record.job)]
    return [(name, text) for name, text in rows.items() if text] + assumed


def main_facts(record: Record) -> list[tuple[str, str]]:
    """Return those that could change what the reader does."""
    known, measured = dict(facts(record)), record.measured
    is_fed = measured.is_at_ceiling or measured.never_waits or not measured.ceiling_samples_per_s
    wanted = {
        "Bottleneck": bool(_outside_training(record)) or not is_fed,
        "Memory": True,
        "Epoch": True,
        "Speed": not record.job.command or "Epoch" not in known,
    }
    rows = [
        (name, known[name]) for name, is_wanted in wanted.items() if is_wanted and name in known
    ]
    if assumed := advice.assumptions(record.job):
        rows.append(("Assumed", "; ".join(assumed)))
    rows += [("Note", note) for note in record.notes]
    if skipped := record.skipped_checks:
        more = f", and {len(skipped) - 1} more (--verbose)" if skipped[1:] else ""
        rows.append(("Not checked", skipped[0] + more))
    return rows


def settings(record: Record) -> list[tuple[str, str, str]]:
    """Return each setting's name, value and reason."""
    rows = [(k, plain(v), record.reasons.get(k, "")) for k, v in record.dataloader.items()]
    if rows and (record.gradient_accumulation > 1 or record.baseline_gradient_accumulation):
        steps = str(record.gradient_accumulation)
        is_own = record.gradient_accumulation == record.baseline_gradient_accumulation
        why = "the script's own" if is_own else "keeps the effective batch size"
        rows.append(("gradient_accumulation", steps, why))
    for other in record.other_loaders or ():
        whose = f"of {loader_words(other.role, other.location)}"
        rows += [(one.setting, plain(one.after), whose) for one in other.changes]
    why = "keeps thread pools from competing for CPUs" if record.command == "profile" else ""
    typed = dict.fromkeys(record.typed_env or (), "from your file")
    return rows + [(name, value, typed.get(name, why)) for name, value in record.env.items()]


def whereabouts(finding: Finding) -> str:
    known = {"rank": finding.rank, "epoch": finding.epoch, "sample": finding.index}
    parts = [f"{name} {value}" for name, value in known.items() if value is not None]
    return ", ".join(filter(None, [*parts, finding.location]))


def subject(record: Record) -> str:
    job = record.job
    return shell.join(job.command or ()) or " with ".join(filter(None, (job.target, job.model)))


def as_settings(dataloader: dict[str, Any]) -> Settings:
    known = {field.name for field in fields(Settings)}
    return Settings(batch_size=None).but(**{k: v for k, v in dataloader.items() if k in known})


def trial_settings(trial: StoredTrial) -> str:
    return str(as_settings(trial.dataloader).with_env(trial.env))


def machine(record: Record) -> str:
    found = record.machine
    parts = [
        found.device,
        found.usable_cpus and f"{found.usable_cpus:g} usable CPUs",
        found.host_bytes and f"{format_size(found.host_bytes)} of memory",
        *(f"{name} {version}" for name, version in (found.versions or {}).items()),
    ]
    return ", ".join(part for part in parts if part) or "Unknown"
