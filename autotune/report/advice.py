"""The sentences about hotspots, the machine that is needed, and what was assumed of the data."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from autotune.core.assumed import VOID_LABEL, Assumed, classes_argument
from autotune.core.job import Job
from autotune.core.record import Hotspot, Needs, Record
from autotune.core.units import GIB, counted, format_rate, format_size

_SHOWN, _MIN_SHOWN_SHARE = 3, 0.08
_MOSTLY = 0.8
_NOTABLE_GAIN = 1.05
_SPARE_CPUS, _SPARE_BYTES = 4, 16 * GIB
_LAYOUTS = {
    "channels-last": "images have their channels last, and the step reorders them",
    "no-channel-axis": "images have no channel axis, and the step adds one",
}
_CLASS_SOURCES = {
    "dataset": "as the dataset lists",
    "samples": "by the labels of all samples",
    "guess": "guessed from the samples that were read (or give {option})",
    None: "as the file says",
}
_LOSSES = {"binary-cross-entropy": "binary cross-entropy", "mse": "mean squared error"}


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
        text = "Mostly waiting." if waiting > _MOSTLY else "Mostly computing."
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
    """Return what the job was allocated at least twice as much of as it needs, and far more."""
    if not (record.needs and record.needs.request):  # nothing is allocated on one's own machine
        return []
    cpus, held_bytes, surplus = record.machine.usable_cpus or 0, record.machine.host_bytes or 0, []
    if cpus >= record.needs.cpus + max(record.needs.cpus, _SPARE_CPUS):
        surplus.append(f"{cpus:g} CPUs")
    if held_bytes >= record.needs.host_bytes + max(record.needs.host_bytes, _SPARE_BYTES):
        surplus.append(f"{format_size(held_bytes)} of memory")
    return surplus


def _machine(found: Needs, record: Record) -> str:
    cpus, memory = counted(found.cpus, "CPU"), f"{format_size(found.host_bytes)} of memory"
    text = f"{cpus} and {memory}"
    if record.limits.shm_bytes:  # Windows and macOS have none
        text = f"{cpus}, {memory} and {format_size(found.shm_bytes)} of /dev/shm"
    if record.job.nnodes > 1:
        text += " on each node"
    if found.num_workers != record.dataloader.get("num_workers"):
        text += f", with {counted(found.num_workers, 'worker')}"
    return f"{text}: {found.request}" if found.request else text


def needs(record: Record) -> str | None:
    found, measured = record.needs, record.measured
    if not found:
        return None
    surplus, rate = _surplus(record), found.samples_per_s or 0
    is_fed = measured.is_at_ceiling or (measured.never_waits and not record.hotspots)
    if is_fed and not surplus:
        return None
    machine = _machine(found, record)
    if found.feeds_model:
        text = f"keeping up with the model is predicted to take {machine}"
    elif rate > _NOTABLE_GAIN * (measured.samples_per_s or math.inf):
        text = f"the model would wait on any machine, but {_about(rate)} samples/s are predicted "
        text += f"for {machine}"
    else:
        text = "more CPUs are predicted to gain nothing: the limit is storage, the number of "
        text += "shards, or the training process"
        if surplus:
            text += f". This rate is predicted to take {machine}"
    return f"{text}. The job was given far more: {' and '.join(surplus)}" if surplus else text


def assumptions(job: Job) -> list[str]:
    if not (assumed := job.assumed):
        return []
    option = f"--model-arg {classes_argument(job.model_library)}=N"
    return [*_model(assumed, option), *_loading(assumed), *_step(assumed)]


def _model(assumed: Assumed, option: str) -> Iterator[str]:
    if assumed.architecture:
        yield f"each sample has one label, so the model is an {assumed.architecture}"
    if assumed.loss in _LOSSES:
        outputs = f"{counted(assumed.num_classes, 'output')} and " if assumed.num_classes else ""
        yield f"targets are not class numbers, so {outputs}{_LOSSES[assumed.loss]} (or give --step)"
    elif assumed.num_classes:
        source = _CLASS_SOURCES[assumed.classes_from].format(option=option)
        yield f"{assumed.num_classes:,} classes, {source}"
    if assumed.channels:
        yield f"the model takes {counted(assumed.channels, 'channel')}, as the images have"
    if assumed.image_size:
        yield f"the model is built for images of {assumed.image_size} pixels"


def _loading(assumed: Assumed) -> Iterator[str]:
    size = assumed.transform_size
    transforms = {
        "crop": f"a random crop to {size} pixels, a flip and normalisation",
        "resize": f"a resize to {size} pixels and normalisation",
        "to-tensor": "no more than conversion to tensors",
    }
    if assumed.transform:
        images = "images of many sizes" if assumed.collate == "arrays" else "PIL images"
        yield f"{images} get {transforms[assumed.transform]} (or give --transform)"
    if assumed.collate == "images" and assumed.transform != "crop":
        yield "PIL masks are resized to their images"
    if assumed.collate == "detections":
        yield "a batch is a list of images and a list of targets (or give --collate)"
    if assumed.collate == "tokens":
        yield f"tokens are padded with id {assumed.pad_token_id} to the longest (or give --collate)"


def _step(assumed: Assumed) -> Iterator[str]:
    if assumed.image_key:
        yield f"the image is sample[{assumed.image_key!r}], and its target {assumed.target_key!r}"
    if assumed.image_type:
        yield f"images are {assumed.image_type}, and the step turns them into float32"
    if assumed.image_layout:
        yield _LAYOUTS[assumed.image_layout]
    if assumed.ignore_label is not None:
        yield f"the loss ignores the label {assumed.ignore_label}"
    if assumed.task == "segmentation" and assumed.ignore_label not in (None, VOID_LABEL):
        yield f"the loss ignores {VOID_LABEL} too, unless there are more classes"
    if assumed.labels_are_inputs:
        yield "there are no labels, so the model learns to predict input_ids"
