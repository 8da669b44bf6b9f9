"""The sentences about hotspots and needs, which the terminal, Markdown and HTML all show."""

import math
from typing import NamedTuple

from autotune.core.record import Hotspot, Record
from autotune.core.units import GIB, counted, format_rate, format_size

_SHOWN, _MIN_SHOWN_SHARE = 3, 0.08
_MOSTLY = 0.8
_NOTABLE_GAIN = 1.05
_SPARE_CPUS, _SPARE_BYTES = 4, 16 * GIB


class HotspotRow(NamedTuple):
    share: str
    label: str
    location: str
    outlook: str
    remedy: str


def _about(samples_per_s: float) -> str:
    """Round a prediction to two digits, which is all that it is good for."""
    return format_rate(float(f"{samples_per_s:.2g}"))


def _outlook(hotspot: Hotspot, record: Record) -> str:
    waiting, rate = hotspot.waiting_share, hotspot.predicted_samples_per_s
    text = f"{1 - waiting:.0%} computing and {waiting:.0%} waiting."
    if max(waiting, 1 - waiting) > _MOSTLY:
        text = "Waiting." if waiting > _MOSTLY else "Computing."
    if not rate:
        return text
    if rate < _NOTABLE_GAIN * (record.measured.samples_per_s or 0):
        return f"{text} Removing only this is predicted to gain little."
    return f"{text} Without it, a predicted {_about(rate)} samples/s."


def hotspots(record: Record, in_full: bool = False) -> list[HotspotRow]:
    large = [one for one in record.hotspots[:_SHOWN] if one.share >= _MIN_SHOWN_SHARE]
    large += [one for one in record.hotspots[_SHOWN:] if one.remedy]
    return [
        HotspotRow(
            f"{one.share:.0%}",
            one.label,
            one.location or "",
            _outlook(one, record),
            one.remedy or "",
        )
        for one in (record.hotspots if in_full else large or record.hotspots[:1])
    ]


def _surplus(record: Record) -> list[str]:
    """Return what the job holds at least twice as much of as it needs, and by a wide margin."""
    if not (record.needs and record.needs.request):  # on one's own machine, nothing is held
        return []
    cpus, held_bytes = record.machine.usable_cpus or 0, record.machine.host_bytes or 0
    has_cpus = cpus >= record.needs.cpus + max(record.needs.cpus, _SPARE_CPUS)
    has_memory = held_bytes >= record.needs.host_bytes + max(record.needs.host_bytes, _SPARE_BYTES)
    return [f"{cpus:g} CPUs"] * has_cpus + [f"{format_size(held_bytes)} of memory"] * has_memory


def needs(record: Record) -> str | None:
    found, measured = record.needs, record.measured
    if not found:
        return None
    surplus, rate = _surplus(record), found.samples_per_s or 0
    is_fed = measured.is_at_ceiling or (measured.never_waits and not record.hotspots)
    if is_fed and not surplus:
        return None
    if not (found.feeds_model or rate > _NOTABLE_GAIN * (measured.samples_per_s or math.inf)):
        text = (
            "more CPUs are predicted to gain nothing: storage, shards or the trainer set the pace"
        )
        if not surplus:
            return text
        text += ". This rate needs a predicted "
    elif found.feeds_model:
        text = "to keep the model fed, a predicted "
    else:
        text = f"no machine is predicted to keep the model fed. For {_about(rate)} samples/s, "
    cpus, memory = counted(found.cpus, "CPU"), f"{format_size(found.host_bytes)} of memory"
    if record.limits and not record.limits.shm_bytes:  # as on Windows and macOS
        text += f"{cpus} and {memory}"
    else:
        text += f"{cpus}, {memory} and {format_size(found.shm_bytes)} of /dev/shm"
    text += " on each node" * (record.job.nnodes > 1)
    if found.num_workers != record.dataloader.get("num_workers"):
        text += f", with {counted(found.num_workers, 'worker')}"
    text += f": {found.request}" if found.request else ""
    return text + f". The job holds far more: {' and '.join(surplus)}" * bool(surplus)
