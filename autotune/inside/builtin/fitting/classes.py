"""Reading a dataset's targets, to tell how many classes there are and which label means "none".

A list of classes that the dataset has counts only if the samples that were read fit it.
"""

import contextlib
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    default_collate,
    default_convert,
)

from autotune import presets
from autotune.core import assumed
from autotune.inside import batches
from autotune.inside.builtin.targets import Target
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.loader.direct_reads import spread_samples
from autotune.wire.heartbeat import Heartbeat

_READING_S = 1.5
_READ_TWICE = 8  # samples
_COMPARED_SAMPLES = 32
_MAX_DISTINCT = 1000
TargetOf = Callable[[Any], torch.Tensor]
# A label such as -1 means "ignore" if at least this many samples, and this share, have it.
# A rarer one is reported with its samples.
_MIN_MARKED, _MARKED_SHARE = 2, 0.05
_CLASS_LISTS = ("class_to_idx", "classes", "class_names", "CLASSES", "num_classes", "n_classes")
_LABEL_COLUMNS = ("targets", "labels", "_labels", "y")
_BACKGROUND = re.compile(r"background|^_*bg_*$|void|unlabel|^n/?a$|^none$", re.I)
# The list is not about the labels if this many of them, in this share of the samples, exceed it.
_MANY_LABELS, _MANY_SAMPLES = 3, 0.05
_COLUMN_AGREES = 0.9


@dataclass(frozen=True)
class Seen:
    dataset: Any
    indices: list[Any]
    values: list[np.ndarray]  # the distinct ones of each sample's target
    is_everything: bool  # no other value can turn up


class Survey:
    def __init__(self, loader: TorchLoader, heartbeat: Heartbeat, ranks: int) -> None:
        self._loader, self._heartbeat, self._ranks = loader, heartbeat, ranks
        self.collate: Callable[[Any], Any] = loader.collate_fn
        self._missed_some = False
        self._samples = self._readable()
        self._first = list(islice(self._samples, 1))
        self._batches = self._collated(chain(self._first, self._samples))
        self._first_batch: list[tuple[Any, Any]] = []

    def first_sample(self) -> Any:
        return self._first[0][1] if self._first else None

    def first_samples(self) -> list[Any]:
        """Call this before any batch is asked for."""
        deadline = time.perf_counter() + _READING_S / 3
        for one in islice(self._samples, _COMPARED_SAMPLES):
            self._first.append(one)
            if time.perf_counter() > deadline:
                break
        return [sample for _, sample in self._first]

    def first_batch(self) -> Any:
        self._first_batch = self._first_batch or [next(self._batches)]
        return self._first_batch[0][1]

    def read(self, target_of: TargetOf) -> Seen:
        indices, values = [], []
        for index, batch in chain(self._first_batch, self._batches):
            indices.append(index)
            values.append(_distinct(target_of(batch)))
        by_index = dict(zip(map(str, indices), values, strict=True))
        is_everything = self._has_read_all(len(by_index)) and self._repeats(by_index, target_of)
        return Seen(self._loader.dataset, indices, values, is_everything)

    def _readable(self) -> Iterator[tuple[Any, Any]]:
        for index, sample in spread_samples(self._loader, self._heartbeat):
            if isinstance(sample, Exception):  # the trials will report it
                self._missed_some = True
            else:
                yield index, sample

    def _collated(self, samples: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        """Yield each sample as a batch of two, since a collate function may mix pairs."""
        deadline, groups = time.perf_counter() + _READING_S, self._loader.batch_sampler is not None
        for index, sample in samples:
            try:
                batch = self.collate(batches.copy_to_collate([sample] * 2) if groups else sample)
            except Exception:  # the trials will report it
                self._missed_some = True
            else:
                yield index, batch
            if time.perf_counter() > deadline:
                self._missed_some = True
                return

    def _has_read_all(self, count: int) -> bool:
        dataset: Any = self._loader.dataset
        if self._missed_some or hasattr(dataset, "set_epoch"):
            return False
        return self._ranks == 1 if isinstance(dataset, IterableDataset) else count == len(dataset)

    def _repeats(self, by_index: dict[str, np.ndarray], target_of: TargetOf) -> bool:
        """Whether a second read gives the same. A random crop may have hidden a rare class."""
        again = list(self._collated(islice(self._readable(), _READ_TWICE)))
        with contextlib.suppress(KeyError):
            same = [np.array_equal(by_index[str(i)], _distinct(target_of(b))) for i, b in again]
            return sum(same) == min(_READ_TWICE, len(by_index))
        return False


def _distinct(target: torch.Tensor) -> np.ndarray:
    """Return a target's distinct values, or a few of them where they are continuous."""
    values = np.unique(target.detach().cpu().double().numpy())
    return np.union1d(values[:: 1 + len(values) // _MAX_DISTINCT], values[-1:])


def keeps_order(target: Target) -> bool:
    """Whether the rows of a batch are surely its samples, in order. Other code may sort them."""
    collate = target.template.collate_fn
    is_plain = collate in (default_collate, default_convert, presets.collate_detections)
    is_ours = isinstance(collate, presets.CollateImages | presets.PadTokens)
    return (is_plain or is_ours) and type(target.template) is DataLoader and not target.wrapper


def about_classes(seen: Seen, task: assumed.Task, given: int | None) -> dict[str, Any]:
    """Return the fields of Assumed that are about class labels."""
    known = given or _stated_classes(seen, task)
    column = _label_column(seen) if task in ("classification", "text") else None
    labels, counts = np.unique(
        np.concatenate(seen.values) if column is None else column, return_counts=True
    )
    samples = dict(zip(labels.tolist(), counts.tolist(), strict=True))  # that have each label
    markers = _markers(samples, task)
    classes = {label for label in samples.keys() - markers if assumed.could_be_a_class(label)}
    count = known or max(2, 1 + int(max(classes, default=0)))
    void = assumed.VOID_LABEL if task == "segmentation" and count <= assumed.VOID_LABEL else None
    harmless = {void, None if task == "detection" else assumed.IGNORED_LABEL}
    total = len(seen.values if column is None else column)
    usual = _usual({one: samples[one] for one in markers - harmless}, total, task)
    found = {"ignore_label": usual or void}
    if given:
        return found
    is_sure = seen.is_everything and samples.keys() <= {*classes, *harmless, usual}
    source = "dataset" if known or column is not None else "samples" if is_sure else "guess"
    return found | {"num_classes": count, "classes_from": source}


def _markers(labels: Collection[float], task: assumed.Task) -> set[float]:
    found = {label for label in labels if assumed.is_marker(label, labels)}
    others = (label for label in labels if assumed.could_be_a_class(label) and label not in found)
    if task == "segmentation" and max(others, default=0) == assumed.VOID_LABEL:
        found.add(assumed.VOID_LABEL)
    return found


def _usual(marked: Mapping[float, int], total: int, task: assumed.Task) -> int | None:
    """Return the marker that the user's own loss presumably ignores."""
    if task not in ("classification", "segmentation"):  # the model has a loss of its own
        return None
    usual = [
        label
        for label, count in marked.items()
        if count >= max(_MIN_MARKED, _MARKED_SHARE * total)
        and (label < 0 or (task == "segmentation" and label > assumed.VOID_LABEL))
    ]
    return int(max(usual, key=marked.__getitem__)) if usual else None


def _stated_classes(seen: Seen, task: assumed.Task) -> int | None:
    stated = [_stated(part, task) for part in _parts(seen.dataset)]
    count = max(filter(None, stated)) if all(stated) else None
    return None if count is None or _numbered_otherwise(seen, count, task) else count


def _is_subset(dataset: Any) -> bool:
    return hasattr(dataset, "indices") and hasattr(dataset, "dataset")


def _parts(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _parts(part)
    elif _is_subset(dataset):
        yield from _parts(dataset.dataset)
    else:
        yield dataset


def _stated(dataset: Any, task: assumed.Task) -> int | None:
    if getattr(dataset, "target_transform", None) is not None:
        return None
    for listing in _listings(dataset):
        with contextlib.suppress(Exception):
            if 1 < (count := _count(listing, task)) < assumed.MAX_CLASSES:
                return count
    return None


def _listings(dataset: Any) -> Iterator[Any]:
    for name in _CLASS_LISTS:
        with contextlib.suppress(Exception):  # it may be a property
            yield getattr(dataset, name)
    with contextlib.suppress(Exception):  # a Hugging Face dataset's ClassLabel
        features = dataset.features
        feature = features["labels" if "labels" in features else "label"]
        yield getattr(feature, "feature", feature).names


def _count(listing: Any, task: assumed.Task) -> int:
    """Return how many outputs a list of names, a mapping or a number calls for."""
    has_background = task in ("detection", "segmentation")
    if isinstance(listing, Integral):
        return int(listing) + (1 if task == "detection" else 0)
    if isinstance(listing, str) or not isinstance(listing, Collection):
        return 0
    entries = [*listing, *(listing.values() if isinstance(listing, Mapping) else ())]
    numbers = [int(one) for one in entries if isinstance(one, Integral)]
    if numbers:
        return 1 + max(number for number in numbers if not assumed.is_marker(number, numbers))
    needs_one_more = has_background and not _BACKGROUND.search(str(entries[0]))
    return len(listing) + (1 if needs_one_more else 0)


def _numbered_otherwise(seen: Seen, count: int, task: assumed.Task) -> bool:
    """Whether the list is about something else, as COCO's 80 names are for its ids up to 90."""
    labels = set(np.concatenate(seen.values).tolist())
    beyond = {one for one in labels if assumed.could_be_a_class(one) and one >= count}
    beyond -= {one for one in beyond if assumed.is_marker(one, labels)}
    samples = sum(not beyond.isdisjoint(values.tolist()) for values in seen.values)
    lacks_background = task == "segmentation" and beyond == {count}
    is_common = samples > max(1, _MANY_SAMPLES * len(seen.values))
    return is_common and (lacks_background or len(beyond) >= _MANY_LABELS)


def _label_column(seen: Seen) -> np.ndarray | None:
    """Return a list of each sample's label, which shows those too rare to have been read."""
    dataset, indices = seen.dataset, seen.indices
    with contextlib.suppress(LookupError, TypeError, ValueError):
        while _is_subset(dataset):
            dataset, indices = dataset.dataset, [int(dataset.indices[i]) for i in indices]
        for column in _columns(dataset):
            pairs = zip(column[indices].tolist(), seen.values, strict=True)
            if np.mean([read.tolist() == [listed] for listed, read in pairs]) >= _COLUMN_AGREES:
                return column
    return None


def _columns(dataset: Any) -> Iterator[np.ndarray]:
    for name in _LABEL_COLUMNS:
        with contextlib.suppress(Exception):
            column = np.asarray(getattr(dataset, name))
            if column.shape == (len(dataset),) and column.dtype.kind in "iu":
                yield column
