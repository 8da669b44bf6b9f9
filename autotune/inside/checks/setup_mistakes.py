"""Telling a mistake in the set-up, which spoils every sample or batch, from a broken sample."""

import re
import time
from collections.abc import Callable
from itertools import islice, takewhile
from typing import Any

from PIL import Image

from autotune.core.errors import LoopNotHeld, UsageError, exhausted_resource, headline
from autotune.core.job import Job
from autotune.inside import batches
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.loader.direct_reads import spread_samples
from autotune.wire.frames import describe, format_stack, is_internal
from autotune.wire.heartbeat import Heartbeat

_SAMPLES, _MIN_SAMPLES, _MAX_S = 48, 8, 10.0
_THROUGHOUT = 0.2  # of the samples, that are built unlike the most usual one


def setup_mistake(job: Job, loader: TorchLoader, heartbeat: Heartbeat) -> UsageError | None:
    deadline = time.perf_counter() + _MAX_S
    spread = islice(spread_samples(loader, heartbeat), _SAMPLES)
    read = [one for _, one in takewhile(lambda _: time.perf_counter() < deadline, spread)]
    samples = [one for one in read if not isinstance(one, Exception)]
    if read and not samples:
        return _all_fail(job, read)
    if len(samples) < _MIN_SAMPLES or loader.batch_sampler is None:
        return None
    alone = [_error(loader.collate_fn, [sample, sample]) for sample in samples]
    if all(alone):
        return _none_collate(job, samples[0], alone[0])
    odd = batches.odd_samples(samples)
    pairs = ([samples[place], samples[place - 1]] for place in odd)
    failed = [error for pair in pairs if (error := _error(loader.collate_fn, pair))]
    return _shapes_vary(job, samples) if len(failed) >= _THROUGHOUT * len(samples) else None


def _error(collate: Callable[[Any], Any], samples: list[Any]) -> Any:
    try:
        collate(batches.copy_to_collate(samples))
    except Exception as error:
        return error
    return None


def _refusal(message: str, remedy: str, error: Exception) -> UsageError:
    raised = describe(error)
    frames = [one for one in raised.frames if not is_internal(one)]
    shown = f"{format_stack(frames)}\n{raised.text}".strip()
    return LoopNotHeld(f"{message} {headline(raised.text)}.", remedy, shown)


def _all_fail(job: Job, errors: list[Exception]) -> UsageError | None:
    text = describe(errors[0]).text
    names = [key for key, value in job.args.items() if re.fullmatch(r"\S+:[\w.]+", str(value))]
    remedy = "Fix the error shown above."
    if names and "'str' object is not callable" in text:
        remedy = f"--arg passes {names[0]} as text. Name a function that builds the dataset."
        if named := next((name for name in names if name.startswith("transform")), None):
            remedy = f"--arg passes it as text. Write --transform {job.args[named]}"
    elif len(errors) < _MIN_SAMPLES or exhausted_resource(text):  # as with a stream's first
        return None
    elif "'NoneType' object is not callable" in text and not (job.command or job.transform):
        remedy = "If the dataset needs a transform, pass --transform MODULE:FN."
    elif isinstance(errors[0], FileNotFoundError):
        remedy = "Check the path of the data" + (", which --arg sets." if job.args else ".")
    return _refusal("Every sample that was tried fails. The first raised", remedy, errors[0])


def _none_collate(job: Job, sample: Any, error: Exception) -> UsageError:
    remedy = "Return tensors, arrays or numbers, or pass a function for the rest as --collate."
    if job.command or job.collate:
        remedy = "Fix the collate function, or what the dataset returns."
    elif any(isinstance(leaf, Image.Image) for _, leaf in batches.leaves(sample)):
        remedy = "The samples hold PIL images. Pass --transform MODULE:FN"
        remedy += "." if job.model_library else ", or a --model by name for its usual one."
    return _refusal("No sample can be collated. The first raised", remedy, error)


def _shapes_vary(job: Job, samples: list[Any]) -> UsageError:
    field, shapes = batches.varying_field(samples)
    message = f"sample{field} varies in length or shape throughout: {', '.join(shapes[:3])}."
    where = "the loader's collate function" if job.command else "a --collate function"
    remedy = f"Pad it in {where}, as torch.nn.utils.rnn.pad_sequence does, or return lists there."
    if re.search("boxes|labels", field) and "boxes" in str(dict(batches.leaves(samples[0])).keys()):
        remedy = f"Keep the targets in lists, in {where} that returns tuple(zip(*samples))."
    elif re.match(r"shape \(\d+, \d+, \d+", shapes[0]) and not job.command:
        remedy = "Resize or crop the images with --transform, or pad them in a --collate function."
    elif "input_ids" in field and not job.command:
        remedy += " With --model hf:NAME, dltune pads it."
    return UsageError(f"The samples cannot be stacked, since {message}", remedy)
