"""Deciding, from a few samples, what to assume about the data."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from autotune import presets
from autotune.core.assumed import Assumed, ModelKind
from autotune.core.job import Job
from autotune.frameworks import huggingface
from autotune.inside import batches
from autotune.inside.builtin.fitting.classes import Survey, about_classes
from autotune.inside.builtin.fitting.steps import as_images, as_target, fields
from autotune.inside.builtin.models import NamedModel, given_classes
from autotune.inside.builtin.targets import Target, assumed_collate
from autotune.wire.heartbeat import Heartbeat

_MAX_CHANNELS_LAST = 16
_NEARLY_ALL = 0.9
_TARGET_KEY = re.compile(r"label|target|mask|seg|class|annot|^(y|gt|cls)$", re.I)


def assume(
    job: Job, model: NamedModel, kind: ModelKind, target: Target, beat: Heartbeat
) -> Assumed:
    """Data of an unknown kind gets no assumptions, and so gets the default step."""
    survey = Survey(target.template, beat, job.ranks)
    if survey.first_sample() is None:
        return Assumed()
    is_given = target.is_own or job.collate or target.transforms_in_collate
    loading = {} if is_given else _loading(kind, survey, target)
    if job.step:
        return Assumed(**loading)
    survey.collate = assumed_collate(Assumed(**loading), in_collate=True) or survey.collate
    found: dict[str, Any] = {}
    with contextlib.suppress(LookupError, TypeError, AttributeError, StopIteration, RuntimeError):
        if kind.task == "text":
            found = _text(kind, survey, model.given("architecture"), given_classes(job))
        elif kind.task != "other":
            found = _vision(kind, survey, given_classes(job))
    return Assumed(**loading | {k: v for k, v in found.items() if model.given(k) is None})


def _are_arrays_of_many_sizes(samples: list[Any]) -> bool:
    """Those of one size are stacked as they are, and converted on the device."""
    fields = ([part for _, part in batches.children(one) or ()] for one in samples)
    images = [next(filter(_is_image, parts), None) for parts in fields]
    are_arrays = all(presets.is_image(one) and not isinstance(one, Image.Image) for one in images)
    return are_arrays and len({tuple(getattr(one, "shape", ())) for one in images}) > 1


def _loading(kind: ModelKind, survey: Survey, target: Target) -> dict[str, Any]:
    sample, crops = survey.first_sample(), kind.task == "classification"
    if kind.task == "text":
        has_tokens = isinstance(sample, Mapping) and "input_ids" in sample
        return {"collate": "tokens", "pad_token_id": kind.pad_token_id} if has_tokens else {}
    parts = [part for _, part in batches.children(sample) or ()]
    pictures = [part for part in parts if isinstance(part, Image.Image)]
    is_raw = isinstance(next(filter(_is_image, parts), None), Image.Image)
    if kind.task == "detection":
        return {"collate": "detections", "transform": "to-tensor" if is_raw else None}
    sized = {"transform": "crop" if crops else "resize", "transform_size": kind.image_size}
    if kind.task != "other" and not is_raw and _are_arrays_of_many_sizes(survey.first_samples()):
        return sized | {"collate": "arrays"}
    if kind.task == "other" or not pictures:
        return {}
    if not is_raw:  # only the mask is a picture
        return {"collate": "images"}
    is_in_dataset = crops and target.takes_transform and not pictures[1:]
    return sized | {"collate": None if is_in_dataset else "images"}


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 2


def _keys(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        return {}
    numeric = [key for key, value in batch.items() if batches.tensors(value)]
    named = [key for key in numeric if _TARGET_KEY.search(key)]
    images = (key for key in numeric if batches.tensors(batch[key])[0].dim() >= 3)
    image_key = min(images, key=named.__contains__, default=None)
    others = (key for key in (*named, *numeric) if key != image_key)
    return {"image_key": image_key, "target_key": next(others)}


def _vision(kind: ModelKind, survey: Survey, given: int | None) -> dict[str, Any]:
    first = survey.first_batch()
    found = {"task": kind.task, **_keys(first)}
    keys = Assumed(**found)
    found |= _images(fields(first, keys)[0][0], kind)
    if kind.task == "detection":
        seen = survey.read(lambda batch: torch.cat([t["labels"] for t in fields(batch, keys)[1]]))
        return found | about_classes(seen, kind.task, given)
    target, is_dense = as_target(fields(first, keys)[1]), kind.task == "segmentation"
    plain_axes = 3 if is_dense else 1  # of a batch of targets that has no class axis
    outputs = target.shape[1] if target.dim() == plain_axes + 1 else None
    if outputs is None and target.dim() != plain_axes:
        return {}
    seen = survey.read(lambda batch: as_target(fields(batch, keys)[1]))
    values = np.concatenate(seen.values)
    whole = np.mean([np.all(one == one.round()) for one in seen.values])
    is_class = not target.is_floating_point() or (whole >= _NEARLY_ALL and (given or 0) > 1)
    if outputs or not (is_class or (is_dense and whole == 1 and values.max() > 1)):
        return found | _without_classes(values, outputs or 1, is_dense)
    return found | {"loss": "cross-entropy"} | about_classes(seen, kind.task, given)


def _without_classes(values: np.ndarray, outputs: int, is_dense: bool) -> dict[str, Any]:
    is_binary = values.min() >= 0 and values.max() <= 1 if is_dense else set(values) <= {0, 1}
    return {"loss": "binary-cross-entropy" if is_binary else "mse", "num_classes": outputs}


def _images(image: torch.Tensor, kind: ModelKind) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if image.dim() == 2:
        found["image_layout"] = "no-channel-axis"
    elif image.dim() == 3 and image.shape[2] < min(*image.shape[:2], _MAX_CHANNELS_LAST):
        found["image_layout"] = "channels-last"
    if image.dtype != torch.float32:
        found["image_type"] = str(image.dtype).removeprefix("torch.")
    channels, *_, height, width = as_images(image, Assumed(**found)).shape
    if channels != 3:
        found["channels"] = channels
    if kind.is_size_fixed and height == width != kind.image_size:
        found["image_size"] = height
    return found


def _text(
    kind: ModelKind, survey: Survey, given_architecture: Any, given: int | None
) -> dict[str, Any]:
    first = survey.first_batch()
    if not (isinstance(first, Mapping) and "input_ids" in first):
        return {}
    found: dict[str, Any] = {"task": "text"}
    if not (key := next((name for name in ("labels", "label") if name in first), None)):
        return found | {"labels_are_inputs": True} if kind.head == "language" else found
    labels, found["target_key"] = first[key], key
    if labels.dim() == 1 and kind.head != "sequence" and not given_architecture:
        found["architecture"] = huggingface.SEQUENCE_CLASSIFIER
    elif kind.head not in ("sequence", "token"):
        return found
    is_vector = labels.dim() == 2 and labels.shape[1] > 1 and kind.head == "sequence"
    if is_vector or labels.is_floating_point():
        outputs = labels.shape[1] if is_vector else 1
        return found | {
            "loss": "binary-cross-entropy" if is_vector else "mse",
            "num_classes": outputs,
        }
    seen = survey.read(lambda batch: batch[key])
    return found | {"loss": "cross-entropy"} | about_classes(seen, "text", given)
