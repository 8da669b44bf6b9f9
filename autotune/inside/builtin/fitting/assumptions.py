"""Deciding, from a few samples, what to assume about the data."""

import contextlib
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image

from autotune.core.assumed import MAX_CLASSES, Assumed, ModelKind
from autotune.core.job import Job
from autotune.frameworks import huggingface
from autotune.inside import batches
from autotune.inside.builtin.fitting.steps import as_images, as_target, fields
from autotune.inside.builtin.models import NamedModel
from autotune.inside.builtin.targets import Target, assumed_collate
from autotune.inside.loader.spread import spread_samples
from autotune.wire.heartbeat import Heartbeat

_READING_S = 1.5
_MAX_CHANNELS_LAST, _VOID_LABEL = 16, 255
_TARGET_KEY = re.compile(r"label|target|mask|seg|class|annot|^(y|gt|cls)$", re.I)


def assume(
    job: Job, model: NamedModel, kind: ModelKind, target: Target, beat: Heartbeat
) -> Assumed:
    """Data of a kind that is not known here gets no assumptions, and so the default step."""
    template = target.template
    read = (one for _, one in spread_samples(template, beat) if not isinstance(one, Exception))
    if (first := next(read, None)) is None:
        return Assumed()
    loading = {} if target.is_own or job.collate else _loading(kind, first, target)
    if job.step:
        return Assumed(**loading)
    collate = assumed_collate(Assumed(**loading), in_collate=True) or template.collate_fn
    seen = _collated(chain([first], read), collate, template.batch_sampler is not None)
    found: dict[str, Any] = {}
    with contextlib.suppress(LookupError, TypeError, AttributeError, StopIteration, RuntimeError):
        if kind.task == "text":
            found = _text(kind, seen, model.given("architecture"))
        elif kind.task != "other":
            found = _vision(kind, seen, template.dataset, model.given("num_classes"))
    return Assumed(**loading | {k: v for k, v in found.items() if model.given(k) is None})


def _loading(kind: ModelKind, sample: Any, target: Target) -> dict[str, Any]:
    if kind.task == "text":
        has_tokens = isinstance(sample, Mapping) and "input_ids" in sample
        return {"collate": "tokens", "pad_token_id": kind.pad_token_id} if has_tokens else {}
    parts = [part for _, part in batches.children(sample) or ()]
    pictures = [part for part in parts if isinstance(part, Image.Image)]
    is_raw = isinstance(next(filter(_is_image, parts), None), Image.Image)
    if kind.task == "detection":
        return {"collate": "detections", "transform": "to-tensor" if is_raw else None}
    if kind.task == "other" or not pictures:
        return {}
    if not is_raw:  # only the mask is a picture
        return {"collate": "images"}
    crops = kind.task == "classification"
    return {
        "transform": "crop" if crops else "resize",
        "transform_size": kind.image_size,
        "collate": None if crops and target.takes_transform and not pictures[1:] else "images",
    }


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 2


def _collated(samples: Iterable[Any], collate: Callable[[Any], Any], groups: bool) -> Iterator[Any]:
    """Yield each sample as a batch of two, since a collate function may mix pairs."""
    deadline = time.perf_counter() + _READING_S
    for sample in samples:
        with contextlib.suppress(Exception):  # the trials will report it
            yield collate(batches.copy_to_collate([sample, sample]) if groups else sample)
        if time.perf_counter() > deadline:
            return


def _keys(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        return {}
    numeric = [key for key, value in batch.items() if batches.tensors(value)]
    named = [key for key in numeric if _TARGET_KEY.search(key)]
    images = (key for key in numeric if batches.tensors(batch[key])[0].dim() >= 3)
    image_key = min(images, key=named.__contains__, default=None)
    others = (key for key in (*named, *numeric) if key != image_key)
    return {"image_key": image_key, "target_key": next(others)}


def _vision(kind: ModelKind, seen: Iterator[Any], dataset: Any, given: Any) -> dict[str, Any]:
    first = next(seen)
    found = {"task": kind.task, **_keys(first)}
    keys = Assumed(**found)
    found |= _images(fields(first, keys)[0][0], kind)
    targets = (fields(batch, keys)[1] for batch in chain([first], seen))
    if kind.task == "detection":
        labels = _values(one["labels"] for batch in targets for one in batch)
        return found | {"num_classes": _classes(labels)}
    target = as_target(fields(first, keys)[1])
    values, is_dense = _values(map(as_target, targets)), kind.task == "segmentation"
    outputs = target.shape[1] if target.dim() == 2 + 2 * is_dense else None
    if outputs is None and target.dim() != 1 + 2 * is_dense:
        return {}
    is_whole = bool(np.all(values == values.round()))
    is_class = not target.is_floating_point() or (is_whole and (given or 0) > 1)
    if outputs or not (is_class or (is_dense and is_whole and values.max() > 1)):
        return found | _without_classes(values, outputs or 1, is_dense)
    if is_dense and values.max() <= _VOID_LABEL:
        found["ignore_label"], values = _VOID_LABEL, values[values != _VOID_LABEL]
    if values.size and values.min() < 0:
        found["ignore_label"] = int(values[values < 0].max())
    listed = np.empty(0) if is_dense else _listed_labels(dataset)
    return found | {"loss": "cross-entropy", "num_classes": _classes(np.append(values, listed))}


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


def _text(kind: ModelKind, seen: Iterator[Any], given_architecture: Any) -> dict[str, Any]:
    first = next(seen)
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
    values = _values(batch[key] for batch in chain([first], seen))
    is_vector = labels.dim() == 2 and labels.shape[1] > 1 and kind.head == "sequence"
    if is_vector or labels.is_floating_point():
        outputs = labels.shape[1] if is_vector else 1
        return found | {
            "loss": "binary-cross-entropy" if is_vector else "mse",
            "num_classes": outputs,
        }
    return found | {"loss": "cross-entropy", "num_classes": _classes(values)}


def _values(targets: Iterable[torch.Tensor]) -> np.ndarray:
    """Return the distinct values of the targets, or a few of them where they are continuous."""
    found: set[float] = set()
    for target in targets:
        distinct = np.unique(target.detach().cpu().double().numpy())
        found.update(distinct[:: 1 + len(distinct) // 1000].tolist(), distinct[-1:].tolist())
    return np.array(list(found))


def _classes(labels: np.ndarray) -> int:
    return max(2, 1 + int(labels[labels < MAX_CLASSES].max(initial=0)))


def _listed_labels(dataset: Any) -> np.ndarray:
    """Return the labels that the dataset lists, which shows those too rare to have been read."""
    while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    if getattr(dataset, "target_transform", None) is None:
        for name in ("targets", "labels", "_labels", "y"):
            with contextlib.suppress(AttributeError, TypeError, ValueError):
                labels = np.asarray(getattr(dataset, name))
                if labels.ndim == 1 and labels.dtype.kind in "iu":
                    return labels
    return np.empty(0)
